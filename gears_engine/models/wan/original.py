"""Reads the parts of a checkpoint in Wan's own layout under diffusers' and transformers' names."""

import re
from pathlib import Path
from typing import Any

from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers, convert_wan_vae_to_diffusers
from torch import Tensor

from gears_engine.errors import CheckpointError
from gears_engine.models import layouts
from gears_engine.models.weights import Stored, read_file, read_tensors

_ENCODER_BLOCK = r"encoder.block.\1.layer."
_ENCODER_NAMES = {
    r"^token_embedding\.": "shared.",
    r"^norm\.": "encoder.final_layer_norm.",
    r"^blocks\.(\d+)\.norm1\.": _ENCODER_BLOCK + "0.layer_norm.",
    r"^blocks\.(\d+)\.attn\.": _ENCODER_BLOCK + "0.SelfAttention.",
    r"^blocks\.(\d+)\.pos_embedding\.embedding\.": _ENCODER_BLOCK + "0.SelfAttention.relative_attention_bias.",
    r"^blocks\.(\d+)\.norm2\.": _ENCODER_BLOCK + "1.layer_norm.",
    r"^blocks\.(\d+)\.ffn\.gate\.0\.": _ENCODER_BLOCK + "1.DenseReluDense.wi_0.",
    r"^blocks\.(\d+)\.ffn\.fc1\.": _ENCODER_BLOCK + "1.DenseReluDense.wi_1.",
    r"^blocks\.(\d+)\.ffn\.fc2\.": _ENCODER_BLOCK + "1.DenseReluDense.wo.",
}


def read_part(folder: Path, part: str) -> Stored:
    """The VAE and the text encoder come without configs, so their sizes are those of their tensors."""
    if part == "transformer":
        tensors = convert_wan_transformer_to_diffusers(read_tensors(folder, layouts.WEIGHTS_STEM))
        return Stored(folder, layouts.transformer_config(folder), tensors)
    path = folder / (layouts.ORIGINAL_VAE if part == "vae" else layouts.ORIGINAL_TEXT_ENCODER)
    tensors = read_file(path)
    try:
        if part == "vae":
            config = {"base_dim": len(tensors["encoder.conv1.weight"])}
            return Stored(path, config, convert_wan_vae_to_diffusers(tensors))
        return Stored(path, _encoder_config(tensors), {_encoder_name(name): t for name, t in tensors.items()})
    except KeyError as error:
        raise CheckpointError(f"{path} lacks tensors: {error.args[0]}") from None


def _encoder_name(name: str) -> str:
    for pattern, replacement in _ENCODER_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _encoder_config(tensors: dict[str, Tensor]) -> dict[str, Any]:
    vocabulary, width = tensors["token_embedding.weight"].shape
    buckets, heads = tensors["blocks.0.pos_embedding.embedding.weight"].shape
    return {
        "vocab_size": vocabulary,
        "d_model": width,
        "d_kv": len(tensors["blocks.0.attn.q.weight"]) // heads,
        "d_ff": len(tensors["blocks.0.ffn.fc1.weight"]),
        "num_heads": heads,
        "num_layers": len({name.split(".")[1] for name in tensors if name.startswith("blocks.")}),
        "relative_attention_num_buckets": buckets,
        "feed_forward_proj": "gated-gelu",
    }
