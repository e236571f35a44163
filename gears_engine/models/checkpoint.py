"""Reads a model folder into diffusers' and transformers' own modules, strictly."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights

from gears_engine.errors import CheckpointError
from gears_engine.files import read_json
from gears_engine.models import layouts
from gears_engine.models.catalog import ModelSpec
from gears_engine.models.hub import fetch
from gears_engine.models.lora import Lora, merged, parse_entry, read_lora
from gears_engine.models.memory import Plan
from gears_engine.models.offload import Ferry
from gears_engine.models.tokenizer import load_tokenizer
from gears_engine.models.wan import original
from gears_engine.models.weights import Stored, load_strict, read_tensors

PARTS = ("transformer", "vae", "text_encoder")
_CLASSES = {
    "wan": ("WanTransformer3DModel", "AutoencoderKLWan", "UMT5EncoderModel"),
    "vace": ("WanVACETransformer3DModel", "AutoencoderKLWan", "UMT5EncoderModel"),
    "cogvideox": ("CogVideoXTransformer3DModel", "AutoencoderKLCogVideoX", "T5EncoderModel"),
}
_EMBEDDING_NAMES = ("shared.weight", "encoder.embed_tokens.weight")


@dataclass(frozen=True)
class Modules:
    tokenizer: Any
    transformer: Any
    vae: Any
    text_encoder: Any
    on_host: Sequence[str] = ()
    """The parts of which some weights are in host memory."""


def empty_module(spec: ModelSpec, part: str, config: dict[str, Any]) -> Any:
    name = _CLASSES[spec.family][PARTS.index(part)]
    kind = getattr(transformers if part == "text_encoder" else diffusers, name)
    with init_empty_weights():
        if part != "text_encoder":
            return kind.from_config(config)
        # Eager attention, because cuDNN's would build a plan for every new prompt length.
        return kind(kind.config_class(**config, attn_implementation="eager"))


def precision_of(part: str, module: Any, dtype: torch.dtype) -> tuple[torch.dtype, list[str]]:
    """The part's dtype in a model that runs in `dtype`, and the names of what stays in fp32, as its library has it."""
    if part == "vae":
        return torch.float32, []
    return dtype, list(module._keep_in_fp32_modules or ()) if part == "transformer" or dtype == torch.float16 else []


def read_loras(spec: ModelSpec, entries: Sequence[str]) -> list[Lora]:
    """Read and check each `FILE[:SCALE]`. Of the model this needs only the configs."""
    files = [parse_entry(entry) for entry in entries]
    if not files:
        return []
    config = layouts.transformer_config(fetch(spec.source, layouts.CONFIG_FILES, spec.revision).folder)
    shapes = {name: tensor.shape for name, tensor in empty_module(spec, "transformer", config).state_dict().items()}
    return [read_lora(path, scale, shapes) for path, scale in files]


def load_modules(
    spec: ModelSpec,
    folder: Path,
    device: torch.device,
    dtype: torch.dtype,
    loras: Sequence[Lora] = (),
    plan: Plan | None = None,
) -> Modules:
    plan, on_host = plan or Plan(), []
    tokenizer = load_tokenizer(folder / (layouts.ORIGINAL_TOKENIZER if spec.original_layout else "tokenizer"))

    def load(part: str) -> Any:
        source, config, tensors = (original.read_part if spec.original_layout else _read_part)(folder, part)
        module = empty_module(spec, part, config)
        pieces = _host_pieces(part, module, plan, dtype)
        if part == "text_encoder":
            _tie_embedding(source, tensors, torch.device("cpu") if pieces else device, dtype)
        change = functools.partial(merged, loras) if loras and part == "transformer" else None
        prefixes = (*(f"{name}." for name in pieces), *(_EMBEDDING_NAMES if pieces else ()))
        load_strict(module, tensors, source, device, *precision_of(part, module, dtype), change, prefixes)
        if pieces:
            on_host.append(part)
        if part == "text_encoder" and pieces:
            ferry = Ferry(device)
            for name in pieces[1:]:
                ferry.serve(module.get_submodule(name))
        return module

    transformer, vae, text_encoder = map(load, PARTS)
    modules = Modules(tokenizer, transformer, vae, text_encoder, on_host)
    if len(tokenizer) > (rows := modules.text_encoder.config.vocab_size):
        raise CheckpointError(f"the tokenizer in {folder} has {len(tokenizer)} tokens, but the encoder only {rows}")
    return modules


def _host_pieces(part: str, module: Any, plan: Plan, dtype: torch.dtype) -> list[str]:
    """The submodules that stay in host memory. Of the text encoder's, the embedding goes first and never moves."""
    if part == "transformer":
        stacks = [(name, stack) for name, stack in module.named_children() if name.endswith("blocks")]
        blocks = [f"{name}.{i}" for name, stack in sorted(stacks) for i in range(len(stack))]
        return blocks[len(blocks) - plan.host_blocks :]
    if part == "vae":
        return []
    names = ["shared", *(f"encoder.block.{i}" for i in range(len(module.encoder.block)))]
    sizes = [dtype.itemsize * sum(p.numel() for p in module.get_submodule(name).parameters()) for name in names]
    return [name for i, name in enumerate(names) if sum(sizes[i:]) > plan.text_encoder_bytes]


def _read_part(folder: Path, part: str) -> Stored:
    stem = "model" if part == "text_encoder" else layouts.WEIGHTS_STEM
    return Stored(folder / part, read_json(folder / part / "config.json"), read_tensors(folder / part, stem))


def _tie_embedding(source: Path, tensors: dict[str, torch.Tensor], device: torch.device, dtype: torch.dtype) -> None:
    """The token embedding has two names. Files hold either or both, and transformers does not always tie them."""
    stored = [tensors[name] for name in _EMBEDDING_NAMES if name in tensors]
    if len(stored) == 2 and not torch.equal(*stored):
        raise CheckpointError(f"{source} has untied tensors: {' differs from '.join(_EMBEDDING_NAMES)}")
    if stored:
        tensors.update(dict.fromkeys(_EMBEDDING_NAMES, stored[0].to(device, dtype)))
