"""Holds the latents of one lane, and steps any mix of them in one forward pass."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gears_engine.core.work import BatchKey, Noising
from gears_engine.models.backbone import Backbone
from gears_engine.runtime import solver_inputs
from gears_engine.runtime.batcher import Row, batch_sizes
from gears_engine.runtime.graphs import Graphs
from gears_engine.runtime.solver_inputs import COEFFICIENT_COLUMNS, INDEX_COLUMNS, SLOT, TIME_ROW
from gears_engine.sampling.enlarge import enlarge
from gears_engine.sampling.growth import Growth
from gears_engine.weights.transfer import upload

_Form = tuple[int, Hashable, int]
"""What a graph is fixed to: the number of rows, the denoiser's variant, and the passes a row."""


class _Parked(NamedTuple):
    state: Tensor
    difference: Tensor | None


class Runner:
    def __init__(self, backbone: Backbone, key: BatchKey, slots: int) -> None:
        device = backbone.device
        latent_size = math.prod(backbone.latent_shape(key.geometry))
        self._backbone = backbone
        self._device = device
        self._branches = key.branches
        self._geometry = key.geometry
        self._denoiser = backbone.denoiser(
            key.geometry,
            slots,
            key.branches,
            expert=key.expert,
            has_image=key.has_image,
        )

        self._state = torch.zeros(slots, 2, latent_size, device=device)
        """Per slot, the latent and the solver's last estimate of the clean one."""
        # Graphs read their per-row inputs from these two.
        self._index = torch.zeros(slots, len(INDEX_COLUMNS), dtype=torch.long, device=device)
        self._coefficients = torch.zeros(slots, len(COEFFICIENT_COLUMNS), device=device)
        self._differences = torch.zeros_like(self._state[:, 0]) if key.reuses_guidance else None
        """Per slot, positive minus negative prediction, from the last step that ran both."""

        self._give_each_row_its_own_slot()
        self._graphs = Graphs(enabled=False)
        self._steps: dict[_Form, Callable[[], None]] = {}

    def rehearse(self) -> None:
        """Launch everything once, so that it is compiled."""
        self._noise(slot=0, noising=Noising(keep=0.0, std=1.0, key=0))
        for form in self._forms():
            self._step(*form)

    def capture(self, graphs: Graphs, on_demand: bool = False) -> None:
        """Prepare each form that a step can take. One search needs few of them.

        With `on_demand`, all wait for their first use but the largest, which sizes the pool.
        """
        self._graphs = graphs
        forms = self._forms()
        for form in forms[:1] if on_demand else forms:
            self._prepared(form)

    def admit(self, row: Row, texts: Sequence[Any]) -> None:
        """Put the row's prompts, image and latent into its slot."""
        row.variant = self._denoiser.assign(row.slot, texts, row.image)
        if row.parked is not None:
            self._unpark(row)
            return

        rollout = row.rollout
        if rollout.growth is not None:
            self._grow(row.slot, rollout.state, rollout.growth)
        elif rollout.state is not None:
            self._state[row.slot].copy_(rollout.state)
        for noising in rollout.noisings:
            self._noise(row.slot, noising)

    def park(self, row: Row) -> None:
        """Copy the row out of its slot, so that it can go on later exactly where it was."""
        difference = None if self._differences is None else self._differences[row.slot].clone()
        row.parked = _Parked(self._state[row.slot].clone(), difference)

    def step(self, rows: Sequence[Row]) -> None:
        """Take the next step of each row. All have the same variant and number of passes."""
        size = len(rows)
        index, coefficients = solver_inputs.for_step(rows, self._denoiser.time_row)
        self._index[:size] = upload(index, torch.long, self._device)
        self._coefficients[:size] = upload(coefficients, torch.float32, self._device)

        passes = rows[0].passes
        if passes:
            take_step = self._prepared((size, rows[0].variant, passes))
            take_step()
        else:
            self._solve_without_prediction(self._index[:size], self._coefficients[:size])

    def state_of(self, row: Row) -> Tensor:
        """A copy, because the slot goes to another row."""
        state = self._state[row.slot].clone()
        if row.image is not None:
            self._backbone.pin_first_frame(state, row.image)
        return state

    def fill_with_noise(self) -> Tensor:
        """Overwrite every slot, and return the state in the first."""
        for slot in range(len(self._state)):
            self._noise(slot, Noising(keep=0.0, std=1.0, key=slot))
        return self._state[0]

    def full_step(self) -> Callable[[], None]:
        """A function that steps every slot with all branches, as for short prompts."""
        self._give_each_row_its_own_slot()
        slots = len(self._state)
        variant_for_short_prompts = self._denoiser.variants[-1]
        return self._prepared((slots, variant_for_short_prompts, self._branches))

    def clear(self) -> None:
        self._state.zero_()

    def _prepared(self, form: _Form) -> Callable[[], None]:
        if form not in self._steps:
            self._steps[form] = self._graphs.prepare(functools.partial(self._step, *form))
        return self._steps[form]

    def _forms(self) -> list[_Form]:
        # Largest first, so that smaller graphs fit in the memory that it leaves in the pool.
        sizes = reversed(batch_sizes(len(self._state)))
        pass_counts = [self._branches]
        if self._differences is not None:
            pass_counts.append(1)
        return list(itertools.product(sizes, self._denoiser.variants, pass_counts))

    def _give_each_row_its_own_slot(self) -> None:
        """For steps that no search asked for, whose rows must still not write to the same slot."""
        self._index[:, SLOT] = torch.arange(len(self._state), device=self._device)

    def _unpark(self, row: Row) -> None:
        self._state[row.slot].copy_(row.parked.state)
        if self._differences is not None:
            self._differences[row.slot].copy_(row.parked.difference)
        row.parked = None

    def _grow(self, slot: int, small_state: Tensor, growth: Growth) -> None:
        """Fill the slot with the enlarged latent, and no solver history."""
        backbone = self._backbone
        latent, estimate = self._state[slot]
        self._noise(slot, Noising(keep=0.0, std=1.0, key=growth.key))
        noise = backbone.to_pixels(latent, self._geometry)
        small = backbone.to_pixels(small_state[0], growth.source)

        # `enlarge` wants the height and the width last.
        grown = enlarge(small.movedim(-1, 1), noise.movedim(-1, 1), growth)
        latent.copy_(backbone.to_patches(grown.movedim(1, -1)))
        estimate.zero_()

    def _noise(self, slot: int, noising: Noising) -> None:
        index, coefficients = solver_inputs.for_noising(slot, noising)
        device_index = upload(index, torch.long, self._device)
        device_coefficients = upload(coefficients, torch.float32, self._device)
        self._solve_without_prediction(device_index, device_coefficients)

    def _solve_without_prediction(self, index: Tensor, coefficients: Tensor) -> None:
        self._backbone.ops.solver_step(self._state, None, index, coefficients)

    def _step(self, size: int, variant: Hashable, branches: int) -> None:
        """What a graph holds, so it must read no value on the host."""
        index = self._index[:size]
        slots = index[:, SLOT]
        time_rows = index[:, TIME_ROW]
        # The gathered latents get no name, so that they are freed as soon as the pass is over.
        prediction = self._denoiser(self._state[slots, 0], time_rows, slots, variant, branches)

        if self._differences is not None:
            positive = prediction[0].float()
            if branches > 1:
                negative = prediction[1]
                self._differences.index_copy_(0, slots, positive - negative)
            else:
                negative = positive - self._differences[slots]
                prediction = torch.stack((positive, negative))

        self._backbone.ops.solver_step(self._state, prediction, index, self._coefficients[:size])
