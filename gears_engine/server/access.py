"""Who may use the server: anyone with its key or, if it has none, programs on this machine and its own page."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gears_engine.server.refusals import Refusal

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob: data:; "
    "media-src 'self' blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_ON_EVERY_REPLY = [
    (b"content-security-policy", _POLICY.encode()),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
]


class Guard:
    """ASGI middleware. The `open_paths` tell nothing of any job, and need no key."""

    def __init__(self, app: ASGIApp, key: str | None, open_paths: frozenset[str]) -> None:
        self._app = app
        self._key = key
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_ON_EVERY_REPLY]
            await send(message)

        headers = Headers(scope=scope)
        app = self._app
        try:
            if self._key is None:
                _require_local_caller(headers)
            elif scope["path"] not in self._open_paths:
                _require_key(headers, self._key)
        except Refusal as refusal:
            app = refusal.response()
        await app(scope, receive, send_with_headers)


def _require_key(headers: Headers, key: str) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    is_right = hmac.compare_digest(given.strip().encode(), key.encode())
    if scheme.lower() != "bearer" or not is_right:
        message = "this server needs its key, in the header Authorization: Bearer KEY"
        raise Refusal(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})


def _require_local_caller(headers: Headers) -> None:
    """A web page can make a browser post to this machine, or point a name of its own at it."""
    host = headers.get("host", "")
    if not _names_loopback(host):
        message = "without a key, this server answers only as localhost, 127.0.0.1 or [::1]; set GEARS_API_KEY"
        raise Refusal(403, "foreign_host", message)
    own_origin = f"http://{host}"
    if headers.get("origin", own_origin).lower() != own_origin.lower():
        raise Refusal(403, "foreign_origin", "without a key, this server answers no web page but its own")


def _names_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
