"""Recognises weights that were distilled to a few steps, which give a ruined video under 50 guided ones."""

import logging
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from gears_engine.core.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Distillation:
    title: str
    timesteps: str
    sampler: str
    name_pattern: str
    """How its files are named, in lower case."""

    @property
    def flags(self) -> str:
        return f"--timesteps {self.timesteps} --sampler {self.sampler}"


RCM = Distillation("rCM", "987.65,933.78,852.9,608.98", "renoise", name_pattern=r"(?<![a-z])rcm(?![a-z])")
FAST_VIDEO = Distillation("FastWan", "1000,757,522", "renoise", name_pattern=r"fast[-_]?wan")
LIGHTNING = Distillation(
    "Lightning or lightx2v",
    "1000,937.5,833.33,625",
    "euler",
    # `lightning` alone may be a LoRA of thunderstorms, and `2000steps` a training checkpoint.
    name_pattern=r"lightx2v|(2[._]?2|14b)[-_]lightning|step[-_]?distill|(?<![\d.])[2-8][-_]?steps?(?![-_]\d{3}|[\da-z])",
)


@dataclass(frozen=True)
class Recognised:
    source: Path | str
    distillation: Distillation
    evidence: str
    caveat: str | None = None
    """What its user should know, whatever the schedule."""


def by_name(source: Path | str, name: str) -> Recognised | None:
    for distillation in (RCM, FAST_VIDEO, LIGHTNING):
        if re.search(distillation.name_pattern, name.lower()):
            return Recognised(source, distillation, evidence="its name")
    return None


def by_file_name(path: Path) -> Recognised | None:
    """Lightning's files are all called `high_noise_model` or `low_noise_model`, so the folder counts too."""
    return by_name(path, path.stem) or by_name(path, path.parent.name)


def require_few_steps(found: Recognised | None, *, asked: Collection[str], is_guided: bool) -> None:
    """`asked` names the settings that the user gave. One who chose the steps knows better than a file's name."""
    if found is None:
        return
    kind = found.distillation
    described = f"{found.source} looks like a few-step distillation ({kind.title}), by {found.evidence}"
    if "timesteps" not in asked and "steps" not in asked:
        raise InputError(
            f"{described}, and the model's usual guided steps would ruin its videos. "
            f"Add {kind.flags}, or the schedule that its makers give. If it is not distilled, give --steps"
        )
    if "timesteps" not in asked or is_guided:
        log.warning("%s. Such weights were trained for %s, without guidance", described, kind.flags)
