"""A command drafts while the reward and a local MLLM still load, and neither changes the result or hides a fault."""

import subprocess
import sys
import threading
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gears_engine import CheckpointError, LocalDiagnoser
from gears_engine.cli import main
from gears_engine.diagnosis import local
from gears_engine.rewards.videoalign import FetchedVideoAlign
from gears_engine.runs import journal
from gears_engine.runs.manifest import read_manifest
from gears_engine.runs.notes import read_failures
from gears_engine.runtime.executor import DeviceExecutor
from gears_engine.startup import overlap, session
from gears_engine.startup.choices import checked_choices
from gears_engine.startup.plan import Plan, make_plan
from gears_engine.weights import memory
from tests.support.runs import contents, until
from tests.support.videoalign import save_tiny_videoalign

SLOW_MLLM = """
import sys, time
from gears_engine.diagnosis.replies import Reply
from gears_engine.diagnosis.worker import serve

def load(folder, device):
    deadline = time.monotonic() + 60
    while not list(folder.parent.glob("run/.journal/*/[!.]*")):
        assert time.monotonic() < deadline, "nothing was drafted meanwhile"
        time.sleep(0.01)
    assert not (folder / "broken").exists(), "its weights do not fit"
    return lambda question: Reply("a koala sways at the piano", "stop", 5, 2)
serve(load, *sys.argv[1:])
"""


@pytest.fixture
def command(tiny_wan, tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "WORTH_FLOPS", 0)
    small = ["--size=32x32", "--frames=5", "--steps=8", "--population=2", "--keep=2", "--negative-prompt=dull"]
    return ["generate", "a koala", f"--model={tiny_wan}", "--device=cpu", "--no-self-check", *small]


@pytest.fixture
def mllm(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "_WORKER", ("-c", SLOW_MLLM))
    folder = tmp_path / "mllm"
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    return folder


def drafts_in(out):
    return list(out.glob(".journal/*/[!.]*"))


def test_drafts_are_made_while_the_reward_loads_and_survive_its_failure(command, tmp_path, monkeypatch, capsys):
    save_tiny_videoalign(tmp_path / "reward")
    command += [f"--reward={tmp_path}/reward", f"--reward-template={tmp_path}/reward/template.txt", "--no-diagnosis"]
    with monkeypatch.context() as patch:
        patch.setattr(overlap, "can_defer", lambda reward: False)
        assert main([*command, f"--out={tmp_path}/in-turn"]) == 0

    out = tmp_path / "run"

    def fail_after_both_drafts(*_, **__):
        until(lambda: len(drafts_in(out)) >= 2, seconds=60)
        raise CheckpointError("the reward is damaged")

    with monkeypatch.context() as patch:
        patch.setattr(FetchedVideoAlign, "load", fail_after_both_drafts)
        assert main([*command, f"--out={out}"]) == 2
    assert "the reward is damaged" in capsys.readouterr().err
    assert (len(drafts_in(out)) >= 2, read_failures(out)) == (True, {})

    assert main([*command, f"--out={out}"]) == 0
    assert contents(out) == contents(tmp_path / "in-turn")
    assert read_manifest(out)["environments"] == read_manifest(tmp_path / "in-turn")["environments"]


def test_drafts_are_made_while_a_local_mllm_loads_and_survive_its_failure(command, mllm, tmp_path, capsys):
    out = tmp_path / "run"
    command += ["--reward=mini", f"--mllm-model={mllm}", f"--out={out}"]
    (mllm / "broken").touch()
    assert main(command) == 1
    assert "did not load: its weights do not fit" in capsys.readouterr().err
    assert (bool(drafts_in(out)), read_failures(out)) == (True, {})

    (mllm / "broken").unlink()
    assert main(command) == 0
    ((record, _),) = contents(out).values()
    assert (record["mllm_calls"] > 0, record["fallbacks"]) == (True, [])


