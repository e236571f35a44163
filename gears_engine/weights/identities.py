"""The user's LoRA and transformer files: which expert each is for, and what a run knows it by.

Without such files, this imports no torch.
"""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gears_engine.core.errors import InputError
from gears_engine.weights.experts import EXPERT_NAMES, TRANSFORMER_PARTS, experts_for, split_prefix
from gears_engine.weights.file_hash import sha256
from gears_engine.weights.layouts import transformer_file
from gears_engine.weights.stored_model import StoredModel

Entries = str | os.PathLike[str] | Sequence[str] | None
"""No file, one or several, each as `[EXPERT:]FILE`."""
Record = dict[str, Any]


@dataclass(frozen=True)
class LoraChoice:
    path: Path
    scale: float
    experts: tuple[int, ...]
    model_experts: int
    """How many the model has."""

    @property
    def expert_record(self) -> Record:
        """Empty for a model with one transformer."""
        if self.model_experts == 1:
            return {}
        return {"experts": [EXPERT_NAMES[expert] for expert in self.experts]}


def lora_choices(spec: StoredModel, entries: Sequence[str]) -> list[LoraChoice]:
    """From each `[EXPERT:]FILE[:SCALE]`."""
    choices = []
    for entry in entries:
        path, scale = _parse_lora(entry)
        prefix, _ = split_prefix(entry)
        experts = experts_for(path, prefix, model=spec.name, experts=spec.experts, flag="--lora")
        choices.append(LoraChoice(path, scale, experts, model_experts=spec.experts))
    return choices


def lora_paths(entries: Sequence[str]) -> list[Path]:
    return [path for path, _ in map(_parse_lora, entries)]


def _parse_lora(entry: str) -> tuple[Path, float]:
    from gears_engine.weights.lora import parse_entry

    return parse_entry(entry)


def fine_tune_paths(spec: StoredModel, entries: Entries) -> dict[str, Path]:
    """By the transformer that each replaces, in the experts' order."""
    if entries is None:
        return {}
    paths: dict[str, Path] = {}
    for entry in [entries] if isinstance(entries, str | os.PathLike) else entries:
        prefix, name = split_prefix(entry)
        path = transformer_file(name)
        for expert in experts_for(path, prefix, model=spec.name, experts=spec.experts, flag="--transformer"):
            part = TRANSFORMER_PARTS[expert]
            if part in paths:
                which = "the transformer" if spec.experts == 1 else f"the {EXPERT_NAMES[expert]}-noise expert"
                raise InputError(f"both {paths[part]} and {path} would replace {which} of {spec.name}; give one")
            paths[part] = path
    return dict(sorted(paths.items()))


def lora_identities(spec: StoredModel, entries: Sequence[str]) -> list[Record]:
    """By content, because training writes one checkpoint after another under the same name."""
    return [
        {"sha256": sha256(choice.path), "scale": choice.scale, **choice.expert_record}
        for choice in lora_choices(spec, entries)
    ]


def transformer_identity(spec: StoredModel, entries: Entries) -> Record | None:
    paths = fine_tune_paths(spec, entries)
    with ThreadPoolExecutor() as threads:  # Each takes many seconds.
        digests = threads.map(sha256, paths.values())
    records = {part: {"sha256": digest} for part, digest in zip(paths, digests, strict=True)}
    return _transformer_setting(records)


def loaded_identities(environment: Mapping[str, Any]) -> Record:
    """The `lora` and `transformer` settings of a run, as far as an engine says that it has loaded such files."""
    settings = {
        "lora": [_without_path(record) for record in environment.get("loras") or ()],
        "transformer": _transformer_setting(environment),
    }
    return {name: value for name, value in settings.items() if value}


def _transformer_setting(records: Mapping[str, Any]) -> Record | None:
    keys = zip(TRANSFORMER_PARTS, ("sha256", "sha256_2"), strict=True)
    return {key: records[part]["sha256"] for part, key in keys if records.get(part)} or None


def _without_path(record: Record) -> Record:
    return {key: value for key, value in record.items() if key != "file"}
