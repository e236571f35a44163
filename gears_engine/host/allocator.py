"""Keeps torch's GPU allocator from wasting memory that a small card does not have."""

import os
import platform

import torch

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
