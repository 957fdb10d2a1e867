"""One part of a sweep on one target, inside the sandbox."""

import shutil
import sys
from pathlib import Path

from opblame.verifier.schema.sweep import SweepReport
from opblame.verifier.sweep.running import run_part
from opblame.workers.sandbox.job_folder import JobFolder, PartRequest, reproducer_names
from opblame.workers.sandboxed.reporting import leave_report, progress_writer


def sweep(job_folder: JobFolder) -> SweepReport:
    request, folder = (
        PartRequest.model_validate_json(job_folder.request.read_bytes()),
        job_folder.temporary / "reproducers",
    )
    folder.mkdir()
    report = run_part(request.options, request.part, repro=folder, progress=progress_writer(job_folder))
    for position, name in enumerate(reproducer_names(report)):
        shutil.make_archive(str(job_folder.reproducer(position).with_suffix("")), "zip", folder, name)
    return report


if __name__ == "__main__":
    own = JobFolder(Path(sys.argv[1]))
    sys.exit(leave_report(own, lambda: sweep(own)))
