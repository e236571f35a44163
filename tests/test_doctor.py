"""`gears download` and `gears doctor`, against a hub on loopback."""

import hashlib
import re
import socket
import sys
from dataclasses import replace

import pytest
from huggingface_hub import constants

from gears_engine import loading
from gears_engine.cli import main
from gears_engine.diagnosis import local
from gears_engine.models import assets, videoalign
from tests.support.chat_server import ChatServer, error
from tests.support.hub_server import HubServer
from tests.support.videoalign import save_tiny_videoalign

FLAGS = ["--model=tiny/wan", "--device=cpu", "--size=48x32", "--frames=9", "--steps=2", "--population=2"]


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    def resolve(host, *arguments, original=socket.getaddrinfo, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            pytest.fail(f"{host} is not this test's server")
        return original(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def hub(tiny_wan, tmp_path, monkeypatch):
    reward, template = save_tiny_videoalign(tmp_path / "reward")
    config = reward / "model_config.json"
    config.write_text(config.read_text().replace('"base"', '"tiny/base"'))
    (tmp_path / "mllm").mkdir()
    for name in ("config.json", "model.safetensors", "model.onnx"):
        (tmp_path / "mllm" / name).write_text(name)
    models = {
        "tiny/wan": tiny_wan,
        videoalign.DEFAULT_SOURCE: reward,
        **dict.fromkeys(local.MODELS, tmp_path / "mllm"),
    }
    server = HubServer({**models, "tiny/base": reward / "base"}, {})
    for name, text in (("REWARD_TEMPLATE", template.read_text()), ("WAN_NEGATIVE_PROMPT", "dull")):
        server.files[f"/{name}.py"] = source = f"{getattr(assets, name).variable} = {text!r}".encode()
        file_hash, text_hash = (hashlib.sha256(data).hexdigest() for data in (source, text.encode()))
        pinned = {"url": f"{server.url}/{name}.py", "file_sha256": file_hash, "text_sha256": text_hash}
        monkeypatch.setattr(assets, name, replace(getattr(assets, name), **pinned))
    monkeypatch.setenv("GEARS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    yield server
    server.stop()


def doctor(capsys, *flags):
    """The exit status, the titles of the problems, and all that it printed."""
    status = main(["doctor", *flags])
    output = capsys.readouterr().out
    return status, re.findall(r"^PROBLEM  (.+?)  ", output, re.M), output


def test_after_a_download_a_run_needs_no_network(hub, tmp_path, capsys, monkeypatch):
    assert main(["download", *FLAGS]) == 0
    fetched = sorted(path.name for path in (tmp_path / "hub").glob("models--Qwen*/snapshots/*/*"))
    assert fetched == ["config.json"] * 4 + ["model.safetensors"] * 4
    hub.stop()
    with monkeypatch.context() as patch:
        patch.setattr(loading, "load_modules", None)
        status, problems, output = doctor(capsys, *FLAGS)
    assert (status, problems) == (0, [])
    assert "attention: sdpa" in output and "Qwen/Qwen3.5-0.8B on cpu" in output
    with ChatServer() as server:
        assert main(["generate", "a koala", f"--out={tmp_path / 'run'}", f"--mllm-url={server.url}", *FLAGS]) == 0


def test_the_doctor_lists_all_that_is_missing_and_downloads_nothing(hub, tmp_path, capsys):
    assert doctor(capsys, *FLAGS)[:2] == (1, ["configuration"])
    assert hub.requests == []
    assert main(["generate", "a", "--dry-run", *FLAGS]) == 0  # Fetches the model's configuration and no weights.
    hub.requests.clear()
    status, problems, output = doctor(capsys, *FLAGS)
    assert (status, problems) == (1, ["negative prompt", "reward and template", "model", "local diagnoser"])
    assert output.count("not downloaded") == 4 and "gears download" in output
    assert hub.requests == []


def test_a_download_fetches_only_what_the_flags_need_and_goes_on_after_a_failure(hub, tmp_path, capsys):
    hub.files.clear()
    assert main(["download", *FLAGS, "--reward=mini", "--mllm-model=Qwen/Qwen3.5-2B"]) == 1
    assert "No negative prompt" in capsys.readouterr().err
    fetched = sorted(path.name for path in (tmp_path / "hub").glob("models--*"))
    assert fetched == ["models--Qwen--Qwen3.5-2B", "models--tiny--wan"]


def test_the_doctor_tries_the_endpoint_and_hides_the_key(capsys, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-very-secret")
    with ChatServer(checks=["Red", error(401, "sk-very-secret is wrong")]) as server:
        status, _, output = doctor(capsys, "--model=mini", f"--mllm-url={server.url}")
        assert (status, f"mock-vlm at {server.url}" in output) == (0, True)
        status, problems, output = doctor(capsys, "--model=mini", f"--mllm-url={server.url}")
    assert (status, problems, "sk-very" in output) == (1, ["diagnoser"], False)


@pytest.mark.parametrize(
    ("flag", "absent", "problem"),
    [
        ("--device=cuda:99", "", "device"),
        ("--attention=flash-attn-2", "flash_attn", "kernels"),
        ("--gpus=2", "ray", "ray"),
        ("--gpus=99", "", "ray"),
        ("--lora=absent.safetensors", "", "lora"),
        ("--steps=2", "av", "video encoder"),
    ],
)
def test_the_doctor_names_what_would_stop_a_run(capsys, monkeypatch, flag, absent, problem):
    monkeypatch.setitem(sys.modules, absent, None)
    assert doctor(capsys, "--model=mini", flag)[:2] == (1, [problem])
