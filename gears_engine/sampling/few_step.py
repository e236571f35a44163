"""The schedule of a distilled model, which knows only its trained levels and its own kind of step."""

from collections.abc import Sequence

from gears_engine.sampling.schedule import Schedule
from gears_engine.sampling.solvers import Step


class FewStepSchedule(Schedule):
    """`sampler` is the model's own: "euler", or "renoise", which noises the clean estimate afresh."""

    def __init__(self, levels: Sequence[float], sampler: str) -> None:
        super().__init__(levels)
        self._sampler = sampler

    def timestep(self, level: float) -> float:
        """Distilled models were trained on timesteps that are not truncated."""
        return round(1000 * level, 9)  # 1000 * (833.3 / 1000) need not be 833.3.

    def step(self, sampler: str, *, start: int, stop: int, eta: float, previous: int | None) -> Step:
        """Always of first order. The model's own step stands in for the plain and the released one.

        The released edit sampler adds noise that it never removes. Over steps this long, the latent
        would be far noisier than the level that the model is told next.
        """
        if sampler in ("sde", "released"):
            sampler = self._sampler
        return super().step(sampler, start=start, stop=stop, eta=eta, previous=None)

    def noisy_step(self, number: int, history: bool = False) -> Step:
        """Euler's step has no noise, so a first-order SDE step between the same levels is taken."""
        sampler = "renoise" if self._sampler == "renoise" else "sde"
        return super().step(sampler, start=number, stop=number + 1, eta=0, previous=None)

    def latest_repair_step(self, repairs: int) -> int:
        """A repair takes the model's own steps, so the last serves as well as any."""
        return len(self) - 1
