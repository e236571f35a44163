"""Where a key, a password and the frames may go, and where they may not."""

import base64
import logging
import traceback

import pytest

from gears_engine.core.errors import EndpointError, InputError
from gears_engine.diagnosis import ChatDiagnoser
from gears_engine.diagnosis.endpoint import Endpoint
from tests.support.chat_client import CASE, GOOD, KEY, make, run, session
from tests.support.chat_server import ChatServer, error


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def test_a_local_server_needs_no_key_and_is_not_reached_through_a_proxy(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    with ChatServer([GOOD]) as server, ChatServer() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        assert run(server)[0].prompt == GOOD


@pytest.mark.parametrize("login", ["", "me:7Hq2%40pass@"])
def test_credentials_reach_the_server_and_nothing_else(login, caplog):
    caplog.set_level(logging.DEBUG)
    token = base64.b64encode(b"me:7Hq2@pass").decode()

    def echo(request):
        secret = "7Hq2@pass" if login else KEY
        said = f"bad {request.headers['authorization']}, key={secret[:9]}... or {secret[:7]}*****{secret[-4:]}"
        return error([500, 500, 500, 400, 401][len(server.requests) - 1], said)

    async def work(diagnoser):
        diagnosis = await diagnoser.diagnose(CASE)
        with pytest.raises(EndpointError) as caught:
            await diagnoser.diagnose(CASE)
        return [diagnosis.reason, *traceback.format_exception(caught.value), repr(diagnoser), str(diagnoser.describe())]

    with ChatServer(echo) as server:
        shown = "".join(session(make(server, url=server.url.replace("//", f"//{login}"), patience=30), work))
    assert server.requests[0].headers["authorization"] == (f"Basic {token}" if login else f"Bearer {KEY}")
    assert "HTTP 400" in shown and "HTTP 401" in shown and "HTTP 500" in caplog.text
    assert not [secret for secret in ("7Hq2", "1Bn6", token) if secret in shown + caplog.text]


@pytest.mark.parametrize("echo", [KEY, KEY.lower(), KEY[6:14], f"sk-...{KEY[-4:]}", f"{KEY[:6]}****"], ids=range(5))
def test_a_rewrite_that_shows_part_of_the_key_is_not_used(echo):
    escaped = "".join(f"\\u{ord(character):04x}" for character in echo)
    with ChatServer([f"{GOOD} {echo} is on its shirt.", f'{{"prompt": "{GOOD} {escaped} too."}}']) as server:
        (diagnosis,) = run(server)
    assert (diagnosis.prompt, diagnosis.reason) == (None, "the reply repeated part of the API key or password")


@pytest.mark.parametrize("placeholder", ["piano", "it", "EMPTY"])
def test_a_placeholder_key_that_is_a_word_of_the_scene_does_no_harm(placeholder):
    rewrite = "A koala sways as it plays the piano in an empty hall."
    with ChatServer([rewrite]) as server:
        assert run(server, api_key=placeholder)[0].prompt == rewrite


@pytest.mark.parametrize("local", [True, False])
def test_one_line_says_when_frames_leave_the_machine(local, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "gears_engine")
    monkeypatch.setattr(Endpoint, "is_loopback", local)
    monkeypatch.setenv("no_proxy", "*")
    with ChatServer() as server:
        run(server, [CASE] * 2)
    assert ["frames leave this machine" in message for message in caplog.messages] == ([] if local else [True])


def test_which_hosts_are_this_machine():
    local = ["localhost", "LOCALHOST:80", "127.8.0.1", "[::1]:8000", "0.0.0.0"]
    others = ["192.0.2.1", "localhost.example", "127.0.0.1.example", "localhost@host.example"]
    assert [host for host in local + others if Endpoint(f"http://{host}/v1", "").is_loopback] == local


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(({"url": url}, "must look like") for url in ("", "localhost:8000", "ftp://h", "http://", "http://a b", KEY)),
        ({"url": f"http://me:{KEY}/v1"}, "must look like"),
        ({"url": f"http://localhost/v1?key={KEY}"}, "OPENAI_API_KEY"),
        ({"api_key": f"“{KEY}”"}, "ASCII"),
        ({"concurrency": 0}, "concurrency"),
        ({"timeout": float("nan")}, "timeout"),
    ],
)
def test_bad_settings_are_refused_without_being_repeated(options, cause):
    with pytest.raises(InputError, match=cause) as caught:
        ChatDiagnoser(**{"url": "http://localhost/v1", **options})
    assert KEY not in "".join(traceback.format_exception(caught.value))
