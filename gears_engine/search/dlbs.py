"""Diffusion Latent Beam Search (Oshima et al., 2025).

Every beam branches at every step, and the children with the best previews become the next beams.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from gears_engine.core import parsers
from gears_engine.core.declarations import MethodSettings, setting
from gears_engine.search.context import Context
from gears_engine.search.samples import Latent, Sample


@dataclass(frozen=True)
class DlbsSettings(MethodSettings):
    default_population = 4

    children: int = setting(
        default=2,
        parse=parsers.whole_number(1, 64),
        summary="dlbs: children of each beam at every step",
    )
    lookahead: int = setting(
        default=1,
        parse=parsers.whole_number(1, 1000),
        summary="dlbs: steps from a child to the preview that is scored",
    )

    def ignored(self) -> set[str]:
        # A beam takes one step at a time, so none can be skipped.
        return {"diagnosis", "skip_steps"}


class _Beam(NamedTuple):
    latent: Latent
    last_preview: Sample | None
    """The record names it as the parent of the beam's next previews."""


async def dlbs(ctx: Context) -> Sample:
    settings = DlbsSettings.of(ctx.settings)
    beam_width = ctx.sizes.population
    last_step = len(ctx.schedule)

    beams = [_Beam(ctx.noise(f"c{number}"), last_preview=None) for number in range(beam_width)]
    for step in range(1, last_step + 1):
        # The last step adds no noise, so a beam's children would all be the same video.
        children_each = settings.children if step < last_step else 1
        children = await _branch(ctx, beams, step, children_each)
        previews = await ctx.contest(_preview(ctx, child, settings.lookahead) for child in children)

        ranking = sorted(range(len(children)), key=lambda i: _total(previews[i]), reverse=True)
        kept = ranking[:beam_width]
        beams = [_Beam(children[i].latent, previews[i]) for i in kept]
        if step < last_step:
            _record_routes(previews, kept)
    return ctx.best(previews)


async def _branch(ctx: Context, beams: list[_Beam], step: int, children_each: int) -> list[_Beam]:
    """The children of all beams, one step on."""
    branchings = []
    for position, beam in enumerate(beams):
        first = position * children_each
        names = [f"s{step}-{number}" for number in range(first, first + children_each)]
        branchings.append(ctx.branch(beam.latent, names))
    families = await ctx.gather(branchings)

    children = []
    for beam, family in zip(beams, families, strict=True):
        children += [_Beam(latent, beam.last_preview) for latent in family]
    return children


async def _preview(ctx: Context, child: _Beam, lookahead: int) -> Sample:
    rough = await ctx.look_ahead(child.latent, lookahead)
    return await ctx.score(rough, parent=child.last_preview, round=child.latent.step)


def _total(preview: Sample) -> float:
    return preview.scores.total if preview.valid else -math.inf


def _record_routes(previews: list[Sample], kept: list[int]) -> None:
    for position, preview in enumerate(previews):
        if preview.valid:
            preview.candidate.route = "elite" if position in kept else "discarded"
