"""Wan at its published shapes with random weights."""

from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from tokenizers import processors
from transformers import PreTrainedTokenizerFast

from gears_bench.random_weights import CONFIGS, fill, word_tokenizer
from gears_engine.files import read_json
from gears_engine.models.catalog import ModelSpec
from gears_engine.models.wan.checkpoint import WanModules, empty_text_encoder


def is_published(spec: ModelSpec) -> bool:
    return spec.is_named and spec.name != "mini"


def published_config(spec: ModelSpec, part: str) -> dict[str, Any]:
    return read_json(CONFIGS / spec.source.partition("/")[2] / f"{part}.json")


def random_wan(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> WanModules:
    with init_empty_weights():
        transformer = WanTransformer3DModel.from_config(published_config(spec, "transformer"))
        vae = AutoencoderKLWan.from_config(published_config(spec, "vae"))
    text_encoder = empty_text_encoder(published_config(spec, "text_encoder"))
    fill(transformer, device, dtype, 0, transformer._keep_in_fp32_modules)
    fill(vae, device, torch.float32, 1)
    fill(text_encoder, device, dtype, 2)
    text_encoder.set_input_embeddings(text_encoder.shared)

    words = word_tokenizer()
    words.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")
    return WanModules(tokenizer, text_encoder, transformer, vae)
