"""Launches `csrc/attention.cu`."""

import math
from ctypes import c_float, c_int, c_int64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gears_kernels import clusters, nvrtc
from gears_kernels.clusters import Cluster
from gears_kernels.kernel import ceil_div

KEYS = {16: 128, 8: 256}
"""Keys per tile, by bits."""
VALUE_PANEL = 128
"""In 8 bits, values are stored transposed, in panels of this many keys."""
NATURAL_SCALE = math.log(2)
"""The softmax scale at which logits are powers of two already, which saves the kernel a multiplication each."""
_QUERIES_PER_CONSUMER = 64
_WIDE_CLUSTERS = {16: (), 8: (Cluster(down=4),)}
"""By bits. Fours are about 2% faster than pairs at the power limit, and eights gain no more."""


class Layout(NamedTuple):
    consumers: int
    """Warpgroups that compute. One more fetches the keys and values."""
    slots: int
    """Tiles that the ring in shared memory holds."""


LAYOUTS = {
    (16, 128): Layout(consumers=2, slots=6),
    (16, 64): Layout(consumers=3, slots=8),
    (8, 128): Layout(consumers=2, slots=6),
    (8, 64): Layout(consumers=2, slots=8),
}
"""By bits and head size. A third warpgroup, where its registers fit, is 15% faster."""


class Scales(NamedTuple):
    """Those of 8-bit inputs, as `attention_8bit.quantise` makes them."""

    queries: Tensor
    tiles: Tensor
    """Of keys and of values, for each tile."""
    rows: Tensor
    """The largest scale of each row's values, which becomes that of an FP8 output."""


class Problem(nvrtc.Parameters):
    """`Problem` of `csrc/attention.cu`."""

    __slots__ = ()
    _fields_ = (
        ("q", c_void_p),
        ("out", c_void_p),
        ("query_scales", c_void_p),
        ("tile_scales", c_void_p),
        ("row_scales", c_void_p),
        ("out_scales", c_void_p),
        ("q_row_bytes", c_int64),
        ("q_token_bytes", c_int64),
        ("q_head_bytes", c_int64),
        ("rows", c_int),
        ("heads", c_int),
        ("queries", c_int),
        ("keys", c_int),
        ("logit_scale", c_float),
    )


def defines(bits: int, head_dim: int, dtype: torch.dtype) -> dict[str, int]:
    """`dtype` is the output's."""
    layout = LAYOUTS[bits, head_dim]
    return {
        "BITS": bits,
        "HEAD_DIM": head_dim,
        "KEYS": KEYS[bits],
        "FP16": dtype == torch.float16,
        "OUT_BYTES": dtype.itemsize,
        "CONSUMERS": layout.consumers,
        "SLOTS": layout.slots,
    }


def require_support(x: Tensor) -> None:
    nvrtc.require_hopper(x)
    if (16, x.shape[-1]) not in LAYOUTS:
        raise NotImplementedError("it needs a head size of 64 or 128")


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """16-bit attention of [rows, tokens, heads, head_dim] tensors."""
    require_support(q)
    q, k, v = map(nvrtc.aligned, (q, k, v))
    out, _ = run(q, k, v.transpose(1, 2), scale, q.dtype)
    return out


def run(
    q: Tensor, k: Tensor, v: Tensor, scale: float, dtype: torch.dtype, scales: Scales | None = None
) -> tuple[Tensor, Tensor]:
    """The output in `dtype` and, if that is FP8, its token scales as [1, rows, queries].

    `v` is [rows, heads, keys, head_dim]. In 8 bits it is [rows, heads, panels, head_dim, 128],
    `k` is padded to whole tiles, and there are `scales`.
    """
    rows, queries, heads, head_dim = q.shape
    element_bytes = q.element_size()
    bits = 8 * element_bytes
    layout = LAYOUTS[bits, head_dim]

    out = torch.empty(q.shape, dtype=dtype, device=q.device)
    out_is_fp8 = dtype.itemsize == 1
    out_scales = q.new_empty((1, rows, queries) if out_is_fp8 else (0,), dtype=torch.float32)
    problem = Problem(
        q=nvrtc.address(q),
        out=nvrtc.address(out),
        out_scales=nvrtc.address(out_scales),
        q_row_bytes=q.stride(0) * element_bytes,
        q_token_bytes=q.stride(1) * element_bytes,
        q_head_bytes=q.stride(2) * element_bytes,
        rows=rows,
        heads=heads,
        queries=queries,
        keys=k.shape[1],
        logit_scale=scale / NATURAL_SCALE,
    )

    if scales is not None:
        problem.query_scales = nvrtc.address(scales.queries)
        problem.tile_scales = nvrtc.address(scales.tiles)
        problem.row_scales = nvrtc.address(scales.rows)
        problem.keys = queries  # The rest is padding.

    def arguments_for(cluster: Cluster) -> tuple[Any, ...]:
        # Each block of a cluster fetches its share of a tile.
        key_box = (KEYS[bits] // cluster.blocks, min(head_dim, nvrtc.SWIZZLE_BYTES // element_bytes))
        value_box = key_box if scales is None else (head_dim // cluster.blocks, VALUE_PANEL)
        return nvrtc.tensor_map(k.transpose(1, 2), key_box), nvrtc.tensor_map(v, value_box), problem

    def tiles_for(cluster: Cluster) -> int:
        tiles_per_head = ceil_div(queries, _QUERIES_PER_CONSUMER * layout.consumers)
        return rows * heads * cluster.cover(tiles_per_head, across=1)

    widest = clusters.choose(_WIDE_CLUSTERS[bits], tiles_for)
    clusters.launch(
        "attention",
        defines=defines(bits, head_dim, dtype),
        widest=widest,
        tiles=tiles_for(widest),
        threads=nvrtc.WARPGROUP * (layout.consumers + 1),
        shared_bytes=_shared_bytes(bits, head_dim),
        arguments_for=arguments_for,
    )
    return out, out_scales


def _shared_bytes(bits: int, head_dim: int) -> int:
    """The ring of key and value tiles, and a block's queries."""
    layout = LAYOUTS[bits, head_dim]
    vector_bytes = head_dim * bits // 8
    # In 8 bits, rows of ones below the values make the tensor cores sum the weights.
    ones_bytes = 8 if bits == 8 else 0
    slot_bytes = KEYS[bits] * (vector_bytes + ones_bytes) + nvrtc.BARRIER_BYTES
    query_bytes = _QUERIES_PER_CONSUMER * layout.consumers * vector_bytes
    return layout.slots * slot_bytes + query_bytes
