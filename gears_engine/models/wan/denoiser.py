"""The Wan forward pass over a batch of candidates, each with its own prompts, image and timestep.

Rows are ordered by guidance branch, then by candidate.
"""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from gears_engine.core.errors import InputError
from gears_engine.core.tuning import Tuning
from gears_engine.models.arithmetic import Arithmetic, Projection, Stream, Tokens, apply_layer, for_each_branch
from gears_engine.models.wan import modulated
from gears_engine.models.wan.block import BlockText, before_text, from_text
from gears_engine.models.wan.image_input import NoImage
from gears_engine.models.wan.prompt_store import PromptStore
from gears_engine.models.wan.text import Text
from gears_engine.models.wan.time_table import SPARE_ROWS
from gears_engine.models.wan.transformer import Transformer
from gears_kernels.rehearsal import is_rehearsal

_BLOCKS_ALIKE = 5
"""The first of a run follows another kind of block. Four more meet each alignment of their slices of a table."""


class WanDenoiser:
    """Its variant says whether the positive prompts are short enough for their values to be folded."""

    def __init__(
        self,
        model: Transformer,
        tuning: Tuning,
        grid: tuple[int, int, int],
        token_limit: int,
        slots: int,
        branches: int,
        control: Tensor | None,
        image_input: NoImage,
    ) -> None:
        """`control` is VACE's control input, [1, tokens, width]."""
        can_fold = tuning.fold_values and tuning.fold_padding
        self.variants: Sequence[Hashable] = (False, True) if can_fold else (False,)
        self._model = model
        self._slots = slots
        self._control = control
        self._image_input = image_input
        self._share_first_block = tuning.share_first_block
        self._rope = model.rope(grid)
        self._prompts = PromptStore(model, token_limit, slots, branches)
        self._in_16_bits = Arithmetic(model.ops)

        self._before_text = before_text
        self._from_text = from_text
        if tuning.compile:
            self._before_text = torch.compile(before_text, fullgraph=True)
            self._from_text = torch.compile(from_text, fullgraph=True)

    def assign(self, slot: int, texts: Sequence[Text], image: Tensor | None = None) -> bool:
        self._prompts.put(slot, texts)
        if image is not None:
            self._image_input.put(slot, image)
        positive = texts[0]
        return positive.folded_values is not None

    def time_row(self, timestep: float, next_timestep: float) -> int:
        if self._slots > SPARE_ROWS and self._model.time.is_full:
            # A new row could then take the place of one that the same pass reads.
            raise InputError(f"with so many different timesteps, max_batch can be at most {SPARE_ROWS}")
        return self._model.time.row(timestep, next_timestep)

    def __call__(self, latents: Tensor, time_rows: Tensor, slots: Tensor, variant: Hashable, branches: int) -> Tensor:
        model = self._model
        entry_of_row = self._prompts.entries(slots, branches)
        folded_rows = len(slots) if variant else 0
        folded_slots = slots[:folded_rows].clone()

        x = model.embed(self._image_input.with_image(latents, slots))
        if not self._share_first_block:
            x = for_each_branch(x, branches)
        time_rows = for_each_branch(self._image_input.time_rows(time_rows), branches)
        time = model.time.for_blocks[time_rows]
        texts = self._prompts.for_each_block(entry_of_row, folded_slots)

        # VACE's control stream runs through blocks of its own, and adds hints to the main stream.
        stream = Stream(x)
        control = None if self._control is None else x + self._control
        for index in self._blocks_to_run():
            stream = self._through_block(index, stream, time, texts, branches)
            if control is not None and index in model.hints:
                hint = model.hints[index]
                control = self._through_block(hint.control_block, Stream(control), time, texts, branches).add_up()
                stream = self._in_16_bits.add_by_rows(stream.add_up(), [(Tokens(control), hint.layer)])

        shift, scale = model.time.for_output[time_rows].unbind(-2)
        normed = modulated.norm(self._in_16_bits, stream, scale, shift, model.eps)
        prediction = apply_layer(model.patch_out, normed.values)
        return prediction.view(branches, len(latents), -1)

    def _blocks_to_run(self) -> Sequence[int]:
        """A rehearsal only looks for kernels, so it leaves out blocks that can show no new one."""
        model = self._model
        blocks = range(model.main_block_count)
        if not is_rehearsal() or model.hints:
            return blocks
        kinds = [(each.linears_8bit, each.attention_8bit) for each in model.arithmetic]

        def is_a_repeat(index: int) -> bool:
            return index >= _BLOCKS_ALIKE and len(set(kinds[index - _BLOCKS_ALIKE : index + 1])) == 1

        return [index for index in blocks if not is_a_repeat(index)]

    def _through_block(self, index: int, stream: Stream, time: Tensor, texts: list[BlockText], branches: int) -> Stream:
        """The branches are equal until a prompt enters. So `stream` may hold one, and comes back with all."""
        model = self._model
        arithmetic = model.arithmetic[index]
        block = model.block(index)

        x = stream.x
        query = self._before_text(arithmetic, block, stream, time[: len(x)], self._rope, model.eps)
        if len(x) < len(time):
            x = for_each_branch(x, branches)
            query = Projection(
                values=for_each_branch(query.values, branches),
                squares=for_each_branch(query.squares, branches),
            )
        return self._from_text(arithmetic, block, x, query, time, texts[index], model.eps)
