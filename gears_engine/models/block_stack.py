"""A transformer's blocks: where each one's weights live, and the arithmetic that it runs in.

A block is a named tuple of tensors and `Layer`s. Each family declares its own.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from gears_engine.models.arithmetic import Arithmetic, apply_layer
from gears_engine.weights.offload import Prefetcher
from gears_kernels.linear import Layer
from gears_kernels.ops import Ops

PATCH_SIZE = 2
"""A token stands for this many by this many pixels of a latent frame."""

Field = Tensor | Layer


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

        self._prefetcher = Prefetcher(self.device)
        self._on_host = {index for index, block in enumerate(blocks) if block.qkv.weight.device != self.device}

    def embed(self, latents: Tensor) -> Tensor:
        """From flat fp32 latents, [rows, size], to [rows, tokens, width]."""
        patches = latents.unflatten(1, (-1, self.values_per_patch))
        return apply_layer(self.patch_in, patches.to(self.dtype))

    def block(self, index: int) -> Any:
        """That block, on the device. An offloaded one takes up memory there until it is dropped."""
        block = self.blocks[index]
        if index in self._on_host:
            return block._make(self._fetch(block))
        return block

    def each_block(self) -> Iterator[Any]:
        for index in range(len(self.blocks)):
            yield self.block(index)

    def fields_of_each_block(self, *names: str) -> Iterator[list[Any]]:
        """Those fields of every block, on the device. The rest of an offloaded block is not copied."""
        for index, block in enumerate(self.blocks):
            fields = [getattr(block, name) for name in names]
            yield self._fetch(fields) if index in self._on_host else fields

    def set_arithmetic(self, arithmetic: Sequence[Arithmetic]) -> None:
        """Give each block its arithmetic. The memory that FP8 frees goes to offloaded blocks."""
        self.arithmetic = list(arithmetic)
        freed_bytes = 0
        for index, block_arithmetic in enumerate(arithmetic):
            if not block_arithmetic.linears_8bit:
                continue
            was_on_device = index not in self._on_host
            block = self.block(index)
            if was_on_device:
                freed_bytes += _bytes_of(block)

            block = self._prepared(block, block_arithmetic)
            if was_on_device or _bytes_of(block) <= freed_bytes:
                freed_bytes -= _bytes_of(block)
                self._on_host.discard(index)
                self.blocks[index] = block
            else:
                host_copies = [tensor.cpu() for tensor in _tensors_of(block)]
                self.blocks[index] = block._make(_with_tensors(block, host_copies))

    def _prepared(self, block: Any, arithmetic: Arithmetic) -> Any:
        layers = {name: arithmetic.prepare(getattr(block, name)) for name in self.fp8_layers}
        return block._replace(**layers)

    def _fetch(self, fields: Sequence[Field]) -> list[Field]:
        copies = self._prefetcher.fetch(_tensors_of(fields))
        return _with_tensors(fields, copies)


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
    return sum(tensor.nbytes for tensor in _tensors_of(block))
