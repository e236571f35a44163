"""CUDA graph capture."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


class Recorder:
    """Captures graphs that share one memory pool.

    They must run one at a time, and each overwrites the others' outputs.
    """

    def __init__(self) -> None:
        # Not shared with other recorders. cuBLAS keeps a workspace for each stream, in the pool that first used it.
        self._stream = _another_stream()
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, function: Callable[[], T]) -> Callable[[], T]:
        """Return a replay of `function`.

        It must have been run or rehearsed, so that nothing is left to compile.
        """
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            # The default mode would let any other thread's CUDA call break the capture.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                output = function()
            except BaseException:
                with contextlib.suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()

        def replay() -> T:
            graph.replay()
            return output

        return replay


def _another_stream() -> torch.cuda.Stream:
    """Never the current one, on which results are copied to page-locked memory.

    Freeing such memory, on any thread, records an event on the stream of its copy. Inside a capture
    that event would be lost, and the next page-locked allocation would fail.
    """
    stream = torch.cuda.Stream()
    while stream == torch.cuda.current_stream():  # torch deals out a few streams in turn.
        stream = torch.cuda.Stream()
    return stream