def test_a_bad_file_of_the_mllm_shows_before_any_weights_load(command, mllm, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(session, "load_models", lambda *_, **__: pytest.fail("it went on to load"))
    (mllm / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert main([*command, "--reward=mini", f"--mllm-model={mllm}", f"--out={tmp_path}/run"]) == 1
    assert "model.safetensors" in capsys.readouterr().err


def test_room_is_left_for_an_mllm_that_has_not_loaded_and_a_tight_card_waits_for_it(mllm, monkeypatch):
    (mllm / "model.safetensors").write_bytes(b"\2" + bytes(7) + b"{}")
    diagnoser = LocalDiagnoser(str(mllm), "cuda")
    plan = make_plan(checked_choices("mini", device="cpu", diagnoser=diagnoser))
    roomy = memory.Plan(text_encoder_bytes=7)
    ops = SimpleNamespace(eight_bit=())
    asked = []
    with monkeypatch.context() as patch:
        patch.setattr(Plan, "plan_memory", lambda self, held_back, eight_bit: asked.append(held_back) or roomy)
        fixed = overlap.with_room_for(diagnoser, plan, ops)
        roomy = replace(roomy, reward_on_host=True)
        assert overlap.with_room_for(diagnoser, plan, ops).placement is None
    assert asked[0] == 10 + 2.5e9
    assert fixed.plan_memory().text_encoder_bytes == 7


def test_a_recent_pace_is_not_measured_again_and_stages_are_logged(command, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GEARS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("GEARS_DEBUG", "1")
    command += ["--reward=mini", "--method=base", "--steps=2"]
    was_timed = []
    for number, frames in enumerate([5, 5, 9]):
        assert main([*command, f"--frames={frames}", f"--out={tmp_path}/{number}"]) == 0
        log = capsys.readouterr().err
        was_timed.append(": timing the device" in log)
    assert was_timed == [True, False, True]
    assert all(f": {name}\n" in log for name in ("loading the models", "warming up", "encoding a video"))


@pytest.mark.gpu
def test_torch_takes_over_the_context_that_was_created_before_its_import():
    script = """
import ctypes
from gears_engine.host.early_context import create_context_in_background
creating = create_context_in_background(None)
import torch
creating.join()
flags, is_active = ctypes.c_uint(), ctypes.c_int()
status = ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(is_active))
assert torch.ones(3, device="cuda").sum().item() == 3  # First, since torch says why a GPU cannot be used.
assert (status, is_active.value) == (0, 1), (status, is_active.value)
"""
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert child.returncode == 0, child.stderr


@pytest.mark.gpu
def test_loading_the_reward_beside_late_captures_breaks_no_graph_and_changes_no_video(tmp_path, monkeypatch, capsys):
    save_tiny_videoalign(tmp_path / "reward")
    command = ["generate", "a red circle", "--model=mini", "--frames=5", "--steps=8", "--population=2"]
    command += [f"--reward={tmp_path}/reward", f"--reward-template={tmp_path}/reward/template.txt"]
    has_drafted = threading.Event()
    load = FetchedVideoAlign.load
    evaluate = DeviceExecutor.evaluate

    def load_until_drafted(*arguments, **keywords):
        while not has_drafted.is_set():
            load(*arguments, **keywords)
        return load(*arguments, **keywords)

    def tell_and_evaluate(*arguments, **keywords):
        has_drafted.set()
        return evaluate(*arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(overlap, "can_defer", lambda reward: False)
        patch.setattr(session, "DeviceExecutor", lambda *arguments, graphs_on_demand: DeviceExecutor(*arguments))
        assert main([*command, f"--out={tmp_path}/in-turn"]) == 0
    monkeypatch.setattr(FetchedVideoAlign, "load", load_until_drafted)
    monkeypatch.setattr(DeviceExecutor, "evaluate", tell_and_evaluate)
    assert main([*command, f"--out={tmp_path}/beside"]) == 0
    assert "capture failed" not in capsys.readouterr().err
    assert read_manifest(tmp_path / "beside")["environments"][0]["tuning"]["graphs"]
    assert contents(tmp_path / "beside") == contents(tmp_path / "in-turn")


@pytest.mark.parametrize(("search_seconds", "head_start"), [(0.5, 0.1), (600, 2)])
def test_the_first_draft_has_a_head_start_on_the_reward_that_a_short_search_can_afford(
    monkeypatch, search_seconds, head_start
):
    waits = []
    timer = threading.Timer
    monkeypatch.setattr(
        threading, "Timer", lambda seconds, *rest, **more: waits.append(seconds) or timer(0, *rest, **more)
    )
    may_load = Future()
    overlap.after_head_start(may_load, search_seconds)
    assert may_load.result(timeout=10) is None
    assert waits == [head_start]
