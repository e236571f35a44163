"""Decodes and scores the candidates of one search, and knows which of them is best."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from gears_engine.core.errors import SearchError
from gears_engine.core.result import Cost
from gears_engine.core.scoring import to_scores
from gears_engine.core.settings import Settings
from gears_engine.core.types import Candidate, Fallback
from gears_engine.core.work import BatchKey, Decoded, Evaluation, Executor
from gears_engine.search.samples import Fitness, Latent, Sample, total

FINALISTS = 2
"""After ranking on the tiny decoder, this many candidates are decoded and scored in full."""

Watcher = Callable[[Sample], None]
"""Is called on the event loop. The sample's frames are page-locked, so it must copy what it keeps."""


@dataclass(kw_only=True, eq=False)
class Judge:
    executor: Executor
    settings: Settings
    prompt: str
    batch_key: BatchKey
    asks_for_previews: bool
    cost: Cost
    candidates: list[Candidate]
    fallbacks: list[Fallback]
    on_scored: Watcher | None = None
    on_best: Watcher | None = None

    leader: Sample | None = None
    """The best total so far, if anyone wants it. It is a copy, which the method cannot release."""
    _has_previews: bool | None = None
    """Whether the tiny decoder really answers. It is None until a sound video has come."""
    _last_choice: list[Sample] = field(default_factory=list)
    """The finalists of the latest call of `best`, which ranked them by `_last_fitness`."""
    _last_fitness: Fitness = total
    _uses_of_names: Counter[str] = field(default_factory=Counter)

    def new_id(self, name: str) -> str:
        """A user's method may score two videos under one name, but records and files go by the id."""
        self._uses_of_names[name] += 1
        uses = self._uses_of_names[name]
        return name if uses == 1 else self.new_id(f"{name} ({uses})")

    async def score(self, clean: Latent, candidate: Candidate) -> Sample:
        """Fill in `candidate`, and record it."""
        if self.settings.keep_latents:
            candidate.latent = await self.executor.latent_of(clean.state, self.batch_key)
        evaluation = await self._evaluate(clean, preview=self.asks_for_previews)
        if self.asks_for_previews:
            self._note_decoder(evaluation.video)
        self._fill_in(candidate, evaluation)
        self.candidates.append(candidate)

        sample = Sample(candidate, latent=clean, frames=evaluation.video.frames)
        if self.on_scored:
            self.on_scored(sample)
        self._note_if_best(sample)
        return sample

    def leaders(self, samples: Iterable[Sample], fitness: Fitness) -> list[Sample]:
        """The valid samples that may yet win, fittest first. Of equals, the earlier comes first."""
        valid = [sample for sample in dict.fromkeys(samples) if sample.valid]
        ranked = sorted(valid, key=lambda sample: fitness(sample.scores), reverse=True)
        return ranked[: FINALISTS if self._has_previews else 1]

    def best(self, samples: Iterable[Sample], fitness: Fitness) -> Sample:
        leaders = self.leaders(samples, fitness)
        if not leaders:
            reasons = {fallback.reason for fallback in self.fallbacks if fallback.stage == "score"}
            raise SearchError(f"no candidate is usable: {'; '.join(sorted(reasons))}")
        if self._has_previews:
            self._last_choice = leaders
            self._last_fitness = fitness
        return leaders[0]

    def finalists_with(self, winner: Sample) -> tuple[list[Sample], Fitness]:
        """A method's winner, those whom it beat most narrowly, and what it was chosen by."""
        choice = self._last_choice
        self._last_choice = []
        if not choice or choice[0] is not winner:
            return [winner], total
        return [sample for sample in choice if not sample.is_released], self._last_fitness

    async def in_full(self, sample: Sample) -> Sample:
        """The same candidate, with the full decoder's video and scores in place of a preview's."""
        evaluation = await self._evaluate(sample.latent, preview=False)
        self._fill_in(sample.candidate, evaluation)
        rescored = Sample(sample.candidate, latent=sample.latent, frames=evaluation.video.frames)
        if self.on_scored:
            self.on_scored(rescored)
        return rescored

    async def _evaluate(self, clean: Latent, preview: bool) -> Evaluation:
        self.cost.decodes += 1
        if not preview:
            return await self.executor.evaluate(clean.state, self.batch_key, self.prompt)
        evaluation = await self.executor.evaluate(clean.state, self.batch_key, self.prompt, preview=True)
        if evaluation.video.is_preview:
            self.cost.preview_decodes += 1
        return evaluation

    def _note_decoder(self, video: Decoded) -> None:
        if video.fault:
            return
        if self._has_previews is None:
            self._has_previews = video.is_preview
            if not video.is_preview:
                reason = video.preview_refusal or "this model has no tiny decoder"
                self.fallbacks.append(Fallback("tiny_decoder", reason))
        elif self._has_previews != video.is_preview:
            raise SearchError("the decoder changed during the search, so its scores cannot be compared")

    def _fill_in(self, candidate: Candidate, evaluation: Evaluation) -> None:
        video = evaluation.video
        if video.note:
            self.fallbacks.append(Fallback("decode", video.note, candidate.id))
        scores = None if video.fault else to_scores(evaluation.scores, self.settings.reward_weights)
        if scores is None:
            candidate.route = "invalid"
            self.fallbacks.append(Fallback("score", video.fault or "the reward is not finite", candidate.id))

        candidate.scores = scores
        candidate.is_preview = video.is_preview
        if video.is_preview:
            candidate.preview_scores = scores
        if self.settings.keep_candidates:
            candidate.video = video.frames.copy()  # The original is page-locked.

    def _note_if_best(self, sample: Sample) -> None:
        is_wanted = self.on_best is not None or self.settings.time_limit is not None
        if not is_wanted or not sample.valid:
            return
        if self.leader is None or sample.scores.total > self.leader.scores.total:
            self.leader = replace(sample)
            if self.on_best:
                self.on_best(self.leader)
