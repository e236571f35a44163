"""Phase 3: put the weights on the device, or in host memory where they do not fit, and check them."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from gears_engine.checks.self_check import code_digest
from gears_engine.core.settings import Settings
from gears_engine.core.stages import stage
from gears_engine.core.tuning import Tuning
from gears_engine.core.types import Reward
from gears_engine.host import allocator
from gears_engine.models.backbone import Backbone
from gears_engine.models.block_placement import place_blocks
from gears_engine.models.precision import use_8_bits_where_safe
from gears_engine.models.tiny_decoder import files as tiny_files
from gears_engine.models.tiny_decoder.loading import previews_for
from gears_engine.startup import hardware
from gears_engine.startup.checked_backbone import build_checked_backbone
from gears_engine.startup.fetch import Fetched
from gears_engine.startup.first_use import loading_torch_kernels
from gears_engine.startup.plan import Plan
from gears_engine.weights.checkpoint import load_modules
from gears_kernels.ops import LINEARS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Models:
    backbone: Backbone
    reward: Reward | None
    """None until the caller has loaded it, if it asked to."""
    tuning: Tuning
    """The switches in force, which may be fewer than were asked for."""
    record: dict[str, Any]
    """Weight revisions, LoRA files, what is offloaded, and what the self-check and the precision guard decided."""
    reward_on_host: bool = False


def load_models(plan: Plan, fetched: Fetched, load_reward: bool = True) -> Models:
    files = fetched.model
    placement = plan.plan_memory(eight_bit=LINEARS in fetched.ops.eight_bit)
    log.debug("Memory plan: %s", placement)

    def tidy_up(moment: str) -> None:
        if placement.is_tight:
            allocator.free_garbage()
        allocator.log_usage(moment, plan.device)

    if placement.is_tight:
        allocator.avoid_fragmentation()
    allocator.log_usage("before loading", plan.device)
    with loading_torch_kernels(plan.device, plan.dtype):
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
    offloaded_encoder = modules.offloaded_encoder
    with stage("backbone and self-check"), hardware.as_current(plan.device):
        checked = build_checked_backbone(files, modules, fetched.ops, fetched.tuning)
    backbone = checked.backbone
    backbone.previews = previews_for(files, backbone, code_digest())
    # The backbone keeps what it needs. The rest would hold on to the weights that 8 bits replace.
    del modules
    tidy_up("after the self-check")

    with stage("precision guard"):
        speed_record = set_speed(backbone, plan.choices.speed, plan.settings)
    with stage("placing blocks"), hardware.as_current(plan.device):
        places = place_blocks(backbone.stacks, placement.block_budget)
    tidy_up("after placing the blocks")
    allows_graphs = placement.allows_graphs and all(stack.allows_graphs for stack in backbone.stacks)
    tuning = checked.tuning if allows_graphs else replace(checked.tuning, graphs=False)

    reward = None
    if load_reward:
        with stage("reward"):
            reward_dtype = hardware.default_dtype(plan.device)
            reward = fetched.reward.load(plan.device, reward_dtype, on_host=placement.reward_on_host)
    if offloaded_encoder:
        with stage("pinning the text encoder"):
            offloaded_encoder.pin()  # Last, because it is read least.

    is_offloaded = {
        "transformer": bool(places.on_host),
        "text_encoder": offloaded_encoder is not None,
        "reward": placement.reward_on_host,
    }
    offloaded = [part for part, is_on_host in is_offloaded.items() if is_on_host]
    if offloaded:
        log.info("To fit the GPU, weights stay in host memory: %s", ", ".join(offloaded).replace("_", " "))
    record = {
        **speed_record,
        "self_check": checked.record,
        **_identities(fetched, plan.settings),
        "offloaded": offloaded,
    }
    if places.on_host:
        record["offloaded_blocks"] = {"swapped": len(places.swapped), "streamed": len(places.streamed)}
    return Models(backbone, reward, tuning, record, reward_on_host=placement.reward_on_host)


def set_speed(backbone: Backbone, speed: str, settings: Settings) -> dict[str, Any]:
    """Put the backbone in a tier, and return what the run should record of it."""
    if speed == "exact":
        return {"speed": speed}
    with hardware.as_current(backbone.device):
        precision = use_8_bits_where_safe(backbone, settings)
    return {"speed": speed, "precision": precision}


def _identities(fetched: Fetched, settings: Settings) -> dict[str, Any]:
    """By these a run folder knows whether a later run has the same weights."""
    revisions = {"model": fetched.model.revision}
    fingerprints = dict(fetched.model.fingerprints)
    if settings.tiny_decoder:
        fingerprints["tiny_decoder"] = tiny_files.identity(fetched.model.spec, fetched.model.folder)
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
