"""What lies between two convolutions of CogVideoX's VAE: bias, residual add, GroupNorm, modulation and SiLU."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_kernels._triton import tl, triton
from gears_kernels.kernel import Kernel, Probe
from gears_kernels.rehearsal import Launchable

_EPS = 1e-6


def _stretch(frames: int, latent_frames: int) -> tuple[int, int]:
    """Frame t lies over latent frame (t + lead) // ratio. Of an odd number, the first was never doubled."""
    odd = latent_frames % 2
    ratio = (frames - odd) // (latent_frames - odd) if latent_frames > 1 else 1
    return ratio, (ratio - 1) * odd


def reference(x: Tensor, bias: Tensor, residual: Tensor | None, groups: int, modulation: Tensor, out: Tensor) -> Tensor:
    """Add `bias` and `residual` to `x` in place. Write the activation of the sum to `out`, and return that.

    Tensors are [frames, height, width, channels], as for `norm_silu`. The statistics span all frames. `modulation` is
    the fp32 scale and shift of each pixel of the latent, [frames, height, width, 2, channels].
    """
    total = x.float() + bias
    x.copy_(total if residual is None else total + residual)
    normed = F.group_norm(x.float().movedim(-1, 0)[None], groups, eps=_EPS)[0].movedim(0, -1)
    (ratio, lead), zoom = _stretch(len(x), len(modulation)), x.shape[1] // modulation.shape[1]
    for t, frame in enumerate(normed):
        scale, shift = modulation[(t + lead) // ratio, :, None, :, None].unbind(-2)
        patches = frame.unflatten(1, (-1, zoom)).unflatten(0, (-1, zoom))
        out[t] = F.silu(torch.addcmul(shift, patches, scale)).reshape(frame.shape)
    return out


@Launchable
def _add_and_measure(
    x: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    sums: tl.tensor,
    width: int,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    line, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    offset = tl.load(bias + channel, channel < CHANNELS, 0.0)[None, :]
    plain, squares = tl.zeros((PIXELS, BLOCK), tl.float32), tl.zeros((PIXELS, BLOCK), tl.float32)
    for start in range(0, width, PIXELS):
        pixel = start + tl.arange(0, PIXELS)[:, None]
        at, held = (line * width + pixel) * CHANNELS + channel[None, :], (pixel < width) & (channel < CHANNELS)[None, :]
        value = tl.load(x + at, held, 0.0).to(tl.float32) + offset
        if residual is not None:
            value += tl.load(residual + at, held, 0.0).to(tl.float32)
        tl.store(x + at, value, held)
        value = tl.where(held, value, 0.0)
        plain, squares = plain + value, squares + value * value
    sums += line * 2 * CHANNELS + channel
    tl.store(sums, tl.sum(plain, 0), channel < CHANNELS)
    tl.store(sums + CHANNELS, tl.sum(squares, 0), channel < CHANNELS)


@Launchable
def _modulate(
    x: tl.tensor,
    modulation: tl.tensor,
    out: tl.tensor,
    ratio: int,
    lead: int,
    out_stride: int,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    ZOOM: tl.constexpr,
    CELLS: tl.constexpr,
    columns: int,
) -> None:
    """A program takes CELLS pixels of the latent, side by side, and all that lies over them in one frame."""
    row, frame, rows = tl.program_id(1), tl.program_id(2).to(tl.int64), tl.num_programs(1)
    cell, channel = tl.program_id(0) * CELLS + tl.arange(0, CELLS)[:, None, None], tl.arange(0, BLOCK)[None, None, :]
    held = (cell < columns) & (channel < CHANNELS)
    modulation += (((frame + lead) // ratio * rows + row) * columns + cell) * 2 * CHANNELS + channel
    scale, shift = tl.load(modulation, held, 0.0), tl.load(modulation + CHANNELS, held, 0.0)
    within = (cell * ZOOM + tl.arange(0, ZOOM)[None, :, None]) * CHANNELS + channel
    for below in tl.static_range(ZOOM):
        line = (frame * rows + row) * ZOOM + below
        value = tl.load(x + line * columns * ZOOM * CHANNELS + within, held, 0.0).to(tl.float32) * scale + shift
        tl.store(out + line * out_stride + within, value * tl.sigmoid(value), held)


def fused(x: Tensor, bias: Tensor, residual: Tensor | None, groups: int, modulation: Tensor, out: Tensor) -> Tensor:
    (frames, height, width, channels), (_, rows, columns, *_) = x.shape, modulation.shape
    lines = out.view(-1, width, channels)
    if not all(tensor is None or tensor.is_contiguous() for tensor in (x, residual, lines[0])):
        raise ValueError("group_norm_silu works in place, on contiguous tensors")
    block, zoom = triton.next_power_of_2(channels), height // rows
    sums = x.new_empty(len(lines), 2, groups, channels // groups, dtype=torch.float32)
    _add_and_measure[(len(lines),)](x, bias, residual, sums, width, channels, block, max(1, 4096 // block), num_warps=8)
    mean, square = sums.sum(0).double().sum(-1, keepdim=True) / (x.numel() // groups)
    gain = ((square - mean**2).clamp(min=0) + _EPS).rsqrt()

    # The norm moves into the modulation, which is as small as the latent.
    folded = modulation.unflatten(-1, (groups, -1)).clone(memory_format=torch.contiguous_format)
    scale, shift = folded.unbind(-3)
    shift.addcmul_(scale.mul_(gain.float()), mean.float(), value=-1)
    cells = max(1, 2048 // (block * zoom))
    _modulate[triton.cdiv(columns, cells), rows, frames](
        x, folded, out, *_stretch(frames, len(modulation)), lines.stride(0), channels, block, zoom, cells, columns
    )
    return out


def _example(probe: Probe) -> tuple[Any, ...]:
    columns = min(probe.tokens, 45)
    x, residual = probe.values(2, 5, 8, 4 * columns, 96)
    out = probe.values(5, 8, 4 * columns + 2, 96)[:, :, 1:-1]
    return x, 2 * probe.floats(96), residual, 8, probe.floats(3, 2, columns, 2, 96), out


KERNEL = Kernel("group_norm_silu", fused, reference, _example)
