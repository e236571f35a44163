"""A reward that is named by its folder or hub id. Its files say whether it is VideoAlign or of CLIP's type."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from gears_engine.core.types import Reward
from gears_engine.rewards.clip import ClipSource
from gears_engine.rewards.source import FetchedReward, Identity, RewardSource
from gears_engine.rewards.videoalign import VideoAlignSource
from gears_engine.weights import hub

if TYPE_CHECKING:
    import torch

_VIDEOALIGN_CONFIG = "model_config.json"
_CLIP_CONFIG = "config.json"


def holds_videoalign(folder: str) -> bool:
    return (Path(folder).expanduser() / _VIDEOALIGN_CONFIG).is_file()


@dataclass(frozen=True)
class CheckpointSource:
    """It stands for the source of the right kind, and finds out which that is only when it must."""

    repository: str
    template: Path | None = None

    @property
    def name(self) -> str:
        path = Path(self.repository).expanduser()
        return str(path.resolve()) if path.exists() else self.repository

    @property
    def label(self) -> str:
        return Path(self.name).name

    @property
    def reads_template(self) -> bool:
        return self._of_its_kind.reads_template

    def known_identity(self) -> Identity:
        folder = Path(self.name)
        if not folder.is_absolute() or not folder.is_dir():
            return {}
        is_hub_snapshot = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")
        return {**self._of_its_kind.known_identity(), "revision": folder.name if is_hub_snapshot else None}

    def list_files(self) -> hub.Listing | None:
        return self._of_its_kind.list_files()

    def device_bytes(self, dtype: torch.dtype) -> float:
        return self._of_its_kind.device_bytes(dtype)

    def host_bytes(self, files: hub.Listing | None, dtype: torch.dtype) -> float:
        return self._of_its_kind.host_bytes(files, dtype)

    def fetch(self) -> FetchedReward:
        return self._of_its_kind.fetch()

    def load_alone(self, device: torch.device, dtype: torch.dtype) -> tuple[Reward, str]:
        return self._of_its_kind.load_alone(device, dtype)

    @cached_property
    def _of_its_kind(self) -> RewardSource:
        configs = hub.list_files(self.repository, [_VIDEOALIGN_CONFIG, _CLIP_CONFIG])
        if configs and list(configs.sizes) == [_CLIP_CONFIG]:
            return ClipSource(self.repository)
        # If the files cannot be listed, fetching them fails too, and names the cause.
        return VideoAlignSource(self.repository, self.template)
