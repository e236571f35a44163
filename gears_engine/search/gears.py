"""GEARS: draft, score, route, diagnose and repair, once per checkpoint."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from gears_engine.core import parsers
from gears_engine.core.declarations import MethodSettings, setting
from gears_engine.core.errors import InputError
from gears_engine.core.settings import MAX_POPULATION, Settings
from gears_engine.core.types import Focus
from gears_engine.search import routing
from gears_engine.search.context import EDIT_ETA, Context
from gears_engine.search.samples import Latent, Sample

if TYPE_CHECKING:
    from asyncio import Task

_PAPERS_CHECKPOINTS = (1.0, 0.6, 0.3)
_PAPERS_SHARES_LEFT = (12 / 50, 4 / 50)
"""The share of Wan2.1's steps that is left at each of the paper's two repair levels."""


@dataclass(frozen=True)
class GearsSettings(MethodSettings):
    checkpoints: tuple[float, ...] | None = setting(
        default=None,
        parse=parsers.several(parsers.number(0, 1)),
        summary="1, then the falling noise levels of the repairs (1,0.6,0.3)",
    )
    alpha: int = setting(
        default=1,
        parse=parsers.whole_number(0, 1000),
        summary="the first ALPHA repairs are for motion, the rest for appearance",
    )
    keep: int = setting(
        default=4,
        parse=parsers.whole_number(1, MAX_POPULATION),
        summary="candidates that pass the text-alignment gate",
    )
    edit_ratio: float = setting(
        default=0.5,
        parse=parsers.number(0, 1),
        summary="share of the kept candidates to repair, rounded up",
    )
    eta: float = setting(
        default=EDIT_ETA,
        parse=parsers.number(0, 10),
        summary="strength of the edit sampler's noise",
    )
    edit_sampler: str = setting(
        default="released",
        parse=parsers.one_of("released", "ma-sde", "ma-sde-integrated", "sde"),
        summary="released, ma-sde, ma-sde-integrated or sde",
    )
    repair_steps: str = setting(
        default="spread",
        parse=parsers.one_of("spread", "nearest"),
        summary="start each repair at a step of its own (spread) or at the one nearest its level (nearest)",
    )
    loop: str = setting(
        default="released",
        parse=parsers.one_of("released", "paper"),
        summary="re-noise a repair to its own level (released) or the next (paper)",
    )
    pick: str = setting(
        default="best",
        parse=parsers.one_of("best", "last"),
        summary="choose among all that passed the gate (best) or the last pool (last)",
    )

    def __post_init__(self) -> None:
        if self.checkpoints is None:
            return
        levels = list(self.checkpoints)
        falls = all(high > low for high, low in pairwise(levels))
        if not levels or levels[0] != 1 or not falls or levels[-1] == 0:
            raise InputError(f"checkpoints must start at 1, fall strictly and stay above 0, not {levels}")

    def ignored(self) -> set[str]:
        return {"eta"} if self.edit_sampler == "sde" else set()

    def journal_parts(self) -> dict[str, Any]:
        return {"repairs": [self.checkpoints, self.repair_steps, self.edit_sampler, self.eta, self.loop]}

    def defaults(self, settings: Settings, population: int) -> dict[str, Any]:
        return {"checkpoints": self.levels(settings)}

    def levels(self, settings: Settings) -> tuple[float, ...]:
        """The checkpoints that were given, or else those that suit the model."""
        if self.checkpoints is not None:
            return self.checkpoints
        if settings.experts == 1 and not settings.is_few_step:
            return _PAPERS_CHECKPOINTS
        # On these schedules the paper's levels would leave a repair hardly a step.
        return 1.0, *settings.noise_schedule().levels_leaving(_PAPERS_SHARES_LEFT)


async def gears(ctx: Context) -> Sample:
    settings = GearsSettings.of(ctx.settings)
    pool = [ctx.start(ctx.draft(number)) for number in range(ctx.sizes.population)]
    passed_the_gate: list[Sample] = []
    for checkpoint in range(1, len(settings.levels(ctx.settings))):
        kept, repairs = await _route(ctx, settings, pool, checkpoint)
        passed_the_gate += kept
        # The order of the next pool settles ties at the next gate.
        recycled = [repairs[sample] for sample in kept if sample in repairs]
        elites = [task for task in pool if task.result().candidate.route == "elite"]
        pool = recycled + elites

    last_pool = await ctx.all_scored(pool)
    if settings.pick == "last":
        return ctx.best(last_pool)
    return ctx.best(passed_the_gate + last_pool)


async def _route(
    ctx: Context,
    settings: GearsSettings,
    pool: list[Task[Sample]],
    checkpoint: int,
) -> tuple[list[Sample], dict[Sample, Task[Sample]]]:
    """Equations 8 to 10: the samples that pass the gate, and the weak ones' running repairs."""
    focus: Focus = "mq" if checkpoint <= settings.alpha else "vq"
    repairs: dict[Sample, Task[Sample]] = {}
    passes_each = _passes_each(ctx, settings, checkpoint - 1)

    # A repair starts as soon as its route is certain, so the MLLM works beside the last rollouts.
    async for scored, pending in ctx.as_scored(pool):
        scores = [sample.scores for sample in scored]
        certain = routing.recycled(scores, settings.keep, settings.edit_ratio, focus, pending)
        for position in sorted(certain):
            weak = scored[position]
            if weak not in repairs:
                repairs[weak] = ctx.start(_repair(ctx, settings, weak, checkpoint, focus))

        # More scores can only push a sample further down, so one that fails the gate now is out.
        kept = [scored[position] for position in routing.gate(scores, settings.keep)]
        for sample in scored:
            if sample not in kept:
                ctx.withdraw_diagnosis(sample, focus)
                sample.release()

        # Once the next score is in, only the other pending rollouts are left to hide a diagnosis.
        if pending and ctx.would_idle(passes=(pending - 1) * passes_each):
            for sample in kept:
                if sample not in repairs:
                    ctx.diagnose_ahead(sample, focus)

    for sample in scored:
        if sample in repairs:
            sample.candidate.route = "recycled"
        elif sample in kept:
            sample.candidate.route = "elite"
            ctx.withdraw_diagnosis(sample, focus)
        else:
            sample.candidate.route = "discarded"
    return kept, repairs


