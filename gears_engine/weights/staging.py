"""Copies ordinary host memory, such as a mapped file, to a GPU at close to the speed of the bus.

The driver stages such a copy on one thread, which is several times slower than the bus. Here several threads fill a
small ring of pinned buffers, each of which is sent while others are being filled.
"""

import functools
import queue
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

THREADS = 8
_BUFFERS = 2 * THREADS
_BUFFER_BYTES = 16 * 2**20
_WORTH_STAGING_BYTES = 2**20

Pair = tuple[Tensor, Tensor]
"""A destination on the device, and its source on the host."""


@dataclass
class _Buffer:
    pinned: Tensor | None = None
    """Allocated on first use, so that a small model pins little."""
    sent: torch.cuda.Event | None = None
    """Marks the end of the last copy out of it."""


def _new_ring() -> queue.SimpleQueue[_Buffer]:
    ring: queue.SimpleQueue[_Buffer] = queue.SimpleQueue()
    for _ in range(_BUFFERS):
        ring.put(_Buffer())
    return ring


# Neither takes memory or starts a thread before its first use.
_ring = _new_ring()
_threads = ThreadPoolExecutor(THREADS, thread_name_prefix="gears-staging")


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, queued on the current stream by this thread alone. Several threads may call it at once."""
    if device.type != "cuda" or not _can_stage(tensor):
        return tensor.to(device)
    copy = torch.empty_like(tensor, device=device)
    stream = torch.cuda.current_stream(device)
    for chunk in _chunks(copy, tensor):
        _send(chunk, stream)
    return copy


def copy_all(pairs: Iterable[Pair]) -> None:
    """Fill each destination on the current stream, with all threads. It returns once the last copy is queued.

    A source of another type is converted on the device.
    """
    chunks: list[Pair] = []
    conversions: list[Pair] = []
    for destination, source in pairs:
        if not destination.is_cuda or not _can_stage(source) or not destination.is_contiguous():
            # The driver has read ordinary memory by the time that it returns, so this need not wait.
            destination.copy_(source, non_blocking=destination.is_cuda)
        elif destination.dtype == source.dtype:
            chunks += _chunks(destination, source)
        else:
            as_stored = torch.empty_like(source, device=destination.device)
            chunks += _chunks(as_stored, source)
            conversions.append((destination, as_stored))
    if chunks:
        first_destination, _ = chunks[0]
        stream = torch.cuda.current_stream(first_destination.device)
        list(_threads.map(functools.partial(_send, stream=stream), chunks))
    for destination, as_stored in conversions:
        destination.copy_(as_stored)


def _can_stage(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes >= _WORTH_STAGING_BYTES


def _chunks(destination: Tensor, source: Tensor) -> list[Pair]:
    destination_chunks = destination.view(-1).view(torch.uint8).split(_BUFFER_BYTES)
    source_chunks = source.view(-1).view(torch.uint8).split(_BUFFER_BYTES)
    return list(zip(destination_chunks, source_chunks, strict=True))


def _send(chunk: Pair, stream: torch.cuda.Stream) -> None:
    destination, source = chunk
    buffer = _ring.get()
    try:
        # The current stream and the inference mode belong to a thread, and this may be one of the pool's.
        with torch.cuda.stream(stream), torch.inference_mode():
            if buffer.pinned is None:
                buffer.pinned = torch.empty(_BUFFER_BYTES, dtype=torch.uint8, pin_memory=True)
            if buffer.sent is not None:
                buffer.sent.synchronize()
            staged = buffer.pinned[: len(source)]
            np.copyto(staged.numpy(), source.numpy())  # torch would start a team of threads of its own for this.
            destination.copy_(staged, non_blocking=True)
            buffer.sent = stream.record_event()
    finally:
        _ring.put(buffer)
