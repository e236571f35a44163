"""Diffusion Latent Beam Search (Oshima et al., 2025): branch at every step, and keep the best previews."""

import math

from gears_engine.search.context import Context, Latent, Sample


async def dlbs(ctx: Context) -> Sample:
    width, last = ctx.sizes.population, len(ctx.schedule)
    beams: dict[Latent, Sample | None] = {ctx.noise(f"c{number}"): None for number in range(width)}
    for step in range(1, last + 1):
        # The last step adds no noise, so a beam's children would all be the same video.
        count = ctx.settings.children if step < last else 1
        families = await ctx.gather(
            ctx.branch(beam, [f"s{step}-{i * count + k}" for k in range(count)]) for i, beam in enumerate(beams)
        )
        children = {child: parent for family, parent in zip(families, beams.values(), strict=True) for child in family}
        previews = await ctx.contest(_preview(ctx, child, parent) for child, parent in children.items())

        ranked = sorted(zip(children, previews, strict=True), key=lambda pair: _rank(pair[1]))
        beams = dict(ranked[:width])
        for child, preview in ranked:
            if preview.valid and step < last:
                preview.candidate.route = "elite" if child in beams else "discarded"
    return ctx.best(previews)


async def _preview(ctx: Context, child: Latent, parent: Sample | None) -> Sample:
    return await ctx.score(await ctx.look_ahead(child, ctx.settings.lookahead), parent=parent, round=child.step)


def _rank(preview: Sample) -> float:
    return -preview.scores.total if preview.valid else math.inf
