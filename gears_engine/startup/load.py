"""Phase 3: put the weights on the device, or in host memory where they do not fit, and check them."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from gears_engine.core.settings import Settings
from gears_engine.core.tuning import Tuning
from gears_engine.core.types import Reward
from gears_engine.models.backbone import Backbone
from gears_engine.models.precision import use_8_bits_where_safe
from gears_engine.startup import hardware
from gears_engine.startup.checked_backbone import build_checked_backbone
from gears_engine.startup.fetch import Fetched
from gears_engine.startup.plan import Plan
from gears_engine.weights.checkpoint import load_modules

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Models:
    backbone: Backbone
    reward: Reward
    tuning: Tuning
    """The switches in force, which may be fewer than were asked for."""
    record: dict[str, Any]
    """Weight revisions, LoRA files, what is offloaded, and what the self-check and the precision guard decided."""


def load_models(plan: Plan, fetched: Fetched) -> Models:
    """A local MLLM must have started already, so that the free memory is what its weights have left."""
    files = fetched.model
    held_back = plan.local_mllm.working_bytes if plan.local_mllm else 0
    placement = plan.plan_memory(held_back)
    modules = load_modules(
        plan.spec,
        files.folder,
        plan.device,
        plan.dtype,
        loras=files.loras,
        plan=placement,
        transformer=files.transformer,
        transformer_2=files.transformer_2,
    )

    offloaded = list(modules.on_host)
    if placement.reward_on_host:
        offloaded.append("reward")
    if offloaded:
        parts = ", ".join(offloaded).replace("_", " ")
        log.info("To fit the GPU, weights stay in host memory: %s", parts)

    with hardware.as_current(plan.device):
        checked = build_checked_backbone(files, modules, fetched.ops, fetched.tuning)
    # The backbone keeps what it needs. The rest would hold GPU memory while the reward model loads.
    del modules

    tuning = checked.tuning
    if placement.host_blocks:
        tuning = replace(tuning, graphs=False)  # A graph cannot hold copies that make the host wait.

    speed_record = set_speed(checked.backbone, plan.choices.speed, plan.settings)
    record = {
        **speed_record,
        "self_check": checked.record,
        **_identities(fetched),
        "offloaded": offloaded,
    }

    reward_dtype = hardware.default_dtype(plan.device)
    reward = fetched.reward.load(plan.device, reward_dtype, on_host=placement.reward_on_host)
    return Models(checked.backbone, reward, tuning, record)


def set_speed(backbone: Backbone, speed: str, settings: Settings) -> dict[str, Any]:
    """Put the backbone in a tier, and return what the run should record of it."""
    if speed == "exact":
        return {"speed": speed}
    with hardware.as_current(backbone.device):
        precision = use_8_bits_where_safe(backbone, settings)
    return {"speed": speed, "precision": precision}


def _identities(fetched: Fetched) -> dict[str, Any]:
    """By these a run folder knows whether a later run has the same weights."""
    revisions = {"model": fetched.model.revision}
    fingerprints = dict(fetched.model.fingerprints)
    reward = fetched.reward.identity()
    if "revision" in reward:
        revisions["reward"] = reward["revision"]
    if "fingerprint" in reward:
        fingerprints["reward"] = reward["fingerprint"]
    return {
        "revisions": revisions,
        "fingerprints": fingerprints,
        **fetched.model.record(),
    }
