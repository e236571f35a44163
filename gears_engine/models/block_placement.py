"""Gives the blocks of a model's experts their final places, once their arithmetic, and so their size, is known."""

from collections.abc import Sequence

import torch

from gears_engine.models.block_stack import BlockStack, SharedPlaces
from gears_engine.weights.block_places import Places, choose_places
from gears_engine.weights.offload import Prefetcher, new_copy_stream


def place_blocks(stacks: Sequence[BlockStack], budget: float) -> Places:
    """Fit the blocks of all experts into `budget` bytes of the device."""
    device = stacks[0].device
    sizes = [stack.block_sizes() for stack in stacks]
    largest = [max(of_each_expert) for of_each_expert in zip(*sizes, strict=True)]
    places = choose_places(sizes, budget)

    # Blocks leave before others come, so that the device never holds more than it did before or will after.
    # Streamed ones go first, because they gain most from the pinned memory that the host can spare.
    for leaving in (places.streamed, places.swapped):
        for stack in stacks:
            stack.move_to_host(leaving)
    for stack in stacks:
        stack.move_to_device(set(range(len(largest))) - places.on_host)

    shared = SharedPlaces(
        buffers={index: torch.empty(largest[index], dtype=torch.uint8, device=device) for index in places.swapped}
    )
    if places.streamed:
        buffer_bytes = max(largest[index] for index in places.streamed)
        shared.prefetcher = Prefetcher(device, buffer_bytes, new_copy_stream(device))
    for stack in stacks:
        stack.use_places(shared)
    stacks[0].swap_in()
    return places
