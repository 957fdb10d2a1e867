"""One verification, inside the sandbox. This is the only part of the service that opens a model."""

import shutil
import sys
from pathlib import Path

from opblame.verifier.pipeline import verify_files
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.report import Report
from opblame.verifier.sources.formats import runs_code
from opblame.workers.archives import Contents, is_archive, unpack
from opblame.workers.cell import Cell, Order
from opblame.workers.inside import leave_report, progress_writer

NAMES_SHOWN = 5


def verify(cell: Cell, order: Order) -> Report:
    progress = progress_writer(cell)

    def confine(command: list[str], folder: Path) -> list[str]:
        return order.sandbox.wrap(command, read=[cell.given, cell.temporary], write=[folder], nested=True)

    def opened(path: Path, role: str) -> Contents:
        contents = Contents(path, [], [])
        if is_archive(path):
            progress(f"Unpacking {path.name}")
            contents = unpack(path, cell.temporary / role, order.max_unpacked_bytes)
        if not order.may_run_code and runs_code(contents.model):
            raise InputError(
                f"{contents.model.name} can run code when it is loaded, and this worker has no sandbox. Send ONNX "
                "instead, or ask the operator to install bubblewrap or to set OPBLAME_ALLOW_UNSANDBOXED_CODE=1."
            )
        return contents

    source = opened(order.model, "model")
    reproducers = cell.results / "reproducers"
    report = verify_files(
        source.model,
        order.options,
        inputs=[*source.inputs, *order.inputs],
        converted=order.converted and opened(order.converted, "converted").model,
        repro=reproducers,
        engine=cell.engine if order.save_engine else None,
        progress=progress,
        confine=confine,
    )
    if source.unused:
        names = ", ".join(source.unused[:NAMES_SHOWN])
        report.notes.append(f"Not used from {order.model.name}: {names}. Inputs are named input*, or lie in inputs/.")
    if any(finding.reproducer for finding in report.findings):
        progress("Packing the reproducers")
        shutil.make_archive(str(cell.reproducers.with_suffix("")), "zip", reproducers)
    return report


def main(cell: Cell) -> int:
    return leave_report(cell, lambda: verify(cell, Order.model_validate_json(cell.order.read_bytes())))


if __name__ == "__main__":
    sys.exit(main(Cell(Path(sys.argv[1]))))
