"""A worker's share of its machine: a folder and at most one GPU, each held by a lock that dies with the process."""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from opblame.workers.sandbox import gpus
from opblame.workers.sandbox.supervise import remove


@dataclass(frozen=True)
class WorkerSlot:
    folder: Path
    gpu: str | None
    dead_workers: list[str]
    """The workers whose folders were found unlocked, and who are therefore dead."""


@contextmanager
def take_slot(data: Path, worker_id: str) -> Iterator[WorkerSlot]:
    work = data / "work"
    work.mkdir(exist_ok=True)
    folder = work / worker_id
    with ExitStack() as held:
        with ExitStack() as arriving:  # One at a time, or a folder could be cleared between its mkdir and its lock.
            _lock(arriving, work, wait=True)
            abandoned = [other for other in work.iterdir() if other.is_dir() and _lock(arriving, other)]
            for other in abandoned:
                remove(other)
            folder.mkdir()
            _lock(held, folder)
        held.callback(remove, folder)
        gpus.make_device_files()
        gpu = next((gpu for gpu in gpus.visible() if _take_gpu(held, gpu)), None)
        yield WorkerSlot(folder, gpu, [other.name for other in abandoned])


def _take_gpu(stack: ExitStack, gpu: str) -> bool:
    """An abstract socket's name is a lock for the whole machine, whatever each worker's user and data folder."""
    try:
        stack.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0opblame-gpu-{gpu}")
    except OSError:
        return False
    return True


def _lock(stack: ExitStack, path: Path, wait: bool = False) -> bool:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except (BlockingIOError, FileNotFoundError):
        return False
    return True
