"""CUDA graphs where they can be had, and plain calls where they cannot."""

import logging
from collections.abc import Callable
from typing import TypeVar

import torch

from gears_kernels.recorder import Recorder

T = TypeVar("T")

log = logging.getLogger(__name__)


class Graphs:
    def __init__(self, enabled: bool) -> None:
        self._recorder = Recorder() if enabled else None

    @property
    def enabled(self) -> bool:
        return self._recorder is not None

    def prepare(self, function: Callable[[], T]) -> Callable[[], T]:
        """A fast way to call `function`, which has been rehearsed.

        What it returns is overwritten by the next call of any function from here.
        """
        if self._recorder:
            _make_room()
            try:
                return self._recorder.capture(function)
            except RuntimeError as error:
                log.warning("CUDA graph capture failed, so kernels are launched one by one: %s", error)
                self._recorder = None
        return function


def _make_room() -> None:
    """A graph has a pool of its own, and torch's cache cannot be released during the capture.

    Releasing it waits for the device, which could otherwise work meanwhile. So where there is ample room, it stays.
    """
    free_bytes, _ = torch.cuda.mem_get_info()
    if free_bytes < torch.cuda.memory_reserved():
        torch.cuda.empty_cache()
