"""What lies between two convolutions of a video VAE: bias, residual add, channel RMSNorm and SiLU."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from gears_kernels._triton import tl, triton
from gears_kernels.kernel import Kernel, Probe, ceil_div
from gears_kernels.rehearsal import Launchable


def reference(
    x: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    gain: Tensor | None,
    out: Tensor,
    keep: bool,
) -> Tensor:
    """Write the activation of `x + bias + residual` to `out` and return it. If `keep`, the sum replaces `x`.

    Tensors are [..., width, channels] and contiguous, except that `out` may have a margin beside each line of pixels.
    `gain` scales the sum's unit vector. Without it, `out` gets the plain sum.
    """
    total = x.float() + bias
    if residual is not None:
        total += residual
    if keep:
        x.copy_(total)
    if gain is None:
        return out.copy_(total)
    return out.copy_(activation(total, gain))


def activation(total: Tensor, gain: Tensor) -> Tensor:
    """It overwrites `total`."""
    normed = F.normalize(total, dim=-1, out=total).mul_(gain)
    return F.silu(normed, inplace=True)


@Launchable
def _norm_silu(
    x: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    width: int,
    out_stride: int,
    has_residual: tl.int1,
    keeps_sum: tl.int1,
    has_gain: tl.int1,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """A program takes PIXELS pixels of one line.

    The three choices are made at run time. As constants they would triple the variants that a
    decoder compiles.
    """
    tiles_per_line = tl.cdiv(width, PIXELS)
    line = (tl.program_id(0) // tiles_per_line).to(tl.int64)
    pixel = tl.program_id(0) % tiles_per_line * PIXELS + tl.arange(0, PIXELS)[:, None]
    channel = tl.arange(0, BLOCK)[None, :]
    inside = (channel < CHANNELS) & (pixel < width)
    offset_in_line = pixel * CHANNELS + channel
    offset = line * width * CHANNELS + offset_in_line

    total = tl.load(x + offset, mask=inside, other=0.0).to(tl.float32)
    total += tl.load(bias + channel, mask=channel < CHANNELS, other=0.0)
    total += tl.load(residual + offset, inside & has_residual, other=0.0).to(tl.float32)
    tl.store(x + offset, total, inside & keeps_sum)
    if has_gain:
        total *= tl.rsqrt(tl.maximum(tl.sum(total * total, 1, keep_dims=True), 1e-24))
        total *= tl.load(gain + channel, mask=channel < CHANNELS, other=0.0)
        total *= tl.sigmoid(total)
    tl.store(out + line * out_stride + offset_in_line, total, mask=inside)


def fused(
    x: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    gain: Tensor | None,
    out: Tensor,
    keep: bool,
) -> Tensor:
    width, channels = x.shape[-2:]
    lines = out.view(-1, width, channels)
    if not all(tensor is None or tensor.is_contiguous() for tensor in (x, residual, lines[0])):
        raise ValueError("norm_silu works in place, on contiguous tensors")
    block = triton.next_power_of_2(channels)
    tile_pixels = max(1, 2048 // block)
    grid = (len(lines) * ceil_div(width, tile_pixels),)
    _norm_silu[grid](
        x=x,
        bias=bias,
        # None would compile another variant, so a tensor that is never read stands in for it.
        residual=x if residual is None else residual,
        gain=bias if gain is None else gain,
        out=out,
        width=width,
        out_stride=lines.stride(0),
        has_residual=residual is not None,
        keeps_sum=keep,
        has_gain=gain is not None,
        CHANNELS=channels,
        BLOCK=block,
        PIXELS=tile_pixels,
    )
    return out


def _example(probe: Probe) -> tuple[Any, ...]:
    channels = 96
    x, residual = probe.values(2, probe.rows, probe.tokens, channels)
    with_margins = probe.values(probe.rows, probe.tokens + 2, channels)
    bias = probe.floats(channels)
    gain = 10 * probe.floats(channels)
    keep = True
    return x, bias, residual, gain, with_margins[:, 1:-1], keep


KERNEL = Kernel(name="norm_silu", fused=fused, reference=reference, example=_example)
