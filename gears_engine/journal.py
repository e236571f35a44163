"""Keeps a search's finished rollouts and MLLM replies, so that after an interruption it need not repeat them.

A resumed search runs again from its start and is answered from the journal, so it counts the same cost.
"""

from __future__ import annotations

import asyncio
import hashlib
import io
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from gears_engine.result import Journal
from gears_engine.settings import Settings
from gears_engine.types import Case, Diagnosis
from gears_engine.work import Evaluation, Rollout

if TYPE_CHECKING:
    from gears_engine.runtime.executor import DeviceExecutor

T = TypeVar("T")

WORTH_FLOPS = 1e13
"""A cheaper rollout takes a GPU about as long to redo as a disk to keep. So does a single step of any size."""


class _Traced(NamedTuple):
    """A state, and the key of all the requests that led to it."""

    key: str
    state: Any


class JournaledExecutor:
    """Serves one search. `writer` has one thread, and `context` is whatever else its results depend on."""

    def __init__(
        self, executor: DeviceExecutor, journal: Journal, writer: ThreadPoolExecutor, pass_flops: int, context: object
    ) -> None:
        self.token_limit = executor.token_limit
        self._executor, self._journal, self._writer = executor, journal, writer
        self._pass_flops, self._context = pass_flops, context

    def count_tokens(self, prompt: str) -> int:
        return self._executor.count_tokens(prompt)

    async def rollout(self, rollout: Rollout) -> _Traced:
        parent, state = rollout.state or (None, None)
        key = self._key(replace(rollout, state=parent, priority=0))
        passes = sum(rollout.passes)
        if (kept := self._read(key, lambda entry: np.load(io.BytesIO(entry)))) is not None:
            return _Traced(key, await self._executor.restore(kept, passes))

        def keep(values: np.ndarray) -> None:
            self._writer.submit(lambda: self._journal.write(key, _array_bytes(values)))

        worth = len(rollout.steps) > 1 and passes * self._pass_flops >= WORTH_FLOPS
        return _Traced(key, await self._executor.rollout(replace(rollout, state=state), keep if worth else None))

    async def evaluate(self, state: _Traced, settings: Settings, prompt: str) -> Evaluation:
        return await self._executor.evaluate(state.state, settings, prompt)

    async def diagnose(self, case: Case) -> Diagnosis:
        # The seed names the candidate. Its pixels and scores would round differently on another kind of GPU.
        key = self._key((case.original_prompt, case.prompt, case.focus, case.seed))
        if kept := self._read(key, lambda entry: Diagnosis(**json.loads(entry))):
            return kept
        diagnosis = await self._executor.diagnose(case)
        if (diagnosis.prompt or "").strip():
            self._writer.submit(self._journal.write, key, json.dumps(asdict(diagnosis)).encode())
        return diagnosis

    async def flush(self) -> None:
        """Wait for the writes, so that none lands after the item's journal is removed."""
        await asyncio.wrap_future(self._writer.submit(lambda: None))

    def _key(self, request: object) -> str:
        return hashlib.sha256(repr((self._context, request)).encode()).hexdigest()[:32]

    def _read(self, key: str, parse: Callable[[bytes], T]) -> T | None:
        try:
            return parse(self._journal.entries[key])
        except (KeyError, ValueError, TypeError, EOFError):
            return None


def _array_bytes(values: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, values)
    return buffer.getvalue()
