"""8-bit self-attention from the QKV projection's output: one pass norms, rotates and quantises, and `csrc/` attends.

Two changes that leave the softmax as it is prepare INT8. Keys lose an estimate of their mean, which is often far larger
than what tells them apart. A Hadamard rotation then spreads any outlier channel of queries and keys over 32 channels.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_kernels import fp8, hopper_attention, nvrtc, qk_norm_rope
from gears_kernels._triton import tl, triton
from gears_kernels.attention import query_gain
from gears_kernels.hopper_attention import NATURAL_SCALE
from gears_kernels.kernel import Kernel, Probe, opaque
from gears_kernels.qk_norm_rope import rotate
from gears_kernels.rehearsal import Launchable

KEYS = hopper_attention.KEYS[8]
_RUN = KEYS // 4
"""Consecutive keys that share a scale."""
_SAMPLED_KEYS = 64
"""Evenly spaced keys whose mean stands for that of all. Any vector would be exact; a close one is accurate."""
_LONGEST = 506
"""Of a query or key in steps of INT8, before rounding. It keeps logits within 2^18, and is a typical query's length."""
_MIXED = 32
"""Channels per Hadamard transform."""

_Problem = nvrtc.structure(
    "qkv squares weight rope means out query_scales tile_scales", int="tokens heads", float="eps"
)


def _mixed(x: Tensor) -> Tensor:
    signs = x.new_ones(1, 1)
    while len(signs) < _MIXED:
        signs = torch.cat((torch.cat((signs, signs), 1), torch.cat((signs, -signs), 1)))
    return (x.unflatten(-1, (4, -1, 8)).transpose(-3, -2).flatten(-2) @ signs).flatten(-2) * _MIXED**-0.5


def reference(
    qkv: Tensor, squares: Tensor | None, weight: Tensor | None, rope: Tensor | None, eps: float, in_fp8: bool
) -> tuple[Tensor, Tensor]:
    """The kernels' arithmetic, step by step. Returns the output and, if it is to be `in_fp8`, its scales.

    Arguments are those of `qk_norm_rope`, and per token the sums of squares of its query, key and value. Without them
    queries and keys are taken as they are. The softmax scale is `NATURAL_SCALE`.
    """
    tokens = qkv.shape[1]
    qk = (
        qkv[:, :, :2].float()
        if weight is None or rope is None
        else qk_norm_rope.reference(qkv.float(), weight, rope, eps)
    )
    (q, k), v = qk.permute(2, 0, 3, 1, 4), qkv[:, :, 2].transpose(1, 2).float()
    sampled = torch.arange(_SAMPLED_KEYS, device=qkv.device) * tokens // _SAMPLED_KEYS
    q, k = _mixed(q), _mixed(k - k[:, :, sampled].mean(2, keepdim=True))
    k = F.pad(k, (0, 0, 0, -tokens % KEYS), "replicate").unflatten(2, (-1, _RUN))
    v = F.pad(v, (0, 0, 0, -tokens % KEYS)).unflatten(2, (-1, KEYS))

    def step(x: Tensor) -> Tensor:
        return torch.maximum(x.abs().amax(-1) / 127, x.norm(dim=-1) / _LONGEST).clamp(min=1e-14)[..., None]

    q_step, k_step = step(q), step(k).amax(-2, keepdim=True).expand_as(k[..., :1]).flatten(2, 3)
    whole = (q / q_step).round() @ (k.flatten(2, 3) / k_step).round().mT
    logits = ((whole / 256).floor() + 0.5) * (256 * q_step) * k_step.mT
    logits[..., tokens:] = -math.inf
    logits = logits.unflatten(-1, (-1, KEYS))
    peaks = logits.amax(-1, keepdim=True)
    codes = (8 * (logits - peaks) + 126).round().clamp(min=0).to(torch.uint8)
    weights = (codes.view(fp8.E4M3).float() * (peaks - peaks.amax(-2, keepdim=True)).exp2()).flatten(-2)

    v_scales = v.abs().amax((-2, -1), keepdim=True).clamp(min=1e-12) / 448
    v = ((v / v_scales).to(fp8.E4M3).float() * v_scales).flatten(2, 3)
    out = (weights @ v / weights.sum(-1, keepdim=True)).transpose(1, 2).flatten(2).contiguous()
    return fp8.within(out, v_scales.flatten(1).amax(1, keepdim=True)) if in_fp8 else fp8.unscaled(out.to(qkv.dtype))


