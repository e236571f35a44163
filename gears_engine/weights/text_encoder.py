"""What is special in loading a T5 text encoder: its embedding has two names, and its layers can stay on the host."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from gears_engine.core.errors import CheckpointError
from gears_engine.weights.loading import Loader, dtype_of, loading_threads
from gears_engine.weights.offload import HostModule, Prefetcher, new_copy_stream
from gears_engine.weights.tensors import Stored, Weights
from gears_engine.weights.transfer import upload

_SHARED = "shared.weight"
_EMBED_TOKENS = "encoder.embed_tokens.weight"
_LAYER = re.compile(r"encoder\.block\.(\d+)\.")


def with_both_embedding_names(stored: Stored) -> Stored:
    """Files hold the token embedding under either name, or under both."""
    tensors = dict(stored.tensors.stored)
    scales = dict(stored.tensors.scales)
    for held, other in ((_SHARED, _EMBED_TOKENS), (_EMBED_TOKENS, _SHARED)):
        if held in tensors and other not in tensors:
            tensors[other] = tensors[held]
            if held in scales:
                scales[other] = scales[held]
    return stored._replace(tensors=Weights(tensors, scales))


def host_pieces(weights: Weights, dtype: torch.dtype, device_bytes: float) -> list[str]:
    """The submodules that stay in host memory, so that the rest fit in `device_bytes`. The embedding goes first."""
    layer_values: Counter[int] = Counter()
    for name, tensor in weights.stored.items():
        layer = _LAYER.match(name)
        if layer:
            layer_values[int(layer[1])] += tensor.numel()
    numbers = sorted(layer_values)
    names = ["shared", *(f"encoder.block.{number}" for number in numbers)]
    embedding_values = weights.stored[_SHARED].numel() if _SHARED in weights else 0
    values = [embedding_values, *(layer_values[number] for number in numbers)]
    return [name for place, name in enumerate(names) if dtype.itemsize * sum(values[place:]) > device_bytes]


def loader(weights: Weights, *, device: torch.device, dtype: torch.dtype, on_host: Sequence[str]) -> Loader:
    """It loads the embedding once. `on_host` is what `host_pieces` gave: those stay mapped from their files."""
    prefixes = tuple(f"{name}." for name in on_host)
    return Loader(weights.without(_EMBED_TOKENS), device=device, dtype=dtype, as_stored=prefixes)


def fill(module: Any, stored: Stored, loader: Loader, keep_fp32: Collection[str]) -> None:
    """Both names of the embedding get the same tensor, because transformers does not always tie them."""
    weights = stored.tensors
    is_stored_twice = weights.stored[_SHARED] is not weights.stored[_EMBED_TOKENS]
    if is_stored_twice and not torch.equal(weights[_SHARED], weights[_EMBED_TOKENS]):
        raise CheckpointError(f"{stored.source} has untied tensors: {_SHARED} differs from {_EMBED_TOKENS}")
    loader.fill(module, keep_fp32, copies={_EMBED_TOKENS: _SHARED})


class OffloadedEncoder:
    """Runs an encoder whose embedding is on the host, and whose layers may be. No bit of the result changes."""

    def __init__(
        self,
        module: Any,
        on_host: Collection[str],
        *,
        device: torch.device,
        dtype: torch.dtype,
        keep_fp32: Collection[str],
    ) -> None:
        self._module = module
        self._device = device
        self._dtype = dtype
        self._copy_stream = new_copy_stream(device)
        self._host_layers: dict[int, HostModule] = {}
        for number, layer in enumerate(module.encoder.block):
            if f"encoder.block.{number}" in on_host:
                dtypes = [dtype_of(name, dtype, keep_fp32) for name, _ in layer.named_parameters()]
                self._host_layers[number] = HostModule(layer, device, dtypes)

    def pin(self) -> None:
        """As many layers as the host can spare the memory for. The others are read from their files at each visit."""
        with loading_threads() as threads:
            list(threads.map(HostModule.pin, self._host_layers.values()))

    def __call__(self, prompts: Sequence[Sequence[int]]) -> list[Tensor]:
        """Each prompt's [tokens, width]. A layer is copied once, and the prompts go through it one by one."""
        states = [self._embed(tokens) for tokens in prompts]
        position_biases: list[Tensor | None] = [None] * len(prompts)
        # Its buffers last only for this visit, so that a decode can have their memory.
        buffer_bytes = max((layer.weights.nbytes for layer in self._host_layers.values()), default=0)
        prefetcher = Prefetcher(self._device, buffer_bytes, self._copy_stream)

        for number, layer in enumerate(self._module.encoder.block):
            host_layer = self._host_layers.get(number)
            with host_layer.on_device(prefetcher) if host_layer else nullcontext():
                for prompt, state in enumerate(states):
                    states[prompt], position_biases[prompt] = _through(layer, state, position_biases[prompt])
        return [self._module.encoder.final_layer_norm(state)[0] for state in states]

    def _embed(self, tokens: Sequence[int]) -> Tensor:
        rows = self._module.get_input_embeddings().weight[list(tokens)]
        return upload(rows[None], self._dtype, self._device)


def _through(layer: Any, state: Tensor, position_bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """In T5 the first layer makes a position bias and hands it on. In UMT5 each layer has its own."""
    output = layer(state) if position_bias is None else layer(state, position_bias=position_bias)
    if isinstance(output, Tensor):
        return output, None
    return output[0], output[1]
