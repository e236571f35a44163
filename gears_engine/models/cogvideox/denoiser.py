"""The CogVideoX forward pass over a batch of candidates. Rows are ordered by guidance branch, then by candidate.

Video and text share all weights and one attention, but are modulated differently. So they are kept as two streams,
which the norm and linear kernels can each take whole, and meet only in the attention.
"""

from collections.abc import Hashable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_engine.models.arithmetic import Arithmetic, Stream, Tokens, apply
from gears_engine.models.cogvideox.transformer import Block, Transformer, modulated

_QK_EPS = 1e-6


def _normed_qkv(projected: Tensor, norm: Tensor) -> Tensor:
    """[rows, tokens, 3, heads, head_dim], with each head of the queries and keys through its LayerNorm."""
    qkv = projected.unflatten(-1, (3, -1, norm.shape[-1]))
    qk = F.layer_norm(qkv[:, :, :2].float(), norm.shape[-1:], eps=_QK_EPS) * norm[0] + norm[1]
    return torch.cat((qk.to(qkv.dtype), qkv[:, :, 2:]), 2)


def _through_block(way: Arithmetic, block: Block, streams: list[Stream], time: Tensor, eps: float) -> list[Stream]:
    """It updates each stream's `x` in place."""
    shifts, scales, gates = apply(block.modulation, time).float().view(len(time), 2, 2, 3, -1).movedim(0, 3).unbind(2)

    def normed(stream: Stream, half: int, kind: int) -> Tokens:
        scale, shift = modulated(block.norms[half], shifts[half, kind], scales[half, kind])
        return way.norm(stream, scale, shift, eps)

    projected = [way.linear(normed(stream, 0, kind), block.qkv)[0] for kind, stream in enumerate(streams)]
    attended = way.attend_normed(torch.cat([_normed_qkv(part, block.qk_norm) for part in projected], 1))
    results = []
    for kind, part in enumerate(attended.split([stream.x.shape[1] for stream in streams], 1)):
        stream = way.add_linear(streams[kind].x, gates[0, kind], Tokens(part.contiguous()), block.attention_out)
        results.append(way.add_feed_forward(stream.x, gates[1, kind], normed(stream, 1, kind), block.up, block.down))
    return results


class CogVideoXDenoiser:
    variants: Sequence[Hashable] = (None,)

    def __init__(
        self,
        model: Transformer,
        grid: tuple[int, int, int],
        text_tokens: int,
        slots: int,
        branches: int,
        compiled: bool,
    ) -> None:
        self._model, self._positions = model, model.positions(grid)
        self._store = self._positions.new_zeros(branches, slots, text_tokens, self._positions.shape[1])
        self._through_block = (
            torch.compile(_through_block, fullgraph=True, dynamic=False) if compiled else _through_block
        )

    def assign(self, slot: int, texts: Sequence[Tensor]) -> None:
        for branch, text in enumerate(texts):
            self._store[branch, slot] = text

    def __call__(self, latents: Tensor, timesteps: Tensor, slots: Tensor, variant: Hashable) -> Tensor:
        model, branches = self._model, len(self._store)
        video = torch.cat([model.embed(latents) + self._positions] * branches)
        streams = [Stream(video), Stream(self._store.index_select(1, slots).flatten(0, 1))]
        timesteps = torch.cat([timesteps] * branches)
        time = model.block_time[timesteps]
        for way, block in zip(model.arithmetic, model.blocks, strict=True):
            streams = self._through_block(way, block, streams, time, model.eps)

        plain, (scale, shift) = Arithmetic(model.ops), model.output_time[timesteps].unbind(1)
        normed = plain.norm(streams[0], model.final_norm[0], model.final_norm[1], model.eps)
        normed = plain.norm(Stream(normed.values), scale, shift, model.eps)
        return apply(model.patch_out, normed.values).view(branches, len(latents), -1)
