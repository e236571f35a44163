"""How `gears serve` starts. It refuses a bad start before any model loads."""

import socket
from contextlib import closing, nullcontext
from unittest import mock

import pytest

from gears_bench.serving.client import Client
from gears_engine.cli import main
from gears_engine.core.estimate import Pace
from gears_engine.runtime.executor import DeviceExecutor
from gears_engine.server import service
from gears_engine.server.limits import Limits
from gears_engine.server.supervisor import Supervisor
from tests.support.served import PROMPT


@pytest.fixture
def serve(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("GEARS_API_KEY", raising=False)
    monkeypatch.setattr("gears_engine.cli.opening.open_engine", lambda options: pytest.fail("a model was loaded"))

    def serve(*flags):
        status = main(["serve", "--model=mini", f"--out={tmp_path / 'jobs'}", "--port=0", *flags])
        return status, capsys.readouterr().err

    return serve


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--host=0.0.0.0", "needs a key: set GEARS_API_KEY"),
        ("--host=::", "needs a key"),
        ("--port=70000", "--port must be"),
        ("--expire-after=7", "with its unit"),
        ("--expire-after=0d", "above 0"),
        ("--max-queue=0", "--max-queue must be"),
        ("--size=33x32", "multiple of 16"),
    ],
)
def test_a_bad_flag_is_refused_and_makes_no_folder(serve, tmp_path, monkeypatch, flag, words):
    monkeypatch.setenv("GEARS_API_KEY", " ")
    status, messages = serve(flag)
    assert status == 2
    assert words in messages
    assert not (tmp_path / "jobs").exists()


def test_a_port_that_is_taken_is_named(serve):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        port = ours.getsockname()[1]
        status, messages = serve(f"--port={port}")
    assert status == 2
    assert f"cannot serve on port {port}" in messages


def test_the_missing_extra_is_named(serve):
    with mock.patch.dict("sys.modules", {"uvicorn": None}):
        status, messages = serve()
    assert status == 2
    assert 'needs uvicorn: pip install ".[serve]"' in messages


def test_the_flags_reach_the_server_and_an_accepted_job_keeps_its_settings(serve, engine, monkeypatch):
    monkeypatch.setenv("GEARS_API_KEY", "secret\n")
    monkeypatch.setattr("gears_engine.cli.opening.open_engine", lambda options, **_: nullcontext(engine))
    serving = mock.Mock(wraps=service.serving)
    monkeypatch.setattr(service, "serving", serving)

    def accept_a_job_and_stop(supervisor):
        host, port = serving.call_args.args[2].getsockname()
        assert host == "127.0.0.1"
        with closing(Client(f"http://{host}:{port}", "secret")) as client:
            client.create({"prompt": PROMPT})
        raise KeyboardInterrupt

    monkeypatch.setattr(Supervisor, "work", accept_a_job_and_stop)
    limits = ["--max-queue=3", "--max-nfe=90", "--max-video-growth=2", "--max-upload-mb=1", "--max-image-megapixels=4"]
    status, messages = serve("--expire-after=1.5h", *limits)
    assert status == 130
    assert "Serving mini at http://127.0.0.1:" in messages
    expected = Limits(queue=3, nfe=90, video_growth=2, upload_bytes=10**6, image_pixels=4 * 10**6)
    assert serving.call_args.kwargs == {"key": "secret", "limits": expected, "expire_after": 5400}

    status, messages = serve("--steps=7")
    assert status == 2
    assert "steps was 50, not 7" in messages


def test_the_server_times_the_device_itself_whatever_an_earlier_command_found(tmp_path, monkeypatch):
    """At a busy moment's pace, every quick job would get a journal."""
    monkeypatch.setenv("GEARS_CACHE", str(tmp_path / "cache"))
    busy, free = Pace(pass_seconds=1, decode_seconds=1), Pace(pass_seconds=1e-4, decode_seconds=1e-3)
    paces = [busy, free]
    monkeypatch.setattr(DeviceExecutor, "measure_pace", lambda *_: paces.pop(0))
    small = ["--model=mini", "--device=cpu", "--method=base", "--steps=2", "--frames=5"]
    assert main(["generate", PROMPT, *small, f"--out={tmp_path / 'run'}"]) == 0

    monkeypatch.setattr(Supervisor, "work", lambda _: None)
    with mock.patch.object(service, "serving", wraps=service.serving) as serving:
        assert main(["serve", *small, f"--out={tmp_path / 'jobs'}", "--port=0"]) == 0
    engine = serving.call_args.args[0]
    assert engine.estimate().pace == free
