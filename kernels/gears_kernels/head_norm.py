"""CogVideoX's projection of video and text into one sequence, with the LayerNorm of each query's and key's heads."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_kernels import linear
from gears_kernels._triton import tl, triton
from gears_kernels.kernel import Kernel, Probe, opaque
from gears_kernels.rehearsal import Launchable


def reference(
    video: Tensor,
    video_sizes: Tensor | None,
    text: Tensor,
    text_sizes: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor | None,
    reach: Tensor | None,
    norm: Tensor,
    eps: float,
) -> Tensor:
    """[rows, tokens, 3, heads, head_dim], from tokens and a layer as `linear` takes them.

    `norm` is fp32, [weight or bias, query or key, 1, head_dim].
    """
    parts = [linear.product(*tokens, weight, bias, scale) for tokens in ((video, video_sizes), (text, text_sizes))]
    qkv = torch.cat(parts, 1).unflatten(-1, (3, -1, norm.shape[-1]))
    qkv[:, :, :2] = F.layer_norm(qkv[:, :, :2].float(), norm.shape[-1:], eps=eps) * norm[0] + norm[1]
    return qkv


@Launchable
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


def empty_output(video: Tensor, text: Tensor, bias: Tensor, norm: Tensor) -> Tensor:
    return bias.new_empty(len(video), video.shape[1] + text.shape[1], len(bias)).unflatten(-1, (3, -1, norm.shape[-1]))


def fused(
    video: Tensor,
    video_sizes: Tensor | None,
    text: Tensor,
    text_sizes: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor | None,
    reach: Tensor | None,
    norm: Tensor,
    eps: float,
) -> Tensor:
    out = empty_output(video, text, bias, norm)
    rows, _, _, heads, head_dim = out.shape
    parts = out.tensor_split([video.shape[1]], 1)
    for part, tokens in zip(parts, ((video, video_sizes), (text, text_sizes)), strict=True):
        qkv = linear.library_product(*tokens, weight, bias, scale)
        _head_norm[3 * part.shape[1], rows](
            qkv, norm.contiguous(), part, out.stride(0), eps, heads, head_dim, triton.next_power_of_2(heads)
        )
    return out


def _example(probe: Probe) -> tuple[Any, ...]:
    video, sizes, weight, bias, *more = linear.example(probe)
    text = linear.example_tokens(replace(probe, tokens=7))
    return video, sizes, *text, weight, bias + 1, *more, probe.floats(2, 2, 1, probe.head_dim), 1e-6


KERNEL = Kernel("linear_head_norm", opaque("linear_head_norm", fused, reference), reference, _example)
