"""Search methods. Each is a coroutine over a `Context`, and never sees a model or the runtime."""

from gears_engine.errors import InputError
from gears_engine.search.best_of_n import base, best_of_n
from gears_engine.search.context import Context, Latent, Method, Sample
from gears_engine.search.dlbs import dlbs
from gears_engine.search.evosearch import evosearch
from gears_engine.search.gears import gears
from gears_engine.search.imagery import imagery

__all__ = ["METHODS", "Context", "Latent", "Method", "Sample", "method_named"]

METHODS: dict[str, Method] = {
    "gears": gears,
    "base": base,
    "best-of-n": best_of_n,
    "dlbs": dlbs,
    "evosearch": evosearch,
    "imagery": imagery,
}
"""By `Settings.method`. Add your own here."""


def method_named(name: str) -> Method:
    if name not in METHODS:
        raise InputError(f"method must be one of {', '.join(METHODS)}, not {name!r}")
    return METHODS[name]
