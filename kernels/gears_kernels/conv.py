"""Convolution of a channels-last video, without bias: cuDNN's, and ours as a product in `csrc/linear.cu`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_kernels import hopper_linear, nvrtc
from gears_kernels.kernel import Kernel, Probe

_TILE = 8, 16
"""Lines and pixels that make up the linear kernel's 128 tokens. A warp stores one line."""


def reference(x: Tensor, weight: Tensor, padding: tuple[int, int], stride: int = 1) -> Tensor:
    """`x` is [frames, height, width, channels], and `weight` [outputs, frames, height, width, channels].

    Height and width are padded with zeros, and `stride` is along the width.
    """
    if weight.shape[1] == 1:
        out = F.conv2d(x.movedim(-1, 1), weight[:, 0].movedim(-1, 1), None, (1, stride), padding)
        return out.movedim(1, -1).contiguous()
    source, kernel = x[None].movedim(-1, 1), weight.movedim(-1, 1)
    if x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        # For one small video, torch would choose its slowest CPU kernel.
        out = torch.mkldnn_convolution(source, kernel, None, (0, *padding), (1, 1, stride), (1, 1, 1), 1)
    else:
        out = F.conv3d(source, kernel, None, (1, 1, stride), (0, *padding))
    return out[0].movedim(0, -1).contiguous()


def fused(x: Tensor, weight: Tensor, padding: tuple[int, int], stride: int = 1) -> Tensor:
    """For multiples of 192 outputs, where it is 1.2x as fast as cuDNN. At 256 it is not, and other shapes go there."""
    nvrtc.require_hopper(x)
    outputs, *taps, channels = weight.shape
    layout = hopper_linear.ALTERNATE
    if outputs % layout.columns or channels % 64 or stride != 1:
        return reference(x, weight, padding, stride)
    frames, height, width = (n + 2 * pad - tap + 1 for n, pad, tap in zip(x.shape, (0, *padding), taps, strict=False))
    out = x.new_empty(frames, height, width, outputs)
    down, across = -(-height // _TILE[0]), -(-width // _TILE[1])
    problem = hopper_linear.Problem(rows=frames, outputs=outputs, tiles_per_row=down * across, band=1, across=across)
    problem.channel_steps, (_, problem.taps_y, problem.taps_x) = channels // 64, taps
    problem.padding_y, problem.padding_x = padding
    x = nvrtc.aligned(x)
    pixels = nvrtc.tensor_map(x, (*_TILE, 64))
    chosen = hopper_linear.defines(16, hopper_linear.Epilogue.STORE, layout, x.dtype, convolve=True)
    hopper_linear.launch(problem, pixels, weight.flatten(1), out, chosen)
    return out


def _example(probe: Probe) -> tuple[Any, ...]:
    x = probe.values(probe.rows + 2, 11, min(probe.tokens, 37), 128)
    return x, probe.values(192, 3, 3, 2, 128, std=0.02), (1, 1)


KERNEL = Kernel("conv", fused, reference, _example)
