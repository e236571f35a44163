"""Decides, from the free memory and before any weight is read, which weights stay in host memory."""

import math
from dataclasses import dataclass, field
from typing import Protocol

import torch

from gears_engine.core.types import Geometry
from gears_engine.weights.block_places import Places, choose_places

REWARD_BYTES = 4.5e9
"""VideoAlign's weights, in 16 bits."""
TEXT_ENCODER_PARAMETERS = 5.68e9
"""UMT5-XXL's. CogVideoX's T5-XXL has 4.76e9."""

_SMALL_PARTS_BYTES = 1e9
"""A VAE of Wan2.1's size, library workspaces and compiled code."""
_BYTES_PER_PIXEL = 16
"""For a decoded video in fp32 and in bytes. Its passing copies take the memory that the decoder has just freed."""
_LEAST_BATCH_TOKENS = 32_768
"""Small videos are stepped together, up to about this many tokens."""
_SMALLEST_VIDEO = Geometry(width=32, height=32, frames=1)
_TEXT_WIDTH = 4096
_TIME_TABLE_VALUES = 8 * 1100
"""Per unit of the transformer's width, in fp32: eight vectors for each timestep."""
_MARGIN = 0.15
"""For what the estimate misses, as a share of the blocks' size, since everything else grows with the model too."""
_LARGEST_MARGIN_BYTES = 3e9
_BLOCK_EXTRAS = 1.005
"""Biases, norms and modulations add less than this to a block's matrices."""
_EIGHT_BIT_SHARE = 0.61
"""Of a 16-bit block, at most. The layers that only prompts or timesteps go through stay in 16 bits."""
_COSTLY_GRAPH_BYTES = 3e9
"""A pass with activations of this size lasts so long that launching its kernels one by one costs nothing."""
_ROOMY_BYTES = 8e9
"""With this much to spare, the gaps in torch's allocator do no harm."""


class Footprint(Protocol):
    """The part of a `ModelSpec` that says how large the model is, in values of any type."""

    @property
    def experts(self) -> int: ...

    @property
    def blocks(self) -> int: ...

    @property
    def block_parameters(self) -> int: ...

    @property
    def width(self) -> int: ...

    @property
    def ffn_width(self) -> int: ...

    def video_tokens(self, geometry: Geometry) -> int: ...

    def work_values(self, geometry: Geometry) -> int:
        """Of the encoded prompts and a decode."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """By default everything is on the GPU."""

    block_budget: float = math.inf
    """The bytes for the blocks of all experts."""
    loaded_places: Places = field(default_factory=Places)
    """Of the blocks as they load, in 16 bits."""
    expected_places: Places = field(default_factory=Places)
    """Of the blocks in the tier's arithmetic, if the precision guard holds none back."""
    eight_bit: bool = False
    """Whether the blocks' linear layers will be in 8 bits."""
    reward_on_host: bool = False
    text_encoder_bytes: float = math.inf
    """What is left for the text encoder."""
    allows_graphs: bool = True
    is_tight: bool = False
    """Whether the gaps in torch's allocator could make the work run out of memory."""


def free_bytes(device: torch.device) -> float:
    """What torch can still allocate, within a cap on its allocator if there is one."""
    if device.type != "cuda":
        return math.inf
    free, total = torch.cuda.mem_get_info(device)
    cap = torch.cuda.get_per_process_memory_fraction(device) * total
    within_reach = min(free + torch.cuda.memory_reserved(device), cap)
    return within_reach - torch.cuda.memory_allocated(device)


