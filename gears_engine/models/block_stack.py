"""A transformer's blocks: where each one's weights live, and the arithmetic that it runs in.

A block is a named tuple of tensors and `Layer`s. Each family declares its own.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gears_engine.models.arithmetic import Arithmetic, apply_layer
from gears_engine.weights.offload import HostWeights, Prefetcher, packed_bytes
from gears_kernels.linear import Layer
from gears_kernels.ops import Ops

PATCH_SIZE = 2
"""A token stands for this many by this many pixels of a latent frame."""

Field = Tensor | Layer


@dataclass
class SharedPlaces:
    """The device memory that offloaded blocks use, which all experts of a model have in common."""

    buffers: dict[int, Tensor]
    """By the index of a block that is swapped."""
    holder: object = None
    """The key of the stack whose blocks are in `buffers`."""
    prefetcher: Prefetcher | None = None
    """For the blocks that are streamed."""


class BlockStack:
    """The blocks, and the layers that turn latent patches into tokens and back."""

    fp8_layers: tuple[str, ...]
    """The fields of a block that may run in FP8."""

    def __init__(self, blocks: list[Any], patch_conv: Any, patch_out: Layer, ops: Ops) -> None:
        """`patch_conv` is the checkpoint's convolution that makes tokens. It is on the device."""
        self.ops = ops
        self.blocks = blocks
        self.arithmetic = [Arithmetic(ops)] * len(blocks)

        # Latents are kept in the order that Wan's output layer writes: position in the patch, then
        # channel. On those, the convolution is a linear layer.
        patch_weight = patch_conv.weight.data.movedim(1, -1).flatten(1).contiguous()
        self.patch_in = Layer(patch_weight, patch_conv.bias.data)
        self.patch_out = patch_out
        self.values_per_patch = len(patch_out.weight)
        self.width = len(patch_weight)
        self.device = patch_weight.device
        self.dtype = patch_weight.dtype

        self._on_host = {
            index: HostWeights(_tensors_of(block), self.device)
            for index, block in enumerate(blocks)
            if block.qkv.weight.device != self.device
        }
        self._shared = SharedPlaces(buffers={})
        self._swapped: dict[int, Any] = {}
        """Blocks as they lie in the shared buffers."""
        self._key = object()
        """Stands for this stack in `_shared`, which must not keep it alive."""

    def embed(self, latents: Tensor) -> Tensor:
        """From flat fp32 latents, [rows, size], to [rows, tokens, width]."""
        patches = latents.unflatten(1, (-1, self.values_per_patch))
        return apply_layer(self.patch_in, patches.to(self.dtype))

    def block(self, index: int) -> Any:
        """That block, on the device. A pass starts with block 0, and uses each block before it asks for the next."""
        prefetcher = self._shared.prefetcher
        if prefetcher and index == 0:
            prefetcher.restart()
        if index not in self._on_host:
            return self.blocks[index]
        if index in self._swapped:
            if not self.is_resident:
                raise RuntimeError("this expert is swapped out, so `swap_in` must come before its pass")
            return self._swapped[index]
        weights = self._on_host[index]
        return self._holding(index, prefetcher.load(weights) if prefetcher else weights.fetch())

    def each_block(self) -> Iterator[Any]:
        for index in range(len(self.blocks)):
            yield self.block(index)

    def fields_of_each_block(self, *names: str) -> Iterator[list[Any]]:
        """Those fields of every block, on the device. The rest of an offloaded block is not copied or swapped in."""
        for index, block in enumerate(self.blocks):
            is_swapped_in = index in self._swapped and self.is_resident
            fields = [getattr(self._swapped[index] if is_swapped_in else block, name) for name in names]
            if index in self._on_host and not is_swapped_in:
                position_of = {id(tensor): position for position, tensor in enumerate(_tensors_of(block))}
                positions = [position_of[id(tensor)] for tensor in _tensors_of(fields)]
                fields = _with_tensors(fields, self._on_host[index].fetch(positions))
            yield fields

    def set_arithmetic(self, arithmetic: Sequence[Arithmetic]) -> None:
        """Give each block its arithmetic, before blocks are placed. What 8 bits free goes to offloaded blocks."""
        self.arithmetic = list(arithmetic)
        in_8_bits = [index for index, each in enumerate(arithmetic) if each.linears_8bit]
        freed_bytes = 0
        for index in sorted(in_8_bits, key=lambda index: index in self._on_host):
            block = self.block(index)
            if index not in self._on_host:
                freed_bytes += _bytes_of(block)
            block = self._prepared(block, arithmetic[index])

            self.blocks[index] = block
            was_on_host = self._on_host.pop(index, None) is not None
            if was_on_host and _bytes_of(block) > freed_bytes:
                self.move_to_host([index])
            else:
                freed_bytes -= _bytes_of(block)

    # Placing blocks. `block_placement` does this for all experts together.

    def block_sizes(self) -> list[int]:
        return [_bytes_of(block) for block in self.blocks]

    def move_to_host(self, indices: Iterable[int]) -> None:
        """Into pinned memory, as far as the host can spare it."""
        for index in sorted(indices):
            weights = self._on_host.get(index) or HostWeights(_tensors_of(self.blocks[index]), self.device)
            weights.settle()
            self._on_host[index] = weights
            self.blocks[index] = self._holding(index, weights.tensors)

    def move_to_device(self, indices: Iterable[int]) -> None:
        for index in self._on_host.keys() & indices:
            self.blocks[index] = self._holding(index, self._on_host[index].fetch())
            if self.device.type == "cuda":
                torch.cuda.current_stream(self.device).synchronize()  # Before the copy's source is freed.
            del self._on_host[index]

    def use_places(self, shared: SharedPlaces) -> None:
        self._shared = shared
        self._swapped = {
            index: self._holding(index, self._on_host[index].views_of(buffer))
            for index, buffer in shared.buffers.items()
        }

    @property
    def is_streamed(self) -> bool:
        """Whether every pass copies some of the blocks."""
        return len(self._on_host) > len(self._swapped)

    @property
    def allows_graphs(self) -> bool:
        """A CUDA graph can hold the copies of a pass only if the host has no part in them."""
        return all(weights.is_pinned for index, weights in self._on_host.items() if index not in self._swapped)

    @property
    def is_resident(self) -> bool:
        """Whether a pass can run now. If not, another expert has the places of some of the blocks."""
        return not self._swapped or self._shared.holder is self._key

    def swap_in(self) -> None:
        """Take the shared places over, behind the work that is queued on the current stream."""
        if self.is_resident:
            return
        self._shared.holder = None  # If a copy fails, the places hold neither expert.
        for index, buffer in self._shared.buffers.items():
            self._on_host[index].copy_into(buffer)
        self._shared.holder = self._key

    def _holding(self, index: int, tensors: Sequence[Tensor]) -> Any:
        """A block of the form of that one, with other tensors."""
        block = self.blocks[index]
        return block._make(_with_tensors(block, tensors))

    def _prepared(self, block: Any, arithmetic: Arithmetic) -> Any:
        layers = {name: arithmetic.prepare(getattr(block, name)) for name in self.fp8_layers}
        return block._replace(**layers)


def _tensors_of(fields: Sequence[Field]) -> list[Tensor]:
    tensors: list[Tensor] = []
    for field in fields:
        if isinstance(field, Layer):
            tensors.extend(part for part in field if part is not None)
        else:
            tensors.append(field)
    return tensors


def _with_tensors(fields: Sequence[Field], tensors: Sequence[Tensor]) -> list[Field]:
    """Fields of the same form that hold `tensors`, which come in the order of `_tensors_of`."""
    remaining = iter(tensors)
    rebuilt: list[Field] = []
    for field in fields:
        if isinstance(field, Layer):
            parts = [None if part is None else next(remaining) for part in field]
            rebuilt.append(Layer._make(parts))
        else:
            rebuilt.append(next(remaining))
    return rebuilt


def _bytes_of(block: Sequence[Field]) -> int:
    return packed_bytes(_tensors_of(block))
