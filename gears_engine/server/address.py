"""The server's socket and key. Both are checked before any model loads."""

import ipaddress
import os
import socket

from gears_engine.core.errors import InputError

KEY_VARIABLE = "GEARS_API_KEY"


def key_from_environment() -> str | None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{KEY_VARIABLE} may hold only printable ASCII, since it travels in a header")
    return key or None


def bound_socket(host: str, port: int, *, has_key: bool) -> socket.socket:
    """It does not listen yet, so that no request can wait, unseen, for longer than its client does."""
    if not 0 <= port <= 65535:
        raise InputError(f"--port must be from 0 to 65535, not {port}")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host {host!r} is not an address of this machine: {error}") from error
    # Where a name has both kinds of address, IPv4 is the one that every client tries.
    family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    if not has_key and not ipaddress.ip_address(address[0]).is_loopback:
        raise InputError(f"other machines can reach {host}, so it needs a key: set {KEY_VARIABLE}")

    bound = socket.socket(family, kind, protocol)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # A restart need not wait for old connections.
        bound.bind(address)
    except OSError as error:
        bound.close()
        raise InputError(f"cannot serve on port {port} of {host}: {error.strerror}") from error
    return bound


def url_of(bound: socket.socket) -> str:
    """Where a program on this machine finds the server."""
    host, port = bound.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = "localhost"
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
