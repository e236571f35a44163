"""Diagnosis by a model behind an OpenAI-compatible chat API."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import random
import re
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from gears_engine.diagnosis.dialects import Failure, parse_reply, request_body, retry_after
from gears_engine.diagnosis.endpoint import Endpoint
from gears_engine.diagnosis.replies import Reply
from gears_engine.diagnosis.rewriter import Question, RequestFailed, Rewriter, probe, require_positive
from gears_engine.errors import EndpointError

if TYPE_CHECKING:
    from openai import AsyncOpenAI

logger = logging.getLogger(__name__)
T = TypeVar("T")

_CONNECT_SECONDS = 5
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
        require_positive(concurrency=concurrency, timeout=timeout, patience=patience, backoff=backoff)
        self.model = model or ""
        self._endpoint = Endpoint(url, os.environ.get("OPENAI_API_KEY", "") if api_key is None else api_key)
        self._concurrency, self._timeout, self._patience, self._backoff = concurrency, timeout, patience, backoff
        self._rejected: frozenset[str] = frozenset()
        self._client: AsyncOpenAI | None = None

    def describe(self) -> dict[str, str]:
        return {"kind": "chat", "url": self._endpoint.url, "model": self.model}

    async def start(self) -> None:
        # Pooled connections and semaphores belong to one event loop, so the constructor cannot make them.
        self._slots = asyncio.Semaphore(self._concurrency)
        self._client = await asyncio.to_thread(self._make_client)
        self.model = self.model or await self._only_model()
        await self._check()
        if not self._endpoint.is_loopback:
            logger.info(f"Prompts and video frames leave this machine for diagnosis at {self._endpoint.url}")

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.close()

    def _make_client(self) -> AsyncOpenAI:
        import openai

        return openai.AsyncOpenAI(
            base_url=self._endpoint.url,
            api_key=self._endpoint.key or "none",
            default_headers=self._endpoint.headers,
            max_retries=0,
            timeout=openai.Timeout(None, connect=_CONNECT_SECONDS),
            # A proxy setting or a redirect would send frames to a host that the user was not told of.
            http_client=openai.DefaultAsyncHttpxClient(
                trust_env=not self._endpoint.is_loopback, follow_redirects=False
            ),
        )

    async def _only_model(self) -> str:
        try:
            names = await self._persist(
                "/models", None, lambda body: sorted(str(model["id"]) for model in body["data"] or []), checking=True
            )
        except Failure as failure:
            raise self._error(failure, "did not list its models; check it, or name one with --mllm-model") from None
        if len(names) != 1:
            choices = ", ".join(names[:_MODELS_SHOWN]) + (", ..." if len(names) > _MODELS_SHOWN else "")
            raise EndpointError(
                f"the MLLM server at {self._endpoint.url} lists {len(names)} models ({choices}); "
                "name one with --mllm-model"
            )
        return names[0]

    async def _check(self) -> None:
        question = await asyncio.to_thread(probe)
        try:
            seen = await self._complete(question, checking=True)
            if re.search(r"\bred\b", seen.text, re.I) or not seen.input_tokens:
                return
            # A weak or thinking model misses the colour too. Only dropped images also cost no tokens.
            unseen = await self._complete(replace(question, images=[]), checking=True)
        except Failure as failure:
            raise self._error(failure, "failed a small test request with four images") from None
        if seen.input_tokens <= unseen.input_tokens:
            raise EndpointError(
                f"the MLLM server at {self._endpoint.url} ignores images: "
                f"{self.model} is a text-only model, or a gateway drops them"
            )

    async def _ask(self, question: Question) -> Reply:
        if self._client is None:
            raise RuntimeError("the diagnoser is not started")
        # The slot is held through back-off, so an overloaded server gets fewer requests.
        async with self._slots:
            try:
                return await self._complete(question)
            except Failure as failure:
                if failure.fatal_cause or failure.wait > self._patience:
                    raise self._error(failure, f"asks for a wait of {failure.wait:.0f} s") from None
                reason, wait = str(failure), failure.wait
            await asyncio.sleep(wait)
            await self._check()  # Tells a dead server from one that fails on this candidate alone.
            raise RequestFailed(reason)

    async def _complete(self, question: Question, checking: bool = False) -> Reply:
        rejected = self._rejected
        while True:
            body = request_body(self.model, question, rejected)
            try:
                reply = await self._persist("/chat/completions", body, parse_reply, checking)
            except Failure as failure:
                if failure.moderated:
                    return Reply("", "moderation")
                if not (field := failure.named_field(rejected)):
                    raise
                rejected |= {field}
            else:
                self._rejected |= rejected  # Only now: an error can name a field that is not its cause.
                return reply

    async def _persist(self, path: str, body: object, parse: Callable[[Any], T], checking: bool) -> T:
        deadline, backoff, tries = time.monotonic() + self._patience, self._backoff, 0
        while True:
            tries += 1
            try:
                return await self._request(path, body, parse)
            except Failure as failure:
                wait = max(failure.wait, backoff * random.uniform(0.75, 1))
                most = _CHECK_TRIES_IF_BUSY if failure.status in (429, 503) else _CHECK_TRIES
                hopeless = checking and (tries >= most or failure.timed_out)
                if not failure.transient or hopeless or time.monotonic() + wait > deadline:
                    raise
                if tries == _CHECK_TRIES:
                    logger.warning(f"The MLLM server is not answering ({failure}); still trying")
            await asyncio.sleep(wait)
            backoff = min(2 * backoff, _LONGEST_BACKOFF)

    async def _request(self, path: str, body: object, parse: Callable[[Any], T]) -> T:
        import openai

        assert self._client
        scrub = self._endpoint.scrub
        try:
            # The client's own timeout restarts with every byte, so a server that trickles would never meet it.
            async with asyncio.timeout(self._timeout):
                if body is None:
                    data = await self._client.get(path, cast_to=bytes)
                else:
                    data = await self._client.post(path, cast_to=bytes, body=body)
        except TimeoutError:
            raise Failure(None, f"no reply in {self._timeout:g} s", timed_out=True) from None
        except openai.APIStatusError as error:
            raise Failure(error.status_code, scrub(error.response.text), retry_after(error.response.headers)) from None
        except openai.APIConnectionError as error:
            raise Failure(None, scrub(f"cannot connect: {str(error.__cause__ or '') or error}")) from None
        try:
            return parse(json.loads(data))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Failure(None, scrub(f"not an OpenAI-style reply: {data.decode(errors='replace')}")) from None

    def _error(self, failure: Failure, otherwise: str) -> EndpointError:
        server = f"the MLLM server at {self._endpoint.url}" + (f" (model {self.model})" if self.model else "")
        return EndpointError(f"{server} {failure.fatal_cause or otherwise} ({failure})")
