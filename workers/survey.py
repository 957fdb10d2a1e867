"""Writes down which targets work. It runs in the sandbox, so that a worker announces only what works there."""

import json
import sys
from pathlib import Path

from opblame.verifier.targets import survey
from opblame.workers.cell import Cell

if __name__ == "__main__":
    states = [{"name": state.name, "versions": state.versions, "problem": state.problem} for state in survey()]
    Cell(Path(sys.argv[1])).report.write_text(json.dumps(states), encoding="utf-8")
