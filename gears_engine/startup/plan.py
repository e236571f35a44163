"""Phase 1: decide what will run, and where. Of the model's files this reads only the configs."""

from dataclasses import dataclass

import torch

from gears_engine.core.settings import Settings
from gears_engine.core.types import Diagnoser
from gears_engine.diagnosis import LocalDiagnoser
from gears_engine.models.catalog import describe
from gears_engine.models.spec import ModelSpec
from gears_engine.rewards import RewardSource, resolve_reward
from gears_engine.runtime import plugins
from gears_engine.startup import compile_cache, hardware
from gears_engine.startup.choices import Choices
from gears_engine.startup.diagnoser_choice import as_local_mllm, choose_diagnoser
from gears_engine.weights import memory


@dataclass(frozen=True)
class Plan:
    choices: Choices
    spec: ModelSpec
    settings: Settings
    """The negative prompt, and the sizes that follow from a budget, may still be open."""
    device: torch.device
    reward: RewardSource
    diagnoser: Diagnoser | None
    """Not started yet."""
    placement: memory.Plan | None = None
    """The memory plan, if it was fixed before a local MLLM began to load beside the other models."""

    @property
    def dtype(self) -> torch.dtype:
        """The video model's."""
        return hardware.default_dtype(self.device, self.spec)

    @property
    def local_mllm(self) -> LocalDiagnoser | None:
        return as_local_mllm(self.diagnoser)

    def plan_memory(self, held_back: float | None = None, eight_bit: bool = False) -> memory.Plan:
        """For the memory that is free now, less `held_back` bytes: by default what a local MLLM will still take."""
        if self.placement is not None:
            return self.placement
        if held_back is None:
            held_back = self.local_mllm.working_bytes if self.local_mllm else 0
        return hardware.plan_memory(self.spec, self.settings, self.device, self.reward, held_back, eight_bit)


def make_plan(choices: Choices) -> Plan:
    spec = describe(choices.model)
    settings = choices.settings_for(spec)
    compile_cache.place_caches()
    device = hardware.choose_device(choices.device, spec, settings)
    diagnoser = choose_diagnoser(choices, spec, settings, device)
    if settings.expand_prompt:
        plugins.require_expansion(diagnoser)
    return Plan(
        choices=choices,
        spec=spec,
        settings=settings,
        device=device,
        reward=choose_reward(choices, spec),
        diagnoser=diagnoser,
    )


def choose_reward(choices: Choices, spec: ModelSpec) -> RewardSource:
    return resolve_reward(choices.reward, template=choices.reward_template, default=spec.reward)
