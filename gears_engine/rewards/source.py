"""What start-up asks of every kind of reward: first as a source that may need a download, then as files to load."""

from __future__ import annotations

import hashlib
import json
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from gears_engine.core.types import Reward

if TYPE_CHECKING:
    from pathlib import Path

    import torch

    from gears_engine.weights.hub import Listing

Identity: TypeAlias = dict[str, str | None]
"""What a run knows a reward by: a hub `revision` or else a `fingerprint`. It may have neither."""


def digest_of(value: Any) -> str:
    """A fingerprint of JSON values."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


class RewardSource(Protocol):
    """A reward of which nothing has been read yet."""

    @property
    def name(self) -> str:
        """What a run's settings call it."""

    @property
    def label(self) -> str:
        """The name of its score when it is one of several."""

    @property
    def reads_template(self) -> bool:
        """Whether `--reward-template` has any effect on it."""

    @property
    def repository(self) -> str | None:
        """The folder or hub id that holds its weights, or None if it has no files."""

    def known_identity(self) -> Identity:
        """As much of the fetched reward's `identity` as needs no download."""

    def list_files(self) -> Listing | None:
        """The sizes of its files, without downloading them. None if it has none, or if the hub does not answer."""

    def device_bytes(self, dtype: torch.dtype) -> float:
        """The memory that its weights take on a GPU."""

    def host_bytes(self, files: Listing | None, dtype: torch.dtype) -> float:
        """The host memory that its weights take if they are not on a GPU."""

    def fetch(self) -> FetchedReward:
        """Find or download its files."""

    def load_alone(self, device: torch.device, dtype: torch.dtype) -> tuple[Reward, str]:
        """Fetch and load it where no video model runs. Returns the reward, and the scale of its scores in words."""


class FetchedReward(Protocol):
    """A reward whose files, if it has any, are all on this machine."""

    @property
    def location(self) -> Path | None:
        """Where its weights are, or None if it has no files."""

    def identity(self) -> Identity:
        """What a run records of its files or its code."""

    def load(self, device: torch.device, dtype: torch.dtype, *, on_host: bool) -> Reward:
        """With `on_host`, its weights stay in host memory and visit `device` for each score."""
