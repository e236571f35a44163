"""Checks the types of the API's arguments, so that a wrong one is named before anything loads."""

import os
import reprlib
from collections.abc import Iterable, Iterator
from types import UnionType
from typing import Any

from gears_engine.core.errors import InputError


def require(name: str, value: object, kind: type | UnionType, wanted: str) -> None:
    """Refuse a `value` that is not of `kind`. `wanted` says in words what would do."""
    if not isinstance(value, kind):
        raise _wrong(name, value, wanted)


def require_function(name: str, value: object) -> None:
    """None passes, since every function that the API takes is optional."""
    is_function = callable(value) and not isinstance(value, type)
    if value is not None and not is_function:
        raise _wrong(name, value, "a function")


def iterator(name: str, value: Any) -> Iterator[Any]:
    try:
        return iter(value)
    except TypeError:
        raise _wrong(name, value, "a list or another iterable") from None


def path_text(name: str, value: Any, wanted: str = "a path") -> str:
    """The text of a name or a path."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or "\0" in text:
        raise _wrong(name, value, wanted)
    return text


def optional_path_text(name: str, value: Any, wanted: str = "a path") -> str | None:
    return None if value is None else path_text(name, value, wanted)


def file_entries(name: str, value: Any, wanted: str) -> list[str]:
    """No file, one or several, as a list of texts."""
    if value is None:
        return []
    is_path = isinstance(value, str | bytes | os.PathLike)
    # Read as a list, a mapping from files to scales would lose its scales. As one entry it is refused.
    is_mapping = hasattr(value, "keys")
    is_several = isinstance(value, Iterable) and not is_path and not is_mapping
    entries = value if is_several else [value]
    return [path_text(name, entry, wanted) for entry in entries]


def _wrong(name: str, value: object, wanted: str) -> InputError:
    return InputError(f"{name} must be {wanted}, not {reprlib.repr(value)}")
