"""A grid of noise levels, and the solver steps between them."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from gears_engine.sampling.skipping import predicting_steps, sharing_one_estimate
from gears_engine.sampling.solvers import LAST_UPDATE, SAMPLERS, Interval, Step, timestep_of


class Schedule:
    """Step i goes from `levels[i]` to `levels[i + 1]`. The levels fall, and the last is 0.

    This is for a flow model, which predicts noise minus clean. A family that was trained otherwise
    overrides `nearest`, `mixture` and `step`.
    """

    def __init__(self, levels: Sequence[float]) -> None:
        self.levels = list(levels)

    def __len__(self) -> int:
        """The number of steps."""
        return len(self.levels) - 1

    def timestep(self, level: float) -> float:
        """What the transformer is told of a noise level."""
        return timestep_of(level)

    def nearest(self, level: float) -> int:
        """The step whose timestep is nearest to `level`; the earlier one on a tie."""

        def distance(step: int) -> float:
            return abs(self.timestep(self.levels[step]) - 1000 * level)

        return min(range(len(self)), key=distance)

    def mixture(self, step: int) -> tuple[float, float]:
        """The weights of the clean latent and of the noise on entering `step`."""
        level = self.levels[step]
        return 1 - level, level

    def step(self, sampler: str, *, start: int, stop: int, eta: float, previous: int | None) -> Step:
        """One step from `levels[start]` to `levels[stop]`.

        It is of second order if `previous` names the step that made the last clean estimate.
        """
        interval = Interval(
            level=self.levels[start],
            next_level=self.levels[stop],
            previous_level=None if previous is None else self.levels[previous],
        )
        update = SAMPLERS[sampler](interval, eta) if interval.next_level > 0 else LAST_UPDATE
        return Step(
            number=start,
            timestep=self.timestep(interval.level),
            p=1.0,
            q=-interval.level,
            a=update.a,
            b=update.b,
            c=update.c,
            d=update.d,
            next_timestep=self.timestep(interval.next_level),
        )

    def steps(
        self,
        sampler: str,
        start: int,
        stop: int,
        eta: float = 0.0,
        history: bool = False,
        skip: int = 0,
        runs_last: bool = True,
    ) -> list[Step]:
        """Steps `start` up to `stop`. With `history`, the first may use the estimate before it.

        Up to `skip` in a row make no prediction, but never the first or, with `runs_last`, the last.
        """
        steps: list[Step] = []
        previous = start - 1 if history else None
        predicting = predicting_steps(self.levels, start, stop, skip, runs_last)
        for first, end in pairwise([*predicting, stop]):
            steps += self._stride(sampler, start=first, stop=end, eta=eta, previous=previous)
            previous = first
        return steps

    def noisy_step(self, number: int, history: bool = False) -> Step:
        """Step `number` with fresh noise, for a search that chooses among such noises."""
        return self.steps("sde", number, number + 1, history=history)[0]

    def jumps(self, stops: Sequence[int]) -> list[Step]:
        """First-order steps without noise, from each of `stops` to the next."""
        jumps = []
        for start, stop in pairwise(stops):
            jumps.append(self.step("ode", start=start, stop=stop, eta=0, previous=None))
        return jumps

    def repair_steps(self, levels: Sequence[float]) -> list[int]:
        """The step at which to start a repair for each of the falling `levels`.

        That is the nearest one, with three exceptions:
        - Step 0 keeps nothing of the video under repair.
        - No two repairs share a step while another is free.
        - None starts after `latest_repair_step`.
        """
        latest = self.latest_repair_step(len(levels))
        starts = [self.nearest(level) for level in levels]

        # Move each repair before the next one.
        ceiling = latest
        for i in reversed(range(len(starts))):
            starts[i] = min(starts[i], ceiling)
            ceiling = starts[i] - 1
        # That may have pushed the first ones to step 0, so now move each after the one before.
        floor = 1
        for i in range(len(starts)):
            starts[i] = min(max(starts[i], floor), latest)
            floor = starts[i] + 1
        return starts

    def latest_repair_step(self, repairs: int) -> int:
        """The last step adds no noise, so an edit sampler does nothing there. It is a last resort."""
        last = len(self) - 1
        steps_in_between = last - 1
        return last - 1 if repairs <= steps_in_between else last

    def levels_leaving(self, shares: Sequence[float]) -> list[float]:
        """The levels after which these falling `shares` of the steps are left.

        Each leaves at least one step more than the next. One that would be pure noise is left out.
        """
        levels: list[float] = []
        steps_left = 0
        for share in reversed(shares):
            steps_left = max(steps_left + 1, round(share * len(self)))
            if steps_left < len(self):
                levels.insert(0, self.levels[len(self) - steps_left])
        return levels

    def _stride(
        self,
        sampler: str,
        *,
        start: int,
        stop: int,
        eta: float,
        previous: int | None,
    ) -> list[Step]:
        """The steps from one prediction to the next."""
        whole_stride = self.step(sampler, start=start, stop=stop, eta=eta, previous=previous)
        if stop == start + 1:
            return [whole_stride]
        first_order_steps = []
        for number in range(start, stop):
            step = self.step(sampler, start=number, stop=number + 1, eta=eta, previous=None)
            first_order_steps.append(step)
        return sharing_one_estimate(first_order_steps, whole_stride)


ScheduleMaker = Callable[[int, float], Schedule]
"""Makes a model's schedule from the number of steps and the shift."""


def flow_schedule(steps: int, shift: float) -> Schedule:
    """Evenly spaced levels, which a `shift` above 1 moves towards pure noise."""
    levels = [1.0]
    for number in range(1, steps):
        even = 1 - number * (1 / steps)
        levels.append(shift * even / (1 + (shift - 1) * even))
    levels.append(0.0)
    return Schedule(levels)