@Launchable
def _key_means(
    qkv: tl.tensor,
    squares: tl.tensor,
    weight: tl.tensor,
    rope: tl.tensor,
    means: tl.tensor,
    row_scales: tl.tensor,
    tokens: int,
    eps: float,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    head, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    token, channel = (tl.arange(0, SAMPLES) * tokens // SAMPLES)[:, None], tl.arange(0, HEAD_DIM)
    part = (row * tokens + token) * 3 + 1
    x = tl.load(qkv + (part * HEADS + head) * HEAD_DIM + channel[None, :]).to(tl.float32)
    if weight is not None:
        x *= tl.rsqrt(tl.load(squares + part) / (HEADS * HEAD_DIM) + eps)
        x *= tl.load(weight + (HEADS + head) * HEAD_DIM + channel)[None, :]
        x = rotate(x, tl.load(rope + token * HEAD_DIM + channel[None, :]))
    tl.store(means + (row * HEADS + head) * HEAD_DIM + channel, tl.sum(x, 0) / SAMPLES)
    if head == 0:
        tl.store(row_scales + row, 0.0)  # For `_quantise_values` to raise.


@Launchable
def _quantise_values(
    qkv: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    tokens: int,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    head, tile, row = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    place, channel = tl.arange(0, TILE)[:, None], tl.arange(0, HEAD_DIM)[None, :]
    # Of every 16 places in the second product, each lane of a quad supplies the weights of its next 4 keys.
    token = tile * TILE + place // 4 % 4 * (TILE // 4) + place // 16 * 4 + place % 4
    x = tl.load(qkv + (((row * tokens + token) * 3 + 2) * HEADS + head) * HEAD_DIM + channel, token < tokens, 0.0)
    x = x.to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x)), 1e-12) / 448
    tl.atomic_max(row_scales + row, scale, sem="relaxed")
    # Each lane of a quad gets 2 of every 8 output columns. In this order they are runs of 16 channels.
    column = channel // 64 * 64 + channel % 16 // 2 * 8 + channel % 64 // 16 * 2 + channel % 2
    head, tiles = row * HEADS + head, tl.num_programs(1)
    tl.store(scales + ((head * (tiles + 1) + 1 + tile) * 4 + tl.arange(0, 4)) * 2 + 1, scale)
    tl.store(
        out + ((head * tiles + tile) * TILE + place // 128 * 128) * HEAD_DIM + column * 128 + place % 128,
        (x * (1 / scale)).to(out.dtype.element_ty),
    )


def quantise(
    qkv: Tensor, squares: Tensor | None, weight: Tensor | None, rope: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    """Queries, keys and values as the attention kernel reads them, then the scales of queries, tiles and rows."""
    hopper_attention.require_support(qkv)
    rows, tokens, _, heads, head_dim = qkv.shape
    tiles, source = (
        triton.cdiv(tokens, KEYS),
        [x if x is None else x.contiguous() for x in (qkv, squares, weight, rope)],
    )
    q, k = qk = qkv.new_empty(2, rows, heads, tiles * KEYS, head_dim, dtype=torch.int8)
    v = qkv.new_empty(rows, heads, tiles * KEYS // 128, head_dim, 128, dtype=torch.float8_e4m3fn)
    means, query_scales, tile_scales = (
        qkv.new_empty(rows, heads, length, dtype=torch.float32) for length in (head_dim, tokens, 8 * (tiles + 1))
    )
    row_scales = means.new_empty(rows)
    _key_means[heads, rows](*source, means, row_scales, tokens, eps, heads, head_dim, _SAMPLED_KEYS, num_warps=8)
    problem = _Problem(*nvrtc.addresses(*source, means, qk, query_scales, tile_scales), tokens, heads, eps)
    defines = {"FP16": qkv.dtype == torch.float16, "HEAD_DIM": head_dim, "RUN": _RUN, "LONGEST": _LONGEST}
    nvrtc.launch("quantise_attention", defines, (tiles * KEYS // _RUN, 2, rows), _RUN * head_dim // _MIXED, 0, problem)
    _quantise_values[heads, tiles, rows](
        source[0], v, tile_scales, row_scales, tokens, heads, head_dim, KEYS, num_warps=KEYS // 32
    )
    return q[:, :, :tokens].transpose(1, 2), k.transpose(1, 2), v, query_scales, tile_scales, row_scales


def fused(
    qkv: Tensor, squares: Tensor | None, weight: Tensor | None, rope: Tensor | None, eps: float, in_fp8: bool
) -> tuple[Tensor, Tensor]:
    q, k, v, *scales = quantise(qkv, squares, weight, rope, eps)
    out, sizes = hopper_attention.run(q, k, v, NATURAL_SCALE, fp8.E4M3 if in_fp8 else qkv.dtype, scales)
    return out.flatten(2), sizes


def _example(probe: Probe) -> tuple[Any, ...]:
    qkv, weight, _, eps = qk_norm_rope.KERNEL.example(probe)
    angle = probe.floats(probe.tokens, probe.head_dim // 2)
    rope = torch.stack((angle.cos(), angle.sin()), -1).flatten(1)
    weight = 1 + 0.2 * weight
    weight[0] *= query_gain(probe.head_dim)
    return qkv, qkv.float().square().sum((-2, -1)), weight, rope, eps, probe.fp8


def _outputs(qkv: Tensor, *more: Any) -> tuple[Tensor, Tensor]:
    return fp8.empty_output(qkv[:, :, 2].flatten(2), in_fp8=more[-1])


KERNEL = Kernel("attention_8bit", opaque("attention_8bit", fused, _outputs), reference, _example, 0.03)
