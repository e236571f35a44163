"""What lies between two convolutions of a video VAE: bias, residual add, channel RMSNorm and SiLU."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from gears_kernels._triton import tl, triton
from gears_kernels.kernel import Kernel, Probe
from gears_kernels.rehearsal import Launchable


def reference(x: Tensor, bias: Tensor, residual: Tensor | None, gain: Tensor | None, out: Tensor, keep: bool) -> Tensor:
    """Write the activation of `x + bias + residual` to `out` and return it. If `keep`, the sum replaces `x`.

    Tensors are [..., width, channels] and contiguous, except that `out` may have a margin beside each line of pixels.
    `gain` scales the sum's unit vector. Without it, `out` gets the plain sum.
    """
    total = x.float() + bias
    if residual is not None:
        total += residual
    if keep:
        x.copy_(total)
    return out.copy_(total if gain is None else F.silu(F.normalize(total, dim=-1).mul_(gain), inplace=True))


@Launchable
def _norm_silu(
    x: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    width: int,
    out_stride: int,
    adds: tl.int1,
    keeps: tl.int1,
    norms: tl.int1,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """The three choices are made at run time. As constants they would triple the variants that a decoder compiles."""
    tiles = tl.cdiv(width, PIXELS)
    line = (tl.program_id(0) // tiles).to(tl.int64)
    pixel = tl.program_id(0) % tiles * PIXELS + tl.arange(0, PIXELS)[:, None]
    channel = tl.arange(0, BLOCK)[None, :]
    inside = (channel < CHANNELS) & (pixel < width)
    within = pixel * CHANNELS + channel
    at = line * width * CHANNELS + within

    total = tl.load(x + at, inside, 0.0).to(tl.float32) + tl.load(bias + channel, channel < CHANNELS, 0.0)
    total += tl.load(residual + at, inside & adds, 0.0).to(tl.float32)
    tl.store(x + at, total, inside & keeps)
    if norms:
        total *= tl.rsqrt(tl.maximum(tl.sum(total * total, 1, keep_dims=True), 1e-24))
        total *= tl.load(gain + channel, channel < CHANNELS, 0.0)
        total *= tl.sigmoid(total)
    tl.store(out + line * out_stride + within, total, inside)


def fused(x: Tensor, bias: Tensor, residual: Tensor | None, gain: Tensor | None, out: Tensor, keep: bool) -> Tensor:
    width, channels = x.shape[-2:]
    lines = out.view(-1, width, channels)
    if not all(tensor is None or tensor.is_contiguous() for tensor in (x, residual, lines[0])):
        raise ValueError("norm_silu works in place, on contiguous tensors")
    block = triton.next_power_of_2(channels)
    tile = max(1, 2048 // block)
    _norm_silu[(len(lines) * triton.cdiv(width, tile),)](
        *(x, bias, x if residual is None else residual, bias if gain is None else gain, out, width, lines.stride(0)),
        *(residual is not None, keep, gain is not None, channels, block, tile),
    )
    return out


def _example(probe: Probe) -> tuple[Any, ...]:
    x, residual = probe.values(2, probe.rows, probe.tokens, 96)
    out = probe.values(probe.rows, probe.tokens + 2, 96)[:, 1:-1]
    return x, probe.floats(96), residual, 10 * probe.floats(96), out, True


KERNEL = Kernel("norm_silu", fused, reference, _example)
