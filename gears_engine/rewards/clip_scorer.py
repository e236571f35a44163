"""Scores a video with a model that matches images to texts, frame by frame."""

import logging
import re
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gears_engine.core.bad_downloads import unreadable
from gears_engine.core.errors import CheckpointError
from gears_engine.core.types import Geometry
from gears_engine.weights.offload import HostModule
from gears_engine.weights.transfer import upload

_FRAMES_SEEN = 8
_PROMPTS_REMEMBERED = 256
_UNUSED_TOKEN_IDS = re.compile(r"[be]os_token_id must be .* got 4940[67]")


class ClipScorer:
    """The score is the model's own logit for the prompt, averaged over evenly spaced frames."""

    def __init__(self, folder: Path, device: torch.device, *, on_host: bool = False) -> None:
        self._model, self._processor = _load(folder)
        self._device = device
        self._host_module = HostModule(self._model, device).pin() if on_host else None
        if on_host:
            for buffer in self._model.buffers():  # Only parameters visit the device.
                buffer.data = buffer.to(device)
        else:
            self._model.to(device)
        self._texts: dict[str, Tensor] = {}

    @property
    def is_offloaded(self) -> bool:
        return self._host_module is not None

    def on_device(self) -> AbstractContextManager[None]:
        """Clips that are scored inside share one copy of offloaded weights."""
        return self._host_module.on_device() if self._host_module else nullcontext()

    @torch.inference_mode()
    def score(self, video: Tensor, prompt: str, fps: float) -> Tensor:
        model = self._model
        with self.on_device():
            cosines = self._embed_frames(video) @ self._text_direction(prompt)
            logit = model.logit_scale.exp() * cosines.mean()
            return logit + getattr(model, "logit_bias", 0)

    def describe(self, geometry: Geometry, fps: float) -> dict[str, Any]:
        return {
            "model_type": self._model.config.model_type,
            "frames": _frames_seen(geometry.frames),
            "text_tokens": self._text_tokens,
        }

    @property
    def _text_tokens(self) -> int:
        return self._model.config.text_config.max_position_embeddings

    def _embed_frames(self, video: Tensor) -> Tensor:
        """A unit vector for each frame that is seen."""
        images = [video[index].permute(2, 0, 1) for index in _frames_seen(len(video))]
        processed = self._processor.image_processor(images, input_data_format="channels_first", return_tensors="pt")
        pixels = processed["pixel_values"].to(self._device)
        features = self._model.get_image_features(pixel_values=pixels).pooler_output
        return torch.nn.functional.normalize(features, dim=-1)

    def _text_direction(self, prompt: str) -> Tensor:
        if prompt not in self._texts:
            if len(self._texts) == _PROMPTS_REMEMBERED:
                self._texts.clear()
            self._texts[prompt] = self._embed_text(prompt)
        return self._texts[prompt]

    def _embed_text(self, prompt: str) -> Tensor:
        """SigLIP was trained on lower case, padded to the full length, and reads the last position.

        CLIP reads its end mark and never looks ahead, so the padding does not affect it.
        """
        encoded = self._processor.tokenizer(
            prompt.lower(),
            padding="max_length",
            truncation=True,
            max_length=self._text_tokens,
            split_special_tokens=True,  # An end mark in a prompt is text.
        )
        tokens = upload([encoded["input_ids"]], torch.long, self._device)
        (features,) = self._model.get_text_features(input_ids=tokens).pooler_output
        return torch.nn.functional.normalize(features, dim=-1)


def _frames_seen(frame_count: int) -> list[int]:
    seen = min(frame_count, _FRAMES_SEEN)
    spacing = (frame_count - 1) / max(1, seen - 1)
    return [round(position * spacing) for position in range(seen)]


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """transformers warns of its own defaults for two token ids that SigLIP never uses."""
    return _UNUSED_TOKEN_IDS.search(record.getMessage()) is None


def _load(folder: Path) -> tuple[Any, Any]:
    import transformers

    transformers.logging.disable_progress_bar()
    logging.getLogger("transformers.configuration_utils").addFilter(_is_worth_showing)
    try:
        processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        model, report = transformers.AutoModel.from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # transformers passes on the errors of several libraries.
        raise unreadable(folder, error) from error
    missing = sorted(report["missing_keys"])
    if missing:  # transformers has filled them with random values.
        raise CheckpointError(f"{folder} lacks {len(missing)} of its model's tensors, such as {missing[0]}")
    return model.eval().requires_grad_(False), processor
