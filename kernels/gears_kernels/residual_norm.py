"""Gate, residual add, LayerNorm, modulation and, for an FP8 layer, quantisation, in one pass over the tokens."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from gears_kernels import fp8
from gears_kernels._triton import tl, triton
from gears_kernels.fp8 import store_quantised
from gears_kernels.kernel import Kernel, Probe, ceil_div, contiguous_or_none, opaque
from gears_kernels.rehearsal import Launchable


def reference(
    x: Tensor,
    update: Tensor | None,
    gate: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    eps: float,
    quantise: bool,
) -> tuple[Tensor, Tensor]:
    """Add `gate * update` to `x` in place, and return its LayerNorm times `scale` plus `shift`.

    That comes with its token scales, and in FP8 if `quantise`.
    `x` and `update` are [rows, tokens, width]. The others are fp32, [rows, width] or [width].
    """
    total = x.float()  # In fp32 that is `x` itself, and the copies below do nothing.
    if update is not None and gate is not None:
        x.copy_(total.addcmul_(update.float(), gate.unsqueeze(-2)))
    elif update is not None:
        x.copy_(total.add_(update))
    normed = F.layer_norm(total, x.shape[-1:], eps=eps)
    normed.mul_(scale.unsqueeze(-2)).add_(shift.unsqueeze(-2))
    if quantise:
        return fp8.reference(normed)
    return fp8.unscaled(normed.to(x.dtype))


@Launchable
def _residual_norm(
    x: tl.tensor,
    update: tl.tensor,
    gate: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    token_scales: tl.tensor,
    tokens: int,
    gate_stride: int,
    scale_stride: int,
    shift_stride: int,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """A program takes TOKENS whole tokens of one row."""
    row = tl.program_id(1).to(tl.int64)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    channel = tl.arange(0, BLOCK)[None, :]
    in_width = channel < WIDTH
    inside = in_width & (token < tokens)
    offset = (row * tokens + token) * WIDTH + channel

    total = tl.load(x + offset, mask=inside, other=0.0).to(tl.float32)
    if update is not None:
        change = tl.load(update + offset, mask=inside, other=0.0).to(tl.float32)
        if gate is not None:
            change *= tl.load(gate + row * gate_stride + channel, mask=in_width, other=0.0)
        total += change
        tl.store(x + offset, total, mask=inside)

    mean = tl.sum(total, 1, keep_dims=True) / WIDTH
    centred = tl.where(in_width, total - mean, 0.0)
    variance = tl.sum(centred * centred, 1, keep_dims=True) / WIDTH
    normed = centred * tl.rsqrt(variance + eps)
    normed *= tl.load(scale + row * scale_stride + channel, mask=in_width, other=0.0)
    normed += tl.load(shift + row * shift_stride + channel, mask=in_width, other=0.0)
    if token_scales is None:
        tl.store(out + offset, normed, mask=inside)
    else:
        store_quantised(
            x=normed,
            values=out + offset,
            inside=inside,
            token_scales=token_scales + row * tokens + token,
            is_token=token < tokens,
            tokens=tl.num_programs(1) * tokens,
        )


def _empty_outputs(x: Tensor, quantise: bool) -> tuple[Tensor, Tensor]:
    if quantise:
        return fp8.empty_quantised(x)
    return fp8.unscaled(x.new_empty(x.shape))


def shapes(
    x: Tensor,
    update: Tensor | None,
    gate: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    eps: float,
    quantise: bool,
) -> tuple[Tensor, Tensor]:
    return _empty_outputs(x, quantise)


def _per_row(vector: Tensor, rows: int, width: int) -> Tensor:
    """`vector` as [rows, width], with adjacent channels.

    One that all rows share gets a stride of 0.
    """
    if vector.stride(-1) != 1:
        vector = vector.contiguous()
    return vector.expand(rows, width)


def fused(
    x: Tensor,
    update: Tensor | None,
    gate: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    eps: float,
    quantise: bool,
) -> tuple[Tensor, Tensor]:
    if not x.is_contiguous():
        raise ValueError("residual_norm works in place, on a contiguous tensor")
    rows, tokens, width = x.shape
    if gate is not None:
        gate = _per_row(gate, rows, width)
    scale = _per_row(scale, rows, width)
    shift = _per_row(shift, rows, width)
    out, token_scales = _empty_outputs(x, quantise)

    block = triton.next_power_of_2(width)
    # In FP8, two tokens at once take 57 us against 64 at Wan-1.3B's size. With an update they
    # would spill.
    tile_elements = 4096 if quantise and update is None else 512
    tile_tokens = max(1, tile_elements // block)
    grid = (ceil_div(tokens, tile_tokens), rows)
    _residual_norm[grid](
        x=x,
        update=contiguous_or_none(update),
        gate=gate,
        scale=scale,
        shift=shift,
        out=out,
        token_scales=token_scales if quantise else None,
        tokens=tokens,
        gate_stride=0 if gate is None else gate.stride(0),
        scale_stride=scale.stride(0),
        shift_stride=shift.stride(0),
        eps=eps,
        WIDTH=width,
        BLOCK=block,
        TOKENS=tile_tokens,
        # One warp needs no barriers for its four reductions: 65 us against 86 with four, at
        # Wan-1.3B's size.
        num_warps=max(1, block // 2048),
    )
    return out, token_scales


def _example(probe: Probe) -> tuple[Any, ...]:
    x, update = probe.values(2, probe.rows, probe.tokens, probe.width)
    gate, scale = probe.floats(probe.rows, 2, probe.width).unbind(1)
    off_centre = x + 3
    shift = probe.floats(probe.width)
    eps = 1e-6
    return off_centre, update, gate, scale, shift, eps, probe.fp8


KERNEL = Kernel(
    name="residual_norm",
    fused=opaque("residual_norm", fused, shapes=shapes, mutates="x"),
    reference=reference,
    example=_example,
)
