"""Gate, residual add, LayerNorm, modulation and, for an FP8 layer, quantisation, in one pass over the tokens."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_kernels import fp8
from gears_kernels._triton import tl, triton
from gears_kernels.fp8 import store_quantised
from gears_kernels.kernel import Kernel, Probe, opaque
from gears_kernels.rehearsal import Launchable


def reference(
    x: Tensor, update: Tensor | None, gate: Tensor | None, scale: Tensor, shift: Tensor, eps: float, quantise: bool
) -> tuple[Tensor, Tensor]:
    """Add `gate * update` to `x` in place. Return its LayerNorm times `scale` plus `shift`, and the sizes if quantised.

    `x` and `update` are [rows, tokens, width]. The others are fp32, [rows, width] or [width].
    """
    total = x.float()
    if update is not None:
        total = total + update if gate is None else torch.addcmul(total, update.float(), gate.unsqueeze(-2))
        x.copy_(total)
    normed = torch.addcmul(shift.unsqueeze(-2), F.layer_norm(total, x.shape[-1:], eps=eps), scale.unsqueeze(-2))
    return fp8.reference(normed) if quantise else fp8.unscaled(normed.to(x.dtype))


@Launchable
def _residual_norm(
    x: tl.tensor,
    update: tl.tensor,
    gate: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    sizes: tl.tensor,
    tokens: int,
    gate_stride: int,
    scale_stride: int,
    shift_stride: int,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    channel = tl.arange(0, BLOCK)[None, :]
    in_width = channel < WIDTH
    inside = in_width & (token < tokens)
    at = (row * tokens + token) * WIDTH + channel

    total = tl.load(x + at, inside, 0.0).to(tl.float32)
    if update is not None:
        change = tl.load(update + at, inside, 0.0).to(tl.float32)
        if gate is not None:
            change *= tl.load(gate + row * gate_stride + channel, in_width, 0.0)
        total += change
        tl.store(x + at, total, inside)

    centred = tl.where(in_width, total - tl.sum(total, 1, keep_dims=True) / WIDTH, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / WIDTH + eps)
    normed *= tl.load(scale + row * scale_stride + channel, in_width, 0.0)
    normed += tl.load(shift + row * shift_stride + channel, in_width, 0.0)
    if sizes is None:
        tl.store(out + at, normed, inside)
    else:
        store_quantised(
            normed, out + at, inside, sizes + row * tokens + token, token < tokens, tl.num_programs(1) * tokens
        )


def _outputs(x: Tensor, *more: Any) -> tuple[Tensor, Tensor]:
    return fp8.empty_quantised(x) if more[-1] else fp8.unscaled(x.new_empty(x.shape))


def fused(
    x: Tensor, update: Tensor | None, gate: Tensor | None, scale: Tensor, shift: Tensor, eps: float, quantise: bool
) -> tuple[Tensor, Tensor]:
    if not x.is_contiguous():
        raise ValueError("residual_norm works in place, on a contiguous tensor")
    rows, tokens, width = x.shape
    vectors = [
        v if v is None else (v if v.stride(-1) == 1 else v.contiguous()).expand(rows, width)
        for v in (gate, scale, shift)
    ]
    out, sizes = _outputs(x, quantise)
    block = triton.next_power_of_2(width)
    # In FP8, two tokens at once take 57 us against 64 at Wan-1.3B's size. With an update they would spill.
    tile = max(1, (4096 if quantise and update is None else 512) // block)
    _residual_norm[triton.cdiv(tokens, tile), rows](
        *(x, update if update is None else update.contiguous(), *vectors, out, sizes if quantise else None, tokens),
        *(*(0 if vector is None else vector.stride(0) for vector in vectors), eps, width, block, tile),
        # One warp needs no barriers for its four reductions: 65 us against 86 with four, at Wan-1.3B's size.
        num_warps=max(1, block // 2048),
    )
    return out, sizes


def _example(probe: Probe) -> tuple[Any, ...]:
    x, update = probe.values(2, probe.rows, probe.tokens, probe.width)
    gate, scale = probe.floats(probe.rows, 2, probe.width).unbind(1)
    return x + 3, update, gate, scale, probe.floats(probe.width), 1e-6, probe.fp8


KERNEL = Kernel("residual_norm", opaque("residual_norm", fused, _outputs, mutates="x"), reference, _example)
