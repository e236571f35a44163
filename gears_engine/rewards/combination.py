"""Several rewards, each with a weight, as one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gears_engine.core.scoring import STEERING, Combined, Share
from gears_engine.core.types import Geometry, Reward
from gears_engine.rewards.source import FetchedReward, Identity, RewardSource, digest_of
from gears_engine.weights.hub import Listing

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Part:
    source: RewardSource
    weight: float
    label: str
    """Unlike the source's own, it differs from that of every other part."""

    def known_by(self, identity: Identity) -> str | None:
        """What tells this part's reward from any other. None if only a download can say."""
        has_nothing_to_fetch = self.source.repository is None
        own_name = self.source.name if has_nothing_to_fetch else None
        return identity.get("fingerprint") or identity.get("revision") or own_name


@dataclass(frozen=True)
class CombinedReward:
    parts: Sequence[Part]
    rewards: Sequence[Reward]
    identities: Sequence[Identity]

    @property
    def is_offloaded(self) -> bool:
        return bool(self._offloaded())

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """Clips that are scored inside share one copy of offloaded weights."""
        with ExitStack() as visits:
            for reward in self._offloaded():
                visits.enter_context(reward.on_device())
            yield

    def score(self, video: torch.Tensor, prompt: str, fps: float) -> Any:
        from gears_engine.runtime.failures import blaming

        shares = []
        for part, reward in zip(self.parts, self.rewards, strict=True):
            with blaming(f"the reward {part.label}"):
                # Each gets a copy, so that one which edits its input cannot sway the next.
                answer = reward.score(video.clone(), prompt, fps)
            shares.append(Share(part.label, part.weight, answer))
        return Combined(tuple(shares))

    def describe(self, geometry: Geometry, fps: float) -> dict[str, Any]:
        from gears_engine.runtime.plugins import described

        parts = {}
        for part, reward, identity in zip(self.parts, self.rewards, self.identities, strict=True):
            parts[part.label] = {
                **described("reward", reward, geometry, fps),
                "name": part.source.name,
                "weight": part.weight,
                "known_by": part.known_by(identity),
            }
        return {"parts": parts}

    def _offloaded(self) -> list[Any]:
        return [reward for reward in self.rewards if getattr(reward, "is_offloaded", False)]


@dataclass(frozen=True)
class FetchedCombination:
    parts: Sequence[Part]
    fetched: Sequence[FetchedReward]

    @property
    def location(self) -> Path | None:
        return next((each.location for each in self.fetched if each.location), None)

    def identity(self) -> Identity:
        return _joint_identity(self.parts, self._identities())

    def load(self, device: torch.device, dtype: torch.dtype, *, on_host: bool) -> Reward:
        rewards = [each.load(device, dtype, on_host=on_host) for each in self.fetched]
        return CombinedReward(self.parts, rewards, self._identities())

    def _identities(self) -> list[Identity]:
        return [each.identity() for each in self.fetched]


@dataclass(frozen=True)
class CombinedSource:
    parts: Sequence[Part]

    label = "combination"

    @staticmethod
    def of(weighted: Sequence[tuple[RewardSource, float]]) -> CombinedSource:
        parts = []
        taken = set(STEERING)
        for source, weight in weighted:
            label = source.label
            number = 1
            while label in taken:
                number += 1
                label = f"{source.label}-{number}"
            taken.add(label)
            parts.append(Part(source, weight, label))
        return CombinedSource(parts)

    @property
    def name(self) -> str:
        return " + ".join(f"{part.source.name}:{part.weight:.15g}" for part in self.parts)

    @property
    def reads_template(self) -> bool:
        return any(part.source.reads_template for part in self.parts)

    @property
    def repository(self) -> str | None:
        return ", ".join(str(source.repository) for source in self._with_files()) or None

    def known_identity(self) -> Identity:
        return _joint_identity(self.parts, [part.source.known_identity() for part in self.parts])

    def list_files(self) -> Listing | None:
        sizes: dict[str, int] = {}
        missing_bytes = 0
        for source in self._with_files():
            listing = source.list_files()
            if listing is None:
                return None
            sizes |= {f"{listing.source}/{path}": size for path, size in listing.sizes.items()}
            missing_bytes += listing.missing_bytes
        return Listing(self.repository, sizes, missing_bytes) if self.repository else None

    def device_bytes(self, dtype: torch.dtype) -> float:
        return sum(source.device_bytes(dtype) for source in self._with_files())

    def host_bytes(self, files: Listing | None, dtype: torch.dtype) -> float:
        return sum(source.host_bytes(source.list_files(), dtype) for source in self._with_files())

    def fetch(self) -> FetchedCombination:
        # A user's own code is checked first, so that a fault in it shows before any download.
        for part in self.parts:
            part.source.known_identity()
        return FetchedCombination(self.parts, [part.source.fetch() for part in self.parts])

    def load_alone(self, device: torch.device, dtype: torch.dtype) -> tuple[Reward, str]:
        identities = [each.identity() for each in self.fetch().fetched]
        rewards = []
        terms = []
        for part in self.parts:
            reward, scale = part.source.load_alone(device, dtype)
            rewards.append(reward)
            terms.append(f"{part.weight:g} x {part.label} ({scale})")
        return CombinedReward(self.parts, rewards, identities), " + ".join(terms)

    def _with_files(self) -> list[RewardSource]:
        return [part.source for part in self.parts if part.source.repository is not None]


def _joint_identity(parts: Sequence[Part], identities: Sequence[Identity]) -> Identity:
    """It does not depend on the order in which the rewards were given."""
    terms = []
    for part, identity in zip(parts, identities, strict=True):
        known_by = part.known_by(identity)
        if known_by is None:
            return {}
        terms.append((part.label, part.weight, known_by))
    return {"fingerprint": digest_of(sorted(terms))}
