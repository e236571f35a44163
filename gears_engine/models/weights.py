"""Strict weight loading: every tensor of a checkpoint is used, and every tensor of the model is filled."""

import zipfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file

from gears_engine.errors import CheckpointError, first_line
from gears_engine.files import read_json

_NAMES_SHOWN = 6


class Stored(NamedTuple):
    """One module of a checkpoint."""

    source: Path
    config: dict[str, Any]
    tensors: dict[str, torch.Tensor]


def read_file(path: Path) -> dict[str, torch.Tensor]:
    """Memory-map a safetensors file or a pickled state dict. No code in the latter is run."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # Unpickling a damaged file can raise anything.
        raise CheckpointError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise CheckpointError(f"{path} is not a flat dictionary: it holds something other than named tensors")
    return dict(state)


def read_tensors(folder: Path, stem: str) -> dict[str, torch.Tensor]:
    """Memory-map `<stem>.safetensors`, or the shards that its index lists."""
    index = folder / f"{stem}.safetensors.index.json"
    files = sorted(set(read_json(index)["weight_map"].values())) if index.exists() else [f"{stem}.safetensors"]
    return {name: tensor for file in files for name, tensor in read_file(folder / file).items()}


def load_strict(
    module: torch.nn.Module,
    tensors: Mapping[str, torch.Tensor],
    source: Path,
    device: torch.device,
    dtype: torch.dtype,
    keep_fp32: Collection[str] = (),
    change: Callable[[str, torch.Tensor], torch.Tensor] | None = None,
    on_host: tuple[str, ...] = (),
) -> None:
    """Fill `module`, built under `accelerate.init_empty_weights()`, and ready it for inference on `device`.

    A tensor stays in fp32 if one of the dotted parts of its name is in `keep_fp32`. `change` sees each tensor on the
    device, before it is rounded. Parameters whose names start with one of `on_host` stay in host memory.
    """
    wanted = module.state_dict()
    faults = {
        "lacks": wanted.keys() - tensors.keys(),
        "has unused": tensors.keys() - wanted.keys(),
        "has misshapen": {
            f"{name} ({list(tensors[name].shape)}, not {list(wanted[name].shape)})"
            for name in wanted.keys() & tensors.keys()
            if wanted[name].shape != tensors[name].shape
        },
    }
    if found := [f"{fault} tensors: {listing(names)}" for fault, names in faults.items() if names]:
        raise CheckpointError(f"{source} " + "; it ".join(found))
    state = {}
    for name, tensor in tensors.items():
        tensor = change(name, tensor.to(device)) if change else tensor
        place = "cpu" if name.startswith(on_host) else device
        state[name] = tensor.to(place, dtype if set(name.split(".")).isdisjoint(keep_fp32) else torch.float32)
    module.load_state_dict(state, assign=True)
    for owner in module.modules():
        for name, buffer in list(owner.named_buffers(recurse=False)):
            setattr(owner, name, buffer.to(device))
    module.eval().requires_grad_(False)


def listing(names: Collection[str]) -> str:
    shown = sorted(names)[:_NAMES_SHOWN]
    return ", ".join(shown) + (f" and {len(names) - len(shown)} more" if len(names) > len(shown) else "")
