"""Before anything large is downloaded or loaded: says what a run will take, and refuses too little disk or memory."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch

from gears_engine.diagnosis import LocalDiagnoser, local, worker
from gears_engine.host import capacity
from gears_engine.host.capacity import shown_size
from gears_engine.models.spec import ModelSpec
from gears_engine.startup.needs import Needs
from gears_engine.weights import hub, memory
from gears_engine.weights.hub import Listing

log = logging.getLogger(__name__)

PlanMemory = Callable[[float], memory.Plan]
"""Gives the memory plan that leaves so many bytes of the device to the local MLLM."""


@dataclass(frozen=True)
class Inventory:
    """The sizes of a run's large files. A listing is None if it is not needed, or if the hub gives no answer."""

    needs: Needs
    model: Listing | None
    reward: Listing | None
    mllms: list[Listing]
    loras: list[Listing]
    """Those of a named model."""
    transformer_bytes: int
    """The size of the file or files that hold the transformers."""
    unlisted: list[str]
    """The sources that are not cached, and for which the hub gave no answer."""

    def titled(self) -> list[tuple[str, Listing]]:
        listings = [("model", self.model), ("reward", self.reward)]
        listings += [("LoRA", listing) for listing in self.loras]
        listings += [("local MLLM", listing) for listing in self.mllms]
        return [(title, listing) for title, listing in listings if listing]


def require_room(
    needs: Needs,
    device: torch.device,
    dtype: torch.dtype,
    *,
    plan_memory: PlanMemory,
    mllm: LocalDiagnoser | None,
) -> None:
    """Check both host memory and disk, for a run that is about to fetch and load."""
    inventory = take_inventory(needs)
    require_memory(inventory, device, dtype, plan_memory=plan_memory, mllm=mllm)
    announce_downloads(inventory)


def take_inventory(needs: Needs) -> Inventory:
    """Downloads nothing, and needs no network for what the cache holds in full."""
    spec = needs.spec
    unlisted = []

    model = hub.list_files(spec.source, needs.model_patterns(), spec.revision)
    if model is None:
        unlisted.append(spec.source)
    own_transformer_bytes = model.bytes_of(spec.layout.transformer_files) if model else 0

    reward = needs.reward.list_files()
    if reward is None and needs.reward.repository is not None:
        unlisted.append(needs.reward.repository)

    mllms = []
    for name in needs.local_mllms:
        listing = hub.list_files(name, worker.FILES)
        if listing is None:
            unlisted.append(name)
        else:
            mllms.append(listing)

    return Inventory(
        needs=needs,
        model=model,
        reward=reward,
        mllms=mllms,
        loras=needs.list_preset_loras(),
        transformer_bytes=own_transformer_bytes + needs.fine_tune_bytes(),
        unlisted=unlisted,
    )


def announce_downloads(inventory: Inventory) -> None:
    """Log each size and the total, or refuse them if they do not fit. Silent if nothing is missing."""
    total = require_disk(inventory)
    lines = download_lines(inventory)
    if lines:
        log.info("There is %s:\n%s", total, "\n".join(lines))


def download_lines(inventory: Inventory) -> list[str]:
    lines = []
    for title, listing in inventory.titled():
        if not listing.missing_bytes:
            continue
        line = f"  {shown_size(listing.missing_bytes):>8}  {title}, {listing.source}"
        is_partly_cached = listing.missing_bytes < 0.99 * listing.total_bytes
        if is_partly_cached:
            line += f" (the rest of its {shown_size(listing.total_bytes)} is cached)"
        lines.append(line)
    return lines


def require_disk(inventory: Inventory) -> str:
    """Refuse downloads that do not fit. Returns their total and the free space, in words."""
    return hub.require_disk([listing for _, listing in inventory.titled()])


def require_memory(
    inventory: Inventory,
    device: torch.device,
    dtype: torch.dtype,
    *,
    plan_memory: PlanMemory,
    mllm: LocalDiagnoser | None,
) -> str:
    """Counts only weights that are copied into host memory, so a run that this refuses could not have loaded.

    Weights that run in the type they are stored in stay mapped from their files, and the kernel can page those out.
    """
    spec = inventory.needs.spec
    mllm_bytes = sum(listing.bytes_of(["*.safetensors"]) for listing in inventory.mllms)

    block_bytes = _copied_block_bytes(spec, inventory.transformer_bytes, dtype)
    if device.type == "cpu":
        reward_on_host = True
        host_bytes = {
            "the transformer": spec.experts * spec.blocks * block_bytes,
            "the text encoder": _converted_encoder_bytes(spec, inventory.model, dtype),
        }
    else:
        mllm_gpu_bytes = mllm_bytes + mllm.working_bytes if mllm and mllm.device != "cpu" else 0
        plan = plan_memory(mllm_gpu_bytes)
        reward_on_host = plan.reward_on_host
        while_loading = len(plan.loaded_places.on_host) * block_bytes
        # No file holds a block in 8 bits, so none can stay mapped. It has a byte for each parameter, or more.
        in_8_bits = len(plan.expected_places.on_host) * spec.block_parameters if plan.eight_bit else 0
        # An offloaded text encoder can stay mapped in any type, since the GPU converts it.
        host_bytes = {"the transformer": spec.experts * max(while_loading, in_8_bits)}

    if reward_on_host:
        host_bytes["the reward model"] = inventory.needs.reward.host_bytes(inventory.reward, dtype)
    if mllm and mllm.device == "cpu":
        # It runs in fp32 there, and the usual ones are stored in 16 bits.
        growth = 2 if mllm.model in local.MODELS else 1
        host_bytes["the local MLLM"] = growth * mllm_bytes

    advice = "Free some, or raise the limit of the container or job"
    if device.type != "cpu":
        advice += ". These weights do not fit on the GPU, so freeing its memory helps too"
    if mllm:
        advice += ". An MLLM on a server (--mllm-url) takes no memory here"
    return capacity.require_memory(host_bytes, advice)


def _copied_block_bytes(spec: ModelSpec, stored_bytes: int, dtype: torch.dtype) -> float:
    """All of a block is copied if its type changes. Otherwise only Q, K and V are, which are joined."""
    block_bytes = memory.block_bytes(spec, dtype.itemsize)
    # Types differ in size by a factor of 2 or more, and the blocks are nearly all of the transformer.
    stored_share = stored_bytes / (spec.experts * spec.blocks * block_bytes)
    is_converted = stored_bytes > 0 and not 0.75 < stored_share < 1.5
    joined_qkv_bytes = 3 * spec.width**2 * dtype.itemsize
    return block_bytes if is_converted else joined_qkv_bytes


def _converted_encoder_bytes(spec: ModelSpec, model: Listing | None, dtype: torch.dtype) -> float:
    stored_bytes = model.bytes_of(spec.layout.text_encoder_files) if model else 0
    # CogVideoX's encoder is a little smaller, so the files of either pass 3 bytes a parameter only in fp32.
    stored_itemsize = 4 if stored_bytes > 3 * memory.TEXT_ENCODER_PARAMETERS else 2
    if stored_itemsize == dtype.itemsize:
        return 0
    # Some files hold the embedding twice.
    parameters = min(stored_bytes / stored_itemsize, memory.TEXT_ENCODER_PARAMETERS)
    return dtype.itemsize * parameters
