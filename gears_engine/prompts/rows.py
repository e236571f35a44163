"""What a row holds in every format: the names of its fields, and how a seed is spelled."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from gears_engine.errors import InputError
from gears_engine.result import MAX_SEED

_FIELDS = {
    "prompt": "prompt",
    "prompten": "prompt_en",
    "id": "id",
    "seed": "seed",
    "negativeprompt": "negative_prompt",
    "negprompt": "negative_prompt",
    "negative": "negative_prompt",
}
# Three zeros are left out because 42.000 is forty-two thousand in much of the world.
_WHOLE = re.compile(r"\+?0*([0-9]{1,19})([.,]00?)?")
_SCIENTIFIC = re.compile(r"[0-9]([.,][0-9]+)?[eE]\+?[0-9]+")


class Row(NamedTuple):
    """Fields as trimmed text, empty where absent. `place` says where they were found."""

    place: str
    prompt: str = ""
    id: str = ""
    seed: str = ""
    negative_prompt: str = ""


def trimmed(text: str) -> str:
    """One spelling for text that looks the same, so that saving a file again does not make new items.

    Joining two files leaves a byte-order mark at the start of a line.
    """
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").lstrip("\ufeff").strip()


@lru_cache(maxsize=256)
def field_named(name: str) -> str | None:
    return _FIELDS.get(re.sub(r"[\s_\ufeff-]", "", name).lower())


def positions(names: Iterable[str], place: str) -> dict[str, int]:
    """Where each field of a `Row` is among `names`."""
    found: dict[str, int] = {}
    for position, name in enumerate(names):
        if (field := field_named(name)) and found.setdefault(field, position) != position:
            raise InputError(f"{place}: {field} is given twice; remove or rename one")
    if "prompt_en" in found:
        found.setdefault("prompt", found.pop("prompt_en"))
    return found


def parse_seed(text: str) -> int:
    whole = _WHOLE.fullmatch(text)
    if _SCIENTIFIC.fullmatch(text) or (whole and whole[2] and int(whole[1]) >= 2**53):
        raise InputError(
            f"the seed {text[:40]} may have been rounded; write all its digits (in Excel, format the column as Text)"
        )
    if not whole:
        raise InputError(f"a seed must be a whole number from 0 to {MAX_SEED} in plain digits, not {text[:40]!r}")
    return int(whole[1])
