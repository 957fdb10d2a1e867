"""One verification, inside the sandbox. This is the only part of the service that opens a model."""

import shutil
import sys
from pathlib import Path

from opblame.verifier.pipeline import verify_files
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.report import Report
from opblame.verifier.sources.formats import runs_code
from opblame.workers.sandbox.job_folder import JobFolder, RunRequest
from opblame.workers.sandboxed.archives import Contents, is_archive, unpack
from opblame.workers.sandboxed.reporting import leave_report, progress_writer

NAMES_SHOWN = 5


def verify(job_folder: JobFolder, request: RunRequest) -> Report:
    progress = progress_writer(job_folder)

    def confine(command: list[str], folder: Path) -> list[str]:
        return request.sandbox.wrap(command, read=[job_folder.given, job_folder.temporary], write=[folder], nested=True)

    def opened(path: Path, role: str) -> Contents:
        contents = Contents(path, [], [])
        if is_archive(path):
            progress(f"Unpacking {path.name}")
            contents = unpack(path, job_folder.temporary / role, request.max_unpacked_bytes)
        if not request.may_run_code and runs_code(contents.model):
            raise InputError(
                f"{contents.model.name} can run code when it is loaded, and this worker has no sandbox. Send ONNX "
                "instead, or ask the operator to install bubblewrap or to set OPBLAME_ALLOW_UNSANDBOXED_CODE=1."
            )
        return contents

    source = opened(request.model, "model")
    reproducers = job_folder.results / "reproducers"
    report = verify_files(
        source.model,
        request.options,
        inputs=[*source.inputs, *request.inputs],
        converted=request.converted and opened(request.converted, "converted").model,
        repro=reproducers,
        save_engine=job_folder.engine if request.save_engine else None,
        progress=progress,
        confine=confine,
    )
    if source.unused:
        names = ", ".join(source.unused[:NAMES_SHOWN])
        report.notes.append(f"Not used from {request.model.name}: {names}. Inputs are named input*, or lie in inputs/.")
    if any(finding.reproducer for finding in report.findings):
        progress("Packing the reproducers")
        shutil.make_archive(str(job_folder.reproducers.with_suffix("")), "zip", reproducers)
    return report


def main(job_folder: JobFolder) -> int:
    return leave_report(
        job_folder, lambda: verify(job_folder, RunRequest.model_validate_json(job_folder.request.read_bytes()))
    )


if __name__ == "__main__":
    sys.exit(main(JobFolder(Path(sys.argv[1]))))
