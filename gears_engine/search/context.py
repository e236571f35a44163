"""The primitives that searches are written in. They count the cost and keep the record."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence
from dataclasses import replace
from functools import partial
from random import Random
from typing import TYPE_CHECKING, Any, TypeVar

from gears_engine.core.errors import SearchError
from gears_engine.core.items import Item
from gears_engine.core.result import Cost
from gears_engine.core.scoring import to_scores
from gears_engine.core.settings import Settings
from gears_engine.core.types import Candidate, Case, Diagnosis, Fallback, Focus
from gears_engine.core.work import BatchKey, Conditioning, Executor, GuidedStep, Noising, Rollout
from gears_engine.sampling.solvers import Step
from gears_engine.search.noise_keys import mllm_seed, noise_key
from gears_engine.search.samples import Fitness, Latent, Sample, total
from gears_engine.search.shortening import shortened
from gears_engine.search.sizes import sizes_of

if TYPE_CHECKING:
    from asyncio import Task

T = TypeVar("T")


class Context:
    """One search for one item: all that a method can see and do."""

    def __init__(
        self,
        executor: Executor,
        item: Item,
        settings: Settings,
        priority: int = 0,
    ) -> None:
        from gears_engine.search.concurrency import Tasks  # asyncio would slow down `gears --help`.

        if item.negative_prompt is not None:
            settings = settings.changed(negative_prompt=item.negative_prompt)
        self.settings = settings
        self.sizes = sizes_of(settings)
        self.schedule = settings.make_schedule(settings.steps, settings.shift)
        self.prompt = item.prompt
        self.image = item.image
        self.expanded_prompt: str | None = None
        """What new latents are generated from in place of `prompt`, if the diagnoser expanded it."""

        self.cost = Cost()
        self.candidates: list[Candidate] = []
        self.fallbacks: list[Fallback] = []

        seed = item.seeded().seed
        assert seed is not None
        self._seed = seed
        self._executor = executor
        self._priority = priority
        self._batch_key = BatchKey.of(settings, has_image=item.image is not None)
        self._grid = self.schedule.steps("sde", 0, len(self.schedule))
        self._tasks = Tasks()

    async def run(self, method: Method) -> Sample:
        """Run a search, then put the record in an order that does not depend on timing."""
        if self.settings.expand_prompt:
            await self._expand()
        self._note_if_too_long("prompt", self.expanded_prompt or self.prompt)
        self._note_if_too_long("negative prompt", self.settings.negative_prompt or "")
        try:
            winner = await method(self)
        finally:
            await self._tasks.cancel_all()
        # The id's length comes first, so that c10 follows c9.
        self.candidates.sort(key=lambda each: (each.round, len(each.id), each.id))
        self.fallbacks.sort(key=lambda each: (each.candidate or "", each.stage, each.reason))
        return winner

    # Adding noise. It costs nothing, because it is only noted until the next rollout starts.

    def noise(self, name: str) -> Latent:
        """Pure noise, before the first step."""
        noising = self._noising(name, keep=0.0, std=1.0)
        prompt = self.expanded_prompt or self.prompt
        return Latent(name=name, prompt=prompt, step=0, noisings=(noising,))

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

    async def rollout(self, latent: Latent, sampler: str = "sde", until: int | None = None) -> Latent:
        """Denoise up to step `until`, by default to the end.

        Unless work is skipped, stopping on the way does not change the result.
        """
        stop = len(self.schedule) if until is None else until
        steps = self.schedule.steps(
            sampler,
            start=latent.step,
            stop=stop,
            eta=self.settings.eta,  # GEARS declares it, but any method may use an edit sampler.
            history=latent.has_history,
            skip=self.settings.skip_steps,
        )
        return await self._take(latent, steps, stop)

    async def branch(self, latent: Latent, names: Iterable[str]) -> list[Latent]:
        """One SDE step for each name, at the cost of one: the children differ only in its noise."""
        stop = latent.step + 1
        step = self.schedule.steps("sde", latent.step, stop, history=latent.has_history)[0]
        step_without_noise = step._replace(d=0.0)
        mean = await self._take(latent, [step_without_noise], stop)

        children = []
        for name in names:
            child = self.mutate(mean, name, std=step.d)
            # This noise completes the step, so unlike a mutation it leaves the history valid.
            children.append(replace(child, has_history=True))
        return children

    async def look_ahead(self, latent: Latent, jumps: int) -> Latent:
        """A rough clean latent, by at most `jumps` deterministic steps.

        They go between timesteps of the grid that are spaced as evenly as it allows.
        """
        end = len(self.schedule)
        stops = {latent.step, end}
        ahead = self._grid[latent.step :]
        if ahead:
            for jump in range(1, jumps):
                timestep = ahead[0].timestep * jump / jumps
                stops.add(_nearest_step(ahead, timestep).number)
        steps = self.schedule.jumps(sorted(stops))
        return await self._take(latent, steps, end)

    async def _take(self, latent: Latent, steps: Sequence[Step], stop: int) -> Latent:
        """Have the executor take `steps`, which end before step `stop`."""
        if not steps:
            return latent
        rollout = Rollout(
            name=latent.name,
            state=latent.state,
            noisings=latent.noisings,
            steps=[self._guided(step, is_first=step is steps[0]) for step in steps],
            key=self._key(latent.name, "steps"),
            conditioning=Conditioning(
                text=latent.prompt,
                negative_text=self.settings.negative_prompt,
                image=self.image,
            ),
            batch_key=self._batch_key,
            priority=self._priority,
        )
        self._spend(rollout.nfe)
        state = await self._executor.rollout(rollout)
        return replace(latent, step=stop, state=state, has_history=True, noisings=())

    def _guided(self, step: Step, is_first: bool) -> GuidedStep:
        level = self.schedule.levels[step.number]
        # A rollout's first step runs every branch, so no guidance difference outlives its rollout.
        reuses_guidance = level < self.settings.reuse_guidance and not is_first
        if step.q == 0:
            passes = 0  # It needs no prediction.
        elif reuses_guidance:
            passes = 1
        else:
            passes = self.settings.branches
        return GuidedStep(solver=step, guidance=self.settings.guidance, passes=passes)

    def _spend(self, nfe: int) -> None:
        self.cost.nfe += nfe
        budget = self.settings.budget
        if budget is not None and self.cost.nfe > budget:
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
        self.cost.decodes += 1
        evaluation = await self._executor.evaluate(clean.state, self._batch_key, self.prompt)
        video = evaluation.video
        candidate = Candidate(
            id=name or clean.name,
            parent=parent.candidate.id if parent else None,
            round=round,
            prompt=clean.prompt,
            scores=None,
            level=clean.level,
        )
        if video.note:
            self.fallbacks.append(Fallback("decode", video.note, candidate.id))

        fault = video.fault
        scores = None if fault else to_scores(evaluation.scores, self.settings.reward_weights)
        if not fault and scores is None:
            fault = "the reward is not finite"
        if fault:
            candidate.route = "invalid"
            self.fallbacks.append(Fallback("score", fault, candidate.id))
        else:
            candidate.scores = scores

        if self.settings.keep_candidates:
            candidate.video = video.frames.copy()  # The original is page-locked.
        self.candidates.append(candidate)
        return Sample(candidate, latent=clean, frames=video.frames)

    async def draft(self, number: int) -> Sample:
        """A plain sample. Draft `number` of a seed is the same video in every method."""
        clean = await self.rollout(self.noise(f"c{number}"))
        return await self.score(clean)

    def best(self, samples: Iterable[Sample], fitness: Fitness = total) -> Sample:
        """The fittest valid sample; the first of equals."""
        valid = [sample for sample in samples if sample.valid]
        if not valid:
            reasons = {fallback.reason for fallback in self.fallbacks if fallback.stage == "score"}
            raise SearchError(f"no candidate is usable: {'; '.join(sorted(reasons))}")
        return max(valid, key=lambda sample: fitness(sample.scores))

    # Rewriting prompts.

    async def diagnose(self, sample: Sample, focus: Focus) -> str:
        """A prompt under which to repair `sample`: the diagnoser's, or its own if there is none."""
        from gears_engine.core.video import keyframes  # numpy would slow down `gears --help`.

        name = sample.candidate.id
        current_prompt = sample.latent.prompt
        if not self.settings.diagnosis:
            return current_prompt
        self.cost.mllm_calls += 1
        case = Case(
            original_prompt=self.prompt,
            prompt=current_prompt,
            focus=focus,
            scores=sample.scores,
            keyframes=keyframes(sample.frames),
            seed=mllm_seed(self._seed, name, purpose=f"diagnosis {focus}"),
            image=self.image,
        )
        diagnosis = await self._executor.diagnose(case)
        rewritten = self._rewritten_prompt(diagnosis, stage="diagnosis", candidate=name)
        return rewritten or current_prompt

    async def _expand(self) -> None:
        self.cost.mllm_calls += 1
        seed = mllm_seed(self._seed, name="prompt", purpose="expansion")
        expansion = await self._executor.expand(self.prompt, seed)
        self.expanded_prompt = self._rewritten_prompt(expansion, stage="expansion", candidate=None)

    def _rewritten_prompt(
        self,
        diagnosis: Diagnosis,
        stage: str,
        candidate: str | None,
    ) -> str | None:
        """The diagnoser's prompt, cut to fit the text encoder. Its tokens are counted."""
        self.cost.mllm_input_tokens += diagnosis.input_tokens
        self.cost.mllm_output_tokens += diagnosis.output_tokens
        prompt = diagnosis.prompt or ""
        if not prompt.strip():
            reason = diagnosis.reason or "no prompt was returned"
            self.fallbacks.append(Fallback(stage, reason, candidate))
            return None

        count_tokens = self._executor.count_tokens
        limit = self._executor.token_limit
        tokens = count_tokens(prompt)
        if tokens > limit:
            prompt = shortened(prompt, count_tokens, limit)
            reason = f"the rewritten prompt was cut from {tokens} to {count_tokens(prompt)} tokens"
            self.fallbacks.append(Fallback("text", reason, candidate))
        return prompt

    def _note_if_too_long(self, kind: str, text: str) -> None:
        tokens = self._executor.count_tokens(text)
        limit = self._executor.token_limit
        if tokens > limit:
            reason = f"the {kind} has {tokens} tokens; the model reads {limit}"
            self.fallbacks.append(Fallback("text", reason))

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
        """Like `gather`, but only the `best` of the samples keeps its latent and frames."""
        return await self._tasks.contest(work, choose_best=partial(self.best, fitness=fitness))

    def as_scored(self, pool: Sequence[Task[Sample]]) -> AsyncIterator[tuple[list[Sample], int]]:
        """Each time more of `pool` is done, yield its valid samples and how many are pending.

        The samples are in the pool's order, whichever finished first.
        """
        return self._tasks.as_scored(pool)

    async def all_scored(self, pool: Sequence[Task[Sample]]) -> list[Sample]:
        """Wait for every sample of `pool`, valid or not."""
        return await self._tasks.results(pool)


Method = Callable[[Context], Coroutine[Any, Any, Sample]]


def _nearest_step(steps: Sequence[Step], timestep: float) -> Step:
    return min(steps, key=lambda step: abs(step.timestep - timestep))
