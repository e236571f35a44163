import json
from dataclasses import replace

from gears_bench import random_backbone
from gears_bench.cli import main
from gears_engine.mini import MiniReward
from gears_engine.models.catalog import NAMED
from tests.support.small_shapes import small_config

SMALL = ["--device=cpu", "--steps=3", "--frames=5", "--size=32x32", "--population=2"]


def test_the_server_and_generate_many_are_timed_on_the_same_videos(capsys):
    assert main(["serve", "--searches=2", "--samples=1", "--json", *SMALL]) == 0
    printed = capsys.readouterr()
    figures = json.loads(printed.out)
    assert figures["identical_videos"] == "2 of 2"
    assert [len(side["seconds"]) for side in figures["throughput"].values()] == [2, 2]
    assert list(figures["one_sample"]) == ["alone", "behind_six"]

    rounds = [line.split(":")[0] for line in printed.err.splitlines() if line.startswith("Round")]
    assert rounds == ["Round 1, generate_many", "Round 1, server", "Round 2, server", "Round 2, generate_many"]


def test_a_published_model_is_served_with_random_weights(monkeypatch, capsys):
    monkeypatch.setitem(NAMED, "wan-1.3b", replace(NAMED["wan-1.3b"], heads=2, head_dim=32, layers=3))
    monkeypatch.setattr(random_backbone, "published_config", small_config)
    monkeypatch.setattr("gears_bench.workload.random_videoalign", lambda *_: MiniReward())
    command = ["serve", "--model=wan-1.3b", "--random-weights", "--searches=2", "--rounds=1", "--samples=1", *SMALL]
    assert main([*command, "--reward=mini"]) == 2
    assert "cannot be used with --reward" in capsys.readouterr().err
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["identical_videos"] == "2 of 2"
