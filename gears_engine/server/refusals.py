"""Why a request is turned down, in the form that OpenAI's clients read."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

_LONGEST_MESSAGE = 500
"""A message may quote what was sent, which can be huge."""


class Refusal(Exception):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.headers = headers

    def response(self) -> Response:
        error = {
            "message": _shortened(str(self)),
            "type": "invalid_request_error" if self.status < 500 else "server_error",
            "param": self.param and _shortened(self.param),
            "code": self.code,
        }
        return json_response({"error": error}, status=self.status, headers=self.headers)


def invalid(message: str, param: str | None = None) -> Refusal:
    return Refusal(400, "invalid_value", message, param=param)


def too_busy(code: str, message: str) -> Refusal:
    return Refusal(429, code, message, headers={"Retry-After": "5"})


def damaged_file() -> Refusal:
    return Refusal(410, "file_damaged", "a file of this job has been removed or changed on the server's disk")


def json_response(content: Any, *, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Starlette's own fails on half a surrogate pair, which a message may quote from a request."""
    return Response(json.dumps(content) + "\n", status, headers, media_type="application/json")


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:_LONGEST_MESSAGE]}..."
