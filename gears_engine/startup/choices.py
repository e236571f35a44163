"""What the user asked for, with every type checked and nothing looked up yet."""

import numbers
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from gears_engine import rewards
from gears_engine.core import arguments
from gears_engine.core.settings import Settings, at_speed
from gears_engine.core.tuning import Tuning
from gears_engine.core.types import Diagnoser
from gears_engine.models.spec import ModelSpec

AnyPath = str | os.PathLike[str]

_SOURCE = "a name, a folder or a hub id"


@dataclass(frozen=True)
class Choices:
    model: str
    speed: str
    loras: list[str]
    """Each is `[EXPERT:]FILE[:SCALE]`."""
    transformer: list[str]
    """Each is `[EXPERT:]FILE`."""
    device: str | torch.device | None
    reward: rewards.RewardChoice | None
    reward_template: str | None
    diagnoser: Diagnoser | None
    mllm_url: str | None
    mllm_model: str | None
    mllm_timeout: float | None
    tuning: Tuning
    changes: dict[str, Any]
    """To the model's default settings, without those that the speed tier adds."""

    def settings_for(self, spec: ModelSpec) -> Settings:
        return spec.settings(**at_speed(self.speed, self.changes, spec.defaults))


def checked_choices(
    model: AnyPath,
    *,
    speed: str = "exact",
    lora: AnyPath | Iterable[AnyPath] | None = None,
    transformer: AnyPath | Iterable[AnyPath] | None = None,
    device: str | torch.device | None = None,
    reward: rewards.RewardChoice | None = None,
    reward_template: AnyPath | None = None,
    diagnoser: Diagnoser | None = None,
    mllm_url: str | None = None,
    mllm_model: str | None = None,
    mllm_timeout: float | None = None,
    tuning: Tuning | None = None,
    **settings: Any,
) -> Choices:
    """Takes the keywords of `Engine.from_pretrained`, and names the first that has the wrong type."""
    model = arguments.path_text("model", model, _SOURCE)
    loras = arguments.file_entries("lora", lora, '"FILE[:SCALE]" or a list of those')
    fine_tunes = arguments.file_entries("transformer", transformer, "a path or a list of paths")
    reward_template = arguments.optional_path_text("reward_template", reward_template)
    mllm_model = arguments.optional_path_text("mllm_model", mllm_model, _SOURCE)
    if isinstance(device, int):
        device = f"cuda:{device}"  # As torch reads a number.

    rewards.check_choice(reward)
    arguments.require("speed", speed, str, "text")
    arguments.require("device", device, str | torch.device | None, "cpu, cuda or cuda:N")
    arguments.require("a diagnoser", diagnoser, Diagnoser | None, "an instance of a subclass of Diagnoser")
    arguments.require("mllm_url", mllm_url, str | None, "text")
    arguments.require("mllm_timeout", mllm_timeout, numbers.Real | None, "a number of seconds")
    arguments.require("tuning", tuning, Tuning | None, "a Tuning")
    at_speed(speed, {})  # This refuses an unknown tier.

    return Choices(
        model=model,
        speed=speed,
        loras=loras,
        transformer=fine_tunes,
        device=device,
        reward=reward,
        reward_template=reward_template,
        diagnoser=diagnoser,
        mllm_url=mllm_url,
        mllm_model=mllm_model,
        mllm_timeout=mllm_timeout,
        tuning=tuning or Tuning(),
        changes=settings,
    )
