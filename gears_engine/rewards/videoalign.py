"""VideoAlign as a reward to fetch and load. The network itself is in `models.videoalign`, which imports torch."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gears_engine.core.types import Reward
from gears_engine.models.videoalign_release import DEFAULT_SOURCE, PINNED_REVISIONS
from gears_engine.rewards.source import Identity
from gears_engine.weights.fingerprint import reward_fingerprint
from gears_engine.weights.hub import Listing

if TYPE_CHECKING:
    import torch

    from gears_engine.models.videoalign import VideoAlignFiles


@dataclass(frozen=True)
class FetchedVideoAlign:
    files: VideoAlignFiles

    @property
    def location(self) -> Path:
        return self.files.checkpoint

    def identity(self) -> Identity:
        if self.files.revision is not None:
            return {"revision": self.files.revision}
        return _folder_identity(self.files.checkpoint.parent)

    def load(self, device: torch.device, dtype: torch.dtype, *, on_host: bool) -> Reward:
        from gears_engine.models.videoalign import VideoAlign

        return VideoAlign.from_files(self.files, device, dtype, on_host=on_host)


@dataclass(frozen=True)
class VideoAlignSource:
    repository: str = DEFAULT_SOURCE
    template: Path | None = None
    """A file that stands in for the published prompt template."""

    label = "videoalign"
    reads_template = True

    @property
    def name(self) -> str:
        return self.repository

    def known_identity(self) -> Identity:
        folder = Path(self.repository).expanduser()
        if folder.is_dir():
            return _folder_identity(folder)
        return {"revision": PINNED_REVISIONS.get(self.repository)}

    def list_files(self) -> Listing | None:
        from gears_engine.models.videoalign import list_videoalign

        return list_videoalign(self.repository)

    def device_bytes(self, dtype: torch.dtype) -> float:
        from gears_engine.weights.memory import REWARD_BYTES

        return REWARD_BYTES * dtype.itemsize / 2  # That figure is for 16 bits.

    def host_bytes(self, files: Listing | None, dtype: torch.dtype) -> float:
        from gears_engine.models.videoalign import loaded_bytes

        return loaded_bytes(files, dtype)

    def fetch(self) -> FetchedVideoAlign:
        from gears_engine.models.videoalign import locate_videoalign

        return FetchedVideoAlign(locate_videoalign(self.repository, self.template))

    def load_alone(self, device: torch.device, dtype: torch.dtype) -> tuple[Reward, str]:
        from gears_engine.models.videoalign import load_videoalign

        reward = load_videoalign(self.repository, device, dtype, self.template)
        is_raw = not any(reward.config.mean) and set(reward.config.std) == {1}
        if is_raw:
            return reward, "VideoAlign, raw"
        return reward, "VideoAlign, normalised as (raw - mean) / std, so negative scores are ordinary"


def _folder_identity(folder: Path) -> Identity:
    return {"revision": None, "fingerprint": reward_fingerprint(folder)}
