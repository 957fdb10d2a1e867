"""How a job in the sandbox tells its worker what it is doing, and how it ended."""

import errno
from collections.abc import Callable
from threading import Lock

from pydantic import BaseModel

from opblame.verifier.schema.errors import InputError
from opblame.workers.sandbox.job_folder import JobFolder


def progress_writer(job_folder: JobFolder) -> Callable[[str], None]:
    writing = Lock()

    def progress(step: str) -> None:
        with writing:
            draft = job_folder.progress.with_suffix(".new")
            draft.write_text(step, encoding="utf-8", errors="replace")
            draft.replace(job_folder.progress)

    return progress


def leave_report(job_folder: JobFolder, make: Callable[[], BaseModel]) -> int:
    """Write the report, or why there is none. Returns the job's exit status."""
    try:
        job_folder.report.write_text(make().model_dump_json(), encoding="utf-8")
    except InputError as error:
        job_folder.error.write_text(str(error), encoding="utf-8", errors="replace")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        return errno.ENOSPC
    return 0
