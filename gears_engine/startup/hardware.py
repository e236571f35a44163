"""Which device a model runs on, in which number format, and what of it fits there."""

import torch

from gears_engine.core.settings import Settings
from gears_engine.host.devices import open_device
from gears_engine.models.spec import ModelSpec
from gears_engine.rewards import RewardSource
from gears_engine.weights import memory

_CPU_PASS_FLOPS = 1e12
"""Above this a search takes hours on a CPU, so one is used only on request."""
_SAFETY_BYTES = 2e9
"""A local MLLM cannot give memory back, so it is not offered all that the estimates leave."""
_AMPERE = (8, 0)


def choose_device(name: str | torch.device | None, spec: ModelSpec, settings: Settings) -> torch.device:
    is_large = spec.pass_flops(settings.geometry) > _CPU_PASS_FLOPS
    return open_device(name, too_slow_for_cpu=spec.name if is_large else None)


def default_dtype(device: torch.device, spec: ModelSpec | None = None) -> torch.dtype:
    """The 16-bit type of the model's family or, without a `spec`, of a reward model.

    GPUs before Ampere get fp32. They have no bf16, and in their fp16 the models overflow or give black frames.
    """
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < _AMPERE:
        return torch.float32
    if spec is None:
        return torch.bfloat16
    return getattr(torch, spec.family.half_dtype)


def plan_memory(
    spec: ModelSpec,
    settings: Settings,
    device: torch.device,
    reward: RewardSource,
    held_back: float = 0,
    eight_bit: bool = False,
) -> memory.Plan:
    """Which weights stay in host memory, if `held_back` bytes of the device are left to another process.

    `eight_bit` says that the linear layers will run in 8 bits.
    """
    itemsize = default_dtype(device, spec).itemsize
    return memory.plan(
        spec,
        settings.geometry,
        itemsize=itemsize,
        eight_bit=eight_bit and itemsize == 2,
        free=memory.free_bytes(device) - held_back,
        reward_bytes=reward.device_bytes(default_dtype(device)),
    )


def spare_bytes(spec: ModelSpec, settings: Settings, device: torch.device, reward: RewardSource) -> float:
    """What can safely go to a local MLLM once the video model, its work and `reward` have theirs."""
    needed = memory.needed_bytes(
        spec,
        settings.geometry,
        itemsize=default_dtype(device, spec).itemsize,
        reward_bytes=reward.device_bytes(default_dtype(device)),
    )
    return memory.free_bytes(device) - needed - _SAFETY_BYTES


def as_current(device: torch.device) -> torch.cuda.device:
    """Triton and the CUDA driver launch on the thread's current device, whatever device the tensors are on."""
    no_change = -1
    return torch.cuda.device(device.index if device.type == "cuda" else no_change)
