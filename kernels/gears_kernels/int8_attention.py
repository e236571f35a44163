"""Self-attention with INT8 queries and keys, for GPUs from Ampere on. It follows SageAttention (arXiv 2410.02367).

Keys lose an estimate of their mean, and queries and keys get the rotation of `int8`. Neither alters
the softmax. Each query has a scale, and so has each tile of keys.

Weights and values are fp16, and so are the sums of one tile's product, which GeForce cards add twice
as fast as in fp32. Each tile of values is scaled so that those sums cannot overflow.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_kernels import attention, int8
from gears_kernels._triton import tl, triton
from gears_kernels.hopper_attention import NATURAL_SCALE
from gears_kernels.int8 import rotate_tile, to_int8
from gears_kernels.kernel import Kernel, Probe, ceil_div, opaque
from gears_kernels.rehearsal import Launchable

# With 3 stages and a head size of 128 these take 64 KiB of shared memory. A block gets 99 on sm_86,
# sm_89 and sm_120.
_QUERIES = 128
_KEYS = 64
_HEAD_SIZES = (32, 64, 128)
_VALUE_PEAK = 512
"""Of a scaled tile. Its 64 values, with weights of at most 1, sum to half of fp16's range at most."""
_SAMPLED_KEYS = 64
"""At least this many evenly spaced keys stand for all in their mean."""


def _key_means(k: Tensor) -> Tensor:
    """[rows, heads, head_dim]. Any vector would be exact; a close one is accurate."""
    spacing = max(1, k.shape[1] // _SAMPLED_KEYS)
    return k[:, ::spacing].mean(1, dtype=torch.float32)


def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention at `NATURAL_SCALE` with the kernel's INT8 logits. Its fp16 rounding is far finer, and left out.

    The inputs and the output are [rows, tokens, heads, head_dim].
    """
    tokens = q.shape[1]
    centred = k - _key_means(k)[:, None]
    queries = int8.rotated(q).transpose(1, 2)
    keys = int8.rotated(centred).transpose(1, 2)
    # Zeros fill the last tile, since they change no scale.
    key_tiles = F.pad(keys, (0, 0, 0, -tokens % _KEYS)).unflatten(2, (-1, _KEYS))

    queries = _rounded(queries, int8.scale_of(queries))
    key_tiles = _rounded(key_tiles, int8.scale_of(key_tiles, dims=(-2, -1)))
    keys = key_tiles.flatten(2, 3)[:, :, :tokens]
    out = attention.reference(queries.transpose(1, 2), keys.transpose(1, 2), v.float(), NATURAL_SCALE)
    return out.to(v.dtype)


def _rounded(x: Tensor, scale: Tensor) -> Tensor:
    return (x / scale).round() * scale


@triton.jit
def _load_tile(
    source: tl.tensor, strides: tl.tuple, token: tl.tensor, tokens: int, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """Those tokens of the program's head and row, in fp32. Past the end they are zeros."""
    source += tl.program_id(2).to(tl.int64) * strides[0] + tl.program_id(1).to(tl.int64) * strides[2]
    source += token.to(tl.int64) * strides[1] + tl.arange(0, HEAD_DIM)[None, :]
    return tl.load(source, mask=token < tokens, other=0.0).to(tl.float32)


@Launchable
def _quantise_for_attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    key_means: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_scales: tl.tensor,
    tile_scales: tl.tensor,
    tokens: int,
    HEAD_DIM: tl.constexpr,
    STAGES: tl.constexpr,
    KEYS: tl.constexpr,
    VALUE_PEAK: tl.constexpr,
) -> None:
    """A program takes one tile of one head and row. It stores the whole tile, also past the end."""
    row_and_head = tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    tile = row_and_head * tl.num_programs(0) + tl.program_id(0)
    in_tile = tl.arange(0, KEYS)[:, None]
    token = tl.program_id(0) * KEYS + in_tile
    channel = tl.arange(0, HEAD_DIM)[None, :]
    place = (tile * KEYS + in_tile) * HEAD_DIM + channel

    query = rotate_tile(_load_tile(q, q_strides, token, tokens, HEAD_DIM), STAGES)
    query_scale = tl.maximum(tl.max(tl.abs(query), 1, keep_dims=True), 1e-12) / 127
    tl.store(queries + place, to_int8(query, query_scale))
    tl.store(query_scales + tile * KEYS + in_tile, query_scale)

    key = _load_tile(k, k_strides, token, tokens, HEAD_DIM)
    key -= tl.load(key_means + row_and_head * HEAD_DIM + channel)
    key = rotate_tile(tl.where(token < tokens, key, 0.0), STAGES)
    key_scale = tl.maximum(tl.max(tl.abs(key)), 1e-12) / 127
    tl.store(keys + place, to_int8(key, key_scale))
    tl.store(tile_scales + 2 * tile, key_scale)

    value = _load_tile(v, v_strides, token, tokens, HEAD_DIM)
    value_scale = tl.maximum(tl.max(tl.abs(value)), 1e-12) / VALUE_PEAK
    tl.store(values + place, value * (1 / value_scale))
    tl.store(tile_scales + 2 * tile + 1, value_scale)


