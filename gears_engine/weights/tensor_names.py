"""The names that trainers and converters give a transformer's tensors, turned into diffusers' names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from gears_engine.core.errors import CheckpointError
from gears_engine.weights.distilled import Recognised

if TYPE_CHECKING:
    from torch import Tensor

_WRAPPERS = re.compile(r"^((base_model|model|module|diffusion_model|transformer|transformer_2|net|pipe\.dit)\.)+")
"""The attributes under which a trainer or a pipeline held the transformer when it was saved."""
_COMPILED = "_orig_mod."
"""What torch.compile puts into the names of the model, or of each block."""
_FLATTENED_PREFIX = re.compile(r"^lora_(unet|transformer)_+")
"""kohya's trainers put underscores for dots. VideoX-Fun has two after the prefix."""


class OriginalNames:
    """The names in the code of a family's makers. This class is for a family that has only diffusers' names."""

    def are_used_in(self, names: Iterable[str]) -> bool:
        """Whether a file of a whole transformer has these names, and not diffusers'."""
        return False

    def to_diffusers(self, name: str) -> str:
        return name

    def with_dots(self, name: str) -> str:
        """Undo a trainer's underscores for dots, as far as `to_diffusers` needs."""
        return name

    def is_for_image_encoder(self, name: str) -> bool:
        """Whether it names a layer that reads an image encoder's output, which no supported model has."""
        return False

    def in_usual_form(self, tensors: dict[str, Tensor], source: Path) -> tuple[dict[str, Tensor], Recognised | None]:
        """A whole transformer without the changes that a distiller's code made to its form, and whose they were.

        The tensors have diffusers' names.
        """
        return tensors, None


class TensorFinder:
    """Finds one of a transformer's tensors by any trainer's spelling of its name."""

    def __init__(self, names: Iterable[str], original_names: OriginalNames) -> None:
        self._by_flat_name = {_flattened(name): name for name in names}
        self._original_names = original_names

    def find(self, spelling: str) -> str | None:
        name = _FLATTENED_PREFIX.sub("", unwrapped(spelling))
        found = self._by_flat_name.get(_flattened(name))
        if found:
            return found
        dotted = self._original_names.with_dots(name)
        converted = self._original_names.to_diffusers(dotted)
        return self._by_flat_name.get(_flattened(converted))


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name.replace(_COMPILED, ""))


def under_diffusers_names(
    tensors: Mapping[str, Tensor], source: Path, original_names: OriginalNames
) -> dict[str, Tensor]:
    """A whole transformer, stored under its makers' names or diffusers'."""
    # The file decides, not each name: one name can mean different layers in the two.
    has_original_names = original_names.are_used_in(tensors)
    stored_as: dict[str, str] = {}
    for name in tensors:
        new_name = unwrapped(name)
        if has_original_names:
            new_name = original_names.to_diffusers(new_name)
        if new_name in stored_as:
            raise CheckpointError(f"{source} holds one tensor twice, as {stored_as[new_name]} and {name}")
        stored_as[new_name] = name
    return {new_name: tensors[name] for new_name, name in stored_as.items()}


def _flattened(name: str) -> str:
    return name.replace(".", "_")
