"""Count a search's transformer work as the paper does, and check it against torch's counter."""

import argparse
import inspect
import re

from gears_bench import output
from gears_engine.cli import options
from gears_engine.core.types import Geometry
from gears_engine.models.catalog import describe
from gears_engine.models.spec import ModelSpec

_BLOCK = re.compile(r"\w+\.(vace_)?blocks\.\d+|\w+\.transformer_blocks\.\d+\.(attn1|ff)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_arguments(parser)
    options.add_settings(parser)


def run(arguments: argparse.Namespace) -> None:
    from gears_engine.search.planning import planned_cost

    spec = describe(arguments.model)
    settings = spec.settings(**options.settings_from(arguments))
    cost = planned_cost(settings)
    per_pass = spec.pass_flops(settings.geometry)
    flops = spec.search_flops(cost, settings)
    full_size_passes = flops / per_pass
    blocks, whole, parameters = counted_by_torch(spec, settings.geometry)
    figures = {
        "model": spec.name,
        "parameters": parameters,
        "nfe": cost.nfe,
        "tflops_per_pass": per_pass / 1e12,
        "pflops": _in_pflops(flops),
        "torch_pflops_blocks": _in_pflops(full_size_passes * blocks),
        "torch_pflops_with_embeddings": _in_pflops(full_size_passes * whole),
    }
    output.show(figures, arguments)


def _in_pflops(flops: float) -> float:
    """To four digits, as the paper gives them."""
    return float(f"{flops / 1e15:.4g}")


def counted_by_torch(spec: ModelSpec, geometry: Geometry) -> tuple[int, int, int]:
    """FLOPs of the blocks and of a whole pass of diffusers' transformer, and its parameters, on the meta device."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from gears_bench.random_backbone import is_published, published_config
    from gears_engine.weights.checkpoint import configs_folder, empty_module

    if is_published(spec):
        config = published_config(spec, "transformer")
    else:
        config = spec.layout.transformer_config(configs_folder(spec))
    stock_class = spec.family.stock_class()
    frames, rows, columns = spec.grid(geometry)
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        model = empty_module(spec, "transformer", config)
        latent = torch.empty(1, model.config.in_channels, frames, 2 * rows, 2 * columns)
        text_width = model.config.get("text_dim") or model.config.text_embed_dim
        inputs = {"encoder_hidden_states": torch.empty(1, spec.text_tokens, text_width)}
        if spec.control_layers:
            inputs["control_hidden_states"] = torch.empty(1, model.config.vace_in_channels, *latent.shape[2:])
        inputs["timestep"] = torch.empty(1)
        takes_next_timestep = "r_timestep" in inspect.signature(model.forward).parameters
        if takes_next_timestep:
            inputs["timestep"] = inputs["r_timestep"] = torch.empty(1, frames)
        if stock_class.takes_frames_first or takes_next_timestep:
            latent = latent.transpose(1, 2)
        model(latent, **inputs)

    block_flops = 0
    for module_name, flops_by_operation in counter.get_flop_counts().items():
        if _BLOCK.fullmatch(module_name):
            block_flops += sum(flops_by_operation.values())
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return block_flops, counter.get_total_flops(), parameters
