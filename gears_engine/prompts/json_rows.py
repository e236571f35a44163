"""One JSON list, or JSON Lines. Each entry is a prompt or an object that has one."""

import json
import re
from collections.abc import Iterator
from typing import Any

from gears_engine.errors import InputError
from gears_engine.prompts.rows import Row, positions, trimmed


class _Number(str):
    """A number as it was written, so that no digit of a seed or an id is lost."""


# Objects come as tuples of pairs, because a dict would hide a repeated key. pandas writes NaN for a missing value.
_DECODER = json.JSONDecoder(
    object_pairs_hook=tuple,
    parse_int=_Number,
    parse_float=_Number,
    parse_constant=lambda word: None if word == "NaN" else _Number(word),
)
_SPACE = re.compile(r"[\s\ufeff]*")
_SEPARATOR = re.compile(r"\s*,?\s*")
_OPENING = re.compile(r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*(\{|\]\s*\Z|"(?:[^"\\\n]|\\.)*+"\s*(,|\]\s*\Z)))')


def looks_like_json(text: str) -> bool:
    """Whether text of no stated format is JSON. The prompt "[Close-up] a cat" is not."""
    return bool(_OPENING.match(text))


def json_rows(text: str, name: str) -> Iterator[Row]:
    position, gap, stop = _skip(_SPACE, text, 0), _SPACE, len(text)
    if text.startswith("[", position):
        # The list is decoded whole for its syntax, then entry by entry for the line numbers.
        _, end = _decode(text, position, name)
        if (rest := _skip(_SPACE, text, end)) < stop:
            raise InputError(f"{_place(text, rest, name)}: there is more after the list; join the lists into one")
        position, gap, stop = _skip(_SPACE, text, position + 1), _SEPARATOR, end - 1
    line, counted = 1, 0
    while position < stop:
        line, counted = line + text.count("\n", counted, position), position
        entry, end = _decode(text, position, name)
        yield _row(entry, f"{name}, line {line}")
        position = _skip(gap, text, end)


def _row(entry: Any, place: str) -> Row:
    pairs = (("prompt", entry),) if type(entry) is str else entry
    if not isinstance(pairs, tuple) or "prompt" not in (found := positions((key for key, _ in pairs), place)):
        raise InputError(f'{place}: expected a prompt in double quotes, or an object with the key "prompt"')
    fields = {field: value for field, position in found.items() if (value := pairs[position][1]) is not None}
    for field, value in fields.items():
        numeric = field in ("id", "seed")
        if type(value) is not str and not (numeric and type(value) is _Number):
            raise InputError(f"{place}: the {field} must be {'a number or text' if numeric else 'text'}")
    return Row(place, **{field: trimmed(value) for field, value in fields.items()})


def _decode(text: str, start: int, name: str) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        # A line of JSON Lines that was cut short is only noticed on the next one.
        place = _place(text, error.pos if text[start] == "[" else start, name)
        raise InputError(f"{place}: this is not valid JSON ({error.msg.removesuffix(' at')})") from None
    except RecursionError:
        raise InputError(f"{_place(text, start, name)}: this JSON is nested too deeply") from None


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _place(text: str, position: int, name: str) -> str:
    line = text.count("\n", 0, position) + 1
    return f"{name}, line {line}"
