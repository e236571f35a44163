"""Rewards that have no weights to fetch, such as mini's measures."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Self

from gears_engine.core.types import Reward
from gears_engine.rewards.source import Identity

if TYPE_CHECKING:
    import torch

    from gears_engine.weights.hub import Listing


class ReadyMade(ABC):
    """It has no files, so it is both a `RewardSource` and its own `FetchedReward`."""

    scale = "the reward's own"
    reads_template = False
    repository = None
    location = None

    @abstractmethod
    def load(self, device: torch.device, dtype: torch.dtype, *, on_host: bool) -> Reward: ...

    def known_identity(self) -> Identity:
        return {}

    def list_files(self) -> None:
        return None

    def device_bytes(self, dtype: torch.dtype) -> float:
        return 0

    def host_bytes(self, files: Listing | None, dtype: torch.dtype) -> float:
        return 0

    def fetch(self) -> Self:
        return self

    def identity(self) -> Identity:
        return self.known_identity()

    def load_alone(self, device: torch.device, dtype: torch.dtype) -> tuple[Reward, str]:
        return self.load(device, dtype, on_host=False), self.scale


class MiniSource(ReadyMade):
    name = "mini"
    label = "mini"
    scale = "mini's measures, each from 0 to 1"

    def load(self, device: torch.device, dtype: torch.dtype, *, on_host: bool) -> Reward:
        from gears_engine.mini import MiniReward

        return MiniReward()
