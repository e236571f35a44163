"""Reads a model folder into diffusers' and transformers' own modules, strictly."""

import functools
import math
import re
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from gears_engine.core.errors import CheckpointError
from gears_engine.core.stages import stage
from gears_engine.host import collector
from gears_engine.weights import layouts, text_encoder
from gears_engine.weights.experts import TRANSFORMER_PARTS, require_own_files
from gears_engine.weights.fp8_scales import with_scales
from gears_engine.weights.hub import fetch
from gears_engine.weights.identities import LoraChoice
from gears_engine.weights.loading import Loader, loading_threads, without_weights
from gears_engine.weights.lora import Lora, merged, read_lora
from gears_engine.weights.memory import Plan
from gears_engine.weights.stored_model import Networks, StoredModel, transformer_folders
from gears_engine.weights.tensor_names import under_diffusers_names
from gears_engine.weights.tensors import Stored, Weights, misfits, read_file, read_tensors, require_fit
from gears_engine.weights.tokenizer import load_tokenizer, require_whole_tokenizer

PARTS = ("transformer", "vae", "text_encoder")
_LEFTOVER_KEYS = {"clip_output"}
"""Published configs have these, and diffusers ignores them with a warning that blames the user's file."""
_BLOCK = re.compile(r"(\w*blocks)\.(\d+)\.")


@dataclass(frozen=True)
class Modules:
    tokenizer: Any
    transformer: Any
    vae: Any
    text_encoder: Any
    transformer_2: Any = None
    """The low-noise expert, in a model with two."""
    offloaded_encoder: text_encoder.OffloadedEncoder | None = None
    """If some of the text encoder is in host memory, this runs it, and `text_encoder` itself cannot."""

    @property
    def transformers(self) -> tuple[Any, ...]:
        """By expert."""
        if self.transformer_2 is None:
            return (self.transformer,)
        return (self.transformer, self.transformer_2)


def parts_of(spec: StoredModel) -> tuple[str, ...]:
    """`PARTS`, with a second transformer if the model has one."""
    return (*transformer_folders(spec), "vae", "text_encoder")


def empty_module(spec: StoredModel, part: str, config: dict[str, Any]) -> Any:
    """One of the model's parts, with the shapes of its weights but no values."""
    kind = "transformer" if part in TRANSFORMER_PARTS else part
    module_class = resolve_name(getattr(spec.networks, kind))
    with without_weights():
        if part != "text_encoder":
            return module_class.from_config({key: config[key] for key in config.keys() - _LEFTOVER_KEYS})
        # Eager attention, because cuDNN's would build a plan for every new prompt length.
        return module_class(module_class.config_class(**config, attn_implementation="eager"))


def precision_of(part: str, module: Any, dtype: torch.dtype) -> tuple[torch.dtype, list[str]]:
    """The part's dtype in a model that runs in `dtype`, and the names of what stays in fp32, as its library has it."""
    if part == "vae":
        return torch.float32, []
    if part == "text_encoder" and dtype != torch.float16:
        return dtype, []
    return dtype, list(module._keep_in_fp32_modules or ())


def read_lora_choices(spec: StoredModel, choices: Sequence[LoraChoice]) -> list[Lora]:
    if not choices:
        return []
    config = spec.layout.transformer_config(configs_folder(spec), spec.transformer_folder)
    transformer = empty_module(spec, "transformer", config)
    shapes = {name: tensor.shape for name, tensor in transformer.state_dict().items()}
    takes_image = config.get("in_channels", 0) > (config.get("out_channels") or math.inf)
    loras = []
    for choice in choices:
        lora = read_lora(choice.path, choice.scale, shapes, spec.networks.original_names, takes_image=takes_image)
        loras.append(replace(lora, record=lora.record | choice.expert_record, experts=choice.experts))
    return loras


def check_fine_tune(spec: StoredModel, part: str, path: Path) -> Stored:
    """A transformer in one file, once its header fits the model. Of the model this needs only the configs."""
    stored = read_part(spec, configs_folder(spec), part, path)
    if any("lora_" in name or "lora." in name for name in stored.tensors):
        raise CheckpointError(f"{path} holds a LoRA, not a whole transformer; give a LoRA as --lora")
    faults = misfits(empty_module(spec, part, stored.config), stored.tensors)
    if faults:
        raise CheckpointError(
            f"{path} is not a whole transformer of the size and family of {spec.name}; --model must name the model "
            "that it was tuned from. It " + "; it ".join(faults)
        )
    return stored


def configs_folder(spec: StoredModel) -> Path:
    """The model's folder, with at least its configs downloaded."""
    return fetch(spec.source, layouts.CONFIG_FILES, spec.revision).folder


def read_part(spec: StoredModel, folder: Path, part: str, transformer: Path | None = None) -> Stored:
    """A part's config, and its memory-mapped tensors under diffusers' or transformers' names, without any LoRA.

    `transformer` is a file that takes the place of the folder's own transformer weights.
    """
    if part in TRANSFORMER_PARTS:
        return _read_transformer(spec, folder, part, transformer)
    if part == "vae":
        return spec.layout.read_vae(folder)
    return text_encoder.with_both_embedding_names(spec.layout.read_text_encoder(folder))


