"""How far the engine and 16-bit diffusers each are from diffusers in fp32."""

import asyncio
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.parametrize import register_parametrization

from gears_bench.baseline_executor import Baseline
from gears_bench.baselines import sharing_weights, sixteen_bit_vae
from gears_bench.output import Figures
from gears_bench.workload import Workload
from gears_engine import Engine
from gears_engine.models.stock import from_stock, to_stock
from gears_engine.search import Context
from gears_kernels.error_measures import psnr, relative_error
from gears_kernels.solver_step import keyed_noise


def _video_psnr(found: Tensor, wanted: Tensor) -> float:
    """Of frames that are nominally in -1 .. 1."""
    return psnr(found.clamp(-1, 1), wanted.clamp(-1, 1), value_range=2)


class _Upcast(torch.nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def _in_fp32(stock: Any) -> Any:
    """Each weight is upcast when it is used, since Wan-14B in fp32 would not fit beside the engine."""
    model = sharing_weights(stock)
    for module in list(model.modules()):
        for name, _ in list(module.named_parameters(recurse=False)):
            register_parametrization(module, name, _Upcast(), unsafe=True)
    return model


def against_fp32(workload: Workload, engine: Engine, steps: int = 3) -> dict[str, Figures]:
    """A guided ODE rollout of a few steps from one noise, then a decode of the fp32 rollout's result."""
    settings = replace(workload.settings, steps=steps)
    (item,) = workload.items(1)
    modules = workload.modules
    backbone = engine.executor.backbone
    worker = engine.executor.worker
    grid = workload.spec.grid(settings.geometry)

    def embed(prompt: str) -> Tensor:
        """Unpadded, as the engine encodes for Wan, so that the text encoder's own rounding is the same for all."""
        ids = torch.tensor([backbone.tokenize(prompt)], device=workload.device)
        hidden = modules.text_encoder(ids).last_hidden_state
        missing_rows = workload.spec.text_tokens - hidden.shape[1]
        return torch.nn.functional.pad(hidden, (0, 0, 0, missing_rows))

    ctx = Context(engine.executor, item, settings)
    start = ctx.noise("c0")
    state = asyncio.run(ctx.rollout(start, "ode")).state
    workload.synchronize()
    key = torch.tensor([start.noisings[0].key], device=workload.device)
    flat_noise = keyed_noise(key, torch.zeros_like(key), state.shape[1])[0]
    noise = to_stock(flat_noise, grid)
    from_the_same_noise = replace(start, state=(noise, 0.0), noisings=())

    def roll_out(runner: Baseline) -> Tensor:
        if workload.spec.family.stock_class().pads_text_with_zeros:
            runner.embed = embed  # type: ignore[assignment]
        on_runner = Context(runner, item, settings)
        end = asyncio.run(on_runner.rollout(from_the_same_noise, "ode"))
        return end.state[0]

    with torch.no_grad():
        stock = Baseline(workload, modules.transformer, sixteen_bit_vae(workload), tuned=False)
        exact = Baseline(workload, _in_fp32(modules.transformer), modules.vae, tuned=False)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            wanted = roll_out(exact)
            video = exact.decode_latent(wanted)
        theirs = {
            "rollout_error": relative_error(roll_out(stock), wanted),
            "decode_psnr": _video_psnr(stock.decode_latent(wanted), video),
        }

    flat = from_stock(wanted)
    workload.synchronize()
    decode_psnr = worker.call(lambda: _video_psnr(backbone.decode(flat, settings.geometry), video)).result()
    ours = {"rollout_error": relative_error(to_stock(state[0], grid), wanted), "decode_psnr": decode_psnr}
    return {"engine": ours, "16-bit diffusers": theirs}
