"""One part of a sweep on one target, inside the sandbox."""

import shutil
import sys
from pathlib import Path

from opblame.verifier.schema.sweep import SweepReport
from opblame.verifier.sweep.running import run_part
from opblame.workers.cell import Cell, SweepOrder, reproducer_names
from opblame.workers.inside import leave_report, progress_writer


def sweep(cell: Cell) -> SweepReport:
    order, folder = SweepOrder.model_validate_json(cell.order.read_bytes()), cell.temporary / "reproducers"
    folder.mkdir()
    report = run_part(order.options, order.part, repro=folder, progress=progress_writer(cell))
    for position, name in enumerate(reproducer_names(report)):
        shutil.make_archive(str(cell.reproducer(position).with_suffix("")), "zip", folder, name)
    return report


if __name__ == "__main__":
    own = Cell(Path(sys.argv[1]))
    sys.exit(leave_report(own, lambda: sweep(own)))
