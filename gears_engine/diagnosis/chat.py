"""Diagnosis by a model behind an OpenAI-compatible chat API."""

from __future__ import annotations

import asyncio
import logging
import os
import random
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from gears_engine.core.arguments import require
from gears_engine.core.errors import EndpointError
from gears_engine.diagnosis.connection import Connection
from gears_engine.diagnosis.dialects import Failure, parse_models, parse_reply, request_body
from gears_engine.diagnosis.endpoint import Endpoint
from gears_engine.diagnosis.replies import Reply
from gears_engine.diagnosis.rewriter import Question, RequestFailed, Rewriter, probe, require_counts, require_positive

logger = logging.getLogger(__name__)

_INSTANT_SECONDS = 0.2
_USUAL_REPLY_SECONDS = 3.0
T = TypeVar("T")

_GLANCE_SECONDS = 5
_LONGEST_BACKOFF = 30
_CHECK_TRIES = 3
_CHECK_TRIES_IF_BUSY = 7
_MODELS_SHOWN = 20


class ChatDiagnoser(Rewriter):
    """Asks DashScope, vLLM, SGLang, Ollama, llama.cpp or another OpenAI-compatible server.

    `timeout` bounds one request. A failing one is repeated for `patience` seconds, with waits that double from
    `backoff`. A candidate gets `attempts` replies to yield a usable prompt, the first of at most `max_tokens`.
    """

    def __init__(
        self,
        url: str,
        model: str | None = None,
        api_key: str | None = None,
        *,
        concurrency: int = 8,
        timeout: float = 120,
        patience: float = 300,
        backoff: float = 0.5,
        attempts: int = 3,
        max_tokens: int = 512,
    ) -> None:
        super().__init__(attempts, max_tokens)
        require("the MLLM's model", model, str | None, "text")
        require_counts(concurrency=concurrency)
        require_positive(timeout=timeout, patience=patience, backoff=backoff)
        self.model = model or ""
        if api_key is None:
            api_key = os.environ.get("OPENAI_API_KEY", "")
        self._endpoint = Endpoint(url, api_key)
        self._concurrency = concurrency
        self._timeout = timeout
        self._patience = patience
        self._backoff = backoff
        self._rejected: frozenset[str] = frozenset()
        """The optional fields of a request that this server does not accept."""
        self._connection: Connection | None = None
        self._warned_of_silence = False

    def describe(self) -> dict[str, str]:
        return {"kind": "chat", "url": self._endpoint.url, "model": self.model}

    async def start(self) -> None:
        # Pooled connections and semaphores belong to one event loop, so the constructor cannot make them.
        self._slots = asyncio.Semaphore(self._concurrency)
        self._connection = await asyncio.to_thread(Connection, self._endpoint, self._timeout)
        self.model = self.model or await self._only_model()
        started = time.perf_counter()
        await self._check()
        self.expected_seconds = self._expected_seconds(probe_seconds=time.perf_counter() - started)
        if not self._endpoint.is_loopback:
            logger.info(f"Prompts, images and video frames leave this machine for diagnosis at {self._endpoint.url}")

    def _expected_seconds(self, probe_seconds: float) -> float:
        """The probe's reply is one word, so all that it shows is whether a real model answers."""
        if self._concurrency == 1:  # A question that was asked ahead would hold up one that is needed.
            return 0
        is_instant = self._endpoint.is_loopback and probe_seconds < _INSTANT_SECONDS
        return probe_seconds if is_instant else _USUAL_REPLY_SECONDS

    async def close(self) -> None:
        connection = self._connection
        self._connection = None
        if connection:
            await connection.close()

    async def served_model(self) -> str | None:
        """The server's model, if it lists exactly one at the first try. Needs no `start`, and changes nothing."""
        timeout = min(self._timeout, _GLANCE_SECONDS)
        connection = await asyncio.to_thread(Connection, self._endpoint, timeout)
        try:
            names = await connection.request("/models", None, parse_models)
        except Failure:
            return None
        finally:
            await connection.close()
        return names[0] if len(names) == 1 else None

    def _reveals_secret(self, text: str, prompts: Sequence[str]) -> bool:
        return self._endpoint.is_revealed_by(text, known_text="\n".join(prompts))

    async def _only_model(self) -> str:
        try:
            names = await self._request_with_retries("/models", None, parse_models, checking=True)
        except Failure as failure:
            raise self._error(failure, "did not list its models; check it, or name one with --mllm-model") from None
        if len(names) != 1:
            choices = ", ".join(names[:_MODELS_SHOWN])
            if len(names) > _MODELS_SHOWN:
                choices += ", ..."
            raise EndpointError(
                f"the MLLM server at {self._endpoint.url} lists {len(names)} models ({self._endpoint.scrub(choices)}); "
                "name one with --mllm-model"
            )
        return names[0]

    async def _check(self) -> None:
        """Raise `EndpointError` unless the server answers a small question and looks at its images."""
        question = await asyncio.to_thread(probe)
        try:
            with_images = await self._complete(question, checking=True)
            names_the_colour = re.search(r"\bred\b", with_images.text, re.I)
            if names_the_colour or not with_images.input_tokens:
                return
            # A weak or thinking model misses the colour too. Only dropped images also cost no tokens.
            without_images = await self._complete(replace(question, images=[]), checking=True)
        except Failure as failure:
            raise self._error(failure, "failed a small test request with four images") from None
        if with_images.input_tokens <= without_images.input_tokens:
            raise EndpointError(
                f"the MLLM server at {self._endpoint.url} ignores images: "
                f"{self.model} is a text-only model, or a gateway drops them"
            )

    async def _ask(self, question: Question) -> Reply:
        if self._connection is None:
            raise RuntimeError("the diagnoser is not started")
        # The slot is held through back-off, so an overloaded server gets fewer requests.
        async with self._slots:
            try:
                return await self._complete(question)
            except Failure as failure:
                if failure.oversized:
                    return Reply("", "oversized")
                if failure.fatal_cause or failure.wait > self._patience:
                    raise self._error(failure, f"asks for a wait of {failure.wait:.0f} s") from None
                reason = str(failure)
                wait = failure.wait
            await asyncio.sleep(wait)
            await self._check()  # Tells a dead server from one that fails on this candidate alone.
            raise RequestFailed(reason)

    async def _complete(self, question: Question, checking: bool = False) -> Reply:
        """Ask, and leave out the optional fields that the server objects to until it accepts the request."""
        rejected = self._rejected
        while True:
            body = request_body(self.model, question, rejected)
            try:
                reply = await self._request_with_retries("/chat/completions", body, parse_reply, checking)
            except Failure as failure:
                if failure.moderated:
                    return Reply("", "moderation")
                if failure.ran_out_of_tokens:
                    return Reply("", "length")
                suspects = failure.suspect_fields(rejected, checking)
                if not suspects:
                    raise
                rejected |= suspects
            else:
                self._rejected |= rejected  # Only now: an error can name a field that is not its cause.
                return reply

    async def _request_with_retries(self, path: str, body: object, parse: Callable[[Any], T], checking: bool) -> T:
        """`checking` says that the request only tests the server, and so is given up sooner."""
        assert self._connection
        deadline = time.monotonic() + self._patience
        backoff = self._backoff
        tries = 0
        while True:
            tries += 1
            try:
                answer = await self._connection.request(path, body, parse)
            except Failure as failure:
                if failure.timed_out and not checking:
                    self._warn_of_silence(failure)
                if not failure.transient or (checking and _check_has_failed(failure, tries)):
                    raise
                jittered_backoff = backoff * random.uniform(0.75, 1)
                wait = max(failure.wait, jittered_backoff)
                if time.monotonic() + wait > deadline:
                    raise
                if tries == _CHECK_TRIES and not failure.timed_out:
                    logger.warning(f"The MLLM server is not answering ({failure}); still trying")
            else:
                self._warned_of_silence = False
                return answer
            await asyncio.sleep(wait)
            backoff = min(2 * backoff, _LONGEST_BACKOFF)

    def _warn_of_silence(self, failure: Failure) -> None:
        """Once until the server answers again, since all the requests in flight time out together."""
        if not self._warned_of_silence:
            self._warned_of_silence = True
            logger.warning(
                f"The MLLM server is not answering ({failure}). A request is repeated for up to {self._patience:g} s; "
                "if the server is only slow, raise --mllm-timeout"
            )

    def _error(self, failure: Failure, otherwise: str) -> EndpointError:
        """`otherwise` says what the server did, unless the failure has a known cause."""
        server = f"the MLLM server at {self._endpoint.url}"
        if self.model:
            server += f" (model {self.model})"
        message = f"{server} {failure.fatal_cause or otherwise} ({failure})"
        if failure.timed_out:
            message += "; if it is only slow, raise --mllm-timeout"
        return EndpointError(message)


def _check_has_failed(failure: Failure, tries: int) -> bool:
    is_busy = failure.status in (429, 503)
    most_tries = _CHECK_TRIES_IF_BUSY if is_busy else _CHECK_TRIES
    return failure.timed_out or tries >= most_tries
