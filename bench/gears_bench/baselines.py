"""The engine's rivals: diffusers as it comes (stock), and with all options that help (tuned)."""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gears_bench.attention_patch import attending_with
from gears_bench.baseline_executor import Baseline
from gears_bench.workload import Workload
from gears_engine.startup.hardware import default_dtype
from gears_kernels import attention

_RECOMPILE_LIMITS = {"recompile_limit": 4096, "accumulated_recompile_limit": 4096}
"""diffusers' decoders compile in many pieces, and Dynamo leaves those past its limits as they are."""
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
"""By the number of dimensions of a convolution's weight."""


@contextmanager
def baseline(name: str, workload: Workload, compile_decoder: bool = True) -> Iterator[Baseline]:
    """Compiling the decoder takes minutes, which pays in every timing but that of start-up."""
    if name == "stock":
        with _stock(workload) as executor:
            yield executor
    else:
        with _tuned(workload, fp8=name == "tuned-8", compile_decoder=compile_decoder) as executor:
            yield executor


@contextmanager
def _stock(workload: Workload) -> Iterator[Baseline]:
    vae = workload.modules.vae
    if workload.spec.family.stock_class().vae_in_16_bits:
        vae = _vae_in_transformer_dtype(workload)
    with torch.no_grad():
        yield Baseline(
            workload, workload.modules.transformer, vae, tuned=False, tiny_decoder=_TinyDecoder(workload, tuned=False)
        )


@contextmanager
def _tuned(workload: Workload, fp8: bool, compile_decoder: bool) -> Iterator[Baseline]:
    # diffusers cannot find every build of FlashAttention-3, so it is handed the best library
    # directly.
    library = attention.kernel(workload.library).fused
    dtype = default_dtype(workload.device)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # Some builds have no fp16. The compiler puts the casts into the neighbouring kernels.
        scale = q.shape[-1] ** -0.5
        output = library(q.to(dtype), k.to(dtype), v.to(dtype), scale)
        return output.to(q.dtype)

    with tuned_torch(), attending_with(workload.modules.transformer, attend):
        transformer = _tuned_transformer(workload.modules.transformer, fp8=fp8)
        vae = compiled_vae(workload) if compile_decoder else sixteen_bit_vae(workload)
        tiny_decoder = _TinyDecoder(workload, tuned=True)
        yield Baseline(workload, transformer, vae, tuned=True, attention=workload.library, tiny_decoder=tiny_decoder)


class _TinyDecoder:
    """The plain network in 16 bits, built on first use. A tuned stack compiles it, channels-last."""

    def __init__(self, workload: Workload, tuned: bool) -> None:
        self._workload = workload
        self._tuned = tuned
        self._dtype = default_dtype(workload.device)

    @functools.cached_property
    def _network(self) -> torch.nn.Module:
        network = copy.deepcopy(self._workload.tiny_network).to(self._dtype)
        if self._tuned:
            _make_channels_last(network)
            network.compile(dynamic=False)
        return network

    def __call__(self, latent: Tensor) -> Tensor:
        """In the layout and the range of diffusers' decoders."""
        frames = self._network(latent.transpose(1, 2).to(self._dtype))
        return 2 * frames.transpose(1, 2) - 1


@contextmanager
def tuned_torch() -> Iterator[None]:
    """torchao turns TF32 on for good. If it is on from the start, the decoder compiles only once."""
    precision_before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        with torch.no_grad(), torch._dynamo.config.patch(_RECOMPILE_LIMITS):
            yield
    finally:
        torch.set_float32_matmul_precision(precision_before)


def compiled_vae(workload: Workload) -> Any:
    vae = sixteen_bit_vae(workload)
    vae.decoder.compile(dynamic=False)
    return vae


def sixteen_bit_vae(workload: Workload) -> Any:
    """A channels-last copy in the transformer's number type."""
    vae = _vae_in_transformer_dtype(workload)
    _make_channels_last(vae)
    return vae


def _make_channels_last(module: torch.nn.Module) -> None:
    for parameter in module.parameters():
        if parameter.ndim in _CHANNELS_LAST:
            memory_format = _CHANNELS_LAST[parameter.ndim]
            parameter.data = parameter.data.contiguous(memory_format=memory_format)


def sharing_weights(module: Any) -> Any:
    """A copy whose layers can be replaced freely. Wan-14B's weights would not fit twice."""
    # `deepcopy` takes whatever its memo holds as copied already.
    memo = {}
    for weight in module.parameters():
        memo[id(weight)] = torch.nn.Parameter(weight.data, requires_grad=False)
    return copy.deepcopy(module, memo)


def _vae_in_transformer_dtype(workload: Workload) -> Any:
    dtype = workload.modules.transformer.proj_out.weight.dtype
    vae = copy.deepcopy(workload.modules.vae)
    return torch.nn.Module.to(vae, dtype)  # diffusers' own `to` warns about every cast.


def _tuned_transformer(stock: Any, fp8: bool) -> Any:
    transformer = sharing_weights(stock)
    if hasattr(transformer, "fuse_qkv_projections"):  # AnyFlow's cannot.
        transformer.fuse_qkv_projections()
    block_lists = [child for name, child in transformer.named_children() if name.endswith("blocks")]
    for blocks in block_lists:
        if fp8:
            _quantize_to_fp8(blocks)
        for block in blocks:
            block.compile(fullgraph=True, dynamic=False)
    return transformer


def _quantize_to_fp8(blocks: torch.nn.Module) -> None:
    # torchao is optional, and only this baseline needs it.
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    quantize_(blocks, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow()))
