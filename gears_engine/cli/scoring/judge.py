"""A reward on a device, with no video model beside it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from gears_engine.core.json_forms import scores_as_dict
from gears_engine.core.scoring import to_scores
from gears_engine.core.types import Frames
from gears_engine.rewards import RewardSource
from gears_engine.runs.layout import Record
from gears_engine.runtime.answers import answer_now
from gears_engine.startup import hardware


class Judge:
    def __init__(self, source: RewardSource, device: torch.device, weights: Sequence[float]) -> None:
        self.device = device
        self.reward, self.scale = source.load_alone(device, hardware.default_dtype(device))
        self._weights = weights

    @torch.inference_mode()
    def scores(self, video: Frames | Tensor, prompt: str, fps: float) -> Record | None:
        """As a run's records hold them. None if they are not finite."""
        with hardware.as_current(self.device):
            answer = answer_now(self.reward, torch.as_tensor(video).to(self.device), prompt, fps)
        return scores_as_dict(to_scores(answer, self._weights))
