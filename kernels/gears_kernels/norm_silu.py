"""What lies between two convolutions of a video VAE: bias, residual add, channel RMSNorm and SiLU."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from gears_kernels._triton import tl, triton
from gears_kernels.kernel import Kernel, Probe


def reference(x: Tensor, bias: Tensor, residual: Tensor | None, gain: Tensor, out: Tensor, keep: bool) -> Tensor:
    """Write the activation of `x + bias + residual` to `out` and return it. If `keep`, the sum replaces `x`.

    Tensors are contiguous, with channels last. `gain` scales the sum's unit vector.
    """
    total = x.float() + bias
    if residual is not None:
        total += residual
    if keep:
        x.copy_(total)
    return out.copy_(F.silu(F.normalize(total, dim=-1).mul_(gain), inplace=True))


@triton.jit
def _norm_silu(
    x: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    pixels: int,
    KEEP: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    pixel = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)[:, None]
    channel = tl.arange(0, BLOCK)[None, :]
    in_width = channel < CHANNELS
    inside = in_width & (pixel < pixels)
    at = pixel * CHANNELS + channel

    total = tl.load(x + at, inside, 0.0).to(tl.float32) + tl.load(bias + channel, in_width, 0.0)
    if residual is not None:
        total += tl.load(residual + at, inside, 0.0).to(tl.float32)
    if KEEP:
        tl.store(x + at, total, inside)
    normed = total * tl.rsqrt(tl.maximum(tl.sum(total * total, 1, keep_dims=True), 1e-24))
    normed *= tl.load(gain + channel, in_width, 0.0)
    tl.store(out + at, normed * tl.sigmoid(normed), inside)


def fused(x: Tensor, bias: Tensor, residual: Tensor | None, gain: Tensor, out: Tensor, keep: bool) -> Tensor:
    if not all(tensor is None or tensor.is_contiguous() for tensor in (x, residual, out)):
        raise ValueError("norm_silu works in place, on contiguous tensors")
    channels = x.shape[-1]
    pixels, block = x.numel() // channels, triton.next_power_of_2(channels)
    tile = max(1, 2048 // block)
    _norm_silu[(triton.cdiv(pixels, tile),)](x, bias, residual, gain, out, pixels, keep, channels, block, tile)
    return out


def _example(probe: Probe) -> tuple[Any, ...]:
    x, residual, out = probe.values(3, probe.rows, probe.tokens, 96)
    return x, probe.floats(96), residual, 10 * probe.floats(96), out, True


KERNEL = Kernel("norm_silu", fused, reference, _example)
