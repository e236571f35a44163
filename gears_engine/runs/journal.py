"""Keeps a search's finished rollouts and MLLM replies, so that an interruption does not lose them.

A resumed search runs again from its start and is answered from the journal, so it counts the same
cost. A key names, one by one, all that its entry depends on. So a new field elsewhere, a rename or
a moved folder changes no key.
"""

from __future__ import annotations

import asyncio
import hashlib
import io
import json
import zlib
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gears_engine.core.declarations import DECLARED
from gears_engine.core.items import Item
from gears_engine.core.journal import Journal
from gears_engine.core.pictures import Picture
from gears_engine.core.plugins import label_of
from gears_engine.core.scoring import Answer
from gears_engine.core.settings import Settings
from gears_engine.core.types import Case, Diagnosis, Frames
from gears_engine.core.work import (
    BatchKey,
    Decoded,
    Evaluation,
    Executor,
    ResumableExecutor,
    Rollout,
)
from gears_engine.models.spec import ModelSpec
from gears_engine.sampling.growth import Growth
from gears_engine.sampling.solvers import Step

KEY_VERSION = 2
"""Raise it when a key or an entry changes its meaning. The work of older entries is then redone."""

WORTH_FLOPS = 1e13
"""A cheaper rollout, or a single step, takes a GPU about as long to redo as a disk to keep."""

_CHECKSUM_BYTES = 4


class _Traced(NamedTuple):
    """A state, and the key of all the requests that led to it."""

    key: str | None
    state: Any


_NO_PARENT = _Traced(key=None, state=None)


class JournaledExecutor(Executor):
    """Serves one search. `writer` has one thread, and `environment` is the engine's."""

    def __init__(
        self,
        executor: ResumableExecutor,
        journal: Journal,
        writer: ThreadPoolExecutor,
        *,
        spec: ModelSpec,
        environment: Mapping[str, Any],
        item: Item,
        settings: Settings,
    ) -> None:
        self.token_limit = executor.token_limit
        self._executor = executor
        self._journal = journal
        self._writer = writer
        self._pass_flops = spec.pass_flops
        self._generator = _generator(spec, environment)
        self._mllm = _mllm(environment)
        self._search = _search(item, settings)

    def count_tokens(self, prompt: str) -> int:
        return self._executor.count_tokens(prompt)

    async def rollout(self, rollout: Rollout) -> _Traced:
        parent: _Traced = rollout.state or _NO_PARENT
        request = _rollout_request(rollout)
        key = _key("rollout", generator=self._generator, parent=parent.key, request=request)

        kept = self._read(key)
        if kept is not None:
            values = np.load(io.BytesIO(kept))
            state = await self._executor.restore(values, rollout)
            return _Traced(key, state)

        def keep(values: np.ndarray) -> None:
            # This runs on the device's thread, so even making the bytes is left to the writer.
            self._writer.submit(self._write_array, key, values)

        flops = rollout.nfe * self._pass_flops(rollout.batch_key.geometry)
        is_worth_keeping = len(rollout.steps) > 1 and flops >= WORTH_FLOPS
        untraced = replace(rollout, state=parent.state)
        state = await self._executor.rollout(untraced, keep if is_worth_keeping else None)
        return _Traced(key, state)

    async def decode(self, state: _Traced, batch_key: BatchKey, preview: bool = False) -> Decoded:
        return await self._executor.decode(state.state, batch_key, preview)

    async def latent_of(self, state: _Traced, batch_key: BatchKey) -> np.ndarray:
        return await self._executor.latent_of(state.state, batch_key)

    async def score(self, frames: Frames, prompt: str) -> Answer:
        return await self._executor.score(frames, prompt)

    async def evaluate(
        self,
        state: _Traced,
        batch_key: BatchKey,
        prompt: str,
        preview: bool = False,
    ) -> Evaluation:
        return await self._executor.evaluate(state.state, batch_key, prompt, preview)

    async def diagnose(self, case: Case) -> Diagnosis:
        # The seed names the candidate.
        # Its pixels and scores would round differently on another GPU.
        key = _key(
            "diagnosis",
            generator=self._generator,
            mllm=self._mllm,
            search=self._search,
            original_prompt=case.original_prompt,
            prompt=case.prompt,
            focus=case.focus,
            seed=case.seed,
        )
        return await self._reply(key, lambda: self._executor.diagnose(case))

    async def expand(self, prompt: str, seed: int, image: Picture | None = None) -> Diagnosis:
        seen = _in_use(image=image and image.digest)
        key = _key("expansion", mllm=self._mllm, prompt=prompt, seed=seed, **seen)
        return await self._reply(key, lambda: self._executor.expand(prompt, seed, image))

    async def flush(self) -> None:
        """Wait for the writes, so that none lands after the item's journal is removed."""
        after_all_writes = self._writer.submit(lambda: None)
        await asyncio.wrap_future(after_all_writes)

    async def _reply(self, key: str, ask: Callable[[], Awaitable[Diagnosis]]) -> Diagnosis:
        """A reply without a prompt is not kept, so the next attempt asks again."""
        kept = self._read(key)
        if kept is not None:
            prompt, input_tokens, output_tokens = json.loads(kept)
            return Diagnosis(prompt, input_tokens=input_tokens, output_tokens=output_tokens)
        reply = await ask()
        if reply.prompt and reply.prompt.strip():
            entry = json.dumps([reply.prompt, reply.input_tokens, reply.output_tokens])
            self._writer.submit(self._write, key, entry.encode())
        return reply

    def _write_array(self, key: str, values: np.ndarray) -> None:
        buffer = io.BytesIO()
        np.save(buffer, values)
        self._write(key, buffer.getvalue())

    def _write(self, key: str, content: bytes) -> None:
        self._journal.write(key, content + _checksum(key, content))

    def _read(self, key: str) -> bytes | None:
        """None unless the entry is there exactly as it was written."""
        entry = self._journal.entries.get(key, b"")
        content = entry[:-_CHECKSUM_BYTES]
        checksum = entry[-_CHECKSUM_BYTES:]
        return content if checksum == _checksum(key, content) else None


