"""Caches what was measured on a checkpoint, so that it costs time only on first use."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from typing import Any, TypeVar

from gears_engine.core.files import cache_folder, write_whole

T = TypeVar("T")


def measured_once(
    kind: str,
    identity: Any,
    measure: Callable[[], Any],
    parse: Callable[[Any], T],
    is_lasting: Callable[[T], bool] = lambda _: True,
) -> T:
    """`identity` is all that the result depends on. Both it and what `measure` returns are JSON values.

    A result that is not lasting is measured again next time.
    """
    key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]
    path = cache_folder() / kind / f"{key}.json"
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # Absent or damaged.
        return parse(json.loads(path.read_bytes()))
    measured = measure()
    result = parse(measured)
    if is_lasting(result):
        with contextlib.suppress(OSError):  # A read-only home only costs time.
            write_whole(path, json.dumps(measured).encode())
    return result
