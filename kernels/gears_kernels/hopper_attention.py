"""Launches `csrc/attention.cu`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gears_kernels import nvrtc

KEYS = {16: 128, 8: 256}
"""Keys per tile, by bits."""
NATURAL_SCALE = math.log(2)
"""The softmax scale at which logits are powers of two already, which saves the kernel a multiplication each."""


class Layout(NamedTuple):
    consumers: int
    slots: int


LAYOUTS = {(16, 128): Layout(2, 6), (16, 64): Layout(3, 8), (8, 128): Layout(2, 6), (8, 64): Layout(2, 8)}
"""By bits and head size. A third warpgroup, where its registers fit, is 15% faster."""


_Problem = nvrtc.structure(
    "q out query_scales tile_scales row_scales out_scales",
    int64="q_row_bytes q_token_bytes q_head_bytes",
    int="rows heads queries keys",
    float="logit_scale",
)


def defines(bits: int, head_dim: int, dtype: torch.dtype) -> dict[str, int]:
    """`dtype` is the output's."""
    layout = {name.upper(): value for name, value in LAYOUTS[bits, head_dim]._asdict().items()}
    output = {"FP16": dtype == torch.float16, "OUT_BYTES": dtype.itemsize}
    return {"BITS": bits, "HEAD_DIM": head_dim, "KEYS": KEYS[bits], **output, **layout}


def require_support(x: Tensor) -> None:
    nvrtc.require_hopper(x)
    if (16, x.shape[-1]) not in LAYOUTS:
        raise NotImplementedError("it needs a head size of 64 or 128")


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """16-bit attention of [rows, tokens, heads, head_dim] tensors."""
    require_support(q)
    q, k, v = map(nvrtc.aligned, (q, k, v))
    return run(q, k, v.transpose(1, 2), scale, q.dtype)[0]


def run(
    q: Tensor, k: Tensor, v: Tensor, scale: float, dtype: torch.dtype, scales: Sequence[Tensor] = ()
) -> tuple[Tensor, Tensor]:
    """The output in `dtype` and, if that is FP8, its scales as [1, rows, queries].

    `v` is [rows, heads, keys, head_dim]. In 8 bits it is [rows, heads, panels, head_dim, 128], `k` is padded, and
    `scales` are those of queries, tiles and rows.
    """
    (rows, queries, heads, head_dim), size = q.shape, q.element_size()
    layout, tile = LAYOUTS[8 * size, head_dim], KEYS[8 * size]
    out = torch.empty(q.shape, dtype=dtype, device=q.device)
    out_scales = q.new_empty((1, rows, queries) if dtype.itemsize == 1 else (0,), dtype=torch.float32)
    problem = _Problem(
        *nvrtc.addresses(q, out, *(scales or (None, None, None)), out_scales),
        *(stride * size for stride in q.stride()[:3]),
        *(rows, heads, queries, queries if scales else k.shape[1], scale / NATURAL_SCALE),
    )
    box = tile // nvrtc.CLUSTER, min(head_dim, 128 // size)
    k_map = nvrtc.tensor_map(k.transpose(1, 2), box)
    v_map = nvrtc.tensor_map(v, (head_dim // nvrtc.CLUSTER, 128) if scales else box)

    shared_bytes = layout.slots * (tile * (head_dim * size + (8 if scales else 0)) + 16)
    shared_bytes += 64 * layout.consumers * head_dim * size
    clusters = rows * heads * -(-queries // (64 * layout.consumers * nvrtc.CLUSTER))
    grid, threads = nvrtc.persistent_grid(clusters), 128 * (layout.consumers + 1)
    nvrtc.launch("attention", defines(8 * size, head_dim, dtype), grid, threads, shared_bytes, k_map, v_map, problem)
    return out, out_scales
