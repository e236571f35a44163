"""Starts the CUDA driver while torch is still being imported. Imports no torch."""

import ctypes
import re
import sys
import threading

from gears_engine.core.stages import stage

_SUCCESS = 0
_DRIVER = "libcuda.so.1"


def create_context_in_background(device: str | None) -> threading.Thread | None:
    """Create the primary context of the GPU that a `--device` names. torch then finds it ready.

    Whatever goes wrong here is passed over, because torch meets the same fault and start-up explains it.
    """
    match = re.fullmatch(r"cuda(?::(\d{1,4}))?", device or "cuda")
    if not match or sys.platform != "linux":
        return None
    index = int(match[1] or 0)
    thread = threading.Thread(target=_create_context, args=(index,), name="gears-cuda", daemon=True)
    thread.start()
    return thread


def driver_version() -> int | None:
    """The newest CUDA that the driver supports, as in 13000. None without NVIDIA's driver for Linux."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL(_DRIVER).cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value


def _create_context(index: int) -> None:
    """ctypes lets go of the interpreter's lock during each call, so imports go on meanwhile."""
    with stage("starting CUDA"):
        try:
            driver = ctypes.CDLL(_DRIVER)
        except OSError:
            return
        device = ctypes.c_int()
        context = ctypes.c_void_p()
        if driver.cuInit(0) == _SUCCESS and driver.cuDeviceGet(ctypes.byref(device), index) == _SUCCESS:
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
