"""One CogVideoX block.

Video and text share all weights and one attention, but are modulated differently. So they are kept as two streams,
which the norm and linear kernels can each take whole, and meet only in the attention.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_engine.models.arithmetic import Arithmetic, Stream, Tokens, apply
from gears_engine.models.cogvideox.transformer import Block, modulated

_QK_EPS = 1e-6


def _normed_qkv(projected: Tensor, norm: Tensor) -> Tensor:
    """[rows, tokens, 3, heads, head_dim], with each head of the queries and keys through its LayerNorm."""
    qkv = projected.unflatten(-1, (3, -1, norm.shape[-1]))
    qk = F.layer_norm(qkv[:, :, :2].float(), norm.shape[-1:], eps=_QK_EPS) * norm[0] + norm[1]
    return torch.cat((qk.to(qkv.dtype), qkv[:, :, 2:]), 2)


def through_block(way: Arithmetic, block: Block, streams: list[Stream], time: Tensor, eps: float) -> list[Stream]:
    """It updates each stream's `x` in place."""
    shifts, scales, gates = apply(block.modulation, time).float().view(len(time), 2, 2, 3, -1).movedim(0, 3).unbind(2)

    def normed(stream: Stream, half: int, kind: int) -> Tokens:
        scale, shift = modulated(block.norms[half], shifts[half, kind], scales[half, kind])
        return way.norm(stream, scale, shift, eps)

    projected = [way.linear(normed(stream, 0, kind), block.qkv)[0] for kind, stream in enumerate(streams)]
    attended = way.attend_normed(torch.cat([_normed_qkv(part, block.qk_norm) for part in projected], 1))
    results = []
    for kind, part in enumerate(attended.split([stream.x.shape[1] for stream in streams])):
        stream = way.add_linear(streams[kind].x, gates[0, kind], part, block.attention_out)
        results.append(way.add_feed_forward(stream.x, gates[1, kind], normed(stream, 1, kind), block.up, block.down))
    return results
