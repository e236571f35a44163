"""Qwen2-VL's two towers and the reward head, called so that the host never waits for the GPU."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from gears_engine.core.errors import CheckpointError
from gears_engine.core.files import read_json
from gears_engine.models.videoalign.config import RewardConfig
from gears_engine.models.videoalign.frames import MERGE, PATCH, TOKEN_SIDE
from gears_engine.models.videoalign.tokens import EncodedChat
from gears_engine.weights.loading import without_weights
from gears_engine.weights.transfer import upload

if TYPE_CHECKING:
    from transformers import Qwen2VLConfig

KEEP_FP32 = ("rm_head",)
"""Scores rounded to bf16 would tie close candidates."""

_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
# Not cuDNN: it builds a plan for every new sequence length, and each prompt brings one.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def read_base_config(folder: Path, vocabulary: int) -> Qwen2VLConfig:
    from transformers import Qwen2VLConfig

    document = read_json(folder / "config.json")
    kind = document.get("model_type", "qwen2_vl")
    if kind != "qwen2_vl":
        raise CheckpointError(f"{folder} holds a {kind} model, and VideoAlign is built on qwen2_vl")
    base = Qwen2VLConfig(**document, attn_implementation="sdpa")
    base.text_config.vocab_size = vocabulary
    return base


class _PatchEmbedding(nn.Module):
    """Qwen2-VL's Conv3d as the matrix product that it is. cuDNN's bf16 kernel for it is very slow."""

    def __init__(self, proj: nn.Conv3d) -> None:
        super().__init__()
        self.proj = proj

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        weight = self.proj.weight
        return nn.functional.linear(patches.to(weight.dtype), weight.flatten(1))


class Network(nn.Module):
    """Built without weights; `load_strict` fills it."""

    pixel_mean: torch.Tensor
    pixel_std: torch.Tensor
    score_mean: torch.Tensor
    score_std: torch.Tensor

    def __init__(self, base: Qwen2VLConfig, config: RewardConfig) -> None:
        from transformers import Qwen2VLModel

        super().__init__()
        with without_weights():
            towers = Qwen2VLModel(base)
            self.rm_head = nn.Linear(base.text_config.hidden_size, config.output_dim, bias=False)
        self.visual = towers.visual
        self.language_model = towers.language_model
        self.visual.patch_embed = _PatchEmbedding(self.visual.patch_embed.proj)

        # As buffers, these move to the device with the module.
        constants = {
            "pixel_mean": _CLIP_MEAN,
            "pixel_std": _CLIP_STD,
            "score_mean": config.mean,
            "score_std": config.std,
        }
        for name, values in constants.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def embed_video(self, frames: torch.Tensor) -> torch.Tensor:
        """The vision tower: from the output of `sample_frames` to [video tokens, width]."""
        from transformers.vision_utils import get_vision_position_ids

        count, _, height, width = frames.shape
        pixels = (frames / 255 - self.pixel_mean.view(3, 1, 1)) / self.pixel_std.view(3, 1, 1)
        patches = _patches(pixels)
        # Every attention layer reads the grid's sizes on the host, so the grid stays there.
        grid = torch.tensor([[count // 2, height // PATCH, width // PATCH]])
        positions = upload(get_vision_position_ids(grid, MERGE), torch.long, frames.device)
        with sdpa_kernel(_ATTENTION_BACKENDS):
            output = self.visual(patches, grid, position_ids=positions)
        # Not `last_hidden_state`, which is taken before patches are merged into tokens.
        return output.pooler_output

    def forward(self, video: torch.Tensor, chat: EncodedChat) -> torch.Tensor:
        """The normalised VQ, MQ and TA. `video`, from `embed_video`, takes the place of the video tokens."""
        embeddings = self.language_model.embed_tokens(upload(chat.ids, torch.long, video.device))
        video_end = chat.video_start + len(video)
        embeddings[chat.video_start : video_end] = video
        # VideoAlign was trained on plain positions, not on Qwen2-VL's three-axis ones.
        positions = torch.arange(len(chat.ids), device=video.device).expand(3, 1, -1)
        with sdpa_kernel(_ATTENTION_BACKENDS):
            output = self.language_model(inputs_embeds=embeddings[None], position_ids=positions, use_cache=False)

        at_reward_tokens = torch.stack([output.last_hidden_state[0, position] for position in chat.reward_positions])
        head_outputs = self.rm_head(at_reward_tokens.float())
        # The head has one output that the reward tokens share, or one for each of them.
        raw_scores = head_outputs.expand(-1, len(chat.reward_positions)).diagonal()
        return (raw_scores - self.score_mean) / self.score_std


def _patches(pixels: torch.Tensor) -> torch.Tensor:
    """From [frames, 3, height, width] to [patches, values], with each token's patches next to each other."""
    count, channels, height, width = pixels.shape
    rows = height // TOKEN_SIDE
    columns = width // TOKEN_SIDE
    # [pair, frame, channel, token row, patch row, y, token column, patch column, x]
    cut = pixels.reshape(count // 2, 2, channels, rows, MERGE, PATCH, columns, MERGE, PATCH)
    # [pair, token row, token column, patch row, patch column; channel, frame, y, x]
    ordered = cut.permute(0, 3, 6, 4, 7, 2, 1, 5, 8)
    return ordered.flatten(5).flatten(0, 4)
