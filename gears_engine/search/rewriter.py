"""Asks the diagnoser for the new prompts of one search, and counts what that costs."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from gears_engine.core.items import Item
from gears_engine.core.result import Cost
from gears_engine.core.types import Case, Diagnosis, Fallback, Focus
from gears_engine.core.work import Executor
from gears_engine.search.noise_keys import mllm_seed
from gears_engine.search.samples import Sample
from gears_engine.search.shortening import shortened

if TYPE_CHECKING:
    from asyncio import Task


@dataclass(kw_only=True, eq=False)
class Rewriter:
    executor: Executor
    item: Item
    seed: int
    cost: Cost
    fallbacks: list[Fallback]
    start: Callable[[Coroutine[Any, Any, Diagnosis]], Task[Diagnosis]]

    _asked_ahead: dict[tuple[Sample, Focus], Task[Diagnosis]] = field(default_factory=dict)

    async def diagnose(self, sample: Sample, focus: Focus) -> str:
        """The diagnoser's prompt for `sample`, or the sample's own if there is none."""
        current_prompt = sample.latent.prompt
        asked = self._asked_ahead.pop((sample, focus), None)
        if asked is None:
            diagnosis = await self._ask(self._counted_case(sample, focus))
        else:
            self.cost.unused_mllm_calls -= 1
            diagnosis = await asked
        rewritten = self._fitted_prompt(diagnosis, stage="diagnosis", candidate=sample.candidate.id)
        return rewritten or current_prompt

    def ask_ahead(self, sample: Sample, focus: Focus) -> None:
        """Send the very request that `diagnose` would. Until that is called, it counts as unused."""
        if (sample, focus) not in self._asked_ahead:
            self.cost.unused_mllm_calls += 1
            self._asked_ahead[sample, focus] = self.start(self._ask(self._counted_case(sample, focus)))

    def withdraw(self, sample: Sample, focus: Focus) -> None:
        """Stop waiting for a reply that was asked ahead, so that it holds up no other request."""
        asked = self._asked_ahead.pop((sample, focus), None)
        if asked is not None:
            asked.cancel()

    def forget(self) -> None:
        """Let go of the samples whose replies nobody came for."""
        self._asked_ahead.clear()

    async def expand(self) -> str | None:
        self.cost.mllm_calls += 1
        seed = mllm_seed(self.seed, name="prompt", purpose="expansion")
        if self.item.image is None:
            expansion = await self.executor.expand(self.item.prompt, seed)
        else:
            expansion = await self.executor.expand(self.item.prompt, seed, image=self.item.image)
        self._count_tokens(expansion)
        return self._fitted_prompt(expansion, stage="expansion", candidate=None)

    def note_if_too_long(self, kind: str, text: str) -> None:
        tokens = self.executor.count_tokens(text)
        limit = self.executor.token_limit
        if tokens > limit:
            reason = f"the {kind} has {tokens} tokens; the model reads {limit}"
            self.fallbacks.append(Fallback("text", reason))

    def _counted_case(self, sample: Sample, focus: Focus) -> Case:
        from gears_engine.core.video import keyframes  # numpy would slow down `gears --help`.

        self.cost.mllm_calls += 1
        return Case(
            original_prompt=self.item.prompt,
            prompt=sample.latent.prompt,
            focus=focus,
            scores=sample.scores,
            keyframes=keyframes(sample.frames),
            seed=mllm_seed(self.seed, sample.candidate.id, purpose=f"diagnosis {focus}"),
            image=self.item.image,
        )

    async def _ask(self, case: Case) -> Diagnosis:
        diagnosis = await self.executor.diagnose(case)
        self._count_tokens(diagnosis)
        return diagnosis

    def _count_tokens(self, diagnosis: Diagnosis) -> None:
        self.cost.mllm_input_tokens += diagnosis.input_tokens
        self.cost.mllm_output_tokens += diagnosis.output_tokens

    def _fitted_prompt(self, diagnosis: Diagnosis, stage: str, candidate: str | None) -> str | None:
        """The diagnoser's prompt, cut to fit the text encoder."""
        prompt = diagnosis.prompt or ""
        if not prompt.strip():
            reason = diagnosis.reason or "no prompt was returned"
            self.fallbacks.append(Fallback(stage, reason, candidate))
            return None

        count_tokens = self.executor.count_tokens
        limit = self.executor.token_limit
        tokens = count_tokens(prompt)
        if tokens > limit:
            prompt = shortened(prompt, count_tokens, limit)
            reason = f"the rewritten prompt was cut from {tokens} to {count_tokens(prompt)} tokens"
            self.fallbacks.append(Fallback("text", reason, candidate))
        return prompt
