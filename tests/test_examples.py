"""Each script in `examples`, as a user runs it."""

import json
import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capfd):
    def run_example(name):
        monkeypatch.chdir(tmp_path)
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capfd.readouterr().out

    return run_example


def best_by(column, output):
    scores = re.findall(rf"^(\S+) .*{column} ([\d.]+)", output, re.MULTILINE)
    highest = max(float(score) for _, score in scores)
    return [name for name, score in scores if float(score) == highest]


def test_the_own_method_climbs_for_the_rounds_that_it_is_set_to(run_example):
    output = run_example("own_method.py")
    assert re.findall(r"^(\S+) +total", output, re.MULTILINE) == ["c0", "c1", "c2", "climb1", "climb2"]
    assert re.search(r"(\S+) won", output)[1] in best_by("total", output)


def test_the_own_reward_picks_the_winner_while_another_watches(run_example):
    output = run_example("own_reward.py")
    assert re.search(r"(\S+) won", output)[1] in best_by("liveliness", output)
    assert output.count("mini ") == 4


def test_the_preference_set_has_videos_and_latents_for_its_pairs(run_example, tmp_path):
    output = run_example("preference_set.py")
    pairs = tmp_path / "preference-pairs"
    rows = [json.loads(line) for line in (pairs / "metadata.jsonl").read_text().splitlines()]
    assert len(rows) >= 2
    for row in rows:
        assert row["chosen_file_name"] in output
        assert (pairs / row["rejected_file_name"]).is_file() and (pairs / row["rejected_latent"]).is_file()
