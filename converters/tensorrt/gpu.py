"""Asks NVIDIA's driver for the GPU that TensorRT would use."""

import ctypes
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def gpu_name() -> str | None:
    """The name of the first visible GPU, or None where there is no driver or no device."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device = ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
    )
    return None if failed else name.value.decode()


def has_gpu() -> bool:
    """Whether this process may use one, even if its driver is broken. It starts no CUDA, so a parent may ask."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip()
    in_wsl = Path("/dev/dxg").exists() and Path("/usr/lib/wsl/lib/libcuda.so.1").exists()
    has_device = in_wsl or Path("/dev/nvgpu").exists() or any(Path("/dev").glob("nvidia[0-9]*"))
    return bool(visible) and not visible.startswith("-") and has_device


def driver_version() -> str:
    """Such as `580.65.06, for CUDA 13.0`. Empty where there is no driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
        release = re.search(r"libcuda\.so\.(\d+\.[\d.]+)", Path("/proc/self/maps").read_text(errors="replace"))
    except OSError:
        return ""
    return f"{release[1] if release else 'unknown'}, for CUDA {version.value // 1000}.{version.value % 1000 // 10}"


def cards() -> list[str]:
    """The models of this machine's cards, as the driver's files tell them with no CUDA started."""
    files = sorted(Path("/proc/driver/nvidia/gpus").glob("*/information"))
    with suppress(OSError):
        return [file.read_text().partition("\n")[0] for file in files]
    return []