def _key(kind: str, **parts: Any) -> str:
    text = json.dumps([KEY_VERSION, kind, parts], sort_keys=True, default=float)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _generator(spec: ModelSpec, environment: Mapping[str, Any]) -> dict[str, Any]:
    """The weights, by their content, and the arithmetic that they run in."""
    # Models that were built by hand, and not read from files, have only their name.
    fingerprints = environment.get("fingerprints", {"model": spec.name})
    loras = environment.get("loras", [])
    return {
        "model": fingerprints["model"],
        "transformer": fingerprints.get("transformer"),
        "loras": [[lora["sha256"], lora["scale"], *lora.get("experts", ())] for lora in loras],
        "speed": environment.get("speed"),
        **_in_use(transformer_2=fingerprints.get("transformer_2")),
    }


def _mllm(environment: Mapping[str, Any]) -> list[str | None]:
    """The MLLM's name and revision, but not its address, which may change between attempts."""
    diagnoser = environment["diagnoser"] or {}
    name = diagnoser.get("model") or diagnoser.get("class")
    return [name, diagnoser.get("revision")]


def _rollout_request(rollout: Rollout) -> dict[str, Any]:
    geometry = rollout.batch_key.geometry
    image = rollout.conditioning.image
    return {
        "noisings": [[noising.keep, noising.std, noising.key] for noising in rollout.noisings],
        "steps": [_solver_values(step.solver) for step in rollout.steps],
        "passes": [step.passes for step in rollout.steps],
        "noise_key": rollout.key,
        "prompt": rollout.conditioning.text,
        "negative_prompt": rollout.conditioning.negative_text,
        "guidance": _guidance(rollout),
        "size": [geometry.width, geometry.height],
        "frames": geometry.frames,
        **_in_use(
            expert=rollout.batch_key.expert,
            image=image and image.digest,
            growth=rollout.growth and _growth_values(rollout.growth),
        ),
    }


def _in_use(**parts: Any) -> dict[str, Any]:
    """The parts that are set. A search that uses none of them keeps the keys of earlier releases."""
    return {name: value for name, value in parts.items() if value}


def _growth_values(growth: Growth) -> list[float]:
    """The size that it grows from is in the parent's key."""
    return [growth.keep, growth.low_std, growth.high_std, growth.key]


def _solver_values(step: Step) -> list[float]:
    return [step.number, step.timestep, step.p, step.q, step.a, step.b, step.c, step.d]


def _guidance(rollout: Rollout) -> float | list[float]:
    """One number if all steps share it, and otherwise one for each step."""
    scales = [step.guidance for step in rollout.steps]
    return scales[0] if len(set(scales)) == 1 else scales


def _search(item: Item, settings: Settings) -> dict[str, Any]:
    """What decides the look of a candidate, besides its name and prompt."""
    of_the_methods: dict[str, Any] = {}
    for record in DECLARED.values():  # A method may use the settings that another has declared.
        of_the_methods |= record.of(settings).journal_parts()
    return {
        "method": label_of(settings.method),
        "negative_prompts": [item.negative_prompt, settings.negative_prompt],
        "guidance": settings.guidance,
        "size": settings.size,
        "frames": settings.frames,
        "schedule": [settings.schedule, settings.steps, settings.shift],
        "savings": [settings.skip_steps, settings.reuse_guidance],
        **of_the_methods,
        **_in_use(
            image=item.image and item.image.digest,
            timesteps=settings.timesteps,
            sampler=settings.sampler,
            boundary=settings.boundary,
            guidance_2=settings.guidance_2,
            progressive=settings.progressive and [settings.grow_at],
            tiny_decoder=settings.tiny_decoder,
            set=settings.set and repr(sorted(settings.set)),
        ),
    }


def _checksum(key: str, content: bytes) -> bytes:
    """It covers the key too, so that no entry can pass for another."""
    crc_of_key = zlib.crc32(key.encode())
    crc = zlib.crc32(content, crc_of_key)
    return crc.to_bytes(_CHECKSUM_BYTES, "little")
