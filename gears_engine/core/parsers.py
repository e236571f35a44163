"""Turn a setting, as typed after a flag or passed as a keyword, into its value.

A parser raises `ValueError` with the words that follow the setting's name: "must be text".
"""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import pairwise
from typing import Any

Parser = Callable[[Any], Any]

_LOWEST_FIRST_TIMESTEP = 500


def number(low: float, high: float) -> Parser:
    def parse(value: Any) -> float:
        parsed = _float_or_nan(value)
        if not low <= parsed <= high:
            raise ValueError(f"must be a number from {low:g} to {high:g}")
        return parsed

    return parse


def whole_number(low: int, high: int) -> Parser:
    def parse(value: Any) -> int:
        parsed = _float_or_nan(value)
        if not low <= parsed <= high or not parsed.is_integer():
            raise ValueError(f"must be a whole number from {low:g} to {high:g}")
        return int(parsed)

    return parse


def several(each: Parser, separator: str = ",", count: int | None = None) -> Parser:
    """Numbers in a sequence, or in text that joins them with `separator`."""
    complaint = f"must be {count or 'some'} numbers joined by {separator!r}"

    def parse(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str):
            value = value.lower().split(separator)
        if not isinstance(value, Iterable):
            raise ValueError(complaint)
        parts = list(value)
        if count is not None and len(parts) != count:
            raise ValueError(complaint)
        return tuple(each(part) for part in parts)

    return parse


def width_and_height(longest_side: int) -> Parser:
    parse_sides = several(whole_number(1, longest_side), separator="x", count=2)

    def parse(value: Any) -> Any:
        if isinstance(value, str):
            # Wan's own commands write 832*480.
            value = re.sub(r"[*\N{MULTIPLICATION SIGN}]", "x", value)
        return parse_sides(value)

    return parse


def timesteps(value: Any) -> tuple[float, ...]:
    """Falling timesteps. Every schedule ends at 0, so that may be given or left out."""
    if isinstance(value, str):
        value = value.strip("[]() ")  # As a config file lists them.
    parsed = several(number(0, 1000))(value)
    if parsed and parsed[-1] == 0:
        parsed = parsed[:-1]
    falls = all(high > low for high, low in pairwise([*parsed, 0]))
    if not parsed or not falls or len(parsed) > 1000:
        raise ValueError("must be up to 1000 numbers that fall strictly, such as 1000,757,522")
    if parsed[0] < _LOWEST_FIRST_TIMESTEP:
        raise ValueError("must start near 1000, which is pure noise (multiply sigmas by 1000)")
    return parsed


def assignments(value: Any) -> tuple[tuple[str, Any], ...]:
    """A mapping, its items, or `NAME=VALUE` texts. Lists become tuples, so that the result hashes."""
    complaint = "must be NAME=VALUE, or a mapping from names to numbers, texts or lists of those"
    if isinstance(value, str):
        value = [value]
    if isinstance(value, Mapping):
        value = value.items()
    if not isinstance(value, Iterable):
        raise ValueError(complaint)

    assigned = {}
    for entry in value:
        pair = entry.split("=", 1) if isinstance(entry, str) else entry
        if not isinstance(pair, list | tuple) or len(pair) != 2 or not isinstance(pair[0], str):
            raise ValueError(complaint)
        name = pair[0].strip().replace("-", "_")
        if name in assigned:
            raise ValueError(f"must name {name} only once")
        assigned[name] = _frozen(pair[1], complaint)
    return tuple(sorted(assigned.items()))


def _frozen(value: Any, complaint: str) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_frozen(part, complaint) for part in value)
    if not isinstance(value, Hashable):
        raise ValueError(complaint)
    return value


def one_of(*choices: Any) -> Parser:
    def parse(value: Any) -> Any:
        if value not in choices:
            raise ValueError(f"must be one of {', '.join(map(str, choices))}")
        return value

    return parse


true_or_false = one_of(True, False)


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("must be text")
    return value


def _float_or_nan(value: Any) -> float:
    """NaN lies in no range, so what is no number gets the same message as one that is too large."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