@triton.jit
def _attend_to_tile(
    sums: tl.tuple,
    query: tl.tensor,
    query_scale: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tile_scales: tl.tensor,
    tile: int,
    is_key: tl.tensor,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """One step of an online softmax. `is_key` is None for a whole tile.

    The sum of values is kept at the scale of the latest tile, which saves a multiplication for each element.
    """
    peak, weight_sum, value_sum, earlier_value_scale = sums
    HEAD_DIM: tl.constexpr = query.shape[1]
    place = (tile * KEYS + tl.arange(0, KEYS)[:, None]) * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]

    products = tl.dot(query, tl.trans(tl.load(keys + place)), out_dtype=tl.int32).to(tl.float32)
    if is_key is not None:
        products = tl.where(is_key, products, float("-inf"))
    logit_scale = query_scale * tl.load(tile_scales + 2 * tile)
    new_peak = tl.maximum(peak, tl.max(products, 1, keep_dims=True) * logit_scale)
    weights = tl.exp2(products * logit_scale - new_peak)
    fade = tl.exp2(peak - new_peak)
    weight_sum = weight_sum * fade + tl.sum(weights, 1, keep_dims=True)

    value_scale = tl.load(tile_scales + 2 * tile + 1)
    tile_sum = tl.dot(weights.to(tl.float16), tl.load(values + place), out_dtype=tl.float16)
    value_sum = value_sum * (fade * (earlier_value_scale / value_scale)) + tile_sum.to(tl.float32)
    return new_peak, weight_sum, value_sum, value_scale


@Launchable
def _int8_attention(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_scales: tl.tensor,
    tile_scales: tl.tensor,
    out: tl.tensor,
    tokens: int,
    HEAD_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program takes QUERIES queries of one head and row through all keys."""
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    row = tl.program_id(2).to(tl.int64)
    tiles = tl.cdiv(tokens, KEYS)
    first_tile = (row * heads + head) * tiles
    keys += first_tile * KEYS * HEAD_DIM
    values += first_tile * KEYS * HEAD_DIM
    tile_scales += first_tile * 2

    token = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)[:, None]
    channel = tl.arange(0, HEAD_DIM)[None, :]
    place = first_tile * KEYS + token
    query = tl.load(queries + place * HEAD_DIM + channel, mask=token < tokens, other=0)
    query_scale = tl.load(query_scales + place, mask=token < tokens, other=1.0)

    peak = tl.full((QUERIES, 1), float("-inf"), tl.float32)
    weight_sum = tl.zeros((QUERIES, 1), tl.float32)
    value_sum = tl.zeros((QUERIES, HEAD_DIM), tl.float32)
    value_scale = tl.load(tile_scales + 1)
    sums = (peak, weight_sum, value_sum, value_scale)
    last = tiles - 1
    for tile in range(last):
        sums = _attend_to_tile(sums, query, query_scale, keys, values, tile_scales, tile, None, KEYS)
    is_key = last * KEYS + tl.arange(0, KEYS)[None, :] < tokens
    sums = _attend_to_tile(sums, query, query_scale, keys, values, tile_scales, last, is_key, KEYS)

    peak, weight_sum, value_sum, value_scale = sums
    destination = out + ((row * tokens + token) * heads + head) * HEAD_DIM + channel
    tl.store(destination, value_sum * (value_scale / weight_sum), mask=token < tokens)


def fused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    rows, tokens, heads, head_dim = q.shape
    if head_dim not in _HEAD_SIZES:
        raise NotImplementedError("it needs a head size of 32, 64 or 128")
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))

    tiles = ceil_div(tokens, _KEYS)
    shape = (rows, heads, tiles * _KEYS, head_dim)
    quantised = {
        "queries": q.new_empty(shape, dtype=torch.int8),
        "keys": q.new_empty(shape, dtype=torch.int8),
        "values": q.new_empty(shape, dtype=torch.float16),
        "query_scales": q.new_empty(shape[:-1], dtype=torch.float32),
        # For each tile, that of its keys and that of its values.
        "tile_scales": q.new_empty(rows, heads, tiles, 2, dtype=torch.float32),
    }
    _quantise_for_attention[tiles, heads, rows](
        q=q,
        k=k,
        v=v,
        q_strides=q.stride(),
        k_strides=k.stride(),
        v_strides=v.stride(),
        key_means=_key_means(k).contiguous(),
        **quantised,
        tokens=tokens,
        HEAD_DIM=head_dim,
        STAGES=int8.rotation_stages(head_dim),
        KEYS=_KEYS,
        VALUE_PEAK=_VALUE_PEAK,
        num_warps=8,
    )

    out = v.new_empty(v.shape)
    _int8_attention[ceil_div(tokens, _QUERIES), heads, rows](
        **quantised,
        out=out,
        tokens=tokens,
        HEAD_DIM=head_dim,
        QUERIES=_QUERIES,
        KEYS=_KEYS,
        num_warps=8 if head_dim == 128 else 4,
        num_stages=3,
    )
    return out


def _example(probe: Probe) -> tuple[Any, ...]:
    q, k, v, _ = attention.example(probe)
    k += probe.values(probe.heads, probe.head_dim)  # So that there is a mean to remove.
    return q, k, v


KERNEL = Kernel(
    name="int8_attention",
    fused=opaque("int8_attention", fused, shapes=lambda q, k, v: v.new_empty(v.shape)),
    reference=reference,
    example=_example,
    tolerance=0.006,
)
