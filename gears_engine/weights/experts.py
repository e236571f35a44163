"""Which of a model's transformers a user's file is for. Imports no torch.

Both experts have the same tensors, so a file would load into the wrong one without an error. Only names can tell.
"""

import os
import re
from pathlib import Path

from gears_engine.core.errors import InputError

EXPERT_NAMES = ("high", "low")
"""By expert: the noise levels that it serves."""
TRANSFORMER_PARTS = ("transformer", "transformer_2")
"""By expert: what diffusers calls it."""

LORA_HELP = (
    "a LoRA to merge, as FILE[:SCALE]; may be repeated. "
    "For a model with two experts, put high:, low: or both: before the file"
)
TRANSFORMER_HELP = (
    "a fine-tune in one file; the rest comes from --model. "
    "For a model with two experts, put high: or low: before the file, and repeat the flag for the other"
)

_PREFIXES = {"high": (0,), "low": (1,), "both": (0, 1)}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_RUN_TOGETHER = re.compile(r"((?<![a-z])[hl]|[HL])(?i:(igh|ow)[\W_]*noise)")
"""Also as in `wanHighNoise`, but not in `slow_noise`."""
_TECHNICAL_WORD = re.compile(r"[a-z]{1,2}|comfy|epoch|lightning|lightx|lora|model|rank|scaled|steps?|wan")
"""What follows the expert in published names, as in `low_rank64_fp16`. It does not in `low_poly`."""
_FOLDERS_READ = 2
"""Trainers write paths such as `high_noise/epoch10/adapter_model.safetensors`."""


def split_prefix(entry: str | os.PathLike[str]) -> tuple[str | None, str]:
    """`[PREFIX:]REST`. A file whose own name starts like a prefix stays whole."""
    text = os.fspath(entry)
    prefix, colon, rest = text.partition(":")
    if not colon or prefix not in _PREFIXES:
        return None, text
    without_scale = text.rpartition(":")[0]
    if Path(text).is_file() or (without_scale != prefix and Path(without_scale).is_file()):
        return None, text
    return prefix, rest


def experts_for(path: Path, prefix: str | None, *, model: str, experts: int, flag: str) -> tuple[int, ...]:
    """The experts that a file is for, by its prefix or else by its name. If the two disagree, it is refused."""
    if experts == 1:
        if prefix:
            raise InputError(f"{model} has one transformer, so give {flag} {path} without `{prefix}:`")
        return (0,)

    suggested = suggested_expert(path)
    if prefix is None:
        if suggested is None:
            raise InputError(
                f"{model} has two experts, and the name of {path} does not say which it is for; "
                f"give it as {flag} high:FILE or {flag} low:FILE" + (", or both:FILE" if flag == "--lora" else "")
            )
        return (suggested,)

    chosen = _PREFIXES[prefix]
    if suggested is not None and suggested not in chosen:
        raise InputError(
            f"the experts look swapped: {path} is given as `{prefix}:`, but its name says that it is for the "
            f"{EXPERT_NAMES[suggested]}-noise expert. If the name is wrong, rename the file"
        )
    return chosen


def suggested_expert(path: Path) -> int | None:
    """What the file's name says or, if that is silent, the nearest folder that says `high_noise` or `low_noise`."""
    named = _stated_in(path.stem) or _hinted_in(path.stem)
    for folder in path.parents[:_FOLDERS_READ]:
        named = named or _stated_in(folder.name)
    if len(named) != 1:
        return None
    return EXPERT_NAMES.index(named.pop())


def require_own_files(files: list[Path], expert: int) -> None:
    """Refuse the files in an expert's folder if they are, or link to, files that are named for the other expert."""
    for path in files:
        target = path.resolve()
        named = _stated_in(target.stem) or _stated_in(target.parent.name)
        if named == {EXPERT_NAMES[1 - expert]}:
            raise InputError(
                f"the experts look swapped: {path.parent} is for {EXPERT_NAMES[expert]} noise, but holds {target}"
            )


def _stated_in(name: str) -> set[str]:
    return {(initial + rest).lower() for initial, rest in _RUN_TOGETHER.findall(name)} & set(EXPERT_NAMES)


def _hinted_in(name: str) -> set[str]:
    """`high` or `low` without `noise` counts in capitals, or where only technical words follow."""
    words = _WORD.findall(name)
    hints = set()
    for position, word in enumerate(words):
        ends_the_name = all(_TECHNICAL_WORD.fullmatch(later.lower()) for later in words[position + 1 :])
        stands_out = word.isupper() and not name.isupper()
        if word.lower() in EXPERT_NAMES and (ends_the_name or stands_out):
            hints.add(word.lower())
    return hints
