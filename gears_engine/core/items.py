"""One video to search for, and its seed."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from gears_engine.core.errors import InputError
from gears_engine.core.pictures import Picture

MAX_PROMPT_CHARACTERS = 20_000
MAX_SEED = 2**63 - 1


def seed_for(prompt: str) -> int:
    """The seed of a prompt that was given none. It is below 2**31, and the same on every machine."""
    _check_text("prompt", prompt)
    digest = hashlib.sha256(prompt.encode()).digest()
    first_32_bits = int.from_bytes(digest[:4], "big")
    return first_32_bits >> 1


def checked_seed(seed: Any) -> int | None:
    """`seed` as a plain int, so that NumPy's integers serve too. None stays None."""
    if seed is None:
        return None
    with suppress(TypeError):
        number = operator.index(seed)
        if 0 <= number <= MAX_SEED and not isinstance(seed, bool):
            return number
    raise InputError(f"a seed must be a whole number from 0 to {MAX_SEED}, not {seed!r}")


def _check_text(name: str, text: object) -> None:
    if not isinstance(text, str):
        raise InputError(f"the {name} must be text, not {text!r}")
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise InputError(f"the {name} has {len(text):,} characters; the limit is {MAX_PROMPT_CHARACTERS:,}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"the {name} {text[:60]!r} is not valid Unicode") from None


@dataclass(frozen=True)
class Item:
    """One video to search for."""

    prompt: str
    seed: int | None = None
    """None stands for the seed of the call or, if that has none either, `seed_for(prompt)`."""
    id: str | None = None
    negative_prompt: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """A prompt file's other columns, as JSON values. They are carried along, and never compared."""
    image: Picture | None = None
    """The first frame. It may be given as a path, a file's bytes, a PIL image or an array."""

    def __post_init__(self) -> None:
        if not isinstance(self.prompt, str) or not self.prompt.strip():
            raise InputError(f"a prompt must be text that is not empty, not {self.prompt!r}")
        _check_text("prompt", self.prompt)
        if self.id is not None:
            _check_text("id", self.id)
        if self.negative_prompt is not None:
            _check_text("negative_prompt", self.negative_prompt)
        if not isinstance(self.columns, Mapping):
            raise InputError(f"columns must be a mapping from names to values, not {self.columns!r}")
        object.__setattr__(self, "seed", checked_seed(self.seed))  # The record is frozen.
        if self.image is not None:
            object.__setattr__(self, "image", Picture.of(self.image))

    def seeded(self, seed: int | None = None) -> Item:
        """This item with a seed: its own, or else `seed`, or else that of its prompt."""
        if self.seed is not None:
            return self
        if seed is None:
            seed = seed_for(self.prompt)
        return replace(self, seed=seed)
