"""Reads a checkpoint's tensors, and checks that they fill a module exactly."""

import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from gears_engine.core.bad_downloads import SAFETENSORS_SUFFIXES, unreadable
from gears_engine.core.errors import CheckpointError
from gears_engine.core.files import read_json
from gears_engine.weights.distilled import Recognised
from gears_engine.weights.large_files import map_in_windows

_NAMES_SHOWN = 6


class Weights(Mapping[str, Tensor]):
    """Tensors as their files hold them. One that has a scale is multiplied out, in fp32, each time it is looked up."""

    def __init__(self, stored: Mapping[str, Tensor], scales: Mapping[str, Tensor] | None = None) -> None:
        self.stored = stored
        self.scales = scales or {}

    def scaled(self, name: str, tensor: Tensor) -> Tensor:
        """`tensor` is the stored one of that name, on any device."""
        if name not in self.scales:
            return tensor
        return tensor.float().mul_(self.scales[name].to(tensor.device, torch.float32))

    def without(self, name: str) -> "Weights":
        return Weights({other: tensor for other, tensor in self.stored.items() if other != name}, self.scales)

    def __getitem__(self, name: str) -> Tensor:
        return self.scaled(name, self.stored[name])

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


class Stored(NamedTuple):
    """One module of a checkpoint."""

    source: Path
    config: dict[str, Any]
    tensors: Weights
    distilled: Recognised | None = None
    """Only for a transformer whose tensors show that it was distilled."""


def read_file(path: Path) -> dict[str, Tensor]:
    """Memory-map a safetensors file or a pickled state dict. No code in the latter is run."""
    if path.suffix == ".gguf":
        raise CheckpointError(f"{path} is a GGUF file, which is not supported; use the model's safetensors file")
    try:
        if path.suffix in SAFETENSORS_SUFFIXES:
            return _map_safetensors(path)
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # Unpickling a damaged file can raise anything.
        raise unreadable(path, error) from error
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise CheckpointError(f"{path} is not a flat dictionary: it holds something other than named tensors")
    return dict(state)


def _map_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except RuntimeError:  # torch could not map the file. A faulty header raises another error, and earlier.
        return map_in_windows(path)


def read_tensors(folder: Path, stem: str) -> dict[str, Tensor]:
    """Memory-map `<stem>.safetensors`, or the shards that its index lists."""
    index = folder / f"{stem}.safetensors.index.json"
    if not index.exists():
        return read_file(folder / f"{stem}.safetensors")
    shard_of = read_json(index).get("weight_map")
    if not isinstance(shard_of, dict):
        raise CheckpointError(f"{index} has no weight_map, so it is not an index of shards")
    tensors: dict[str, Tensor] = {}
    for shard in sorted(set(shard_of.values())):
        tensors |= read_file(folder / shard)
    return tensors


def misfits(module: torch.nn.Module, weights: Weights) -> list[str]:
    """How `weights` fail to fill `module` exactly, as phrases that follow a file's name. No values are read."""
    wanted = module.state_dict()
    stored = weights.stored
    misshapen = set()
    quantised = set()
    for name in wanted.keys() & stored.keys():
        if wanted[name].shape != stored[name].shape:
            misshapen.add(f"{name} ({list(stored[name].shape)}, not {list(wanted[name].shape)})")
        if wanted[name].is_floating_point() and not stored[name].is_floating_point():
            quantised.add(name)
    faults = {
        "lacks tensors": wanted.keys() - stored.keys(),
        "has unused tensors": stored.keys() - wanted.keys(),
        "has misshapen tensors": misshapen,
        "has tensors quantised to integers, which is not supported": quantised,
    }
    return [f"{fault}: {listing(names)}" for fault, names in faults.items() if names]


def require_fit(module: torch.nn.Module, weights: Weights, source: Path) -> None:
    faults = misfits(module, weights)
    if faults:
        raise CheckpointError(f"{source} " + "; it ".join(faults))


def listing(names: Collection[str]) -> str:
    """The first few names, for a message."""
    shown = ", ".join(sorted(names)[:_NAMES_SHOWN])
    if len(names) <= _NAMES_SHOWN:
        return shown
    return f"{shown} and {len(names) - _NAMES_SHOWN} more"
