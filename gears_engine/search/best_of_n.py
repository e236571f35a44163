"""Independent samples: one, or the best of several."""

from dataclasses import dataclass

from gears_engine.core.declarations import MethodSettings
from gears_engine.search.context import Context
from gears_engine.search.samples import Sample


@dataclass(frozen=True)
class BaseSettings(MethodSettings):
    def ignored(self) -> set[str]:
        # One draft needs no ranking.
        return {"diagnosis", "population", "tiny_decoder"}


async def base(ctx: Context) -> Sample:
    draft = await ctx.draft(0)
    return ctx.best([draft])  # Fails if the draft is invalid.


@dataclass(frozen=True)
class BestOfNSettings(MethodSettings):
    def ignored(self) -> set[str]:
        return {"diagnosis"}


async def best_of_n(ctx: Context) -> Sample:
    drafts = await ctx.contest(ctx.draft(number) for number in range(ctx.sizes.population))
    return ctx.best(drafts)
