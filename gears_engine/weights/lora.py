"""LoRA files, read as changes to the transformer's tensors and merged while those load.

diffusers' own LoRA converters drop what peft cannot express, such as changes to norms, so only its names are used here.
"""

import functools
import itertools
import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gears_engine.core.errors import CheckpointError, InputError
from gears_engine.weights.experts import split_prefix
from gears_engine.weights.file_hash import sha256
from gears_engine.weights.lora_alpha import StatedAlpha, alpha_read_up_to_0_3, read_stated_alpha
from gears_engine.weights.tensor_names import OriginalNames, TensorFinder, unwrapped
from gears_engine.weights.tensors import listing, read_file

log = logging.getLogger(__name__)

_ENDINGS = {
    "down": r"lora[._](A|down)([._]default)?[._]weight",
    "up": r"lora[._](B|up)([._]default)?[._]weight",
    "up_bias": r"lora_B([._]default)?[._]bias",
    "alpha": "alpha",
    "weight": "diff",
    "bias": "diff_b",
    "modulation": "diff_m",
}
"""A tensor's role, by the end of its name. VideoX-Fun may put underscores for the dots here too."""
_DIFFERENCES = ("weight", "bias", "modulation")
"""These roles are whole differences to the layer's tensor of that name."""

_UNMATCHED = "match nothing in this model or lack their other half"
_TURNED = "are stored transposed or swapped (down must be rank x inputs, and up outputs x rank)"
_MISSHAPEN = "were made for a model of another size"
_REPEATED = "change a layer that the file also changes under another name"
_NOT_FINITE = "are not finite"


class Change(NamedTuple):
    """`gain * up @ down`, or `gain * up` alone."""

    gain: float
    up: Tensor
    down: Tensor | None = None

    def fits(self, shape: torch.Size) -> bool:
        """Only axes of length 1 may differ, and a convolution's inputs may be flattened. No axis changes place."""
        if self.down is None:
            return _long_axes(self.up.shape) == _long_axes(shape)
        if min(self.up.ndim, self.down.ndim, len(shape)) < 2:
            return False
        outputs = shape[0]
        inputs = shape[1:]
        rank = len(self.down)
        up_fits = self.up.shape[:2] == (outputs, rank) and not _long_axes(self.up.shape[2:])
        down_inputs = _long_axes(self.down.shape[1:])
        flattened_inputs = (inputs.numel(),)
        down_fits = down_inputs in (_long_axes(inputs), flattened_inputs)
        return rank > 0 and up_fits and down_fits

    def like(self, tensor: Tensor) -> Tensor:
        """The whole difference, with the shape, type and device of `tensor`."""
        difference = self.up.to(tensor)
        if self.down is not None:
            difference = difference.flatten(1) @ self.down.to(tensor).flatten(1)
        return self.gain * difference.view_as(tensor)


@dataclass(frozen=True)
class Lora:
    record: dict[str, Any]
    """What a run records of it: the file, its hash and the scale."""
    changes: dict[str, list[Change]]
    """By the name of the transformer's tensor."""
    experts: tuple[int, ...] = (0,)
    """The transformers that it changes."""


class _Found(NamedTuple):
    """A change, the transformer's tensor that it is for, and the names of the file's tensors that make it."""

    target: str
    change: Change
    names: set[str]


def parse_entry(entry: str | os.PathLike[str]) -> tuple[Path, float]:
    """The file and the scale of `[EXPERT:]FILE[:SCALE]`."""
    _, without_prefix = split_prefix(entry)
    file, scale = _split_scale(without_prefix)
    if not _is_file(file):
        raise InputError(f"the LoRA {file} is not a file")
    return Path(file).expanduser(), scale


def _split_scale(entry: str) -> tuple[str, float]:
    """A colon may also follow a drive letter, or be part of a name."""
    head, _, tail = entry.rpartition(":")
    if not head or _is_file(entry):
        return entry, 1.0
    try:
        scale = float(tail)
    except ValueError:
        if not _is_file(head):
            return entry, 1.0
        scale = math.nan
    if not math.isfinite(scale):
        raise InputError(f"the scale of the LoRA {head} must be a finite number, not {tail!r}")
    return head, scale


def _is_file(name: str) -> bool:
    return Path(name).expanduser().is_file()


def read_lora(
    path: Path,
    scale: float,
    shapes: Mapping[str, torch.Size],
    original_names: OriginalNames,
    *,
    takes_image: bool = False,
) -> Lora:
    """Check a file against the shapes of a transformer's tensors. Every tensor in it must find its place.

    `takes_image` is for a transformer that reads an image in channels of its own.
    """
    tensors = read_file(path)
    if takes_image:
        tensors = _without_image_encoder_layers(tensors, path, original_names)
    if not tensors:
        raise CheckpointError(f"the LoRA {path} has no tensors")
    finder = TensorFinder(shapes, original_names)
    layers = _by_layer(tensors)
    if not layers and any(finder.find(name) for name in tensors):
        raise CheckpointError(f"{path} holds a transformer's own weights, not a LoRA; give it as --transformer")

    # Alpha tensors come first, so what else the file states is read only if a layer lacks one.
    stated_alpha = functools.cache(lambda: read_stated_alpha(path))
    found: list[_Found] = []
    for layer, names in layers.items():
        found += _differences(layer, names, tensors, finder)
        found += _low_rank_changes(layer, names, tensors, finder, stated_alpha)

    faults = _faults(found, tensors, shapes)
    if faults:
        described = [f"tensors that {fault}: {listing(names)}" for fault, names in faults.items()]
        raise CheckpointError(f"the LoRA {path} has " + "; and ".join(described))
    changes: dict[str, list[Change]] = defaultdict(list)
    for target, change, _ in found:
        changes[target].append(change._replace(gain=scale * change.gain))
    record = {"file": str(path.resolve()), "sha256": sha256(path), "scale": scale}
    return Lora(record=record, changes=dict(changes))


