"""How many candidates a search starts with. A budget can choose that number."""

from typing import NamedTuple

from gears_engine.core.declarations import DECLARED, MethodSettings
from gears_engine.core.settings import Settings


class Sizes(NamedTuple):
    """The counts that all methods share."""

    population: int


def sizes_of(settings: Settings) -> Sizes:
    """The population that was given, or else the method's default."""
    default = DECLARED.get(settings.method, MethodSettings).default_population
    return Sizes(population=settings.population or default)
