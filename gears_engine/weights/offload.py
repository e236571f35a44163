"""Offloading: weights live in host memory, and are copied to the GPU only while they are in use.

On a CPU the same copies are made, without streams, if a plan asks for them.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from gears_engine.weights import pinning, staging
from gears_kernels.rehearsal import is_rehearsal

_ALIGNMENT = 256
"""Libraries choose their kernels by a pointer's alignment, so less than the allocator's could change the rounding."""


def packed_bytes(tensors: Sequence[Tensor]) -> int:
    """What they take side by side in one buffer."""
    return sum(_aligned(tensor.nbytes) for tensor in tensors)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class HostWeights:
    """Tensors that visit the device together. Once pinned, they lie side by side and cross the bus as one copy."""

    def __init__(
        self, tensors: Sequence[Tensor], device: torch.device, dtypes: Sequence[torch.dtype] | None = None
    ) -> None:
        """`dtypes` are the types that they run in, if those are not the ones that they are stored in."""
        self.tensors = list(tensors)
        self._device = device
        dtypes = dtypes or [tensor.dtype for tensor in tensors]
        self._forms = [
            torch.empty_like(tensor, dtype=dtype, device="meta") for tensor, dtype in zip(tensors, dtypes, strict=True)
        ]
        """The shape, strides and type of each on the device."""
        self.nbytes = packed_bytes(self._forms)
        self._pinned: Tensor | None = None

    @property
    def is_pinned(self) -> bool:
        return self._pinned is not None

    def settle(self) -> None:
        """Move to pinned memory if the host can spare it, and otherwise to ordinary host memory or a mapped file."""
        if self.is_pinned:
            return
        buffer = pinning.pinned_bytes(self.nbytes, self._device)
        if buffer is None:
            self.tensors = [tensor.cpu() for tensor in self.tensors]
            return
        views = self.views_of(buffer)
        for view, tensor in zip(views, self.tensors, strict=True):
            view.copy_(tensor)
        self.tensors = views
        self._pinned = buffer

    def views_of(self, buffer: Tensor) -> list[Tensor]:
        """Where the tensors lie in a flat buffer of bytes."""
        views = []
        start = 0
        for form in self._forms:
            values = buffer[start : start + form.nbytes].view(form.dtype)
            views.append(values.as_strided(form.shape, form.stride()))
            start += _aligned(form.nbytes)
        return views

    def copy_into(self, buffer: Tensor) -> None:
        """On the current stream. The host waits only if the tensors are not pinned, and then only to stage them."""
        if self._pinned is None:
            staging.copy_all(zip(self.views_of(buffer), self.tensors, strict=True))
        else:
            buffer[: self.nbytes].copy_(self._pinned, non_blocking=True)

    def fetch(self, positions: Sequence[int] | None = None) -> list[Tensor]:
        """New copies of all, or of those at `positions`, made on the current stream."""
        positions = range(len(self.tensors)) if positions is None else positions
        copies = [torch.empty_like(self._forms[position], device=self._device) for position in positions]
        pairs = zip(copies, (self.tensors[position] for position in positions), strict=True)
        if self.is_pinned:
            for copy, tensor in pairs:
                copy.copy_(tensor, non_blocking=True)
        else:
            staging.copy_all(pairs)
        return copies


def new_copy_stream(device: torch.device) -> torch.cuda.Stream | None:
    """None on a CPU. torch deals streams out of a pool for each priority, so this is none of those that compute."""
    return torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None


class Prefetcher:
    """Two buffers on the device that weights pass through in turn, so that one fills while the other is read.

    Copies run on a stream of their own. The host queues work ahead of the device, so a copy that is asked for just
    before its use begins while the weights before it are at work. Addresses are fixed and only events give the order,
    so a CUDA graph can hold the copies of pinned weights.
    """

    def __init__(self, device: torch.device, buffer_bytes: int, copy_stream: torch.cuda.Stream | None) -> None:
        self._device = device
        self._buffers = [torch.empty(buffer_bytes, dtype=torch.uint8, device=device) for _ in range(2)]
        self._loads = 0
        self._copy_stream = copy_stream
        self._next_buffer_is_free: torch.cuda.Event | None = None
        self.restart()

    def restart(self) -> None:
        """Call it at the start of each pass. A graph's capture can wait only for events of its own."""
        self._loads = 0
        if self._copy_stream is not None:
            self._next_buffer_is_free = torch.cuda.current_stream(self._device).record_event()

    def load(self, weights: HostWeights) -> list[Tensor]:
        """The weights on the device. All work on them must be queued before the next call."""
        buffer = self._buffers[self._loads % 2]
        self._loads += 1
        if self._copy_stream is None:
            weights.copy_into(buffer)
        elif not is_rehearsal():  # A rehearsal uses no value, so none need cross the bus.
            self._copy_beside_the_work(weights, buffer, self._copy_stream)
        return weights.views_of(buffer)

    def _copy_beside_the_work(self, weights: HostWeights, buffer: Tensor, copy_stream: torch.cuda.Stream) -> None:
        compute_stream = torch.cuda.current_stream(self._device)
        assert self._next_buffer_is_free is not None
        copy_stream.wait_event(self._next_buffer_is_free)
        # The work queued so far includes all that reads the other buffer.
        self._next_buffer_is_free = compute_stream.record_event()
        with torch.cuda.stream(copy_stream):
            weights.copy_into(buffer)
        compute_stream.wait_event(copy_stream.record_event())


class HostModule:
    """A module whose parameters live in host memory. Its buffers are expected on the device."""

    def __init__(
        self, module: torch.nn.Module, device: torch.device, dtypes: Sequence[torch.dtype] | None = None
    ) -> None:
        self._parameters = list(module.parameters())
        self.weights = HostWeights([parameter.data for parameter in self._parameters], device, dtypes)
        self._is_visiting = False

    def pin(self) -> "HostModule":
        """As far as the host can spare the memory."""
        self.weights.settle()
        self._point_at(self.weights.tensors)
        return self

    @contextmanager
    def on_device(self, prefetcher: Prefetcher | None = None) -> Iterator[None]:
        """Swap the parameters for copies on the device, until the outermost `with` block ends."""
        if self._is_visiting:
            yield
            return
        try:
            self._is_visiting = True
            self._point_at(prefetcher.load(self.weights) if prefetcher else self.weights.fetch())
            yield
        finally:
            self._is_visiting = False
            self._point_at(self.weights.tensors)

    def _point_at(self, tensors: Sequence[Tensor]) -> None:
        for parameter, tensor in zip(self._parameters, tensors, strict=True):
            parameter.data = tensor