def _read_transformer(spec: StoredModel, folder: Path, part: str, file: Path | None) -> Stored:
    subfolder = transformer_folders(spec)[part]
    if file:
        source = file
        tensors = read_file(file)
    else:
        source = folder / subfolder
        if spec.experts > 1:
            require_own_files(layouts.weight_files(source, layouts.WEIGHTS_STEM), TRANSFORMER_PARTS.index(part))
        tensors = read_tensors(source, layouts.WEIGHTS_STEM)
    original_names = spec.networks.original_names
    renamed = under_diffusers_names(tensors, source, original_names)
    usual, distilled = original_names.in_usual_form(renamed, source)
    config = spec.layout.transformer_config(folder, subfolder)
    return Stored(source, config, with_scales(usual, source), distilled)


def read_tokenizer(spec: StoredModel, folder: Path) -> Any:
    tokenizer_folder = folder / spec.layout.tokenizer_folder
    tokenizer = load_tokenizer(tokenizer_folder)
    if spec.networks.needs_pad_token and tokenizer.pad_token_id is None:
        raise CheckpointError(f"{tokenizer_folder} lacks a tokenizer_config.json that names the pad_token")
    return tokenizer


def load_modules(
    spec: StoredModel,
    folder: Path,
    device: torch.device,
    dtype: torch.dtype,
    loras: Sequence[Lora] = (),
    plan: Plan | None = None,
    transformer: Path | None = None,
    transformer_2: Path | None = None,
) -> Modules:
    """Every file is opened first. The weights then cross the bus while the libraries are imported and check them.

    `transformer` and `transformer_2` are files that take the place of the folder's own.
    """
    parts = parts_of(spec)
    fine_tunes = {"transformer": transformer, "transformer_2": transformer_2}
    require_whole_tokenizer(folder / spec.layout.tokenizer_folder)
    stored = {part: read_part(spec, folder, part, fine_tunes.get(part)) for part in parts}
    plan = plan or Plan()
    encoder_on_host = text_encoder.host_pieces(stored["text_encoder"].tensors, dtype, plan.text_encoder_bytes)
    loaders = {
        "text_encoder": text_encoder.loader(
            stored["text_encoder"].tensors, device=device, dtype=dtype, on_host=encoder_on_host
        ),
        "vae": Loader(stored["vae"].tensors, device=device, dtype=torch.float32),
    }
    for part in transformer_folders(spec):
        loaders[part] = _transformer_loader(stored[part].tensors, loras_of(part, loras), device, dtype, plan)

    with loading_threads() as threads:
        for loader in loaders.values():
            loader.start(threads)
        with stage("importing diffusers and transformers"):
            _import_classes(spec.networks)
        with stage("the tokenizer and the empty modules"):
            tokenizer = read_tokenizer(spec, folder)
            modules = {part: empty_module(spec, part, stored[part].config) for part in parts}
        _require_fits(modules, stored, tokenizer, folder)
        with stage("weights"):
            for part in parts:
                _, keep_fp32 = precision_of(part, modules[part], dtype)
                # Popping lets go of the part's mapped files as soon as it is done.
                if part == "text_encoder":
                    text_encoder.fill(modules[part], stored.pop(part), loaders.pop(part), keep_fp32)
                else:
                    del stored[part]
                    loaders.pop(part).fill(modules[part], keep_fp32)

    offloaded_encoder = None
    if encoder_on_host:
        _, keep_fp32 = precision_of("text_encoder", modules["text_encoder"], dtype)
        offloaded_encoder = text_encoder.OffloadedEncoder(
            modules["text_encoder"], encoder_on_host, device=device, dtype=dtype, keep_fp32=keep_fp32
        )
    return Modules(tokenizer=tokenizer, offloaded_encoder=offloaded_encoder, **modules)


def _import_classes(networks: Networks) -> None:
    """On a thread of its own, because some libraries hold on to their importer's frames, and so to its weights."""
    names = (networks.text_encoder, networks.transformer, networks.vae)
    with collector.importing(), ThreadPoolExecutor(1, "gears-import") as thread:
        list(thread.map(resolve_name, names))


def _transformer_loader(
    weights: Weights, loras: Sequence[Lora], device: torch.device, dtype: torch.dtype, plan: Plan
) -> Loader:
    change = functools.partial(merged, loras) if loras else None
    on_host = _block_prefixes(weights, plan.loaded_places.on_host)
    return Loader(weights, device=device, dtype=dtype, change=change, on_host=on_host)


def loras_of(part: str, loras: Sequence[Lora]) -> list[Lora]:
    """Those that change that part."""
    return [lora for lora in loras if part in (TRANSFORMER_PARTS[expert] for expert in lora.experts)]


def _require_fits(modules: dict[str, Any], stored: dict[str, Stored], tokenizer: Any, folder: Path) -> None:
    for part, module in modules.items():
        require_fit(module, stored[part].tensors, stored[part].source)
    if "transformer_2" in stored:
        second = stored["transformer_2"]
        faults = misfits(modules["transformer"], second.tensors)
        if faults:
            raise CheckpointError(f"the experts differ in shape: beside the first, {second.source} {faults[0]}")
    rows = modules["text_encoder"].config.vocab_size
    if len(tokenizer) > rows:
        raise CheckpointError(f"the tokenizer in {folder} has {len(tokenizer)} tokens, but the encoder only {rows}")


def _block_prefixes(weights: Weights, indices: Collection[int]) -> tuple[str, ...]:
    """How the names of those blocks' tensors begin. Stacks of blocks are counted in the order of their names."""
    matches = filter(None, map(_BLOCK.match, weights))
    blocks = sorted({(match[1], int(match[2])) for match in matches})
    return tuple(f"{stack}.{number}." for index, (stack, number) in enumerate(blocks) if index in indices)
