"""Reads a Wan folder in the diffusers layout into the libraries' own modules, strictly."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from transformers import AutoTokenizer, UMT5Config, UMT5EncoderModel

from gears_engine.errors import CheckpointError
from gears_engine.files import read_json
from gears_engine.models.weights import load_strict, read_tensors

FILES = [
    "model_index.json",
    "tokenizer/*",
    *(f"{part}/*.{kind}" for part in ("text_encoder", "transformer", "vae") for kind in ("json", "safetensors")),
]

_DIFFUSERS_STEM = "diffusion_pytorch_model"
_EMBEDDING_NAMES = ("shared.weight", "encoder.embed_tokens.weight")


@dataclass(frozen=True)
class WanModules:
    tokenizer: Any
    text_encoder: UMT5EncoderModel
    transformer: WanTransformer3DModel
    vae: AutoencoderKLWan


def load_modules(folder: Path, device: torch.device, dtype: torch.dtype) -> WanModules:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
    except Exception as error:  # The tokenizer libraries raise plain Exceptions, among others.
        raise CheckpointError(f"cannot read the tokenizer in {folder / 'tokenizer'}: {error}") from error
    transformer = _load_diffusers(WanTransformer3DModel, folder / "transformer", device, dtype)
    vae = _load_diffusers(AutoencoderKLWan, folder / "vae", device, torch.float32)
    text_encoder = _load_text_encoder(folder / "text_encoder", device, dtype)
    if len(tokenizer) > text_encoder.config.vocab_size:
        rows = text_encoder.config.vocab_size
        raise CheckpointError(f"the tokenizer in {folder} has {len(tokenizer)} tokens, but the encoder only {rows}")
    return WanModules(tokenizer, text_encoder, transformer, vae)


def empty_text_encoder(config: dict[str, Any]) -> UMT5EncoderModel:
    with init_empty_weights():
        # Eager attention, because cuDNN's would build a plan for every new prompt length.
        return UMT5EncoderModel(UMT5Config(**config, attn_implementation="eager"))


def _load_diffusers(kind: Any, folder: Path, device: torch.device, dtype: torch.dtype) -> Any:
    with init_empty_weights():
        module = kind.from_config(read_json(folder / "config.json"))
    load_strict(module, read_tensors(folder, _DIFFUSERS_STEM), folder, device, dtype, kind._keep_in_fp32_modules or ())
    return module


def _load_text_encoder(folder: Path, device: torch.device, dtype: torch.dtype) -> UMT5EncoderModel:
    encoder = empty_text_encoder(read_json(folder / "config.json"))
    tensors = read_tensors(folder, "model")
    # The token embedding has two names. Files hold either or both, and transformers does not always tie them.
    stored = [tensors[name] for name in _EMBEDDING_NAMES if name in tensors]
    if len(stored) == 2 and not torch.equal(*stored):
        raise CheckpointError(f"{folder} has untied tensors: {' differs from '.join(_EMBEDDING_NAMES)}")
    if stored:
        tensors.update(dict.fromkeys(_EMBEDDING_NAMES, stored[0].to(device, dtype)))
    load_strict(encoder, tensors, folder, device, dtype)
    return encoder
