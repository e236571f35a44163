"""Reads the VAE and the text encoder of a checkpoint in Wan's own layout under diffusers' and transformers' names."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers
from torch import Tensor

from gears_engine.core.errors import CheckpointError
from gears_engine.models.wan import vae_configs
from gears_engine.weights.fp8_scales import with_scales
from gears_engine.weights.tensors import Stored, read_file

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
_STAGE = r"^(en|de)coder\.(down|up)samples\.(\d+)\.(?:down|up)samples\.(\d+)\."
_STAGE_NAMES = {
    _STAGE + r"(?=resample|time_conv)": r"\1coder.\2_blocks.\3.\2sampler.",
    _STAGE: r"\1coder.\2_blocks.\3.resnets.\4.",
    r"\.residual\.0\.": ".norm1.",
    r"\.residual\.2\.": ".conv1.",
    r"\.residual\.3\.": ".norm2.",
    r"\.residual\.6\.": ".conv2.",
    r"\.shortcut\.": ".conv_shortcut.",
}
"""Wan2.2's VAE groups its layers by stage, which diffusers' converter does not know. The rest is as in Wan2.1's."""


def read_vae(path: Path) -> Stored:
    """It comes without a config, so its size is that of its tensors."""
    tensors = read_file(path)
    with _naming_what_lacks(path):
        config = {"base_dim": len(tensors["encoder.conv1.weight"])}
        renamed = convert_wan_vae_to_diffusers(tensors)
    return Stored(path, config, with_scales(renamed, path))


def read_vae_2_2(path: Path) -> Stored:
    """The 5B's VAE. Its sizes, too, are those of its tensors."""
    tensors = read_file(path)
    in_stages = {name: tensor for name, tensor in tensors.items() if re.match(_STAGE, name)}
    others = {name: tensor for name, tensor in tensors.items() if name not in in_stages}
    renamed = {_renamed(name, _STAGE_NAMES): tensor for name, tensor in in_stages.items()}
    first_stage_blocks = {name.split(".")[4] for name in renamed if name.startswith("encoder.down_blocks.0.resnets.")}
    with _naming_what_lacks(path):
        sizes = {
            "base_dim": len(tensors["encoder.conv1.weight"]),
            "decoder_base_dim": len(tensors["decoder.head.0.gamma"]),
            "num_res_blocks": len(first_stage_blocks),
        }
    renamed |= convert_wan_vae_to_diffusers(others)
    return Stored(path, vae_configs.WAN_2_2 | sizes, with_scales(renamed, path))


def read_text_encoder(path: Path) -> Stored:
    """It comes without a config, so its size is that of its tensors."""
    tensors = read_file(path)
    with _naming_what_lacks(path):
        config = _encoder_config(tensors)
    renamed = {_renamed(name, _ENCODER_NAMES): tensor for name, tensor in tensors.items()}
    return Stored(path, config, with_scales(renamed, path))


@contextmanager
def _naming_what_lacks(path: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise CheckpointError(f"{path} lacks tensors: {error.args[0]}") from None


def _renamed(name: str, rules: dict[str, str]) -> str:
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def _encoder_config(tensors: dict[str, Tensor]) -> dict[str, Any]:
    vocabulary, width = tensors["token_embedding.weight"].shape
    buckets, heads = tensors["blocks.0.pos_embedding.embedding.weight"].shape
    block_numbers = {name.split(".")[1] for name in tensors if name.startswith("blocks.")}
    return {
        "vocab_size": vocabulary,
        "d_model": width,
        "d_kv": len(tensors["blocks.0.attn.q.weight"]) // heads,
        "d_ff": len(tensors["blocks.0.ffn.fc1.weight"]),
        "num_heads": heads,
        "num_layers": len(block_numbers),
        "relative_attention_num_buckets": buckets,
        "feed_forward_proj": "gated-gelu",
    }
