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

from gears_kernels import hopper_attention, nvrtc, qk_norm_rope
from gears_kernels._triton import tl, triton
from gears_kernels.attention import query_gain
from gears_kernels.hopper_attention import NATURAL_SCALE
from gears_kernels.kernel import Kernel, Probe, opaque
from gears_kernels.qk_norm_rope import rotate

KEYS = hopper_attention.KEYS[8]
_RUN = KEYS // 4
"""Consecutive keys that share a scale."""
_SAMPLED_KEYS = 64
"""Evenly spaced keys whose mean stands for that of all. Any vector would be exact; a close one is accurate."""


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


def reference(qkv: Tensor, squares: Tensor | None, weight: Tensor | None, rope: Tensor | None, eps: float) -> Tensor:
    """The kernels' arithmetic, step by step.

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
    k, v = (F.pad(x, (0, 0, 0, -tokens % KEYS)).unflatten(2, (-1, run)) for x, run in ((k, _RUN), (v, KEYS)))

    def scale(x: Tensor, dims: tuple[int, ...], top: float) -> Tensor:
        return x.abs().amax(dims, keepdim=True).clamp(min=1e-12) / top

    q, k = ((x / s).round() * s for x, s in ((q, scale(q, (-1,), 127)), (k, scale(k, (-2, -1), 127))))
    v = (v / scale(v, (-2, -1), 448)).to(torch.float8_e4m3fn).float() * scale(v, (-2, -1), 448)

    logits = q @ k.flatten(2, 3).mT
    logits[..., tokens:] = -math.inf
    logits = logits.unflatten(-1, (-1, KEYS))
    peaks = logits.amax(-1, keepdim=True)
    codes = (8 * (logits - peaks) + 126).round().clamp(min=0).to(torch.uint8)
    weights = (codes.view(torch.float8_e4m3fn).float() * (peaks - peaks.amax(-2, keepdim=True)).exp2()).flatten(-2)
    return (weights @ v.flatten(2, 3) / weights.sum(-1, keepdim=True)).transpose(1, 2).contiguous().to(qkv.dtype)


@triton.jit
def _key_means(
    qkv: tl.tensor,
    squares: tl.tensor,
    weight: tl.tensor,
    rope: tl.tensor,
    means: tl.tensor,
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


@triton.jit
def _quantise_values(
    qkv: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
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
    head, tiles = row * HEADS + head, tl.num_programs(1)
    tl.store(scales + ((head * (tiles + 1) + 1 + tile) * 4 + tl.arange(0, 4)) * 2 + 1, scale)
    tl.store(
        out + ((head * tiles + tile) * TILE + place // 128 * 128) * HEAD_DIM + channel * 128 + place % 128,
        (x * (1 / scale)).to(out.dtype.element_ty),
    )


def quantise(
    qkv: Tensor, squares: Tensor | None, weight: Tensor | None, rope: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    """Queries, keys and values as the attention kernel reads them, then the scales of queries and of tiles."""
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
    _key_means[heads, rows](*source, means, tokens, eps, heads, head_dim, _SAMPLED_KEYS, num_warps=8)
    problem = _Problem(*nvrtc.addresses(*source, means, qk, query_scales, tile_scales), tokens, heads, eps)
    defines = {"FP16": qkv.dtype == torch.float16, "HEAD_DIM": head_dim, "RUN": _RUN}
    function = nvrtc.load("quantise_attention.cu", "quantise_attention", 0, qkv.device.index, **defines)
    nvrtc.launch(function, (tiles * KEYS // _RUN, 2, rows), _RUN * head_dim // _MIXED, 0, problem)
    _quantise_values[heads, tiles, rows](source[0], v, tile_scales, tokens, heads, head_dim, KEYS, num_warps=KEYS // 32)
    return q[:, :, :tokens].transpose(1, 2), k.transpose(1, 2), v, query_scales, tile_scales


def fused(qkv: Tensor, squares: Tensor | None, weight: Tensor | None, rope: Tensor | None, eps: float) -> Tensor:
    q, k, v, query_scales, tile_scales = quantise(qkv, squares, weight, rope, eps)
    return hopper_attention.run(q, k, v, NATURAL_SCALE, qkv.dtype, (query_scales, tile_scales))


def _example(probe: Probe) -> tuple[Any, ...]:
    qkv, weight, _, eps = qk_norm_rope.KERNEL.example(probe)
    angle = probe.floats(probe.tokens, probe.head_dim // 2)
    rope = torch.stack((angle.cos(), angle.sin()), -1).flatten(1)
    weight = 1 + 0.2 * weight.float()
    weight[0] *= query_gain(probe.head_dim)
    return qkv, qkv.float().square().sum((-2, -1)), weight, rope, eps


def _shaped_as_values(qkv: Tensor, *_: Any) -> Tensor:
    return qkv.new_empty(qkv[:, :, 2].shape)


KERNEL = Kernel("attention_8bit", opaque("attention_8bit", fused, _shaped_as_values), reference, _example, 0.03)
