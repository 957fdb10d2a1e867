"""How a job in the sandbox tells its worker what it is doing, and how it ended."""

import errno
import time
from collections.abc import Callable
from pathlib import Path
from threading import Lock, Thread

from pydantic import BaseModel

from opblame.converters.process.stopping import Stop
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.progress import MOST_LIVE_FINDINGS, Live, Watcher
from opblame.verifier.schema.report import Finding
from opblame.workers.sandbox.job_folder import JobFolder

WATCH_SECONDS = 0.1


def progress_writer(job_folder: JobFolder) -> Callable[[str], None]:
    writing = Lock()

    def progress(step: str) -> None:
        with writing:
            _replace(job_folder.progress, step)

    return progress


class LiveWriter(Watcher):
    def __init__(self, job_folder: JobFolder) -> None:
        self._file, self._progress, self._live = job_folder.live, progress_writer(job_folder), Live()

    def step(self, text: str, share: float) -> None:
        self._progress(text)
        if (share := round(share, 2)) != self._live.share:
            self._live.share = share
            _replace(self._file, self._live.model_dump_json())

    def finding(self, finding: Finding) -> None:
        if len(self._live.findings) < MOST_LIVE_FINDINGS:
            self._live.findings.append(finding)
            _replace(self._file, self._live.model_dump_json())


def worker_stop(job_folder: JobFolder) -> Stop:
    """It comes when the worker asks for it."""
    stop = Stop()

    def watch() -> None:
        while not job_folder.stop.exists():
            time.sleep(WATCH_SECONDS)
        stop.request(job_folder.stop.read_text(encoding="utf-8"))

    Thread(target=watch, daemon=True).start()
    return stop


def _replace(file: Path, text: str) -> None:
    draft = file.with_suffix(".new")
    draft.write_text(text, encoding="utf-8", errors="replace")
    draft.replace(file)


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
