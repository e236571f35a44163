"""Has torch load its GPU libraries and kernels, which it otherwise does one by one as the first search meets them."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
import torch.nn.functional as F

from gears_engine.core.stages import stage
from gears_engine.startup import hardware


@contextmanager
def loading_torch_kernels(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Beside the block, since it is mostly waiting for the disk and the driver. A fault shows again later."""

    def load() -> None:
        with stage("loading torch's kernels"), hardware.as_current(device), torch.inference_mode():
            use_common_operations(device, dtype)

    with ThreadPoolExecutor(1, "gears-first-use") as thread:
        if device.type == "cuda":
            thread.submit(load)
        yield


def use_common_operations(device: torch.device, dtype: torch.dtype) -> None:
    """Those of a text encoder, a decoder and the making of 8-bit weights. One that is missing only loads later."""
    for each_dtype in (dtype, torch.float32):
        x = torch.ones(128, 128, device=device, dtype=each_dtype)
        row = x[0]
        # cuBLAS.
        F.linear(x, x, row)
        torch.bmm(x[None], x[None])
        # torch's own.
        torch.cat([x + row, x * row, x / row, x.abs(), x.pow(2), x.rsqrt(), x.tanh(), x.log(), x.sin(), x.cos()])
        torch.stack([x.softmax(-1), F.gelu(x), F.silu(x), F.rms_norm(x, row.shape), x.clamp(min=0), x.round()])
        torch.stack([x.mean(0), x.amax(0), torch.linalg.vector_norm(x, dim=0)])
        torch.where(x.isfinite().all(), x, x.minimum(x))
        x.index_select(0, torch.arange(2, device=device))

    # cuDNN.
    images = torch.ones(1, 64, 16, 16, device=device, dtype=dtype).to(memory_format=torch.channels_last)
    F.conv2d(images, images.expand(64, -1, -1, -1)[..., :3, :3])
