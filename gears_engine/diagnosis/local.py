"""Diagnosis by a vision-language model on this machine.

It runs in a child process, so its CUDA work overlaps with rollouts and cannot break the engine's graph capture.
"""

import asyncio
import json
import logging
import os
import signal
import sys
from contextlib import suppress
from dataclasses import asdict
from numbers import Real
from typing import Any

from gears_engine.core.arguments import optional_path_text, require
from gears_engine.core.bad_downloads import bad_download
from gears_engine.core.errors import EndpointError, GearsError
from gears_engine.core.files import read_json
from gears_engine.diagnosis.replies import Reply
from gears_engine.diagnosis.rewriter import Question, RequestFailed, Rewriter, require_positive

logger = logging.getLogger(__name__)

# Best first, with the bytes of their 16-bit weights, rounded up.
MODELS = {
    "Qwen/Qwen3.5-9B": 19.4e9,
    "Qwen/Qwen3.5-4B": 9.4e9,
    "Qwen/Qwen3.5-2B": 4.6e9,
    "Qwen/Qwen3.5-0.8B": 1.8e9,
}
_REPLY_BYTES = 1.5e9  # An estimate for activations and cache.
_WORKING_BYTES = _REPLY_BYTES + 1e9  # With the child's CUDA context.
_WORKER = ("-m", "gears_engine.diagnosis.worker")
_LONGEST_LINE = 2**24


def choose_model(spare_bytes: float) -> str:
    """The best model that fits in `spare_bytes` of device memory, or the smallest if none does."""
    for model in MODELS:
        if _fits(model, spare_bytes):
            return model
    return min(MODELS, key=lambda model: MODELS[model])


def _fits(model: str, spare_bytes: float) -> bool:
    return MODELS[model] + _WORKING_BYTES <= spare_bytes


class LocalDiagnoser(Rewriter):
    """Runs `model`, a hub id or a folder, on `device`.

    With no model it takes the best that fits in `spare_bytes` of the device's memory, and moves to the CPU if none
    does. `timeout` bounds one reply. `attempts` and `max_tokens` are as in `ChatDiagnoser`.
    """

    def __init__(
        self,
        model: str | None = None,
        device: str = "cuda",
        *,
        spare_bytes: float = float("inf"),
        timeout: float = 600,
        attempts: int = 3,
        max_tokens: int = 256,
    ) -> None:
        super().__init__(attempts, max_tokens)
        require_positive(timeout=timeout)
        require("spare_bytes", spare_bytes, Real, "a number")
        model = optional_path_text("the MLLM's model", model, "a hub id or a folder")
        self.device = str(device)
        if not model:
            model = choose_model(0 if self.device == "cpu" else spare_bytes)
            if not _fits(model, spare_bytes):
                self.device = "cpu"
        self.model = model
        self._timeout = timeout
        self._revision = ""
        self._asked = 0
        self._turn = asyncio.Lock()
        self._child: asyncio.subprocess.Process | None = None

    @property
    def working_bytes(self) -> float:
        """Device memory that a reply takes beyond what the loaded model holds."""
        return 0 if self.device == "cpu" else _REPLY_BYTES

    def describe(self) -> dict[str, str]:
        return {"kind": "local", "model": self.model, "revision": self._revision, "device": self.device}

    def fetch(self) -> float:
        """Get its files and refuse plainly bad ones, ahead of `start`. Returns the device memory that it will take."""
        from gears_engine.diagnosis.worker import FILES
        from gears_engine.weights import hub

        try:
            snapshot = hub.fetch(self.model, FILES)
            read_json(snapshot.folder / "config.json")
            fault = bad_download(snapshot.folder)
            if fault:
                raise fault
        except GearsError as error:
            raise self._error(f"did not load: {error}") from error
        self._revision = snapshot.revision or ""
        weight_bytes = sum(file.stat().st_size for file in snapshot.folder.glob("*.safetensors"))
        return 0 if self.device == "cpu" else weight_bytes + _WORKING_BYTES

    async def start(self) -> None:
        logger.info(f"Loading {self.model} on {self.device} for diagnosis")
        self._turn = asyncio.Lock()
        async with self._turn:  # A question that comes meanwhile waits.
            await self._start_child()

    async def _start_child(self) -> None:
        command = [sys.executable, "-P", *_WORKER, self.model, self.device]
        self._child = await asyncio.create_subprocess_exec(
            *command,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            limit=_LONGEST_LINE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},  # The child imports what we import.
            start_new_session=True,  # Ctrl-C is the parent's to handle.
        )
        loaded = await self._receive(self._child)
        if "error" in loaded:
            raise self._error(f"did not load: {loaded['error']}")
        self._revision = loaded["revision"] or ""

    async def close(self) -> None:
        child = self._child
        self._child = None
        if child:
            with suppress(ProcessLookupError):
                child.kill()
            await child.communicate(b"")

    async def _ask(self, question: Question) -> Reply:
        # One at a time, so that a reply depends on its seed and never on its neighbours.
        async with self._turn:
            child = self._child
            if child is None:
                raise RuntimeError("the diagnoser is not started")
            assert child.stdin
            self._asked += 1
            if child.returncode is None:
                request = {"id": self._asked, "question": asdict(question)}
                child.stdin.write(json.dumps(request).encode() + b"\n")
            try:
                async with asyncio.timeout(self._timeout):
                    answer = await self._receive(child)
                    while answer["id"] != self._asked:  # It answers a question that was cancelled.
                        answer = await self._receive(child)
            except TimeoutError:
                raise self._error(f"gave no reply in {self._timeout:g} s, which --mllm-timeout can raise") from None
        if "error" in answer:
            raise RequestFailed(str(self._error(f"failed: {answer['error']}")))
        return Reply(**answer["reply"])

    async def _receive(self, child: asyncio.subprocess.Process) -> dict[str, Any]:
        assert child.stdout
        line = await child.stdout.readline()
        if line.endswith(b"\n"):
            return json.loads(line)
        status = await child.wait()
        if status == -signal.SIGKILL:
            raise self._error("was killed, most likely for lack of host memory")
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        raise self._error(f"died ({cause})")

    def _error(self, what: str) -> EndpointError:
        return EndpointError(
            f"the local MLLM {self.model} on {self.device} {what.rstrip('.')}. "
            "Choose another with --mllm-model, or use a server with --mllm-url"
        )
