"""The one place that turns what a user gives as a reward into something that can be fetched and loaded.

A name is plain text, so a Ray worker resolves it just as the driver does. Importing this package imports no torch.
"""

import os
from pathlib import Path

from gears_engine.core.errors import InputError
from gears_engine.core.plugins import is_reference
from gears_engine.models.videoalign_release import DEFAULT_SOURCE
from gears_engine.rewards.checkpoint import CheckpointSource, holds_videoalign
from gears_engine.rewards.choice import OneReward, RewardChoice, weighted_rewards
from gears_engine.rewards.clip import SIGLIP, ClipSource
from gears_engine.rewards.combination import CombinedSource
from gears_engine.rewards.own import ObjectSource, PluginSource
from gears_engine.rewards.ready_made import MiniSource
from gears_engine.rewards.source import FetchedReward, Identity, RewardSource
from gears_engine.rewards.videoalign import VideoAlignSource

__all__ = [
    "HELP",
    "FetchedReward",
    "RewardChoice",
    "RewardSource",
    "built_in_recorded_as",
    "check_choice",
    "identity_on_disk",
    "needs_no_optional_library",
    "plugin_references",
    "recorded_name",
    "resolve_reward",
]

HELP = (
    "videoalign, siglip, mini, a folder, a hub id or your own MODULE:NAME; "
    "repeat it to combine several, and give one the weight 0 to only record it"
)


def resolve_reward(
    reward: RewardChoice | None,
    *,
    template: str | os.PathLike[str] | None = None,
    default: str | None = None,
) -> RewardSource:
    """Say what kind of reward this is, without importing or downloading anything.

    Without a `reward` the model's `default` is used, and without that the published VideoAlign.
    Only VideoAlign reads `template`.
    """
    if reward is None:
        reward = default or "videoalign"
    template_file = Path(template) if template else None
    parts = [(_source(each, template_file), weight) for each, weight in weighted_rewards(reward)]
    first_source, first_weight = parts[0]
    if len(parts) == 1 and first_weight == 1:
        return first_source
    return CombinedSource.of(parts)


def check_choice(reward: RewardChoice | None) -> None:
    """Refuse a choice of the wrong type, or with weights that cannot steer a search."""
    resolve_reward(reward)


def recorded_name(reward: RewardChoice | None) -> str | None:
    """What a run's settings call this choice."""
    return None if reward is None else resolve_reward(reward).name


def built_in_recorded_as(name: str | None) -> str | None:
    """The name of the reward that a run's sources call `name`, or None if it is not built in."""
    built_in = {"the default": "videoalign", DEFAULT_SOURCE: "videoalign", "mini": "mini", "siglip": "siglip"}
    return built_in.get(name or "")


def identity_on_disk(reward: RewardChoice | None) -> Identity:
    """As much of its identity as needs no download. This imports a user's own code."""
    return {} if reward is None else resolve_reward(reward).known_identity()


def plugin_references(reward: RewardChoice | None) -> list[str]:
    """Each `MODULE:NAME` in this choice."""
    if reward is None:
        return []
    sources = [_source(each, template=None) for each, _ in weighted_rewards(reward)]
    return [source.reference for source in sources if isinstance(source, PluginSource)]


def needs_no_optional_library(reward: RewardChoice | None) -> bool:
    """Whether it is surely VideoAlign or mini's. Another checkpoint may be quantised, for one."""
    if reward is None:
        return True
    names = [each for each, _ in weighted_rewards(reward)]
    return all(isinstance(name, str) and (name in ("mini", "videoalign") or holds_videoalign(name)) for name in names)


def _source(reward: OneReward, template: Path | None) -> RewardSource:
    if isinstance(reward, os.PathLike):
        return CheckpointSource(os.fspath(reward), template)
    if not isinstance(reward, str):
        return ObjectSource(reward)
    if reward == "mini":
        return MiniSource()
    # A checkpoint may have any name. Other folders, such as a run's, do not hide a built-in reward.
    if holds_videoalign(reward):
        return CheckpointSource(reward, template)
    if reward == "videoalign":
        return VideoAlignSource(template=template)
    if reward == "siglip":
        return ClipSource(SIGLIP)
    if is_reference(reward):
        return PluginSource(reward)
    _refuse_slip(reward)
    return CheckpointSource(reward, template)


def _refuse_slip(reward: str) -> None:
    """What is plainly no checkpoint should not be looked for on the hub."""
    if Path(reward).expanduser().is_dir():
        return
    if reward.endswith(".py") or ".py:" in reward:
        raise InputError(f"a reward in a file is named as FILE.py:NAME or FILE.py:NAME:WEIGHT, not {reward!r}")
    if "/" not in reward:
        raise InputError(
            f"a reward must be videoalign, siglip, mini, a folder, a hub id or MODULE:NAME, not {reward!r}"
        )
