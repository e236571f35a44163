"""A checkpoint of CLIP's type, such as SigLIP or PickScore, as a reward to fetch and load."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from gears_engine.core.bad_downloads import bad_download
from gears_engine.core.errors import CheckpointError
from gears_engine.core.files import read_json
from gears_engine.core.types import Reward
from gears_engine.host.capacity import require_memory
from gears_engine.rewards.source import Identity, digest_of
from gears_engine.weights import hub
from gears_engine.weights.fingerprint import file_fingerprint

if TYPE_CHECKING:
    import torch

SIGLIP = "google/siglip-base-patch16-224"
_PINNED_REVISIONS = {SIGLIP: "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed"}

_MODEL_TYPES = ("clip", "siglip")
_SMALL_FILES = ["*config.json", "tokenizer*", "special_tokens_map.json", "spiece.model", "vocab.json", "merges.txt"]
_VOCABULARIES = ("tokenizer.json", "spiece.model", "tokenizer.model", "vocab.json")
_SAFETENSORS = "model*.safetensors*"
_PICKLES = "pytorch_model*.bin*"
"""Older checkpoints have only these. transformers reads their tensors, and runs no code from them."""


@dataclass(frozen=True)
class FetchedClip:
    location: Path
    revision: str | None

    def identity(self) -> Identity:
        if self.revision is not None:
            return {"revision": self.revision}
        return _folder_identity(self.location)

    def load(self, device: torch.device, dtype: torch.dtype, *, on_host: bool) -> Reward:
        """It always runs in fp32: 16 bits would blur the small differences between candidates."""
        from gears_engine.rewards.clip_scorer import ClipScorer

        return ClipScorer(self.location, device, on_host=on_host)


@dataclass(frozen=True)
class ClipSource:
    repository: str

    reads_template = False

    @property
    def name(self) -> str:
        return "siglip" if self.repository == SIGLIP else self.repository

    @property
    def label(self) -> str:
        return self.name

    def known_identity(self) -> Identity:
        folder = Path(self.repository).expanduser()
        if folder.is_dir():
            return _folder_identity(folder)
        return {"revision": self._revision}

    def list_files(self) -> hub.Listing | None:
        return self._listing

    def device_bytes(self, dtype: torch.dtype) -> float:
        return self._listing.total_bytes if self._listing else 0

    def host_bytes(self, files: hub.Listing | None, dtype: torch.dtype) -> float:
        return self.device_bytes(dtype)

    def fetch(self) -> FetchedClip:
        # The small files come first, so that a fault shows before a large download.
        folder = hub.fetch(self.repository, _SMALL_FILES, self._revision).folder
        _require_clip_type(folder, self.repository)
        snapshot = hub.fetch(self.repository, [*_SMALL_FILES, self._weights], self._revision)
        _require_weights(snapshot.folder, self.repository)
        return FetchedClip(snapshot.folder, snapshot.revision)

    def load_alone(self, device: torch.device, dtype: torch.dtype) -> tuple[Reward, str]:
        if device.type == "cpu":
            require_memory({"the reward model": self.device_bytes(dtype)}, advice="Free some, or use a GPU")
        reward = self.fetch().load(device, dtype, on_host=False)
        return reward, f"the logit that {self.name} gives the prompt, averaged over frames"

    @property
    def _revision(self) -> str | None:
        return _PINNED_REVISIONS.get(self.repository)

    @cached_property
    def _weights(self) -> str:
        """Many repositories hold the same weights in both formats, and one is enough."""
        listing = hub.list_files(self.repository, [_SAFETENSORS], self._revision)
        return _PICKLES if listing and not listing.sizes else _SAFETENSORS

    @cached_property
    def _listing(self) -> hub.Listing | None:
        return hub.list_files(self.repository, [*_SMALL_FILES, self._weights], self._revision)


def _require_clip_type(folder: Path, repository: str) -> None:
    model_type = read_json(folder / "config.json").get("model_type")
    if model_type not in _MODEL_TYPES:
        raise CheckpointError(
            f"{repository} is no reward: it lacks VideoAlign's model_config.json, "
            f"and its model_type is {model_type!r}, not {' or '.join(_MODEL_TYPES)}"
        )
    # transformers would make up a vocabulary in which every word is unknown.
    if not any((folder / name).is_file() for name in _VOCABULARIES):
        raise CheckpointError(f"{repository} lacks its tokenizer's files, such as tokenizer.json")
    if not any(folder.glob("*processor_config.json")):
        raise CheckpointError(f"{repository} lacks preprocessor_config.json")


def _require_weights(folder: Path, repository: str) -> None:
    files = _weight_files(folder)
    if not files:
        raise CheckpointError(f"{repository} has neither model.safetensors nor pytorch_model.bin")
    for file in files:
        fault = bad_download(file)
        if fault:
            raise fault


def _weight_files(folder: Path) -> list[Path]:
    return list(folder.glob(_SAFETENSORS)) or list(folder.glob(_PICKLES))


def _folder_identity(folder: Path) -> Identity:
    small_files = [path for pattern in _SMALL_FILES for path in folder.glob(pattern)]
    files = sorted({path for path in [*small_files, *_weight_files(folder)] if path.is_file()})
    fingerprints = {path.name: file_fingerprint(path) for path in files}
    return {"revision": None, "fingerprint": digest_of(fingerprints)}
