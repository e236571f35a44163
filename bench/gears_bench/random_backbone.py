"""The named models at their published shapes, with random weights."""

import hashlib
import json
import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import processors
from transformers import PreTrainedTokenizerFast

from gears_bench.random_tiny_decoder import random_tiny_network
from gears_bench.random_weights import CONFIGS, fill, save_once, word_tokenizer
from gears_engine.core.files import read_json
from gears_engine.models.spec import ModelSpec
from gears_engine.models.tiny_decoder.files import OWN_FILE
from gears_engine.weights.checkpoint import PARTS, Modules, empty_module, parts_of, precision_of
from gears_engine.weights.experts import TRANSFORMER_PARTS

_SHARD_SIZE = "5GB"
"""That of the hub's folders."""
_SAME_CONFIGS = {"AnyFlow-Wan2.1-T2V-1.3B-Diffusers": "Wan2.1-T2V-1.3B-Diffusers"}


def is_published(spec: ModelSpec) -> bool:
    return spec.is_named and not spec.is_bundled


def published_config(spec: ModelSpec, part: str) -> dict[str, Any]:
    _owner, _, repository = spec.source.partition("/")
    folder = CONFIGS / _SAME_CONFIGS.get(repository, repository)
    return read_json(folder / f"{part}.json")


def random_modules(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> Modules:
    parts = {part: _random_part(spec, part, device, dtype) for part in parts_of(spec)}
    return Modules(tokenizer=_tokenizer(), **parts)


def save_random_pipeline(folder: Path, spec: ModelSpec, device: torch.device, dtype: torch.dtype, store: Path) -> None:
    """Parts with one config are written once, to `store`, and linked. So two experts have equal weights."""
    empty_parts = {part: empty_module(spec, part, published_config(spec, _kind_of(part))) for part in parts_of(spec)}
    modules = Modules(tokenizer=_tokenizer(), **empty_parts)
    stock_class = spec.family.stock_class()
    stock_class(spec, modules).pipeline.save_config(folder)
    modules.tokenizer.save_pretrained(folder / "tokenizer")
    if spec.tiny_decoder:
        save_file(random_tiny_network(spec, device).half().state_dict(), folder / OWN_FILE)

    for part, empty in empty_parts.items():
        description = json.dumps(
            [type(empty).__name__, published_config(spec, _kind_of(part)), str(dtype)], sort_keys=True
        )
        digest = hashlib.sha256(description.encode()).hexdigest()
        stored = store / f"{_kind_of(part)}-{digest[:8]}"
        save_once(stored, partial(_save_part, spec=spec, part=part, device=device, dtype=dtype))
        shutil.copytree(stored, folder / part, copy_function=os.link)


def _save_part(folder: Path, spec: ModelSpec, part: str, device: torch.device, dtype: torch.dtype) -> None:
    _random_part(spec, part, device, dtype).save_pretrained(folder, max_shard_size=_SHARD_SIZE)


def _random_part(spec: ModelSpec, part: str, device: torch.device, dtype: torch.dtype) -> Any:
    module = empty_module(spec, part, published_config(spec, _kind_of(part)))
    part_dtype, keep_fp32 = precision_of(part, module, dtype)
    fill(module, device, part_dtype, seed=PARTS.index(_kind_of(part)), keep_fp32=keep_fp32)
    if part == "text_encoder":
        module.set_input_embeddings(module.shared)
    return module


def _kind_of(part: str) -> str:
    return "transformer" if part in TRANSFORMER_PARTS else part


def _tokenizer() -> PreTrainedTokenizerFast:
    words = word_tokenizer()
    words.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")
