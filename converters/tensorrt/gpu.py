"""Asks NVIDIA's driver for the GPU that TensorRT would use."""

import ctypes
from functools import cache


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
