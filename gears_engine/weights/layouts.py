"""Where the files of a model folder lie, and how each part is read. Importing this needs no torch."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gears_engine.core.errors import InputError
from gears_engine.core.files import read_json
from gears_engine.weights.experts import TRANSFORMER_PARTS

if TYPE_CHECKING:
    from gears_engine.weights.tensors import Stored

SCHEDULER_CONFIG = "scheduler/scheduler_config.json"
CONFIG_FILES = ["model_index.json", "config.json", "*/config.json"]
"""Patterns for the configs of a folder in any layout."""
WEIGHTS_STEM = "diffusion_pytorch_model"
"""What diffusers calls a module's weights."""
TRANSFORMERS_STEM = "model"
"""What transformers calls them."""


class Layout:
    """diffusers' layout, with a folder for each part. A family that has a layout of its own extends this."""

    marker = "diffusers' model_index.json"
    """What a folder in this layout is known by, as a message puts it."""
    tokenizer_folder = "tokenizer"
    transformer_files: tuple[str, ...] = ("transformer*/*",)
    text_encoder_files: tuple[str, ...] = ("text_encoder/*",)

    def fits(self, folder: Path) -> bool:
        return (folder / "model_index.json").exists()

    def transformer_folders(self, experts: int) -> tuple[str, ...]:
        """One for each expert, that of high noise first."""
        return TRANSFORMER_PARTS[:experts]

    def shared_patterns(self) -> list[str]:
        """For the files that loading reads, apart from those of the transformers."""
        patterns = ["model_index.json", "tokenizer/*"]
        for part in ("text_encoder", "vae"):
            patterns += [f"{part}/*.json", f"{part}/*.safetensors"]
        return patterns

    def transformer_patterns(self, subfolder: str, with_weights: bool) -> list[str]:
        weights = [f"{subfolder}/*.safetensors"] if with_weights else []
        return [f"{subfolder}/*.json", *weights]

    def identifying_files(self, folder: Path) -> list[Path]:
        """The files that tell this model from another, apart from the tokenizer and the transformer's weights."""
        return [
            folder / "model_index.json",
            *(folder / part / "config.json" for part in TRANSFORMER_PARTS),
            folder / "vae" / "config.json",
            folder / "text_encoder" / "config.json",
            *weight_files(folder / "vae", WEIGHTS_STEM),
            *weight_files(folder / "text_encoder", TRANSFORMERS_STEM),
        ]

    def pipeline_index(self, folder: Path) -> dict[str, Any]:
        """Like the two configs below, this is in diffusers' terms in every layout."""
        return read_json(folder / "model_index.json")

    def transformer_config(self, folder: Path, subfolder: str | None = None) -> dict[str, Any]:
        """By default the first expert's."""
        return read_json(folder / (subfolder or "transformer") / "config.json")

    def vae_config(self, folder: Path) -> dict[str, Any]:
        return read_json(folder / "vae" / "config.json")

    def read_vae(self, folder: Path) -> Stored:
        return _read_part(folder / "vae", WEIGHTS_STEM)

    def read_text_encoder(self, folder: Path) -> Stored:
        return _read_part(folder / "text_encoder", TRANSFORMERS_STEM)


DIFFUSERS_LAYOUT = Layout()


def _read_part(source: Path, stem: str) -> Stored:
    from gears_engine.weights.fp8_scales import with_scales
    from gears_engine.weights.tensors import Stored, read_tensors

    config = read_json(source / "config.json")
    tensors = read_tensors(source, stem)
    return Stored(source, config, with_scales(tensors, source))


def weight_files(folder: Path, stem: str) -> list[Path]:
    """The one safetensors file of a module, or the shards that its index names."""
    index = folder / f"{stem}.safetensors.index.json"
    if not index.exists():
        return [folder / f"{stem}.safetensors"]
    shards = read_json(index).get("weight_map", {}).values()
    return [folder / name for name in sorted(set(shards))]


def transformer_file(name: str | os.PathLike[str]) -> Path:
    """The path of a transformer that the user gave as one file."""
    path = Path(name).expanduser()
    if path.is_dir():
        raise InputError(f"the transformer {path} is a folder; name one file, or give a whole model folder as --model")
    if not path.is_file():
        raise InputError(f"the transformer {path} is not a file")
    return path


def latest_checkpoint(folder: Path) -> Path | None:
    """Of a trainer's `checkpoint-<step>` folders, the one with the highest step."""
    by_step = {}
    for path in folder.glob("checkpoint-*/"):
        step = path.name.removeprefix("checkpoint-")
        if step.isdecimal():
            by_step[int(step)] = path
    return by_step[max(by_step)] if by_step else None
