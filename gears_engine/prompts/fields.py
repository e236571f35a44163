"""The names under which a column or key is known, in every format."""

import difflib
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from gears_engine.core.errors import InputError

VBENCH_PROMPT, VIDEOS_PER_PROMPT = "vbench_prompt", "videos_per_prompt"
IMAGE = "image"

EXACT, USUAL, LOOSE = range(3)
"""How surely a name means its field. The surest one in a file wins. A loose name is an everyday word too."""

_NAMES = {
    "prompt": {
        EXACT: "prompt",
        USUAL: "prompts prompt_en prompt_text text_prompt positive_prompt",
        LOOSE: "caption captions text",
    },
    "id": {EXACT: "id", USUAL: "ids"},
    "seed": {EXACT: "seed", USUAL: "seeds random_seed noise_seed rng_seed seed_value seed_number"},
    "negative_prompt": {
        EXACT: "negative_prompt neg_prompt negative",
        USUAL: "negative_prompts neg_prompts negatives negative_text prompt_negative",
    },
    VBENCH_PROMPT: {EXACT: VBENCH_PROMPT, USUAL: "vbench_prompts"},
    VIDEOS_PER_PROMPT: {EXACT: VIDEOS_PER_PROMPT, USUAL: "num_videos_per_prompt"},
}
_IMAGE_NAMES = {
    EXACT: "image",
    USUAL: "images image_path image_file img img_path first_frame input_image init_image start_image",
}
"""Whether such a column is a field depends on the model, so it plays no part in finding a header."""
_IMAGE_WORDS = ("image", "img", "photo", "picture", "frame", "filename")
_DECORATION = re.compile(r"[\s_\ufeff-]|\((optional|required)\)")
_LONGEST_NAME = 40
_SLIP_SIMILARITY = 0.85
_IMAGE_SLIP_SIMILARITY = 0.8
"""Two swapped letters leave this much of so short a word."""
_NOT_SLIPS = ("speed", "steed", "seeded", "promptid")


class Meaning(NamedTuple):
    field: str
    rank: int


class Layout(NamedTuple):
    """What each position in a row holds."""

    fields: dict[str, int]
    others: dict[str, int]


def _plain(name: str) -> str:
    return _DECORATION.sub("", name.lower())


_MEANINGS = {
    _plain(name): Meaning(field, rank)
    for field, ranks in _NAMES.items()
    for rank, names in ranks.items()
    for name in names.split()
}


@lru_cache(maxsize=1024)
def meaning_of(name: str) -> Meaning | None:
    return _MEANINGS.get(_plain(name))


@lru_cache(maxsize=1024)
def image_rank(name: str) -> int | None:
    """How surely `name` is that of the first frame, or None if it is not."""
    for rank, names in _IMAGE_NAMES.items():
        if _plain(name) in map(_plain, names.split()):
            return rank
    return None


@lru_cache(maxsize=1024)
def hints_at_an_image(name: str) -> bool:
    """Such as `photo`, `image_url` or `imgae`."""
    plain = _plain(name)
    is_slip = difflib.get_close_matches(plain[:_LONGEST_NAME], [IMAGE], cutoff=_IMAGE_SLIP_SIMILARITY)
    return bool(is_slip) or any(word in plain for word in _IMAGE_WORDS)


def fields_among(names: Sequence[str]) -> set[str]:
    return {meaning.field for meaning in map(meaning_of, names) if meaning}


def prompt_rank(names: Sequence[str]) -> int | None:
    """How surely one of `names` is that of the prompt, or None if none is."""
    meanings = filter(None, map(meaning_of, names))
    return min((meaning.rank for meaning in meanings if meaning.field == "prompt"), default=None)


@lru_cache(maxsize=1024)
def field_misspelled_as(name: str) -> str | None:
    plain = _plain(name)
    if plain in _NOT_SLIPS or len(plain) > _LONGEST_NAME:
        return None
    close = difflib.get_close_matches(plain, _MEANINGS, n=1, cutoff=_SLIP_SIMILARITY)
    return _MEANINGS[close[0]].field if close else None


def listed(names: Sequence[str], limit: int = 12) -> str:
    """Names from a file, short enough for a message."""
    shown = ", ".join(repr(name[:_LONGEST_NAME]) for name in names[:limit])
    return f"{shown} and {len(names) - limit:,} more" if len(names) > limit else shown


def no_prompt_among(names: Sequence[str]) -> str:
    found = listed([name for name in names if name]) or "none"
    return f'no column is named "prompt" (found: {found}); give that name to the one with the prompts'


def layout_of(names: Sequence[str], place: str) -> Layout:
    try:
        return _layout(tuple(names))
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


@lru_cache(maxsize=64)  # Every object of a JSON file has names of its own, and most have the same.
def _layout(names: tuple[str, ...]) -> Layout:
    fields = _field_positions(names)
    if "prompt" not in fields:
        raise InputError(no_prompt_among(names))
    others: dict[str, int] = {}
    for position, name in enumerate(names):
        if position in fields.values():
            continue
        meant = field_misspelled_as(name)
        if meant and meant not in fields:
            raise InputError(f"{name!r} is close to {meant!r}; spell it that way, or give it a clearly different name")
        if not name or name in others:
            name = f"{name} column {position + 1}".lstrip()
        others[name] = position
    return Layout(fields, others)


def _field_positions(names: tuple[str, ...]) -> dict[str, int]:
    meanings = [meaning_of(name) for name in names]
    claims = [(meaning, position) for position, meaning in enumerate(meanings) if meaning]
    surest: dict[str, tuple[int, int]] = {}
    for (field, rank), position in sorted(claims):
        best_rank, best_position = surest.setdefault(field, (rank, position))
        if best_rank == rank and best_position != position:
            both = f"{names[best_position]!r} and {names[position]!r}"
            raise InputError(f"{field} is given twice, as {both}; remove or rename one")
    return {field: position for field, (_, position) in surest.items()}
