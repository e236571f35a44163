"""The keyword parameters of a user's method, which are its settings. `set` gives them values."""

from __future__ import annotations

import functools
import inspect
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, get_type_hints

from gears_engine.core.declarations import unknown_name
from gears_engine.core.errors import InputError
from gears_engine.core.settings import Settings, shared_names

_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_EMPTY = inspect.Parameter.empty


@dataclass(frozen=True)
class Keyword:
    name: str
    default: Any
    annotation: Any
    """As it was written, which may be text."""


def keyword_values(method: Callable[..., Any], settings: Settings) -> dict[str, Any]:
    """A checked value for each keyword parameter of `method`: the one that was set, or its default."""
    given = dict(settings.set or ())
    keywords = _keywords_of(method, settings.method)
    refuse_unknown(settings, known=[keyword.name for keyword in keywords])

    values = {}
    for keyword in keywords:
        if keyword.name in given:
            values[keyword.name] = _checked(method, keyword, given[keyword.name])
        elif keyword.name in dict(settings.method_values):
            raise InputError(
                f"{_flag(keyword.name)} is a built-in method's setting, and does not reach the "
                f"{keyword.name} of {settings.method}; use --set {keyword.name}=VALUE"
            )
        elif keyword.default is _EMPTY:
            raise InputError(f"the method {settings.method} needs --set {keyword.name}=VALUE")
        else:
            values[keyword.name] = keyword.default
    return values


def refuse_unknown(settings: Settings, known: list[str]) -> None:
    """Refuse a name in `set` that is not among the `known` settings of the method."""
    for name, _ in settings.set or ():
        if name in shared_names():
            raise InputError(f"{name} is a setting of every search, so give it as {_flag(name)}, not in set")
        if name not in known:
            raise unknown_name(f"the method {settings.method} has no setting", name, known)


def as_recorded(values: dict[str, Any]) -> dict[str, Any]:
    """As JSON values that are the same in every process."""
    from pydantic_core import to_jsonable_python

    # A set's order changes from one process to the next.
    ordered = {
        name: sorted(value, key=repr) if isinstance(value, set | frozenset) else value for name, value in values.items()
    }
    # A default may be infinite, and JSON has no such number.
    as_json = json.dumps(to_jsonable_python(ordered, fallback=_qualified_name))
    return json.loads(as_json, parse_constant=str)


def _keywords_of(method: Callable[..., Any], label: str) -> list[Keyword]:
    try:
        signature = inspect.signature(method)
        signature.bind_partial("the context")
    except (TypeError, ValueError):
        raise InputError(f"the method {label} must be an async function whose first parameter is a Context") from None

    keywords = []
    for parameter in list(signature.parameters.values())[1:]:
        if parameter.kind not in _BY_KEYWORD:
            continue
        if parameter.name in shared_names():
            raise InputError(
                f"the method {label} has a parameter {parameter.name}, which clashes with the setting of "
                f"every search; rename it, or read ctx.settings.{parameter.name}"
            )
        keywords.append(Keyword(parameter.name, parameter.default, parameter.annotation))
    return keywords


def _checked(method: Callable[..., Any], keyword: Keyword, value: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter, ValidationError  # It would slow down `gears --help`.

    try:
        wanted = _type_of(method, keyword)
        # Inside a tuple the config applies to any type. A dataclass alone would refuse it.
        checker = TypeAdapter(tuple[wanted], config=ConfigDict(allow_inf_nan=False))  # type: ignore[valid-type]
    except Exception as error:
        raise InputError(f"{keyword.name} cannot be set, since its annotation cannot be checked: {error}") from error

    if wanted is Any and isinstance(value, str):
        with suppress(ValueError):  # With no type to go by, "3" is a number and "red" is text.
            value = json.loads(value)
    complaints = []
    for reading in _readings(value):
        try:
            return checker.validate_python([reading])[0]
        except ValidationError as error:
            complaints.append(error.errors()[0])
    # A complaint about an item says more than "this text is no list".
    clearest = max(complaints, key=lambda complaint: len(complaint["loc"]))
    raise InputError(f"{keyword.name} cannot be {value!r}: {clearest['msg']}")


def _type_of(method: Callable[..., Any], keyword: Keyword) -> Any:
    """Its annotation or, without one, the type of its default."""
    if keyword.annotation is _EMPTY:
        return _type_like(keyword.default)
    # Only this annotation is resolved. That of the context may name what was imported for type checkers alone.
    function = inspect.unwrap(method.func if isinstance(method, functools.partial) else method)
    scope = getattr(function, "__globals__", None) or vars(sys.modules[function.__module__])
    holder = SimpleNamespace(__annotations__={"value": keyword.annotation})
    return get_type_hints(holder, scope, include_extras=True)["value"]


def _type_like(default: Any) -> Any:
    if default is _EMPTY or default is None:
        return Any
    if isinstance(default, list | tuple) and default:
        item = type(default[0])
        return list[item] if isinstance(default, list) else tuple[item, ...]  # type: ignore[valid-type]
    return type(default)


def _readings(value: Any) -> Iterator[Any]:
    """What `value` may mean. Text from a command line may be JSON, or a list joined by commas."""
    yield value
    if isinstance(value, str):
        with suppress(ValueError):
            yield json.loads(value)
        if value.lower() == "none":
            yield None
        yield [part.strip() for part in value.split(",")]


def _qualified_name(value: Any) -> str:
    """For a default that JSON cannot hold. Its `repr` could contain an address."""
    return getattr(value, "__qualname__", type(value).__qualname__)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
