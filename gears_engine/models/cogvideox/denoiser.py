"""The CogVideoX forward pass over a batch of candidates, each with its own prompts and timestep.

Rows are ordered by guidance branch, then by candidate.
"""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from gears_engine.models.arithmetic import Arithmetic, Stream, apply_layer, for_each_branch
from gears_engine.models.cogvideox.block import Streams, through_block
from gears_engine.models.cogvideox.transformer import BIAS, WEIGHT, Transformer


class CogVideoXDenoiser:
    variants: Sequence[Hashable] = (None,)
    """All prompts are padded to one length, so every pass has the same form."""

    def __init__(
        self,
        model: Transformer,
        grid: tuple[int, int, int],
        token_limit: int,
        slots: int,
        branches: int,
        compiled: bool,
    ) -> None:
        self._model = model
        self._positions = model.positions(grid)
        self._prompts = self._positions.new_zeros(branches, slots, token_limit, model.width)
        self._in_16_bits = Arithmetic(model.ops)

        self._through_block = through_block
        if compiled:
            self._through_block = torch.compile(through_block, fullgraph=True, dynamic=False)

    def assign(self, slot: int, texts: Sequence[Tensor], image: Tensor | None = None) -> None:
        for branch, text in enumerate(texts):
            self._prompts[branch, slot] = text

    def time_row(self, timestep: float, next_timestep: float) -> int:
        """Its schedule has whole timesteps only."""
        return int(timestep)

    def __call__(self, latents: Tensor, time_rows: Tensor, slots: Tensor, variant: Hashable, branches: int) -> Tensor:
        model = self._model
        video = for_each_branch(model.embed(latents) + self._positions, branches)
        # This is a copy, as it must be: the blocks change it in place.
        text = self._prompts[:branches].index_select(1, slots).flatten(0, 1)
        streams = Streams(Stream(video), Stream(text))

        time_rows = for_each_branch(time_rows, branches)
        time = model.block_time[time_rows]
        for arithmetic, block in zip(model.arithmetic, model.each_block(), strict=True):
            streams = self._through_block(arithmetic, block, streams, time, model.eps)

        # Two LayerNorms follow each other, and only the second is modulated.
        scale, shift = model.output_time[time_rows].unbind(1)
        normed = self._in_16_bits.norm(streams.video, model.final_norm[WEIGHT], model.final_norm[BIAS], model.eps)
        normed = self._in_16_bits.norm(Stream(normed.values), scale, shift, model.eps)
        prediction = apply_layer(model.patch_out, normed.values)
        return prediction.view(branches, len(latents), -1)
