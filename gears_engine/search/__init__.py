"""Search methods. Each is a coroutine over a `Context`, and never sees a model or the runtime.

`gears --help` imports this package for the methods' settings. So nothing that it imports may load
torch, numpy or asyncio at the top of a module.
"""

from dataclasses import fields, replace
from typing import Any

from gears_engine.core import plugins
from gears_engine.core.declarations import DECLARED, MethodSettings, declare, method_options
from gears_engine.core.errors import InputError
from gears_engine.core.settings import Settings
from gears_engine.search.best_of_n import BaseSettings, BestOfNSettings, base, best_of_n
from gears_engine.search.context import Context, Method
from gears_engine.search.dlbs import DlbsSettings, dlbs
from gears_engine.search.evosearch import EvoSearchSettings, evosearch
from gears_engine.search.gears import GearsSettings, gears
from gears_engine.search.imagery import ImagerySettings, imagery
from gears_engine.search.keywords import as_recorded, keyword_values, refuse_unknown
from gears_engine.search.samples import Latent, Sample

__all__ = [
    "METHODS",
    "Context",
    "Latent",
    "Method",
    "Sample",
    "is_built_in",
    "method_named",
    "settings_read",
    "with_set_checked",
]

METHODS: dict[str, Method] = {}
"""By `Settings.method`. Add your own here."""
_BUILT_IN: dict[str, Method] = {}


def _build_in(name: str, method: Method, own_settings: type[MethodSettings]) -> None:
    METHODS[name] = method
    _BUILT_IN[name] = method
    declare(name, own_settings)


_build_in("gears", gears, GearsSettings)
_build_in("base", base, BaseSettings)
_build_in("best-of-n", best_of_n, BestOfNSettings)
_build_in("dlbs", dlbs, DlbsSettings)
_build_in("evosearch", evosearch, EvoSearchSettings)
_build_in("imagery", imagery, ImagerySettings)


def method_named(name: str) -> Method:
    """A registered method, or the one that `MODULE:NAME` names, which this imports."""
    if name in METHODS:
        return METHODS[name]
    if plugins.is_reference(name):
        return plugins.load_plugin(name, "method").value
    raise InputError(f"method must be one of {', '.join(METHODS)}, or MODULE:NAME, not {name!r}")


def is_built_in(name: str) -> bool:
    """False for a user's own method, also for one that took a built-in method's name."""
    return method_named(name) is _BUILT_IN.get(name)


def with_set_checked(settings: Settings) -> Settings:
    """Refuse a bad method, or bad values in `set`. Those of a built-in method become its usual settings."""
    if not is_built_in(settings.method):
        keyword_values(method_named(settings.method), settings)
        return settings
    if not settings.set:
        return settings

    given = dict(settings.set)
    own_names = [own.name for own in fields(DECLARED[settings.method])]
    refuse_unknown(settings, known=own_names)
    changed = replace(settings, set=None).changed(**given)
    for name, value in settings.method_values:
        if name in given and getattr(changed, name) != value:
            raise InputError(f"{name} is given twice: as {value!r}, and in set as {given[name]!r}")
    return changed


def settings_read(settings: Settings) -> dict[str, Any]:
    """The settings on which the chosen method's results can depend. A user's own may read any."""
    values = settings.as_dict()
    if not is_built_in(settings.method):
        keywords = keyword_values(method_named(settings.method), settings)
        return values | {"set": as_recorded(keywords) if keywords else None}
    own_settings = DECLARED[settings.method].of(settings)
    own_names = {own.name for own in fields(own_settings)}
    of_other_methods = method_options().keys() - own_names
    unread = of_other_methods | own_settings.ignored()
    return {name: value for name, value in values.items() if name not in unread}
