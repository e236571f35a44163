"""An approximation of ImagerySearch (Wu et al., 2026).

It is EvoSearch, widened and reweighted by a semantic distance. Its authors measure that distance
between text embeddings of the prompt's entities. Here it is a setting, because they do not say how
the entities are found, and a search cannot see the text encoder.
"""

from dataclasses import dataclass

from gears_engine.core import parsers
from gears_engine.core.declarations import setting
from gears_engine.core.types import Scores
from gears_engine.search.context import Context
from gears_engine.search.evosearch import EvoSearchSettings, Generations, evolve
from gears_engine.search.samples import Sample


@dataclass(frozen=True)
class ImagerySettings(EvoSearchSettings):
    semantic_distance: float = setting(
        default=0.33,
        parse=parsers.number(0, 2),
        summary="imagery: how far apart the prompt's concepts are; widens the search",
    )


async def imagery(ctx: Context) -> Sample:
    settings = ImagerySettings.of(ctx.settings)
    distance = settings.semantic_distance
    sizes = settings.generations(ctx.settings, ctx.sizes.population)
    widened = Generations(
        population=round(sizes.population * (1 + distance)),
        offspring=round(sizes.offspring * (1 + distance)),
        elites=sizes.elites,
    )
    _, motion_weight, _ = ctx.settings.reward_weights

    def fitness(scores: Scores) -> float:
        """The total, with motion's weight multiplied by 1 + distance."""
        return scores.total + distance * motion_weight * scores.mq

    return await evolve(ctx, widened, fitness)
