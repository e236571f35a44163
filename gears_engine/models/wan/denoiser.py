"""The Wan forward pass over a batch of candidates, each with its own prompts and timestep.

Rows are ordered by guidance branch, then by candidate. A sub-layer hands on its output and gate unadded, so that the
next norm can add them in the same pass over memory.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gears_engine.models.arithmetic import Arithmetic
from gears_engine.models.catalog import TEXT_TOKENS
from gears_engine.models.wan.transformer import Block, Text, Transformer
from gears_engine.settings import Tuning
from gears_kernels.text_attention import FOLDED_KEYS


class _TextRows(NamedTuple):
    logit_bias: Tensor
    counts: Tensor
    slots: Tensor
    folded_slots: Tensor


def _before_text(
    way: Arithmetic, block: Block, x: Tensor, update: Tensor, gate: Tensor, time: Tensor, rope: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Self-attention and the text query: the part of a block that no prompt enters."""
    shift, scale, attention_gate = (block.modulation[:3] + time[:, :3]).unbind(1)
    x, normed = way.norm(x, update, gate, scale, shift, eps)
    qkv = way.linear(normed, block.qkv).unflatten(-1, (3, *block.qk_norm.shape[1:]))
    update = way.linear(way.attend(qkv, block.qk_norm, rope, eps).flatten(2), block.attention_out)
    x, normed = way.norm(x, update, attention_gate, *block.text_norm, eps)
    return x, way.linear(normed, block.text_query)


def _from_text(
    way: Arithmetic,
    block: Block,
    x: Tensor,
    query: Tensor,
    time: Tensor,
    store: Tensor,
    folded: Tensor,
    text: _TextRows,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Cross-attention and the feed-forward."""
    shift, scale = (block.modulation[3:5] + time[:, 3:5]).unbind(1)
    update = way.ops.text_attention(
        query, store, text.logit_bias, text.counts, text.slots, folded[text.folded_slots], *block.text_out, eps
    )
    x, normed = way.norm(x, update, torch.ones_like(scale), scale, shift, eps)
    return x, way.feed_forward(normed, block.up, block.down), block.modulation[5] + time[:, 5]


class WanDenoiser:
    """Its variant says whether the positive prompts are short enough for their values to be folded."""

    def __init__(
        self, model: Transformer, tuning: Tuning, grid: tuple[int, int, int], slots: int, branches: int
    ) -> None:
        self.variants: Sequence[Hashable] = (False, True) if tuning.fold_values and tuning.fold_padding else (False,)
        self._model, self._branches = model, branches
        self._share_first_block = tuning.share_first_block
        self._rope = model.rope(grid)

        like, layers = model.patch_in.weight, len(model.blocks)
        self._store = like.new_zeros(layers, slots * branches, TEXT_TOKENS, 2, model.heads, model.head_dim)
        self._folded = like.new_zeros(layers, slots, model.heads * FOLDED_KEYS, len(like))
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

        x = F.linear(latents.unflatten(1, (-1, model.patch_values)).to(model.patch_in.weight.dtype), *model.patch_in)
        time = model.block_time[per_branch(timesteps)]
        if not self._share_first_block:
            x = per_branch(x)
        update, gate = torch.zeros_like(x), time.new_zeros(len(x), x.shape[-1])
        for way, block, store, folded in zip(model.arithmetic, model.blocks, self._store, self._folded, strict=True):
            x, query = self._before_text(way, block, x, update, gate, time[: len(x)], self._rope, eps)
            if len(x) < len(time):  # The branches were equal up to here.
                x, query = per_branch(x), per_branch(query)
            x, update, gate = self._from_text(way, block, x, query, time, store, folded, text, eps)

        shift, scale = model.output_time[per_branch(timesteps)].unbind(1)
        _, normed = model.ops.residual_norm(x, update, gate, scale, shift, eps)
        return F.linear(normed, *model.patch_out).view(branches, len(latents), -1)
