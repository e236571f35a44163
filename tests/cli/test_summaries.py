"""What `--dry-run` and `--json` say about a folder."""

import json
from dataclasses import replace

import pytest

from gears_engine.core.estimate import Pace
from gears_engine.models.catalog import describe
from gears_engine.startup import paces
from tests.support.scripted_runs import World, files_in


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.setenv("GEARS_CACHE", str(tmp_path / "cache"))
    return World(tmp_path)


@pytest.fixture
def printed(world, capsys):
    def printed(*arguments, status=0):
        assert world.generate(*arguments, "--json") == status
        return json.loads(capsys.readouterr().out)

    return printed


def test_a_dry_run_leaves_out_what_is_done_and_changes_nothing(world, printed, capsys):
    world.failing_prompts = {"failed"}
    world.generate("done", "damaged", "failed")
    next(world.out.glob("videos/damaged*")).write_bytes(b"cut")
    before = files_in(world.out)

    prompts = ["done", "damaged", "failed", "new"]
    plan = printed(*prompts, "--dry-run")
    assert [item["prompt"] for item in plan["items"]] == prompts[1:]
    assert (plan["done_earlier"], plan["total"]["nfe"]) == (1, 3 * plan["nfe"])
    world.generate(*prompts, "--dry-run")
    assert "Done already: 1\nThe other 3: " in capsys.readouterr().out
    assert world.generate(*prompts, "--dry-run", "--steps=21") == 2
    assert files_in(world.out) == before

    world.generate(*prompts)
    assert world.searched == prompts[1:]


def test_a_dry_run_into_a_new_folder_is_refused_where_the_real_command_would_be(world):
    for flag in ("--lora=missing.safetensors", "--reward=missing.py:score"):
        assert world.generate("a", flag, "--dry-run") == 2
        assert "missing" in world.messages
    assert world.generate("a", "--dry-run") == 0
    assert not world.out.exists()

    world.out.mkdir()
    (world.out / "report.html").write_text("the user's own")
    assert world.generate("a", "--dry-run") == 2


def test_hours_follow_from_the_pace_that_this_device_showed(world, printed):
    flags = ["a", "b", "c", "--dry-run", "--device=cpu"]
    spec = describe(str(world.model))
    pace = Pace(pass_seconds=18, decode_seconds=360)
    assert printed(*flags)["total"]["hours"] is None
    paces.remember(spec, "exact", "another device", spec.defaults, pace, conditions="")
    paces.remember(replace(spec, layers=40), "exact", "cpu", spec.defaults, pace, conditions="")
    assert printed(*flags)["total"]["hours"] is None

    paces.remember(spec, "exact", "cpu", spec.defaults, pace, conditions="")
    plan = printed(*flags)
    one_search = plan["nfe"] / 200 + plan["decodes"] / 10
    assert plan["total"]["hours"] == pytest.approx(3 * one_search, rel=1e-3)
    assert printed(*flags, "--gpus=2")["total"]["hours"] == pytest.approx(2 * one_search, rel=1e-3)
    assert printed(*flags, "--frames=65")["total"]["hours"] > 1.8 * plan["total"]["hours"]
    assert printed(*flags, "--speed=fast")["total"]["hours"] is None


def test_json_gives_a_real_runs_summary_however_it_ends(world, printed):
    world.generate("earlier")
    world.failing_prompts = {"bad"}
    summary = printed("earlier", "one", "bad", "two", status=1)
    assert [summary[name] for name in ("done", "done_earlier", "failed", "not_done")] == [2, 1, 1, 0]
    assert [(failure["prompt"], failure["reason"]) for failure in summary["failures"]] == [
        ("bad", "no candidate of bad is usable")
    ]
    assert summary["cost"]["nfe"] == 2 * next(iter(world.records().values()))["nfe"]

    def interrupt(item):
        raise KeyboardInterrupt

    world.before_search = interrupt
    assert printed("one", "three", status=130)["not_done"] == 1
