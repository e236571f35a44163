"""Independent samples: one, or the best of several."""

from gears_engine.search.context import Context, Sample


async def base(ctx: Context) -> Sample:
    return ctx.best([await ctx.draft(0)])


async def best_of_n(ctx: Context) -> Sample:
    return ctx.best(await ctx.contest(ctx.draft(number) for number in range(ctx.sizes.population)))
