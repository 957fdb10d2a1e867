"""Writes down which targets work. It runs in the sandbox, so that a worker announces only what works there."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

from opblame.verifier.execution.targets import survey
from opblame.workers.cell import Cell


def main(cell: Cell) -> None:
    states = survey(gpu=bool(os.environ.get("CUDA_VISIBLE_DEVICES")))
    cell.report.write_text(json.dumps(list(map(asdict, states))), encoding="utf-8")


if __name__ == "__main__":
    main(Cell(Path(sys.argv[1])))
