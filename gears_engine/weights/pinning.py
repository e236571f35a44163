"""Pinned host memory of an exact size, as long as the host can spare it.

A GPU reads pinned memory by itself, at the speed of the bus. torch's own allocator would round each size up to a
power of two, and would keep the memory after the engine has closed.
"""

import logging
import mmap
import threading
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gears_engine.host import capacity

log = logging.getLogger(__name__)

_LEFT_FREE_BYTES = 8e9
"""Pinned memory can be neither swapped nor dropped. This much stays for the system, an MLLM and mapped files."""
_one_at_a_time = threading.Lock()


def pinned_bytes(size: int, device: torch.device) -> Tensor | None:
    """A flat buffer for copies to `device`. None if the host has too little memory, or the driver refuses."""
    # A buffer counts as used only once its pages are touched, so the next check waits for that.
    with _one_at_a_time:
        if capacity.free_memory_bytes(with_swap=False) - size < _LEFT_FREE_BYTES:
            return None
        pages = _whole_pages(size)
    if device.type == "cuda" and not _register(pages, device):
        return None
    return torch.from_numpy(pages)[:size]


def _whole_pages(size: int) -> np.ndarray:
    """Two registered ranges must not share a page."""
    page = mmap.PAGESIZE
    length = -(-size // page) * page
    allocated = np.empty(length + page, dtype=np.uint8)
    start = -allocated.ctypes.data % page
    pages = allocated[start : start + length]
    torch.from_numpy(pages).zero_()  # This faults the pages in on all cores. The driver would use one.
    return pages


def _register(pages: np.ndarray, device: torch.device) -> bool:
    """Through the driver, because a refusal by CUDA's runtime would come back as the error of torch's next kernel."""
    try:
        from cuda.bindings import driver
    except ImportError:
        return False
    with torch.cuda.device(device):
        torch.cuda.current_stream().query()  # This gives the thread the context that the driver's calls need.
        _, context = driver.cuCtxGetCurrent()
        (status,) = driver.cuMemHostRegister(pages.ctypes.data, pages.nbytes, driver.CU_MEMHOSTREGISTER_PORTABLE)
    if status != driver.CUresult.CUDA_SUCCESS:
        log.debug("The driver does not pin %s more: %s", capacity.shown_size(pages.nbytes), status)
        return False
    # Every tensor in these pages keeps `pages` alive, and the finalizer keeps their memory until it has run.
    finalizer = weakref.finalize(pages, _unregister, pages.ctypes.data, context, memory=pages.base)
    finalizer.atexit = False
    return True


def _unregister(address: int, context: Any, memory: Any) -> None:
    """It runs on whichever thread drops the last tensor."""
    from cuda.bindings import driver

    driver.cuCtxPushCurrent(context)
    driver.cuMemHostUnregister(address)
    driver.cuCtxPopCurrent()
