"""What a command logs: its messages and, at debug level, how long each stage of starting and ending takes."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

_ORIGIN = time.perf_counter()
"""About when the package was first imported, which for a command is its start."""


def terminal_level() -> int:
    return logging.DEBUG if os.environ.get("GEARS_DEBUG") else logging.INFO


def is_for_the_terminal(record: logging.LogRecord) -> bool:
    """The progress bar and the summary already say what each search logs."""
    return record.name != "gears_engine.searches" or terminal_level() == logging.DEBUG


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Stages on different threads overlap."""
    started = time.perf_counter() - _ORIGIN
    try:
        yield
    finally:
        ended = time.perf_counter() - _ORIGIN
        log.debug("%6.2f s, from %6.2f to %6.2f: %s", ended - started, started, ended, name)
