"""8-bit self-attention from the QKV projection's output: one pass norms, rotates and quantises, and `csrc/` attends.

Two changes that leave the softmax as it is prepare INT8. Keys lose an estimate of their mean, which is often far larger
than what tells them apart. A Hadamard rotation then spreads any outlier channel of queries and keys over all channels.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_kernels import hopper_attention, qk_norm_rope
from gears_kernels._triton import tl, triton
from gears_kernels.hopper_attention import KEYS
from gears_kernels.kernel import Kernel, Probe, opaque
from gears_kernels.qk_norm_rope import rotate

_SAMPLED_KEYS = 64
"""Evenly spaced keys whose mean stands for that of all. Any vector would be exact; a close one is accurate."""


@functools.cache
def hadamard(size: int, device: torch.device) -> Tensor:
    signs = torch.ones(1, 1)
    while len(signs) < size:
        signs = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), signs)
    return signs.to(device, torch.bfloat16)


def reference(qkv: Tensor, weight: Tensor | None, rope: Tensor | None, eps: float) -> Tensor:
    """The kernel's arithmetic, step by step. Arguments are those of `qk_norm_rope`; without `weight` it is left out."""
    tokens, head_dim = qkv.shape[1], qkv.shape[-1]
    qk = (
        qkv[:, :, :2].float()
        if weight is None or rope is None
        else qk_norm_rope.reference(qkv.float(), weight, rope, eps)
    )
    (q, k), v = qk.permute(2, 0, 3, 1, 4), qkv[:, :, 2].transpose(1, 2).float()
    k = k - k[:, :, torch.arange(_SAMPLED_KEYS) * tokens // _SAMPLED_KEYS].mean(2, keepdim=True)
    q, k = (x.bfloat16().float() @ hadamard(head_dim, qkv.device).float() for x in (q, k))
    k, v = (F.pad(x, (0, 0, 0, -tokens % KEYS)).unflatten(2, (-1, KEYS)) for x in (k, v))

    def scale(x: Tensor, dims: tuple[int, ...], top: float) -> Tensor:
        return x.abs().amax(dims, keepdim=True).clamp(min=1e-12) / top

    q, k = ((x / s).round() * s for x, s in ((q, scale(q, (-1,), 127)), (k, scale(k, (-2, -1), 127))))
    v = (v / scale(v, (-2, -1), 448)).to(torch.float8_e4m3fn).float() * scale(v, (-2, -1), 448)

    logits = q @ k.flatten(2, 3).mT * (math.log2(math.e) * head_dim**-1.5)
    logits[..., tokens:] = -math.inf
    logits = logits.unflatten(-1, (-1, KEYS))
    peaks = logits.amax(-1, keepdim=True)
    codes = (8 * (logits - peaks) + 126).round().clamp(min=0).to(torch.uint8)
    weights = (codes.view(torch.float8_e4m3fn).float() * (peaks - peaks.amax(-2, keepdim=True)).exp2()).flatten(-2)
    return (weights @ v.flatten(2, 3) / weights.sum(-1, keepdim=True)).transpose(1, 2).contiguous().to(qkv.dtype)


@triton.jit
def _load_head(
    qkv: tl.tensor,
    lengths: tl.tensor,
    weight: tl.tensor,
    rope: tl.tensor,
    row: tl.tensor,
    token: tl.tensor,
    part: tl.tensor,
    head: tl.tensor,
    tokens: int,
    eps: float,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Some tokens' queries (part 0) or keys (1) of one head, normed and rotated."""
    channel = tl.arange(0, HEAD_DIM)[None, :]
    present = tl.minimum(token, tokens - 1)
    token = present[:, None]
    x = tl.load(qkv + (((row * tokens + token) * 3 + part) * HEADS + head) * HEAD_DIM + channel).to(tl.float32)
    if weight is not None:
        length = tl.load(lengths + (row * tokens + present) * 2 + part)[:, None]
        x *= tl.rsqrt(length * length / (HEADS * HEAD_DIM) + eps)
        x *= tl.load(weight + (part * HEADS + head) * HEAD_DIM + tl.arange(0, HEAD_DIM))[None, :].to(tl.float32)
        x = rotate(x, tl.load(rope + token * HEAD_DIM + channel))
    return x


@triton.jit
def _key_means(
    qkv: tl.tensor,
    lengths: tl.tensor,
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
    token = tl.arange(0, SAMPLES) * tokens // SAMPLES
    keys = _load_head(qkv, lengths, weight, rope, row, token, 1, head, tokens, eps, HEADS, HEAD_DIM)
    tl.store(means + (row * HEADS + head) * HEAD_DIM + tl.arange(0, HEAD_DIM), tl.sum(keys, 0) / SAMPLES)


@triton.jit
def _quantise_keys_or_queries(
    qkv: tl.tensor,
    lengths: tl.tensor,
    weight: tl.tensor,
    rope: tl.tensor,
    means: tl.tensor,
    signs: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    tokens: int,
    eps: float,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
    IS_KEY: tl.constexpr,
) -> None:
    head, tile, row = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    token, channel = tile * TILE + tl.arange(0, TILE), tl.arange(0, HEAD_DIM)
    x = _load_head(qkv, lengths, weight, rope, row, token, IS_KEY, head, tokens, eps, HEADS, HEAD_DIM)
    head = row * HEADS + head
    if IS_KEY:
        x -= tl.load(means + head * HEAD_DIM + channel)[None, :]
    x = tl.dot(x.to(tl.bfloat16), tl.load(signs + channel[:, None] * HEAD_DIM + channel[None, :]))
    if IS_KEY:
        scale = tl.maximum(tl.max(tl.abs(x)), 1e-12) / 127
        tl.store(scales + (head * (tl.num_programs(1) + 1) + tile) * 2, scale)
    else:
        scale = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-12) / 127
        tl.store(scales + head * tokens + token[:, None], scale / HEAD_DIM, token[:, None] < tokens)
    # Adding 1.5 * 2^23 leaves the nearest whole number in the low bits.
    whole = (x * (1 / scale) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    tl.store(out + (head * tokens + token[:, None]) * HEAD_DIM + channel[None, :], whole, token[:, None] < tokens)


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
    place, channel = tl.arange(0, TILE), tl.arange(0, HEAD_DIM)
    # An attention thread holds the weights of keys 2t, 2t+1, 2t+8 and 2t+9, and supplies places 4t to 4t+3.
    token = tile * TILE + (place & ~14 | (place & 12) >> 1 | (place & 2) << 2)[:, None]
    at = (((row * tokens + token) * 3 + 2) * HEADS + head) * HEAD_DIM + channel[None, :]
    x = tl.load(qkv + at, token < tokens, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x)), 1e-12) / 448
    head, tiles = row * HEADS + head, tl.num_programs(1)
    tl.store(scales + (head * (tiles + 1) + tile) * 2 + 1, scale)
    at = ((head * HEAD_DIM + channel[None, :]) * tiles + tile) * TILE + place[:, None]
    tl.store(out + at, (x * (1 / scale)).to(out.dtype.element_ty))


def quantise(qkv: Tensor, weight: Tensor | None, rope: Tensor | None, eps: float) -> tuple[Tensor, ...]:
    """Queries, keys and values as the attention kernel reads them, then the scales of queries and of tiles."""
    qkv = qkv.contiguous()
    rows, tokens, _, heads, head_dim = qkv.shape
    tiles, signs = triton.cdiv(tokens, KEYS), hadamard(head_dim, qkv.device)
    lengths = None if weight is None else torch.linalg.vector_norm(qkv[:, :, :2].flatten(3), dim=3, dtype=torch.float32)
    source = qkv, lengths, weight, rope

    q, k = qkv.new_empty(2, rows, heads, tokens, head_dim, dtype=torch.int8)
    v = qkv.new_empty(rows, heads, head_dim, tiles * KEYS, dtype=torch.float8_e4m3fn)
    means, query_scales, tile_scales = (
        qkv.new_empty(rows, heads, length, dtype=torch.float32) for length in (head_dim, tokens, 2 * (tiles + 1))
    )
    _key_means[heads, rows](*source, means, tokens, eps, heads, head_dim, _SAMPLED_KEYS)
    for is_key, out, scales, tile in ((1, k, tile_scales, KEYS), (0, q, query_scales, 64)):
        _quantise_keys_or_queries[heads, triton.cdiv(tokens, tile), rows](
            *source, means, signs, out, scales, tokens, eps, heads, head_dim, tile, is_key, num_warps=tile // 16
        )
    _quantise_values[heads, tiles, rows](qkv, v, tile_scales, tokens, heads, head_dim, KEYS)
    return q.transpose(1, 2), k.transpose(1, 2), v, query_scales, tile_scales


def fused(qkv: Tensor, weight: Tensor | None, rope: Tensor | None, eps: float) -> Tensor:
    hopper_attention.require_support(qkv)
    q, k, v, query_scales, tile_scales = quantise(qkv, weight, rope, eps)
    return hopper_attention.run(q, k, v, qkv.dtype, (query_scales, tile_scales))


def _example(probe: Probe) -> tuple[Any, ...]:
    qkv, weight, _, eps = qk_norm_rope.KERNEL.example(probe)
    angle = probe.floats(probe.tokens, probe.head_dim // 2)
    return qkv, 1 + 0.2 * weight.float(), torch.stack((angle.cos(), angle.sin()), -1).flatten(1), eps


def _shaped_as_values(qkv: Tensor, *_: Any) -> Tensor:
    return qkv.new_empty(qkv[:, :, 2].shape)


KERNEL = Kernel("attention_8bit", opaque("attention_8bit", fused, _shaped_as_values), reference, _example, 0.03)
