"""What Wan's own code calls the transformer's tensors. Most fine-tunes and LoRAs are saved under these names."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from gears_engine.weights.distilled import FAST_VIDEO, RCM, Recognised
from gears_engine.weights.tensor_names import OriginalNames

if TYPE_CHECKING:
    from torch import Tensor

_FLATTENED_DOT = re.compile(r"_(?=\d)|(?<=\d)_|(?<=attn)_|(?<=^head)_")
"""The underscores that stand for a dot."""
_IMAGE_ENCODER_LAYERS = re.compile(r"[kv]_img|img_emb|add_[kv]_proj|norm_added_k|image_embedder")
"""Wan2.1's image-to-video model has them, and Wan2.2's does not. The last three are diffusers' names."""

_PATCH_WEIGHT = "patch_embedding.weight"
_PATCH_SHAPE = (1, 2, 2)
_PATCH_VALUES = 4
_TRAINING_COUNTERS = "accum_"
"""rCM's trainer keeps its counts of samples and hours among the weights."""
_SPARSE_ATTENTION_GATE = ".to_gate_compress."


class WanNames(OriginalNames):
    def are_used_in(self, names: Iterable[str]) -> bool:
        return any(".self_attn." in name for name in names)

    def to_diffusers(self, name: str) -> str:
        from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

        (converted,) = convert_wan_transformer_to_diffusers({name: None})
        return converted

    def with_dots(self, name: str) -> str:
        return _FLATTENED_DOT.sub(".", name)

    def is_for_image_encoder(self, name: str) -> bool:
        return _IMAGE_ENCODER_LAYERS.search(name) is not None

    def in_usual_form(self, tensors: dict[str, Tensor], source: Path) -> tuple[dict[str, Tensor], Recognised | None]:
        patch_weight = tensors.get(_PATCH_WEIGHT)
        if patch_weight is not None and patch_weight.ndim == 2 and patch_weight.shape[1] % _PATCH_VALUES == 0:
            usual = {name: tensor for name, tensor in tensors.items() if not name.startswith(_TRAINING_COUNTERS)}
            usual[_PATCH_WEIGHT] = patch_weight.unflatten(1, (-1, *_PATCH_SHAPE))
            return usual, Recognised(source, RCM, evidence=f"its flat {_PATCH_WEIGHT}")

        usual = {name: tensor for name, tensor in tensors.items() if _SPARSE_ATTENTION_GATE not in name}
        if len(usual) < len(tensors):
            caveat = "It was trained with sparse attention and runs with dense attention here, at an unknown quality"
            return usual, Recognised(source, FAST_VIDEO, evidence="its sparse attention's gates", caveat=caveat)
        return tensors, None
