"""Reads the body of a request for a video, as a form or as JSON, within the limits on its size and time."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.datastructures import FormData
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

from gears_engine.server.limits import MEGABYTE, Limits
from gears_engine.server.refusals import Refusal, invalid, too_busy

Fields = dict[str, Any]
"""JSON values and, for an uploaded file, its bytes."""

_FORM = "multipart/form-data"
_JSON = "application/json"
_TAIL_BYTES = 1024


class Bodies:
    """Only the event loop uses it."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._bytes_held = 0

    @asynccontextmanager
    async def fields_of(self, request: Request) -> AsyncIterator[Fields]:
        """The body counts against the server's memory until the block ends."""
        self._require_small(int(request.headers.get("content-length", 0)))
        received = 0
        tail = b""

        async def receive() -> Message:
            nonlocal received, tail
            message = await request.receive()
            chunk = message.get("body", b"")
            tail = (tail + chunk[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            received += len(chunk)
            self._bytes_held += len(chunk)
            self._require_small(received)  # A chunked body states no length.
            if self._bytes_held > self._limits.uploads_at_once * self._limits.upload_bytes:
                raise too_busy("too_many_uploads", "the server is receiving too many large uploads; try again")
            return message

        try:
            fields = await self._read_in_time(Request(request.scope, receive))
            _require_whole_form(request, tail)
            yield fields
        finally:
            self._bytes_held -= received

    def _require_small(self, length: int) -> None:
        limit = self._limits.upload_bytes
        if length > limit:
            raise Refusal(413, "request_too_large", f"a request may have at most {limit / MEGABYTE:g} MB")

    async def _read_in_time(self, request: Request) -> Fields:
        seconds = self._limits.upload_seconds
        try:
            async with asyncio.timeout(seconds):
                return await _read(request)
        except TimeoutError:
            message = f"a request must arrive within {seconds:g} seconds"
            raise Refusal(408, "request_timeout", message, headers={"Connection": "close"}) from None
        except FormParserError as error:  # Only newer releases of Starlette catch it themselves.
            raise invalid(f"the body is not a multipart form: {error}") from None
        except ClientDisconnect:
            raise invalid("the connection ended before the request did") from None


async def _read(request: Request) -> Fields:
    media_type, _ = _content_type(request)
    if media_type == _JSON:
        return _json_fields(await request.body())
    if media_type == _FORM:
        async with request.form(max_files=2) as form:
            return await _form_fields(form)
    message = f"Content-Type must be {_FORM} (curl -F) or {_JSON} (curl --json), not {media_type!r}"
    raise Refusal(415, "unsupported_media_type", message)


def _content_type(request: Request) -> tuple[str, dict[bytes, bytes]]:
    media_type, parameters = parse_options_header(request.headers.get("content-type"))
    return media_type.decode("latin-1").lower(), parameters


def _require_whole_form(request: Request, tail: bytes) -> None:
    """The parser drops a last field that is cut short, and the job would then be made without it."""
    media_type, parameters = _content_type(request)
    if media_type == _FORM and b"--" + parameters.get(b"boundary", b"") + b"--" not in tail:
        raise invalid("the form ends before its last boundary")


def _json_fields(body: bytes) -> Fields:
    try:
        fields = json.loads(body, object_pairs_hook=_each_once)
    except (ValueError, RecursionError) as error:
        raise invalid(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise invalid("the body must be a JSON object")
    return fields


async def _form_fields(form: FormData) -> Fields:
    """OpenAI's client sends a list as the repeated field `name[]`."""
    pairs: list[tuple[str, Any]] = []
    lists: dict[str, list[Any]] = {}
    for name, value in form.multi_items():
        if isinstance(value, str) and name.endswith("[]"):
            lists.setdefault(name.removesuffix("[]"), []).append(value)
        elif isinstance(value, str):
            pairs.append((name, value))
        elif value.filename or value.size:  # A browser sends a file input that was left empty, too.
            pairs.append((name, await value.read()))
    return _each_once([*pairs, *lists.items()])


def _each_once(pairs: list[tuple[str, Any]]) -> Fields:
    fields: Fields = {}
    for name, value in pairs:
        if name in fields:
            raise invalid(f"{name} is given twice", param=name)
        fields[name] = value
    return fields