def _without_image_encoder_layers(
    tensors: dict[str, Tensor], path: Path, original_names: OriginalNames
) -> dict[str, Tensor]:
    """Published image-to-video LoRAs carry these over from an earlier model, and their makers' code skips them."""
    stray = {name for name in tensors if original_names.is_for_image_encoder(name)}
    if stray:
        log.warning("Skipping tensors of %s for image layers that this model does not have: %s", path, listing(stray))
    return {name: tensor for name, tensor in tensors.items() if name not in stray}


def had_another_strength_up_to_0_3(path: Path) -> bool:
    """Whether releases up to 0.3.0 merged any of the file's layers at another strength than it states."""
    tensors = read_file(path)
    ranks = {}
    for layer, names in _by_layer(tensors).items():
        if "down" in names and "alpha" not in names:
            ranks[layer] = _rank(tensors[names["down"]])
    if not ranks:
        return False

    now = read_stated_alpha(path)
    before = alpha_read_up_to_0_3(path)
    for layer, rank in ranks.items():
        strength_now = now.strength([layer, unwrapped(layer)], rank)
        strength_before = before.strength([unwrapped(layer)], rank)
        if strength_now != strength_before:
            return True
    return False


def merged(loras: Sequence[Lora], name: str, tensor: Tensor) -> Tensor:
    """The transformer's tensor with all changes to it, added up in fp32."""
    for lora in loras:
        for change in lora.changes.get(name, ()):
            tensor = tensor.float()
            tensor = tensor + change.like(tensor)
    return tensor


def _by_layer(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, str]]:
    """For each layer, as the file spells it, the name of the tensor in each role."""
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for name in tensors:
        for role, ending in _ENDINGS.items():
            match = re.fullmatch(rf"(?P<layer>.+)[._]{ending}", name)
            if match:
                layers[match["layer"]][role] = name
    return layers


def _differences(
    layer: str, names: Mapping[str, str], tensors: Mapping[str, Tensor], finder: TensorFinder
) -> Iterator[_Found]:
    for role in _DIFFERENCES:
        if role not in names:
            continue
        target = finder.find(f"{layer}.{role}")
        if target:
            yield _Found(target, Change(gain=1.0, up=tensors[names[role]]), names={names[role]})


def _low_rank_changes(
    layer: str,
    names: Mapping[str, str],
    tensors: Mapping[str, Tensor],
    finder: TensorFinder,
    stated_alpha: Callable[[], StatedAlpha],
) -> Iterator[_Found]:
    weight = finder.find(f"{layer}.weight")
    if weight is None or "up" not in names or "down" not in names:
        return
    up = tensors[names["up"]]
    down = tensors[names["down"]]
    used = {names["up"], names["down"]}
    if "alpha" in names and tensors[names["alpha"]].numel() == 1:
        used.add(names["alpha"])
        alpha = float(tensors[names["alpha"]].float())
        strength = alpha / _rank(down)
    else:
        spellings = (layer, unwrapped(layer), weight.removesuffix(".weight"))
        strength = stated_alpha().strength(spellings, _rank(down))
    yield _Found(weight, Change(gain=strength, up=up, down=down), names=used)

    if "up_bias" not in names:
        return
    bias = finder.find(f"{layer}.bias")
    if bias:
        yield _Found(bias, Change(gain=strength, up=tensors[names["up_bias"]]), names={names["up_bias"]})


def _rank(down: Tensor) -> int:
    """At least 1, so that it can be divided by. A pair with no rank is refused later, for its shape."""
    return max(1, len(down)) if down.ndim else 1


def _faults(
    found: Sequence[_Found], tensors: Mapping[str, Tensor], shapes: Mapping[str, torch.Size]
) -> dict[str, set[str]]:
    """The names of the file's tensors, by what is wrong with them."""
    faults: dict[str, set[str]] = defaultdict(set)
    matched = {name for each in found for name in each.names}
    unmatched = tensors.keys() - matched
    if unmatched:
        faults[_UNMATCHED] = unmatched

    # A tensor may have both a low-rank change and a whole difference, but not two of one kind.
    changed = set()
    for target, change, names in found:
        if not change.fits(shapes[target]):
            fault = _TURNED if _fits_turned(change, shapes[target]) else _MISSHAPEN
            faults[fault] |= names
        is_low_rank = change.down is not None
        if (target, is_low_rank) in changed:
            faults[_REPEATED] |= names
        changed.add((target, is_low_rank))
        for name in names:
            if not tensors[name].float().isfinite().all():
                faults[_NOT_FINITE].add(name)
    return faults


def _fits_turned(change: Change, shape: torch.Size) -> bool:
    """Whether a pair of matrices would fit if either were transposed, or the two were swapped."""
    if change.down is None or change.up.ndim != 2 or change.down.ndim != 2:
        return False
    for first, second in ((change.up, change.down), (change.down, change.up)):
        for up, down in itertools.product((first, first.T), (second, second.T)):
            if Change(gain=1.0, up=up, down=down).fits(shape):
                return True
    return False


def _long_axes(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)
