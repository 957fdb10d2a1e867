"""The GPUs of this machine, as a sandbox must be shown them."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

DRIVER = Path("/proc/driver/nvidia")
UNIFIED_MEMORY = Path("/dev/nvidia-uvm")
DEVICES = ("nvidia*", "dxg", "nvgpu", "nvhost*", "nvmap")
"""A server's, WSL's and a Jetson's."""
START_CUDA = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
START_CUDA_SECONDS = 60


def visible() -> list[str]:
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        numbered = len(list(Path("/dev").glob("nvidia[0-9]*")))
        return [str(index) for index in range(numbered or bool(device_files()))]
    return [gpu for gpu in map(str.strip, chosen.split(",")) if gpu and not gpu.startswith("-")]


def device_files() -> list[Path]:
    return sorted(path for pattern in DEVICES for path in Path("/dev").glob(pattern))


def make_device_files() -> None:
    """At CUDA's first use after a boot, a setuid helper of the driver makes them. No sandbox lets that run."""
    if DRIVER.exists() and not UNIFIED_MEMORY.exists():
        with suppress(subprocess.TimeoutExpired):
            command = [sys.executable, "-I", "-c", START_CUDA]
            subprocess.run(command, stderr=subprocess.DEVNULL, timeout=START_CUDA_SECONDS, check=False)
