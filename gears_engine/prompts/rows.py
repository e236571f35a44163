"""A row as every format gives it, and how its values are spelled."""

import datetime
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple

from gears_engine.core.errors import InputError
from gears_engine.core.items import MAX_SEED
from gears_engine.prompts.fields import VIDEOS_PER_PROMPT, Layout

MAX_ITEMS = 10_000_000

_MAY_BE_NUMBERS = ("id", "seed", VIDEOS_PER_PROMPT)
# Three zeros are left out because 42.000 is forty-two thousand in much of the world.
_WHOLE = re.compile(r"\+?0*([0-9]{1,19})([.,]00?)?")
_SCIENTIFIC = re.compile(r"(?P<units>[0-9])([.,](?P<decimals>[0-9]+))?[eE]\+?(?P<exponent>[0-9]{1,3})")


class Row(NamedTuple):
    place: str
    """Where it was found, for messages."""
    fields: dict[str, str]
    """The known fields that are not empty, as trimmed text."""
    others: dict[str, Any]
    """The other columns that are not empty, as JSON values. An image that a file embeds is here as its bytes."""
    file: str = "-"
    """The one that it came from, if it has other columns."""


class Numeral(str):
    """A number as it was written, so that no digit of a seed or an id is lost."""


class CellFault(str):
    """A spreadsheet's error such as #REF!, which must not pass for a prompt or for an empty cell."""


class Pairs(tuple[tuple[str, Any], ...]):
    """An object's keys and values. A dict would hide a repeated key."""


def row_of(values: Sequence[Any], layout: Layout, place: str) -> Row:
    fields = {}
    for field, position in layout.fields.items():
        text = _as_text(values[position], field, place)
        if text:
            fields[field] = text
    if "prompt" not in fields:
        raise InputError(f"{place}: the row has no prompt; fill it in or delete the row")
    others = {}
    for name, position in layout.others.items():
        value = _as_json(values[position])
        if value is not None and value != "":
            others[_as_json(name)] = value
    return Row(place, fields, others)


def trimmed(text: str) -> str:
    """One spelling for text that looks the same, so that saving a file again does not make new items.

    Joining two files leaves a byte-order mark at the start of a line.
    """
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").lstrip("\ufeff").strip()


def parse_seed(text: str) -> int:
    if text.isascii() and text.isdigit() and len(text) <= 19:
        return int(text)
    digits = _without_exponent(unicodedata.normalize("NFKC", text))  # Chinese keyboards type wide digits.
    whole = _WHOLE.fullmatch(digits)
    passed_through_a_float = whole and whole[2] and int(whole[1]) >= 2**53
    if passed_through_a_float or _SCIENTIFIC.fullmatch(digits):
        raise InputError(
            f"the seed {text[:40]} may have been rounded; write all its digits (in Excel, format the column as Text)"
        )
    if not whole:
        raise InputError(f"a seed must be a whole number from 0 to {MAX_SEED} in plain digits, not {text[:40]!r}")
    return int(whole[1])


def parse_video_count(text: str) -> int:
    whole = _WHOLE.fullmatch(text)
    if not whole or int(whole[1]) < 1:
        raise InputError(f"{VIDEOS_PER_PROMPT} must be a whole number of at least 1, not {text[:40]!r}")
    return int(whole[1])


def too_many_videos(place: str) -> InputError:
    return InputError(f"{place}: that would make more than {MAX_ITEMS:,} videos, the limit for one run")


def refuse_more_than(room: int, entries: Iterable[object], name: str) -> None:
    """Count without keeping anything, so that a file past the limit costs little time and memory."""
    for _ in islice(entries, room, None):
        raise too_many_videos(name)


def _without_exponent(text: str) -> str:
    """`1.234E+03` as `1234.0`. A number that does not show all its digits is left as it is."""
    match = _SCIENTIFIC.fullmatch(text)
    if not match:
        return text
    decimals = match["decimals"] or ""
    exponent = int(match["exponent"])
    if len(decimals) < exponent:
        return text
    return f"{match['units']}{decimals[:exponent]}.{decimals[exponent:].rstrip('0') or '0'}"


def _as_text(value: Any, field: str, place: str) -> str:
    if type(value) is str:
        return trimmed(value)
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas writes NaN for a missing value.
        return ""
    if isinstance(value, CellFault):
        raise InputError(f"{place}: the cell of the {field} shows the error {value}")
    if field not in _MAY_BE_NUMBERS:
        raise InputError(f"{place}: the {field} must be text")
    if type(value) not in (Numeral, int, float, Decimal):
        raise InputError(f"{place}: the {field} must be a number or text")
    return str(value)


def _as_json(value: Any) -> Any:
    match value:
        case Numeral():
            is_whole = value.lstrip("-").isdigit()
            if is_whole:
                return int(value) if len(value) <= 20 else str(value)
            return _as_json(float(value))
        case str():
            return value.encode(errors="replace").decode()  # JSON can spell half a character, which no file can hold.
        case None | int():
            return value
        case float():
            return value if math.isfinite(value) else None
        case Pairs():
            return {_as_json(key): _as_json(entry) for key, entry in value}
        case dict():
            return _as_json(Pairs(value.items()))
        case list() | tuple():
            return [_as_json(entry) for entry in value]
        case datetime.date() | datetime.time():
            return value.isoformat()
    return str(value)
