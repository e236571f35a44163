"""The primitives that searches are written in. They count the cost and keep the record."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Sequence
from dataclasses import replace
from functools import partial
from random import Random
from typing import TYPE_CHECKING, Any, TypeVar

from gears_engine.core.declarations import DECLARED, MethodSettings
from gears_engine.core.errors import SearchError
from gears_engine.core.items import Item
from gears_engine.core.result import Cost
from gears_engine.core.settings import Settings
from gears_engine.core.types import Candidate, Fallback, Focus
from gears_engine.core.work import Conditioning, Executor, Noising, Rollout
from gears_engine.sampling.solvers import Step
from gears_engine.search.course import Course, Leg, Stretch, grown_first
from gears_engine.search.judge import Judge, Watcher
from gears_engine.search.keywords import keyword_values
from gears_engine.search.noise_keys import noise_key
from gears_engine.search.rewriter import Rewriter
from gears_engine.search.samples import Fitness, Latent, Sample, total
from gears_engine.search.sizes import sizes_of

if TYPE_CHECKING:
    from asyncio import Task

T = TypeVar("T")

EDIT_ETA = 0.5
"""The paper's strength of an edit sampler's noise."""


class Context:
    """One search for one item: all that a method can see and do."""

    def __init__(
        self,
        executor: Executor,
        item: Item,
        settings: Settings,
        *,
        on_scored: Watcher | None = None,
        on_best: Watcher | None = None,
        began: Callable[[], Awaitable[object]] | None = None,
        idle_passes: Callable[[], float] | None = None,
    ) -> None:
        """The keywords are the engine's hooks.

        `on_scored` gets every sample, and a finalist once more with its full scores. `on_best` gets
        each that has the best total so far. The time limit runs from when `began` returns.
        `idle_passes` says how many passes' time the device would lose if it had to wait for a diagnosis
        now, which is 0 while it has other searches to serve.
        """
        # asyncio would slow down `gears --help`.
        from gears_engine.search.concurrency import Tasks
        from gears_engine.search.lifecycle import Lifecycle
        from gears_engine.search.time_limit import TimeLimit

        if item.negative_prompt is not None:
            settings = settings.changed(negative_prompt=item.negative_prompt)
        self._course = Course(settings, has_image=item.image is not None)
        self.settings = settings
        self.sizes = sizes_of(settings)
        self.schedule = self._course.schedule
        self.prompt = item.prompt
        self.image = item.image

        self.cost = Cost()
        self.candidates: list[Candidate] = []
        self.fallbacks: list[Fallback] = []

        seed = item.seeded().seed
        assert seed is not None
        self._seed = seed
        self._executor = executor
        self._idle_passes = idle_passes
        self._grid = self.schedule.steps("sde", 0, len(self.schedule))
        self._tasks = Tasks()
        self._time_limit = TimeLimit(settings.time_limit, began)

        ignored = DECLARED.get(settings.method, MethodSettings).of(settings).ignored()
        self._judge = Judge(
            executor=executor,
            settings=settings,
            prompt=item.prompt,
            batch_key=self._course.decoding_key,
            asks_for_previews=settings.tiny_decoder and "tiny_decoder" not in ignored,
            cost=self.cost,
            candidates=self.candidates,
            fallbacks=self.fallbacks,
            on_scored=on_scored,
            on_best=on_best,
        )
        self._rewriter = Rewriter(
            executor=executor,
            item=item,
            seed=seed,
            cost=self.cost,
            fallbacks=self.fallbacks,
            start=self._tasks.start,
        )
        self._lifecycle = Lifecycle(
            settings=settings,
            tasks=self._tasks,
            judge=self._judge,
            rewriter=self._rewriter,
            time_limit=self._time_limit,
        )

    async def run(self, method: Method) -> Sample:
        return await self._lifecycle.run(lambda: method(self, **keyword_values(method, self.settings)))

    @property
    def expanded_prompt(self) -> str | None:
        """What new latents are generated from in place of `prompt`, if the diagnoser expanded it."""
        return self._lifecycle.expanded_prompt

    @property
    def cut_short(self) -> bool:
        """Whether the time limit ended the search."""
        return self._lifecycle.cut_short

    # Adding noise. It costs nothing, because it is only noted until the next rollout starts.

    def noise(self, name: str) -> Latent:
        """Pure noise, before the first step."""
        _, noise_weight = self.schedule.mixture(0)  # A few distilled models start just below 1.
        noising = self._noising(name, keep=0.0, std=noise_weight)
        prompt = self.expanded_prompt or self.prompt
        return Latent(name=name, prompt=prompt, step=0, noisings=(noising,), is_small=self._course.growth_step > 0)

    def renoise(self, clean: Latent, level: float, name: str, prompt: str | None = None) -> Latent:
        """Take a clean latent back to the step nearest `level`, with no solver history."""
        return self.renoise_to_step(clean, self.schedule.nearest(level), name, prompt)

    def renoise_to_step(
        self,
        clean: Latent,
        step: int,
        name: str,
        prompt: str | None = None,
    ) -> Latent:
        clean_weight, noise_weight = self.schedule.mixture(step)
        noising = self._noising(name, keep=clean_weight, std=noise_weight)
        return Latent(
            name=name,
            prompt=prompt or clean.prompt,
            step=step,
            state=clean.state,
            noisings=(*clean.noisings, noising),
            level=self.schedule.levels[step],
            is_small=clean.is_small,
        )

    def mutate(self, latent: Latent, name: str, keep: float = 1.0, std: float = 0.0) -> Latent:
        """`keep * latent + std * noise` at the same step, with no solver history.

        By default only the name is new.
        """
        noising = self._noising(name, keep=keep, std=std)
        return replace(latent, name=name, has_history=False, noisings=(*latent.noisings, noising))

    def random(self, name: str) -> Random:
        """Random choices that depend on the item's seed and on `name` alone."""
        return Random(self._key(name, "choices"))

    def _noising(self, name: str, keep: float, std: float) -> Noising:
        return Noising(keep=keep, std=std, key=self._key(name, "noise"))

    def _key(self, name: str, purpose: str) -> int:
        return noise_key(self._seed, name, purpose)

    # Denoising.

    async def rollout(
        self,
        latent: Latent,
        sampler: str = "sde",
        until: int | None = None,
        eta: float = EDIT_ETA,
    ) -> Latent:
        """Denoise up to step `until`, by default to the end. `eta` is for the edit samplers.

        Unless work is skipped, stopping on the way does not change the result.
        """
        stop = len(self.schedule) if until is None else until
        return await self._take(latent, self._legs(latent, sampler, stop, eta), stop)

    def passes_from(self, latent: Latent) -> float:
        """What a budget would be charged for denoising `latent` to the end."""
        legs = self._legs(latent, "sde", len(self.schedule), EDIT_ETA)
        small_legs = [leg for leg in legs if leg.is_small]
        return self._course.in_full_passes(nfe=_passes(legs), small_nfe=_passes(small_legs))

    async def branch(self, latent: Latent, names: Iterable[str]) -> list[Latent]:
        """One noisy step for each name, at the cost of one: the children differ only in its noise."""
        course = self._course
        if latent.is_small and latent.step >= course.growth_step:
            # It grows and catches up first, since the children differ only in one step.
            legs = course.through_growth(Stretch("sde", start=latent.step, stop=latent.step))
            latent = await self._take(latent, legs, stop=latent.step)

        step = self.schedule.noisy_step(latent.step, latent.has_history)
        without_noise = [step._replace(d=0.0)]
        legs = [course.small_leg(without_noise)] if latent.is_small else course.full_legs(without_noise)
        mean = await self._take(latent, legs, stop=latent.step + 1)

        children = []
        for name in names:
            child = self.mutate(mean, name, std=step.d)
            # This noise completes the step, so unlike a mutation it leaves the history valid.
            children.append(replace(child, has_history=True))
        return children

    async def look_ahead(self, latent: Latent, jumps: int) -> Latent:
        """A rough clean latent of full size, by at most `jumps` deterministic steps.

        They go between timesteps of the grid that are spaced as evenly as it allows.
        """
        start = self._course.enlargement.rejoining_step(latent.step) if latent.is_small else latent.step
        end = len(self.schedule)
        stops = {start, end}
        ahead = self._grid[start:]
        if ahead:
            for jump in range(1, jumps):
                timestep = ahead[0].timestep * jump / jumps
                stops.add(_nearest_step(ahead, timestep).number)
        legs = self._course.full_legs(self.schedule.jumps(sorted(stops)))
        if latent.is_small:
            legs = grown_first(legs, grows_at=latent.step)
        return await self._take(latent, legs, end)

    def _legs(self, latent: Latent, sampler: str, stop: int, eta: float) -> list[Leg]:
        stretch = Stretch(
            sampler,
            start=latent.step,
            stop=stop,
            eta=eta,
            history=latent.has_history,
            skip=self.settings.skip_steps,
        )
        return self._course.legs(stretch, is_small=latent.is_small)

    async def _take(self, latent: Latent, legs: Sequence[Leg], stop: int) -> Latent:
        """Have the executor take `legs`, which end before step `stop`."""
        if not legs:
            return latent
        if legs[0].grows_at is not None and latent.noisings:
            # That noise is of the small size, and an executor adds noise only after growing.
            standing_still = Step(number=latent.step, timestep=0, p=0.0, q=0.0, a=1.0, b=0.0, c=0.0, d=0.0)
            legs = [self._course.small_leg([standing_still]), *legs]

        self._spend(legs)
        state = latent.state
        noisings = latent.noisings
        for leg in legs:
            state = await self._executor.rollout(self._request(latent, leg, state, noisings))
            noisings = ()
        return replace(latent, step=stop, state=state, has_history=True, noisings=(), is_small=legs[-1].is_small)

    def _request(self, latent: Latent, leg: Leg, state: Any, noisings: Sequence[Noising]) -> Rollout:
        growth = None
        if leg.grows_at is not None:
            growth = self._course.enlargement.growth(leg.grows_at, key=self._key(latent.name, "growth"))
        # A grown latent takes some steps a second time, and must not meet the same noise again.
        purpose = "small steps" if leg.is_small else "steps"
        return Rollout(
            name=latent.name,
            state=state,
            growth=growth,
            noisings=noisings,
            steps=leg.steps,
            key=self._key(latent.name, purpose),
            conditioning=Conditioning(
                text=latent.prompt,
                negative_text=self.settings.negative_prompt,
                image=self.image,
            ),
            batch_key=leg.batch_key,
            rank=self._tasks.rank(),
        )

    @property
    def spent(self) -> float:
        """The passes that count against the budget so far."""
        return self._course.in_full_passes(self.cost.nfe, self.cost.small_nfe)

    def _spend(self, legs: Sequence[Leg]) -> None:
        self.cost.nfe += _passes(legs)
        self.cost.small_nfe += _passes(leg for leg in legs if leg.is_small)
        budget = self.settings.budget
        if budget is not None and self.spent > budget:
            raise SearchError(f"{self.settings.method} asked for more than its budget of {budget} NFE")

    # Scoring.

    async def score(
        self,
        clean: Latent,
        name: str | None = None,
        parent: Sample | None = None,
        round: int = 0,
    ) -> Sample:
        """Decode, and score against the original prompt.

        Values that are not finite make the sample invalid.
        """
        if clean.is_small:
            raise SearchError(f"{clean.name} is still at half size; score what rollout or look_ahead makes of it")
        candidate = Candidate(
            id=self._judge.new_id(name or clean.name),
            parent=parent.candidate.id if parent else None,
            round=round,
            prompt=clean.prompt,
            scores=None,
            level=clean.level,
        )
        sample = await self._judge.score(clean, candidate)
        if sample.valid:
            self._time_limit.note_video()
        return sample

    async def draft(self, number: int) -> Sample:
        """A plain sample. Draft `number` of a seed is the same video in every method."""
        clean = await self.rollout(self.noise(f"c{number}"))
        return await self.score(clean)

    def best(self, samples: Iterable[Sample], fitness: Fitness = total) -> Sample:
        """The fittest valid sample; the first of equals.

        If the method returns it and it is a preview, it and the runner-up are the finalists.
        """
        return self._judge.best(samples, fitness)

    # Rewriting prompts.

    async def diagnose(self, sample: Sample, focus: Focus) -> str:
        """A prompt under which to repair `sample`: the diagnoser's, or its own if there is none."""
        if not self.settings.diagnosis:
            return sample.latent.prompt
        return await self._rewriter.diagnose(sample, focus)

    def would_idle(self, passes: float) -> bool:
        """Whether the device would wait for a diagnosis that is asked with only `passes` left to run."""
        return self._idle_passes is not None and passes < self._idle_passes()

    def diagnose_ahead(self, sample: Sample, focus: Focus) -> None:
        """Ask now for what `diagnose` may want later. It changes no result, but may waste a call."""
        if self.settings.diagnosis:
            self._rewriter.ask_ahead(sample, focus)

    def withdraw_diagnosis(self, sample: Sample, focus: Focus) -> None:
        """Say that what was asked ahead, if anything, is not needed."""
        self._rewriter.withdraw(sample, focus)

    # Running work together, so that it shares the transformer's passes.

    def start(self, work: Coroutine[Any, Any, T]) -> Task[T]:
        """Run `work` beside the search. It is cancelled if the search ends first."""
        return self._tasks.start(work)

    async def gather(self, work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
        """Run all of `work`, and return its results in order."""
        return await self._tasks.gather(work)

    async def contest(
        self,
        work: Iterable[Coroutine[Any, Any, Sample]],
        fitness: Fitness = total,
    ) -> list[Sample]:
        """Like `gather`, but only a sample that may yet win keeps its latent and frames."""
        return await self._tasks.contest(work, choose_leaders=partial(self._judge.leaders, fitness=fitness))

    def as_scored(self, pool: Sequence[Task[Sample]]) -> AsyncIterator[tuple[list[Sample], int]]:
        """Each time more of `pool` is done, yield its valid samples and how many are pending.

        The samples are in the pool's order, whichever finished first.
        """
        return self._tasks.as_scored(pool)

    async def all_scored(self, pool: Sequence[Task[Sample]]) -> list[Sample]:
        """Wait for every sample of `pool`, valid or not."""
        return await self._tasks.results(pool)


Method = Callable[..., Coroutine[Any, Any, Sample]]
"""It is given a `Context`, and its own settings as keywords."""


def _nearest_step(steps: Sequence[Step], timestep: float) -> Step:
    return min(steps, key=lambda step: abs(step.timestep - timestep))


def _passes(legs: Iterable[Leg]) -> int:
    return sum(step.passes for leg in legs for step in leg.steps)
