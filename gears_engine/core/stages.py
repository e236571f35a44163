"""Logs how long each stage of starting and ending takes, at debug level. Stages on different threads overlap."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

_ORIGIN = time.perf_counter()
"""About when the package was first imported, which for a command is its start."""


@contextmanager
def stage(name: str) -> Iterator[None]:
    started = time.perf_counter() - _ORIGIN
    try:
        yield
    finally:
        ended = time.perf_counter() - _ORIGIN
        log.debug("%6.2f s, from %6.2f to %6.2f: %s", ended - started, started, ended, name)