def plan(
    spec: Footprint, geometry: Geometry, itemsize: int, free: float, reward_bytes: float, eight_bit: bool = False
) -> Plan:
    """Weights get the memory that the work leaves, in the order of how often a search reads them.

    That is one expert, the reward, the other expert, and the text encoder. `eight_bit` is for linear layers in 8 bits.
    """
    loaded_block = block_bytes(spec, itemsize)
    final_block = math.ceil(loaded_block * _EIGHT_BIT_SHARE) if eight_bit else loaded_block
    one_expert = spec.blocks * final_block
    all_experts = spec.experts * one_expert

    spare = free - work_bytes(spec, geometry, itemsize, reward_bytes)
    has_costly_graphs = _activation_bytes(spec, geometry, itemsize) >= _COSTLY_GRAPH_BYTES
    whole_text_encoder = itemsize * TEXT_ENCODER_PARAMETERS
    allows_graphs = not has_costly_graphs or spare >= all_experts + reward_bytes + whole_text_encoder
    spare = max(0, free - work_bytes(spec, geometry, itemsize, reward_bytes, with_graphs=allows_graphs))

    reward_on_host = reward_bytes > 0 and spare < one_expert + reward_bytes
    if not reward_on_host:
        spare -= reward_bytes
    text_encoder_bytes = max(0, spare - all_experts)
    block_budget = spare - min(text_encoder_bytes, whole_text_encoder)

    def places(one_block: int) -> Places:
        # The half byte keeps rounding from costing a block where the budget is exactly their size.
        return choose_places([[one_block] * spec.blocks] * spec.experts, block_budget + 0.5)

    return Plan(
        block_budget=block_budget,
        loaded_places=places(loaded_block),
        expected_places=places(final_block),
        eight_bit=eight_bit,
        reward_on_host=reward_on_host,
        text_encoder_bytes=text_encoder_bytes,
        allows_graphs=allows_graphs,
        is_tight=text_encoder_bytes < whole_text_encoder + _ROOMY_BYTES,
    )


def needed_bytes(spec: Footprint, geometry: Geometry, itemsize: int, reward_bytes: float) -> float:
    """For the work, one expert and the reward. The rest costs little time on the host."""
    one_expert = spec.blocks * block_bytes(spec, itemsize)
    return work_bytes(spec, geometry, itemsize, reward_bytes) + one_expert + reward_bytes


def block_bytes(spec: Footprint, itemsize: int) -> int:
    return math.ceil(itemsize * spec.block_parameters * _BLOCK_EXTRAS)


def work_bytes(
    spec: Footprint, geometry: Geometry, itemsize: int, reward_bytes: float, with_graphs: bool = True
) -> float:
    """All but the blocks, the reward and the text encoder. It is an estimate from the tensors' shapes."""
    activations = _activation_bytes(spec, geometry, itemsize)
    # What does not grow with the video, such as the encoded prompts, is held throughout.
    held = itemsize * spec.work_values(_SMALLEST_VIDEO)
    decode = itemsize * spec.work_values(geometry) - held
    # A decode and an offloaded reward's visit take turns. So does a pass, unless a CUDA graph keeps its activations.
    in_turns = max(decode, reward_bytes)
    passing = activations + in_turns if with_graphs else max(activations, in_turns)

    embeddings = itemsize * spec.width * (_TEXT_WIDTH + 9 * spec.width)
    time_tables = torch.float32.itemsize * _TIME_TABLE_VALUES * spec.width
    outside_blocks = spec.experts * (embeddings + time_tables)
    video = _BYTES_PER_PIXEL * geometry.frames * geometry.width * geometry.height
    margin = min(_MARGIN * spec.experts * spec.blocks * block_bytes(spec, itemsize), _LARGEST_MARGIN_BYTES)
    return _SMALL_PARTS_BYTES + outside_blocks + held + passing + video + margin


def _activation_bytes(spec: Footprint, geometry: Geometry, itemsize: int) -> int:
    """Of a guided pass: the feed-forward's hidden layer, and about eight tensors as wide as the stream."""
    tokens = max(2 * spec.video_tokens(geometry), _LEAST_BATCH_TOKENS)
    return itemsize * tokens * (spec.ffn_width + 8 * spec.width)
