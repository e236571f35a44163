"""Cuts a stretch of the schedule into legs, each of which has one expert and one size."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from gears_engine.core.settings import Settings
from gears_engine.core.work import BatchKey, GuidedStep
from gears_engine.sampling.growth import Enlargement, growth_level
from gears_engine.sampling.solvers import Step


class Stretch(NamedTuple):
    """The steps from `start` up to `stop`, and how to take them, as `Schedule.steps` reads it."""

    sampler: str
    start: int
    stop: int
    eta: float = 0.0
    history: bool = False
    skip: int = 0


class Leg(NamedTuple):
    """The steps of one request to the executor. No skip or guidance difference outlives it."""

    steps: list[GuidedStep]
    batch_key: BatchKey
    is_small: bool = False
    grows_at: int | None = None
    """If the latent must grow first, the step that it was about to take at its small size."""


class Course:
    """The experts and sizes that the steps of one search go through."""

    def __init__(self, settings: Settings, has_image: bool) -> None:
        self.schedule = settings.noise_schedule()
        self._settings = settings
        self._keys = [BatchKey.of(settings, expert, has_image) for expert in range(settings.experts)]
        self.decoding_key = self._keys[-1]
        self.second_expert_step = self._first_step_below(settings.boundary)

        self.small = settings.small_geometry or settings.geometry
        self.enlargement = Enlargement(self.small, settings.geometry, self.schedule.levels)
        self.growth_step = self._choose_growth_step()
        """A draft is small until it enters this step. That is 0 if it never is."""

    def legs(self, stretch: Stretch, is_small: bool) -> list[Leg]:
        if stretch.start >= stretch.stop:
            return []
        if not is_small:
            return self._at_full_size(stretch)
        if stretch.stop <= self.growth_step:
            return [self.small_leg(self._steps(stretch))]
        return self.through_growth(stretch)

    def through_growth(self, stretch: Stretch) -> list[Leg]:
        """The legs that take a small latent to the end of `stretch`, at full size."""
        legs = []
        if stretch.start < self.growth_step:
            # Growing drops the solver's history, so the last small step need not renew it.
            while_small = stretch._replace(stop=self.growth_step)
            legs.append(self.small_leg(self._steps(while_small, runs_last=False)))
        grows_at = max(stretch.start, self.growth_step)
        once_grown = stretch._replace(start=self.enlargement.rejoining_step(grows_at), history=False)
        return legs + grown_first(self._at_full_size(once_grown), grows_at)

    def small_leg(self, steps: Sequence[Step]) -> Leg:
        """Drafts grow before the experts change, so small steps are always the first expert's."""
        batch_key = self._keys[0]._replace(geometry=self.small)
        return Leg(self._guided(steps, expert=0), batch_key, is_small=True)

    def full_legs(self, steps: Sequence[Step]) -> list[Leg]:
        legs = []
        for expert, its_steps in groupby(steps, key=self._expert_of):
            legs.append(Leg(self._guided(list(its_steps), expert), self._keys[expert]))
        return legs

    def in_full_passes(self, nfe: int, small_nfe: int) -> float:
        """What a budget is charged: a small pass counts by its share of the pixels."""
        full = self._settings.geometry
        share = self.small.width * self.small.height / (full.width * full.height)
        return nfe - small_nfe + share * small_nfe

    def _at_full_size(self, stretch: Stretch) -> list[Leg]:
        """Each expert's part begins and ends with a prediction. The solver's history spans both."""
        switch = min(max(self.second_expert_step, stretch.start), stretch.stop)
        first = self._steps(stretch._replace(stop=switch))
        second = self._steps(stretch._replace(start=switch, history=stretch.history or bool(first)))
        return self.full_legs(first + second)

    def _steps(self, stretch: Stretch, runs_last: bool = True) -> list[Step]:
        return self.schedule.steps(**stretch._asdict(), runs_last=runs_last)

    def _expert_of(self, step: Step) -> int:
        return 0 if step.number < self.second_expert_step else 1

    def _guided(self, steps: Sequence[Step], expert: int) -> list[GuidedStep]:
        settings = self._settings
        guided: list[GuidedStep] = []
        for step in steps:
            # A leg's first step runs every branch.
            reuses_guidance = bool(guided) and self.schedule.levels[step.number] < settings.reuse_guidance
            if step.q == 0:
                passes = 0  # It needs no prediction.
            elif reuses_guidance:
                passes = 1
            else:
                passes = settings.branches_of(expert)
            guided.append(GuidedStep(solver=step, guidance=settings.guidance_of(expert), passes=passes))
        return guided

    def _first_step_below(self, boundary: float | None) -> int:
        """A step at the boundary itself is the first expert's, also if rounding left it a hair below."""
        if boundary is not None:
            for step, level in enumerate(self.schedule.levels):
                if round(level, 9) < boundary:
                    return step
        return len(self.schedule)

    def _choose_growth_step(self) -> int:
        settings = self._settings
        if settings.small_geometry is None:
            return 0
        level = settings.grow_at
        if level is None:
            assert settings.spectrum is not None  # `Settings` requires one of the two.
            level = growth_level(settings.spectrum, self.small)
        # A grown latent is noisier than it was. Growing after the switch would need the first expert again.
        latest = min(self.second_expert_step, len(self.schedule) - 1)
        step = self.enlargement.growth_step(level, latest)
        saves_a_step = self.enlargement.rejoining_step(step) > 0
        return step if saves_a_step else 0


def grown_first(legs: list[Leg], grows_at: int) -> list[Leg]:
    """`legs` for a latent that is still small, and about to take step `grows_at`."""
    return [legs[0]._replace(grows_at=grows_at), *legs[1:]]
