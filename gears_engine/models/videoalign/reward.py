"""The reward object and its loader."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from gears_engine.core.types import Geometry
from gears_engine.host.capacity import require_memory
from gears_engine.models.videoalign.config import RewardConfig
from gears_engine.models.videoalign.files import VideoAlignFiles, list_videoalign, locate_videoalign
from gears_engine.models.videoalign.frames import fitted_size, frame_indices, sample_frames
from gears_engine.models.videoalign.network import KEEP_FP32, Network, read_base_config
from gears_engine.models.videoalign.state import read_state
from gears_engine.models.videoalign.tokens import Conversation
from gears_engine.weights.hub import Listing
from gears_engine.weights.loading import load_strict
from gears_engine.weights.memory import REWARD_BYTES
from gears_engine.weights.offload import HostModule
from gears_engine.weights.tokenizer import load_tokenizer

_LANGUAGE_MODEL_SHARE = 0.58
"""Of Qwen2-VL-2B's 2.21e9 parameters, 1.31e9 are in its language model's layers."""


@dataclass(frozen=True, eq=False)
class VideoAlign:
    """Scores one clip at a time, so a score never depends on other clips."""

    module: Network
    conversation: Conversation
    config: RewardConfig
    revision: str | None
    host_module: HostModule | None = None
    """Only if the weights live in host memory. They are then all copied to the device for each visit."""

    @classmethod
    def from_files(
        cls, files: VideoAlignFiles, device: torch.device, dtype: torch.dtype, on_host: bool = False
    ) -> VideoAlign:
        tokenizer = load_tokenizer(files.checkpoint / "tokenizer")
        conversation = Conversation(tokenizer, files.template)
        vocabulary = len(tokenizer)
        module = Network(read_base_config(files.base, vocabulary), files.config)
        state = read_state(files, vocabulary, device, dtype)
        host_prefixes = ("",) if on_host else ()  # Every name starts with the empty prefix.
        load_strict(module, state, files.checkpoint, device, dtype, keep_fp32=KEEP_FP32, on_host=host_prefixes)
        host_module = HostModule(module, device).pin() if on_host else None
        return cls(module, conversation, files.config, files.revision, host_module)

    @property
    def is_offloaded(self) -> bool:
        return self.host_module is not None

    def on_device(self) -> AbstractContextManager[None]:
        """Clips that are scored inside share one copy of offloaded weights."""
        return self.host_module.on_device() if self.host_module else nullcontext()

    @torch.inference_mode()
    def score(self, video: torch.Tensor, prompt: str, fps: float) -> torch.Tensor:
        """Return normalised (VQ, MQ, TA) as float32 on the video's device, without waiting for that device."""
        with self.on_device():
            embedded = self.module.embed_video(sample_frames(video, fps, self.config))
            chat = self.conversation.encode(prompt, video_tokens=len(embedded))
            return self.module(embedded, chat)

    def describe(self, geometry: Geometry, fps: float) -> dict[str, Any]:
        """What `score` sees of such a clip, and the scale of its result, as JSON values for the run record."""
        height, width = fitted_size(geometry.height, geometry.width, self.config.max_pixels)
        return {
            "clip_fps": fps,
            "frames": frame_indices(geometry.frames, fps, self.config),
            "width": width,
            "height": height,
            "mean": list(self.config.mean),
            "std": list(self.config.std),
        }


def loaded_bytes(files: Listing | None, dtype: torch.dtype) -> float:
    """The host memory that loading takes, beside the files, which are in 16 bits and stay memory-mapped."""
    sixteen_bit_bytes = min(files.total_bytes, REWARD_BYTES) if files else 0
    if dtype == torch.float32:
        return 2 * sixteen_bit_bytes
    # No type changes, but merging the LoRA copies the language model.
    return sixteen_bit_bytes * _LANGUAGE_MODEL_SHARE


def load_videoalign(source: str, device: torch.device, dtype: torch.dtype, template: Path | None = None) -> VideoAlign:
    """Load the reward from a hub id or a folder. `template` is a file that replaces the published prompt."""
    if device.type == "cpu":
        needed = loaded_bytes(list_videoalign(source), dtype)
        require_memory({"the reward model": needed}, advice="Free some, or use a GPU")
    return VideoAlign.from_files(locate_videoalign(source, template), device, dtype)
