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
from opblame.workers.cell import Cell, read_result
from opblame.workers.sandbox import Sandbox, script

TICK_SECONDS = 0.25
TICKS_PER_DISK_CHECK = 4
MAX_PROCESSES = 256
LEAST_FREE_BYTES = 16 * 1024**2
"""Below this the disk counts as full. A runtime that can't write a mapped file dies, and would be blamed for it."""
SHARE_OF_MEMORY = 0.8
DISK_FULL = "The worker's disk is full. Free some space under its OPBLAME_DATA, then run again."
LOG_BYTES = 1024**2


@contextmanager
def new_cell(parent: Path) -> Iterator[Cell]:
    folder = parent / token_hex(4)
    try:
        yield Cell(folder).make()
    finally:
        remove(folder)


def remove(folder: Path) -> None:
    """Through coreutils, which cope with whatever modes and depth a job has left."""
    subprocess.run(["chmod", "-R", "u+rwX", folder], stderr=subprocess.DEVNULL, check=False)
    subprocess.run(["rm", "-rf", folder], check=False)


def supervise(
    command: list[str],
    cell: Cell,
    sandbox: Sandbox,
    settings: Settings,
    tick: Callable[[], None] = lambda: None,
    environment: dict[str, str] | None = None,
) -> int:
    """Return the exit status. A limit raises InputError, and whatever `tick` raises ends the command too."""
    deadline = time.monotonic() + settings.run_seconds
    with (
        cell.log.open("wb") as log,
        subprocess.Popen(  # Leaving the block closes stdin, on which the warden kills everything, and waits for it.
            [*script("warden"), *sandbox.wrap(command, read=[cell.given], write=[cell.temporary, cell.results])],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=cell.temporary,
            env=sandbox.environment(cell.temporary) | (environment or {}),
            start_new_session=True,
        ) as warden,
    ):
        ticks = 0
        while not _ends_within(warden, TICK_SECONDS):
            tick()
            if time.monotonic() > deadline:
                raise InputError(f"The run passed its limit of {settings.run_seconds:g} s (OPBLAME_RUN_SECONDS).")
            _check_processes(psutil.Process(warden.pid), settings)
            _check_free_space(cell)
            if (ticks := ticks + 1) % TICKS_PER_DISK_CHECK == 0:
                _check_disk_use(cell, settings)
    _check_free_space(cell)
    _check_disk_use(cell, settings)
    return warden.returncode


def last_words(cell: Cell) -> str:
    """The last line that the command printed."""
    return read_result(cell.log, LOG_BYTES).decode(errors="replace").strip().rpartition("\n")[2][:500]


def _ends_within(process: "subprocess.Popen[bytes]", seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _check_processes(warden: psutil.Process, settings: Settings) -> None:
    processes = warden.children(recursive=True)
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


def _check_free_space(cell: Cell) -> None:
    if shutil.disk_usage(cell.folder).free < LEAST_FREE_BYTES:
        raise InputError(DISK_FULL)


def _check_disk_use(cell: Cell, settings: Settings) -> None:
    # Files come and go as du reads, so its exit status means nothing.
    kibibytes = subprocess.run(["du", "-sk", cell.folder], capture_output=True, check=False).stdout.split()[0]
    if int(kibibytes) * 1024 > (limit := settings.run_disk_bytes):
        raise InputError(f"The run passed its limit of {limit.human_readable()} of disk (OPBLAME_RUN_DISK_BYTES).")
