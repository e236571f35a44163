"""Keeps torch's GPU allocator from wasting memory that a small card does not have."""

import gc
import logging
import os
import platform

import torch

log = logging.getLogger(__name__)

_GIB = 2**30
_USERS_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def avoid_fragmentation() -> None:
    """From now on, in this process, let the allocator give back the free pages between live tensors.

    By default it can give back only whole segments. A decode leaves a few small tensors in each of its large ones,
    and so runs out with gigabytes unused.
    """
    is_users_choice = any(os.environ.get(name) for name in _USERS_SETTINGS)
    is_plain_linux = platform.system() == "Linux" and "microsoft" not in platform.release().lower()
    if is_users_choice or not is_plain_linux or torch.version.hip:
        return
    torch.cuda.empty_cache()
    # torch reads the variables above only once, and has no public function for later.
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def free_garbage() -> None:
    """Give back the GPU memory of objects that only a reference cycle holds. Running out starts no collection."""
    gc.collect()
    torch.cuda.empty_cache()


def log_usage(moment: str, device: torch.device) -> None:
    if device.type != "cuda" or not log.isEnabledFor(logging.DEBUG):
        return
    free, _ = torch.cuda.mem_get_info(device)
    log.debug(
        "GPU memory %s, in GiB: %.2f allocated (at most %.2f), %.2f reserved, %.2f free",
        moment,
        torch.cuda.memory_allocated(device) / _GIB,
        torch.cuda.max_memory_allocated(device) / _GIB,
        torch.cuda.memory_reserved(device) / _GIB,
        free / _GIB,
    )
