"""The Wan forward pass over a batch of candidates, each with its own prompts and timestep.

Rows are ordered by guidance branch, then by candidate.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gears_engine.models.arithmetic import Arithmetic, Stream, apply
from gears_engine.models.catalog import TEXT_TOKENS
from gears_engine.models.wan.transformer import Block, Text, Transformer
from gears_engine.settings import Tuning
from gears_kernels.linear import Layer
from gears_kernels.text_attention import FOLDED_KEYS


class _TextRows(NamedTuple):
    logit_bias: Tensor
    counts: Tensor
    slots: Tensor
    folded_slots: Tensor


def _before_text(
    way: Arithmetic, block: Block, stream: Stream, time: Tensor, rope: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Self-attention and the text query: the part of a block that no prompt enters. It updates `stream.x` in place."""
    shift, scale, gate = (block.modulation[:3] + time[:, :3]).unbind(1)
    attended = way.attend(way.norm(stream, scale, shift, eps), block.qkv, block.qk_norm, rope, eps)
    stream = way.add_linear(stream.x, gate, attended, block.attention_out)
    return way.linear(way.norm(stream, block.text_norm[0], block.text_norm[1], eps), block.text_query, parts=1)


def _from_text(
    way: Arithmetic,
    block: Block,
    x: Tensor,
    query: tuple[Tensor, ...],
    time: Tensor,
    store: Tensor,
    folded: Tensor,
    text: _TextRows,
    eps: float,
) -> Stream:
    """Cross-attention and the feed-forward."""
    shift, scale, gate = (block.modulation[3:] + time[:, 3:]).unbind(1)
    shares, mixed = way.ops.text_attention(
        *query, store, text.logit_bias, text.counts, text.slots, len(text.folded_slots), eps
    )
    stream = way.add_by_rows(x, [(shares, Layer(folded[text.folded_slots], None)), (mixed, block.text_out)])
    return way.add_feed_forward(x, gate, way.norm(stream, scale, shift, eps), block.up, block.down)


class WanDenoiser:
    """Its variant says whether the positive prompts are short enough for their values to be folded."""

    def __init__(
        self,
        model: Transformer,
        tuning: Tuning,
        grid: tuple[int, int, int],
        slots: int,
        branches: int,
        control: Tensor | None,
    ) -> None:
        self.variants: Sequence[Hashable] = (False, True) if tuning.fold_values and tuning.fold_padding else (False,)
        self._model, self._branches, self._control = model, branches, control
        self._share_first_block = tuning.share_first_block
        self._rope = model.rope(grid)

        like, layers = model.patch_in.weight, len(model.blocks)
        self._store = like.new_zeros(layers, slots * branches, TEXT_TOKENS, 2, model.heads, model.head_dim)
        self._folded = like.new_zeros(layers, slots, len(like), model.heads * FOLDED_KEYS)
        self._logit_bias = like.new_zeros(slots * branches, TEXT_TOKENS, dtype=torch.float32)
        self._counts = like.new_ones(slots * branches, dtype=torch.long)
        self._held: list[Text | None] = [None] * (slots * branches)

        self._before_text, self._from_text = _before_text, _from_text
        if tuning.compile:
            self._before_text = torch.compile(_before_text, fullgraph=True)
            self._from_text = torch.compile(_from_text, fullgraph=True)

    def assign(self, slot: int, texts: Sequence[Text]) -> bool:
        for place, text in enumerate(texts, slot * self._branches):
            if self._held[place] is not text:
                count = text.keys_values.shape[1]
                self._store[:, place, :count] = text.keys_values
                self._logit_bias[place] = text.logit_bias
                self._counts[place].fill_(count)
                if place % self._branches == 0 and text.folded_values is not None:
                    self._folded[:, slot] = text.folded_values
                self._held[place] = text
        return texts[0].folded_values is not None

    def __call__(self, latents: Tensor, timesteps: Tensor, slots: Tensor, variant: Hashable) -> Tensor:
        model, eps, branches = self._model, self._model.eps, self._branches
        places = torch.cat([slots * branches + branch for branch in range(branches)])
        text = _TextRows(self._logit_bias, self._counts, places, slots[: len(slots) if variant else 0].clone())

        def per_branch(tensor: Tensor) -> Tensor:
            return torch.cat([tensor] * branches)

        x = model.embed(latents)
        stream = Stream(x if self._share_first_block else per_branch(x))
        time = model.block_time[per_branch(timesteps)]
        layers = list(zip(model.arithmetic, model.blocks, self._store, self._folded, strict=True))

        def through_block(number: int, stream: Stream) -> Stream:
            (way, block, store, folded), x = layers[number], stream.x
            query: tuple[Tensor, ...] = self._before_text(way, block, stream, time[: len(x)], self._rope, eps)
            if len(x) < len(time):  # The branches were equal up to here.
                x, query = per_branch(x), tuple(map(per_branch, query))
            return self._from_text(way, block, x, query, time, store, folded, text, eps)

        control = None if self._control is None else stream.x + self._control
        for number in range(len(layers) - len(model.hints)):
            stream = through_block(number, stream)
            if control is not None and number in model.hints:
                place, hint = model.hints[number]
                control = through_block(place, Stream(control)).total()
                stream = Arithmetic(model.ops).add_by_rows(stream.total(), [(control, hint)])

        shift, scale = model.output_time[per_branch(timesteps)].unbind(1)
        normed = Arithmetic(model.ops).norm(stream, scale, shift, eps)
        return apply(model.patch_out, normed.values).view(branches, len(latents), -1)
