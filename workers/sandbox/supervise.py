"""Runs a command in the sandbox, and holds it to the limits on time, memory and disk.

Memory is watched from outside, because CUDA reserves far more address space than any RLIMIT_AS would allow.
"""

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
) -> int:
    """Return the exit status. A limit raises InputError, and whatever `tick` raises ends the command too."""
    deadline = time.monotonic() + settings.run_seconds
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
        ticks = 0
        while not _ends_within(reaper, TICK_SECONDS):
            tick()
            if time.monotonic() > deadline:
                raise InputError(f"The run passed its limit of {settings.run_seconds:g} s (OPBLAME_RUN_SECONDS).")
            _check_processes(psutil.Process(reaper.pid), settings)
            _check_free_space(job_folder)
            if (ticks := ticks + 1) % TICKS_PER_DISK_CHECK == 0:
                _check_disk_use(job_folder, settings)
    _check_free_space(job_folder)
    _check_disk_use(job_folder, settings)
    return reaper.returncode


def last_log_line(job_folder: JobFolder) -> str:
    """The last line that the command printed."""
    return read_result(job_folder.log, LOG_BYTES).decode(errors="replace").strip().rpartition("\n")[2][:500]


def _ends_within(process: "subprocess.Popen[bytes]", seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _check_processes(reaper: psutil.Process, settings: Settings) -> None:
    processes = reaper.children(recursive=True)
    if len(processes) > MAX_PROCESSES:
        raise InputError(f"The run started more than {MAX_PROCESSES} processes.")
    used = 0
    for process in processes:
        with suppress(psutil.Error):
            memory = process.memory_info()
            used += memory.rss - getattr(memory, "shared", 0)  # Mapped files count as disk.
    limit = settings.run_memory_bytes or ByteSize(psutil.virtual_memory().total * SHARE_OF_MEMORY)
    if used > limit:
        raise InputError(f"The run passed its limit of {limit.human_readable()} of memory (OPBLAME_RUN_MEMORY_BYTES).")


def _check_free_space(job_folder: JobFolder) -> None:
    if shutil.disk_usage(job_folder.path).free < LEAST_FREE_BYTES:
        raise InputError(DISK_FULL)


def _check_disk_use(job_folder: JobFolder, settings: Settings) -> None:
    # Files come and go as du reads, so its exit status means nothing.
    kibibytes = subprocess.run(["du", "-sk", job_folder.path], capture_output=True, check=False).stdout.split()[0]
    if int(kibibytes) * 1024 > (limit := settings.run_disk_bytes):
        raise InputError(f"The run passed its limit of {limit.human_readable()} of disk (OPBLAME_RUN_DISK_BYTES).")
