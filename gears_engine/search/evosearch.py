"""EvoSearch (He et al., 2025): at a few steps, breed from the latents whose videos scored best."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from gears_engine.core import parsers
from gears_engine.core.declarations import MethodSettings, setting
from gears_engine.core.errors import InputError
from gears_engine.core.settings import MAX_POPULATION, Settings
from gears_engine.search.context import Context
from gears_engine.search.samples import Fitness, Latent, Sample, total

_TOURNAMENT_SHARE = 0.9
"""This share of all candidates so far enters each tournament."""
_MOST_DEFAULT_ELITES = 2


class Generations(NamedTuple):
    """The size of the first generation and of each later one, and how many of those are not mutated."""

    population: int
    offspring: int
    elites: int


@dataclass(frozen=True)
class EvoSearchSettings(MethodSettings):
    default_population = 10

    evolve_at: tuple[float, ...] = setting(
        default=(0.1, 0.4, 0.6, 0.9),
        parse=parsers.several(parsers.number(0, 1)),
        summary="evosearch: when to breed, as shares of the steps",
    )
    offspring: int | None = setting(
        default=None,
        parse=parsers.whole_number(1, MAX_POPULATION),
        summary="evosearch: members of each later generation (half the population)",
    )
    elites: int | None = setting(
        default=None,
        parse=parsers.whole_number(0, MAX_POPULATION),
        summary="evosearch: offspring that are not mutated (half of them, at most 2)",
    )
    mutation: float = setting(
        default=0.2,
        parse=parsers.number(0, 1),
        summary="evosearch: strength of the first mutation",
    )

    def __post_init__(self) -> None:
        shares = list(self.evolve_at)
        rises = all(early < late for early, late in pairwise(shares))
        if not shares or not rises or shares[-1] == 1:
            raise InputError(f"evolve_at must rise strictly and stay below 1, not {shares}")
        if self.elites and self.offspring and self.elites > self.offspring:
            raise InputError(f"elites must be at most the {self.offspring} offspring, not {self.elites}")

    def ignored(self) -> set[str]:
        return {"diagnosis"}

    def defaults(self, settings: Settings, population: int) -> dict[str, Any]:
        sizes = self.generations(settings, population)
        return {"offspring": sizes.offspring, "elites": sizes.elites}

    def generations(self, settings: Settings, population: int) -> Generations:
        offspring = self.offspring or max(1, round(population / 2), self.elites or 0)
        if self.elites is not None:
            elites = self.elites
        elif settings.sampler == "euler":
            elites = 0  # With no noise in the steps, an elite would only make its parent's video again.
        else:
            elites = min(_MOST_DEFAULT_ELITES, offspring // 2)
        return Generations(population, offspring, elites)


class _Member(NamedTuple):
    latent: Latent
    parent: Sample | None


_Archive = dict[str, Latent]
"""Every member's latent as it entered one step, by the member's name."""


async def evosearch(ctx: Context) -> Sample:
    sizes = EvoSearchSettings.of(ctx.settings).generations(ctx.settings, ctx.sizes.population)
    return await evolve(ctx, sizes, fitness=total)


async def evolve(ctx: Context, sizes: Generations, fitness: Fitness) -> Sample:
    settings = EvoSearchSettings.of(ctx.settings)
    breeding_steps = _breeding_steps(settings.evolve_at, step_count=len(ctx.schedule))
    archives: dict[int, _Archive] = {step: {} for step in breeding_steps}

    members = [_Member(ctx.noise(f"c{number}"), parent=None) for number in range(sizes.population)]
    finishing = [_finish(ctx, member, archives, generation=0) for member in members]
    seen = await ctx.contest(finishing, fitness)

    for generation, step in enumerate(breeding_steps, start=1):
        ctx.best(seen)  # Fails if there is nothing to breed from.
        valid = [sample for sample in seen if sample.valid]
        ranked = sorted(valid, key=lambda sample: fitness(sample.scores), reverse=True)
        # Taking the archive out frees the latents that were not chosen.
        members = _breed(ctx, ranked, archives.pop(step), generation, sizes)
        finishing = [_finish(ctx, member, archives, generation) for member in members]
        seen += await ctx.contest(finishing, fitness)
    return ctx.best(seen, fitness)


def _breeding_steps(shares: tuple[float, ...], step_count: int) -> list[int]:
    """On a short schedule, several shares may fall on one step."""
    steps = {min(round(share * step_count), step_count - 1) for share in shares}
    return sorted(steps)


async def _finish(
    ctx: Context,
    member: _Member,
    archives: dict[int, _Archive],
    generation: int,
) -> Sample:
    """Denoise and score a member, and keep its latent at each breeding step on the way."""
    latent = member.latent
    for step, archive in archives.items():
        latent = await ctx.rollout(latent, until=step)
        archive[latent.name] = latent
    clean = await ctx.rollout(latent)
    return await ctx.score(clean, parent=member.parent, round=generation)


def _breed(
    ctx: Context,
    ranked: list[Sample],
    archive: _Archive,
    generation: int,
    sizes: Generations,
) -> list[_Member]:
    """The elites as they are, then mutants of the winners of tournaments."""
    elite_count = min(sizes.elites, len(ranked))
    members = []
    for number in range(sizes.offspring):
        name = f"g{generation}-{number}"
        if number < elite_count:
            parent = ranked[number]
            child = ctx.mutate(archive[parent.candidate.id], name)  # Only the name is new.
        else:
            parent = _tournament_winner(ctx, ranked, name)
            child = _mutant(ctx, archive[parent.candidate.id], name, generation)
        members.append(_Member(child, parent))
    return members


def _tournament_winner(ctx: Context, ranked: list[Sample], name: str) -> Sample:
    entrant_count = max(1, int(_TOURNAMENT_SHARE * len(ranked)))
    entrant_ranks = ctx.random(name).sample(range(len(ranked)), entrant_count)
    return ranked[min(entrant_ranks)]


def _mutant(ctx: Context, latent: Latent, name: str, generation: int) -> Latent:
    beta = EvoSearchSettings.of(ctx.settings).mutation
    keep = math.sqrt(1 - beta**2)
    if ctx.settings.is_few_step:
        # A long step's noise would leave the trained level. This mixture keeps the amount of noise.
        return ctx.mutate(latent, name, keep=keep, std=beta * ctx.schedule.levels[latent.step])
    if generation == 1:
        # The latent is still close to pure noise, and this mixture keeps its variance.
        return ctx.mutate(latent, name, keep=keep, std=beta)
    # Later mutations add as much noise as the SDE does at that step.
    step = ctx.schedule.noisy_step(latent.step)
    return ctx.mutate(latent, name, std=step.d)
