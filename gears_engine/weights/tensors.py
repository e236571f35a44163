"""Strict weight loading: every tensor of a checkpoint is used, and every tensor of the model is filled."""

import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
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

    def on(self, name: str, device: torch.device) -> Tensor:
        """The tensor on `device`. An fp8 weight gets there first, while it is a quarter of the size."""
        tensor = self.stored[name].to(device)
        if name not in self.scales:
            return tensor
        return tensor.float().mul_(self.scales[name].to(device, torch.float32))

    def replaced(self, tensors: Mapping[str, Tensor]) -> "Weights":
        scales = {name: scale for name, scale in self.scales.items() if name not in tensors}
        return Weights({**self.stored, **tensors}, scales)

    def __getitem__(self, name: str) -> Tensor:
        return self.on(name, self.stored[name].device)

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


def load_strict(
    module: torch.nn.Module,
    tensors: Mapping[str, Tensor],
    source: Path,
    device: torch.device,
    dtype: torch.dtype,
    keep_fp32: Collection[str] = (),
    change: Callable[[str, Tensor], Tensor] | None = None,
    on_host: tuple[str, ...] = (),
) -> None:
    """Fill `module`, built under `accelerate.init_empty_weights()`, and ready it for inference on `device`.

    A tensor stays in fp32 if one of the dotted parts of its name is in `keep_fp32`. `change` sees each tensor on the
    device, before it is rounded. Parameters whose names start with one of `on_host` stay in host memory.
    """
    weights = tensors if isinstance(tensors, Weights) else Weights(tensors)
    require_fit(module, weights, source)
    state = {}
    for name, tensor in weights.stored.items():
        if change or name in weights.scales:
            tensor = weights.on(name, device)
        if change:
            tensor = change(name, tensor)
        place = "cpu" if name.startswith(on_host) else device
        stays_fp32 = any(part in keep_fp32 for part in name.split("."))
        state[name] = tensor.to(place, torch.float32 if stays_fp32 else dtype)
    module.load_state_dict(state, assign=True)
    move_buffers(module, device)
    module.eval().requires_grad_(False)


def move_buffers(module: torch.nn.Module, device: torch.device) -> None:
    """`module.to` would move the parameters too."""
    for owner in module.modules():
        for name, buffer in list(owner.named_buffers(recurse=False)):
            setattr(owner, name, buffer.to(device))


def listing(names: Collection[str]) -> str:
    """The first few names, for a message."""
    shown = ", ".join(sorted(names)[:_NAMES_SHOWN])
    if len(names) <= _NAMES_SHOWN:
        return shown
    return f"{shown} and {len(names) - _NAMES_SHOWN} more"
