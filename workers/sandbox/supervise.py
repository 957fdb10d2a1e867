"""Runs a command in the sandbox, and holds it to the limits on time, memory and disk.

Memory is watched from outside, because CUDA reserves far more address space than any RLIMIT_AS would allow.
"""

import math
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex

import psutil
from pydantic import ByteSize

from opblame.store.settings import Settings
from opblame.verifier.schema.errors import InputError
from opblame.workers.sandbox.confinement import Sandbox, script
from opblame.workers.sandbox.job_folder import JobFolder, read_result

TICK_SECONDS = 0.25
TICKS_PER_DISK_CHECK = 4
MAX_PROCESSES = 256
REPORT_SECONDS = 20
RELEASE_SECONDS = 2
"""A job that was asked to stop has this long to get back within its memory and disk, and the longer for its report."""
LEAST_FREE_BYTES = 16 * 1024**2
"""Below this the disk counts as full. A runtime that can't write a mapped file dies, and would be blamed for it."""
SHARE_OF_MEMORY = 0.8
DISK_FULL = "The worker's disk is full. Free some space under its OPBLAME_DATA, then run again."
LOG_BYTES = 1024**2


@contextmanager
def new_job_folder(parent: Path) -> Iterator[JobFolder]:
    folder = parent / token_hex(4)
    try:
        yield JobFolder(folder).make()
    finally:
        remove(folder)


def remove(folder: Path) -> None:
    """Through coreutils, which cope with whatever modes and depth a job has left."""
    subprocess.run(["chmod", "-R", "u+rwX", folder], stderr=subprocess.DEVNULL, check=False)
    subprocess.run(["rm", "-rf", folder], check=False)


def supervise(
    command: list[str],
    job_folder: JobFolder,
    sandbox: Sandbox,
    settings: Settings,
    tick: Callable[[], None] = lambda: None,
    environment: dict[str, str] | None = None,
    can_stop: bool = False,
) -> int:
    """Return the exit status. A limit raises InputError, and whatever `tick` raises ends the command too.

    One that `can_stop` is first asked to, at its limit on time, memory or disk, and gets a moment for its report.
    """
    limits = _Limits(job_folder, settings, can_stop)
    with (
        job_folder.log.open("wb") as log,
        subprocess.Popen(  # Leaving the block closes stdin, on which the reaper kills everything, and waits for it.
            [
                *script("sandbox.reaper"),
                *sandbox.wrap(command, read=[job_folder.given], write=[job_folder.temporary, job_folder.results]),
            ],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=job_folder.temporary,
            env=sandbox.environment(job_folder.temporary) | (environment or {}),
            start_new_session=True,
        ) as reaper,
    ):
        while not _ends_within(reaper, TICK_SECONDS):
            tick()
            limits.hold(psutil.Process(reaper.pid))
    limits.conclude(reaper.returncode)
    return reaper.returncode


class _Limits:
    def __init__(self, job_folder: JobFolder, settings: Settings, can_stop: bool) -> None:
        self.job_folder, self.settings, self.can_stop = job_folder, settings, can_stop
        self.deadline = time.monotonic() + settings.run_seconds
        self.memory = settings.run_memory_bytes or ByteSize(psutil.virtual_memory().total * SHARE_OF_MEMORY)
        self.ticks = 0
        self.passed = ""
        """The limit at which the job was asked to stop."""
        self.asked_at = math.inf

    def hold(self, reaper: psutil.Process) -> None:
        _check_free_space(self.job_folder)
        self.ticks, now = self.ticks + 1, time.monotonic()
        resources = self._on_memory(reaper) or (self._on_disk() if self.ticks % TICKS_PER_DISK_CHECK == 0 else "")
        on_time = f"{self.settings.run_seconds:g} s (OPBLAME_RUN_SECONDS)" if now > self.deadline else ""
        if not self.passed and (resources or on_time):
            self.passed, self.asked_at = resources or on_time, now
            draft = self.job_folder.stop.with_suffix(".new")
            draft.write_text(f"the worker's limit of {self.passed}", encoding="utf-8")
            draft.replace(self.job_folder.stop)
        patience = (RELEASE_SECONDS if resources else REPORT_SECONDS) if self.can_stop else 0
        if now >= self.asked_at + patience:
            raise _past(self.passed)

    def conclude(self, status: int) -> None:
        _check_free_space(self.job_folder)
        if limit := self._on_disk() or (self.passed if status else ""):
            raise _past(limit)

    def _on_memory(self, reaper: psutil.Process) -> str:
        processes = reaper.children(recursive=True)
        if len(processes) > MAX_PROCESSES:
            raise InputError(f"The run started more than {MAX_PROCESSES} processes.")
        used = 0
        for process in processes:
            with suppress(psutil.Error):
                memory = process.memory_info()
                used += memory.rss - getattr(memory, "shared", 0)  # Mapped files count as disk.
        return f"{self.memory.human_readable()} of memory (OPBLAME_RUN_MEMORY_BYTES)" if used > self.memory else ""

    def _on_disk(self) -> str:
        # Files come and go as du reads, so its exit status means nothing.
        listing = subprocess.run(["du", "-sk", self.job_folder.path], capture_output=True, check=False).stdout
        limit = self.settings.run_disk_bytes
        is_past = int(listing.split()[0]) * 1024 > limit
        return f"{limit.human_readable()} of disk (OPBLAME_RUN_DISK_BYTES)" if is_past else ""


def _past(limit: str) -> InputError:
    return InputError(f"The run passed its limit of {limit}.")


def last_log_line(job_folder: JobFolder) -> str:
    """The last line that the command printed."""
    return read_result(job_folder.log, LOG_BYTES).decode(errors="replace").strip().rpartition("\n")[2][:500]


def _ends_within(process: "subprocess.Popen[bytes]", seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _check_free_space(job_folder: JobFolder) -> None:
    if shutil.disk_usage(job_folder.path).free < LEAST_FREE_BYTES:
        raise InputError(DISK_FULL)
