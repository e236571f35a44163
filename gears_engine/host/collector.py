"""Keeps Python's garbage collector away from the libraries' objects. Walking through them costs a start-up a second."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_may_freeze = ContextVar("may_freeze", default=False)


@contextmanager
def freezing_imports(is_allowed: bool) -> Iterator[None]:
    """Put `importing` into effect. Garbage that it freezes stays for good, so this is for a process's first load."""
    before = _may_freeze.set(is_allowed)
    try:
        yield
    finally:
        _may_freeze.reset(before)


@contextmanager
def importing() -> Iterator[None]:
    """Nothing is collected during the block, and no later collection looks at what exists at its end."""
    if not _may_freeze.get():
        yield
        return
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()
