"""How a setting is declared, and which settings each search method has declared.

A method keeps its own settings in a `MethodSettings` record beside its code. Once that is passed
to `declare`, each of its fields is a flag, a keyword of the API and an attribute of `Settings`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import Field, dataclass, field, fields
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from gears_engine.core.errors import InputError
from gears_engine.core.parsers import Parser

if TYPE_CHECKING:
    from gears_engine.core.settings import Settings


class Option(NamedTuple):
    """A setting that a user can choose."""

    name: str
    default: Any
    parse: Parser
    summary: str
    """Its line in `--help`."""

    def checked(self, value: Any) -> Any:
        is_left_open = value is None and self.default is None
        if is_left_open:
            return None
        try:
            return self.parse(value)
        except ValueError as error:
            raise InputError(f"{self.name} {error}, not {value!r}") from None


def setting(default: Any, parse: Parser, summary: str) -> Any:
    """A dataclass field that a user can choose."""
    return field(default=default, metadata={"parse": parse, "summary": summary})


@functools.cache
def option_of(declared: Field[Any]) -> Option:
    """What `setting` put into a field."""
    return Option(
        name=declared.name,
        default=declared.default,
        parse=declared.metadata["parse"],
        summary=declared.metadata["summary"],
    )


@dataclass(frozen=True)
class MethodSettings:
    """The base of a method's own settings, whose fields are made by `setting`.

    Names are shared by all methods, as flags are. A rule that a parser cannot express belongs in
    `__post_init__`, which raises `InputError`.
    """

    default_population: ClassVar[int] = 6
    """The population when neither it nor a budget is given."""

    @classmethod
    def of(cls, settings: object) -> Self:
        """This method's part of a search's `Settings`."""
        values = {own.name: getattr(settings, own.name) for own in fields(cls)}
        return cls(**values)

    def ignored(self) -> set[str]:
        """The settings, shared or its own, that cannot change the method's results."""
        return set()

    def journal_parts(self) -> dict[str, Any]:
        """What of these settings decides how a candidate looks. It goes into the keys of journal entries."""
        return {}

    def defaults(self, settings: Settings, population: int) -> dict[str, Any]:
        """Values for its own settings that were left open because they follow from others."""
        return {}


DECLARED: dict[str, type[MethodSettings]] = {}
"""By the method's name. The first is the default method."""


def declare(method: str, record: type[MethodSettings]) -> None:
    """Methods may share a setting by inheriting it. Two settings of one name are refused."""
    taken = {own.name: own for other in DECLARED.values() for own in fields(other)}
    for own in fields(record):
        if taken.get(own.name, own) is not own:
            raise InputError(f"the setting {own.name} of {method} clashes with that of another method")
    DECLARED[method] = record


def unknown_name(complaint: str, name: str, known: Sequence[str]) -> InputError:
    """`complaint` is the words before the name, such as "there is no setting"."""
    message = f"{complaint} {name!r}"
    similar = get_close_matches(name, known, n=1)
    if similar:
        message += f"; did you mean {similar[0]}?"
    return InputError(message)


def method_options() -> dict[str, Option]:
    """The own settings of all methods, by name, in the order in which they were declared."""
    options: dict[str, Option] = {}
    for record in DECLARED.values():
        for declared in fields(record):
            options.setdefault(declared.name, option_of(declared))
    return options
