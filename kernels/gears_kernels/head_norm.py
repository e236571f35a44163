"""CogVideoX's LayerNorm of each head of the queries and keys, on the way into one sequence of video and text."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_kernels._triton import tl, triton
from gears_kernels.kernel import Kernel, Probe, opaque


def reference(video: Tensor, text: Tensor, norm: Tensor, eps: float) -> Tensor:
    """Both are [rows, tokens, 3, heads, head_dim], and `norm` is [weight or bias, query or key, 1, head_dim]."""
    qkv = torch.cat((video, text), 1)
    qkv[:, :, :2] = F.layer_norm(qkv[:, :, :2].float(), norm.shape[-1:], eps=eps) * norm[0] + norm[1]
    return qkv


@triton.jit
def _head_norm(
    qkv: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    out_stride: int,
    eps: float,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    part, row = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    head, channel = tl.arange(0, BLOCK)[:, None], tl.arange(0, HEAD_DIM)[None, :]
    within = (part * HEADS + head) * HEAD_DIM + channel
    x = tl.load(qkv + row * tl.num_programs(0) * HEADS * HEAD_DIM + within, head < HEADS, 0.0).to(tl.float32)
    if part % 3 < 2:
        norm += part % 3 * HEAD_DIM
        x -= tl.sum(x, 1, keep_dims=True) / HEAD_DIM
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + eps)
        x = x * tl.load(norm + channel) + tl.load(norm + 2 * HEAD_DIM + channel)
    tl.store(out + row * out_stride + within, x, head < HEADS)


def _output(video: Tensor, text: Tensor, *_: Any) -> Tensor:
    return video.new_empty(len(video), video.shape[1] + text.shape[1], *video.shape[2:])


def fused(video: Tensor, text: Tensor, norm: Tensor, eps: float) -> Tensor:
    out, (rows, _, _, heads, head_dim) = _output(video, text), video.shape
    for source, part in zip((video, text), out.tensor_split([video.shape[1]], 1), strict=True):
        _head_norm[3 * source.shape[1], rows](
            source.contiguous(),
            norm.contiguous(),
            part,
            out.stride(0),
            eps,
            heads,
            head_dim,
            triton.next_power_of_2(heads),
        )
    return out


def _example(probe: Probe) -> tuple[Any, ...]:
    video, text = (probe.values(probe.rows, tokens, 3, probe.heads, probe.head_dim) + 1 for tokens in (probe.tokens, 7))
    return video, text, probe.floats(2, 2, 1, probe.head_dim), 1e-6


KERNEL = Kernel("head_norm", opaque("head_norm", fused, _output), reference, _example)