async def _repair(
    ctx: Context,
    settings: GearsSettings,
    weak: Sample,
    checkpoint: int,
    focus: Focus,
) -> Sample:
    """Diagnose a weak sample, re-noise it, and denoise it under the diagnosis."""
    starts = _start_steps(ctx, settings)
    start = starts[checkpoint]
    name = f"{weak.candidate.id}.{checkpoint}"

    prompt = await ctx.diagnose(weak, focus)
    noisy = ctx.renoise_to_step(weak.latent, start, f"{name} edit", prompt)
    clean = await ctx.rollout(noisy, settings.edit_sampler, eta=settings.eta)

    # Before another checkpoint, the edit is re-noised and denoised once more, by the plain sampler.
    if checkpoint + 1 in starts:
        second_start = start if settings.loop == "released" else starts[checkpoint + 1]
        noisy_again = ctx.renoise_to_step(clean, second_start, name)
        clean = await ctx.rollout(noisy_again)

    repaired = await ctx.score(clean, name, parent=weak, round=checkpoint)
    repaired.candidate.level = noisy.level  # That of the edit, wherever the second pass started.
    return repaired


def _passes_each(ctx: Context, settings: GearsSettings, checkpoint: int) -> float:
    """About what one candidate of a checkpoint costs, if another checkpoint follows."""
    if checkpoint == 0:
        return ctx.passes_from(ctx.noise("any draft"))
    start = _start_steps(ctx, settings)[checkpoint]
    return 2 * ctx.passes_from(Latent(name="any repair", prompt=ctx.prompt, step=start))


def _start_steps(ctx: Context, settings: GearsSettings) -> dict[int, int]:
    """The step at which each checkpoint's repairs start. Checkpoint 0 is the drafts."""
    levels = settings.levels(ctx.settings)[1:]
    if settings.repair_steps == "nearest":
        steps = [ctx.schedule.nearest(level) for level in levels]
    else:
        steps = ctx.schedule.repair_steps(levels)
    return dict(enumerate(steps, start=1))
