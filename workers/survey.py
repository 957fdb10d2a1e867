"""Writes down which targets work. It runs in the sandbox, so that a worker announces only what works there."""

import json
import os
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path

from opblame.verifier.options import GPU_TARGETS, TARGETS, Target, make_options
from opblame.verifier.targets import TargetState, runtime_settings, state_of
from opblame.verifier.workspace import Workspace
from opblame.workers.cell import Cell


def state(space: Workspace, name: Target) -> TargetState:
    if name in GPU_TARGETS and not os.environ.get("CUDA_VISIBLE_DEVICES"):  # Spares seconds of imports.
        return TargetState(name, problem="it has no GPU of its own.")
    return state_of(space, name)


def main(cell: Cell) -> None:
    with Workspace(runtime_settings(make_options())) as space:
        pending = [space.start(partial(state, space, name)) for name in TARGETS]
        cell.report.write_text(json.dumps([asdict(each.result()) for each in pending]), encoding="utf-8")


if __name__ == "__main__":
    main(Cell(Path(sys.argv[1])))
