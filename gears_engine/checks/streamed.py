"""Runs a library's own module at any precision, on weights that reach the device one layer at a time.

The engine's loaded weights are not used: a fault in loading them must not reach the reference too.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gears_engine.weights import staging
from gears_engine.weights.loading import move_buffers
from gears_engine.weights.lora import Lora


class StoredWeights:
    """A checkpoint's tensors in fp32 on the device. The first `spare_bytes` of them stay there for the next use."""

    def __init__(
        self, tensors: Mapping[str, Tensor], device: torch.device, spare_bytes: float, loras: Sequence[Lora] = ()
    ) -> None:
        self.device = device
        self._tensors = tensors
        self._loras = loras
        self._spare_bytes = spare_bytes
        self._kept: dict[str, Tensor] = {}

    def read(self, name: str) -> Tensor:
        if name in self._kept:
            return self._kept[name]
        stored = self._tensors[name]
        weight = torch.empty(stored.shape, dtype=torch.float32, device=self.device)
        staging.copy_all([(weight, stored)])  # On all threads, since a large model is read several times over.
        weight = self._with_loras(name, weight)
        if weight.nbytes <= self._spare_bytes:
            self._spare_bytes -= weight.nbytes
            self._kept[name] = weight
        return weight

    def _with_loras(self, name: str, weight: Tensor) -> Tensor:
        """This repeats the loader's merge on purpose, since that is one of the things being checked."""
        for lora in self._loras:
            for change in lora.changes.get(name, ()):
                difference = change.up.to(weight)
                if change.down is not None:
                    down = change.down.to(weight)
                    difference = torch.einsum("or,ri->oi", difference.flatten(1), down.flatten(1))
                weight = weight + change.gain * difference.reshape(weight.shape)
        return weight


class StreamedModule:
    """`module` was built without weights. Each of its layers gets its own for the length of a call."""

    def __init__(self, module: torch.nn.Module, weights: StoredWeights) -> None:
        self._module = module.eval().requires_grad_(False)
        self._weights = weights
        self._blanks: dict[torch.dtype, Tensor] = {}
        self._layers = [(path, layer) for path, layer in module.named_modules() if _own_parameters(layer)]
        # The hooks must not hold `self`. In that cycle, gigabytes of kept weights would wait for the collector.
        for path, layer in self._layers:
            layer.register_forward_pre_hook(functools.partial(_fill, weights, path))
            layer.register_forward_hook(functools.partial(_empty, self._blanks), always_call=True)
        move_buffers(module, weights.device)

    def at(self, dtype: torch.dtype, keep_fp32: Collection[str]) -> Any:
        """The module, now in `dtype` except for weights with one of `keep_fp32` among the parts of their name."""
        # A library reads a weight's type and device before it calls the layer. Reading its values would give NaN.
        for kind in (dtype, torch.float32):
            self._blanks[kind] = torch.full((), torch.nan, dtype=kind, device=self._weights.device)
        for path, layer in self._layers:
            for name, parameter in _own_parameters(layer):
                stays_fp32 = any(part in keep_fp32 for part in _full_name(path, name).split("."))
                parameter_dtype = torch.float32 if stays_fp32 else dtype
                blank = self._blanks[parameter_dtype].expand(parameter.shape)
                setattr(layer, name, torch.nn.Parameter(blank, requires_grad=False))
        return self._module


def _fill(weights: StoredWeights, path: str, layer: torch.nn.Module, _inputs: Any) -> None:
    for name, parameter in _own_parameters(layer):
        parameter.data = weights.read(_full_name(path, name)).to(parameter.dtype)


def _empty(blanks: Mapping[torch.dtype, Tensor], layer: torch.nn.Module, _inputs: Any, _output: Any) -> None:
    for _, parameter in _own_parameters(layer):
        parameter.data = blanks[parameter.dtype].expand(parameter.shape)


def _full_name(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _own_parameters(layer: torch.nn.Module) -> list[tuple[str, torch.nn.Parameter]]:
    return list(layer.named_parameters(recurse=False))
