"""Launches `csrc/attention.cu`."""

import ctypes
import math
from typing import NamedTuple

import torch
from torch import Tensor

from gears_kernels import nvrtc

KEYS = 128
"""Keys per tile."""


class Layout(NamedTuple):
    consumers: int
    cluster: int
    slots: int
    turns: int


LAYOUTS = {
    (16, 128): Layout(2, 2, 6, 1),
    (16, 64): Layout(2, 2, 8, 1),
    (8, 128): Layout(2, 2, 8, 1),
    (8, 64): Layout(2, 2, 8, 1),
}
"""By bits and head size."""


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("q", "out", "query_scales", "tile_scales")),
        *((name, ctypes.c_int64) for name in ("q_row_bytes", "q_token_bytes", "q_head_bytes")),
        *((name, ctypes.c_int) for name in ("rows", "heads", "queries", "keys")),
        ("logit_scale", ctypes.c_float),
    )


def defines(bits: int, head_dim: int, dtype: torch.dtype) -> dict[str, int]:
    layout = {name.upper(): value for name, value in LAYOUTS[bits, head_dim]._asdict().items()}
    return {"BITS": bits, "HEAD_DIM": head_dim, "FP16": dtype == torch.float16, **layout}


def require_support(x: Tensor) -> None:
    is_hopper = x.is_cuda and torch.cuda.get_device_capability(x.device) == (9, 0)
    if not (is_hopper and x.element_size() == 2 and (16, x.shape[-1]) in LAYOUTS):
        raise NotImplementedError("it needs a Hopper GPU, 16-bit values and a head size of 64 or 128")


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """16-bit attention of [rows, tokens, heads, head_dim] tensors."""
    require_support(q)
    q, k, v = map(_aligned, (q, k, v))
    return run(q, k, v.transpose(1, 2), q.dtype)


def run(q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype, scales: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """`v` is [rows, heads, keys, head_dim] or, in 8 bits, [rows, heads, head_dim, keys]."""
    (rows, queries, heads, head_dim), size = q.shape, q.element_size()
    layout = LAYOUTS[8 * size, head_dim]
    out = torch.empty(q.shape, dtype=dtype, device=q.device)
    problem = _Problem(
        q.data_ptr(),
        out.data_ptr(),
        *((scale.data_ptr() for scale in scales) if scales else (None, None)),
        *(stride * size for stride in q.stride()[:3]),
        *(rows, heads, queries, k.shape[1], math.log2(math.e) / math.sqrt(head_dim)),
    )
    box = KEYS // layout.cluster, min(head_dim, 128 // size)
    k_map = nvrtc.tensor_map(k.transpose(1, 2), box)
    v_map = nvrtc.tensor_map(v, (head_dim // layout.cluster, KEYS) if scales else box)

    shared_bytes = layout.slots * (KEYS * head_dim * size + (8 * KEYS if scales else 0) + 16)
    function = nvrtc.load(
        "attention.cu", "attention", shared_bytes, q.device.index, **defines(8 * size, head_dim, dtype)
    )
    clusters = rows * heads * -(-queries // (64 * layout.consumers * layout.cluster))
    resident = torch.cuda.get_device_properties(q.device).multi_processor_count // layout.cluster
    blocks, threads = min(clusters, resident) * layout.cluster, 128 * (layout.consumers + 1)
    nvrtc.launch(function, blocks, threads, shared_bytes, k_map, v_map, problem)
    return out


def _aligned(x: Tensor) -> Tensor:
    """The copy engine needs addresses and strides in whole 16-byte units."""
    offsets = (x.data_ptr(), *(stride * x.element_size() for stride in x.stride()[:-1]))
    usable = x.stride(-1) == 1 and all(offset and offset % 16 == 0 for offset in offsets)
    return x if usable else x.new_empty(x.shape).copy_(x)
