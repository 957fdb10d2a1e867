"""A worker's share of its machine: a folder and at most one GPU, each held by a lock that dies with the process."""

import fcntl
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from opblame.workers.sandbox.supervise import remove

DRIVER = Path("/proc/driver/nvidia")
UNIFIED_MEMORY = Path("/dev/nvidia-uvm")
START_CUDA = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
START_CUDA_SECONDS = 60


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
        _make_device_files()
        gpu = next((gpu for gpu in _gpus() if _take_gpu(held, gpu)), None)
        yield WorkerSlot(folder, gpu, [other.name for other in abandoned])


def _make_device_files() -> None:
    """At CUDA's first use after a boot, a setuid helper of the driver makes them. No sandbox lets that run."""
    if DRIVER.exists() and not UNIFIED_MEMORY.exists():
        with suppress(subprocess.TimeoutExpired):
            command = [sys.executable, "-I", "-c", START_CUDA]
            subprocess.run(command, stderr=subprocess.DEVNULL, timeout=START_CUDA_SECONDS, check=False)


def _gpus() -> list[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return [str(index) for index, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]
    return [gpu for gpu in map(str.strip, visible.split(",")) if gpu and not gpu.startswith("-")]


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
