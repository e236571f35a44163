"""`gears-bench quality`: what its rows cost, and that they are compared on one scale."""

import json

import pytest
from PIL import Image

from gears_bench import comparison, quality_rows
from gears_bench.cli import main
from gears_engine import Engine

SMALL = ["--model", "mini", "--device", "cpu", "--size", "32x32", "--frames", "5", "--steps", "2", "--searches", "2"]


@pytest.fixture
def compare(capfd):
    def compare(*arguments):
        assert main(["quality", *SMALL, *arguments, "--json"]) == 0
        return json.loads(capfd.readouterr().out)

    return compare


def test_a_row_cannot_win_by_scaling_its_reward(compare):
    rows = ["--row", "plain", "--row", "doubled", "reward_weights=4,2,2"]
    table = compare("--method", "best-of-n", "--population", "2", "--reward-weights", "2,1,1", *rows)["quality"]
    doubled = table["doubled"]
    assert doubled == table["plain"]
    assert doubled["total_win_tie_loss"] == [0, 2, 0]
    assert doubled["total"][0] == pytest.approx(2 * doubled["vq"] + doubled["mq"] + doubled["ta"], rel=1e-3)
    assert doubled["total"][0] > 0


def test_expanded_rows_are_costed_and_paired_with_each_other(compare, monkeypatch, tmp_path):
    names = ["best-of-7", "one sample, expanded", "best-of-7, expanded", "GEARS, expanded"]
    monkeypatch.setattr(quality_rows, "ROWS", {name: quality_rows.ROWS[name] for name in names})
    figures = compare("--plot", str(tmp_path / "plot.png"))

    table = figures["quality"]
    costs = [(row["nfe"], row["decodes"], row["mllm_calls"]) for row in table.values()]
    assert costs == [(28, 7, 0), (4, 1, 1), (28, 7, 1), (36, 10, 5)]
    assert table["GEARS, expanded"]["pass_equivalents"] == pytest.approx(36 + 10 * (221 + 30) / 105.8, abs=0.03)

    mean = {name: row["total"][0] for name, row in table.items()}
    assert mean["best-of-7, expanded"] != mean["best-of-7"]
    for reference, section in (("best-of-7", table), ("best-of-7, expanded", figures["against best-of-7, expanded"])):
        gain, _ = section["GEARS, expanded"]["total_gain"]
        assert gain == pytest.approx(mean["GEARS, expanded"] - mean[reference], abs=2e-4)


def test_a_row_gets_a_diagnoser_that_the_flags_alone_would_not_load(compare):
    rows = ["--row", "plain", "--row", "expanded", "expand-prompt=true"]
    table = compare("--method", "base", "--no-diagnosis", "--decode-cost", "10", *rows)["quality"]
    costs = [(row["mllm_calls"], row["fallbacks"], row["pass_equivalents"]) for row in table.values()]
    assert costs == [(0, 0, 14), (1, 0, 14)]


def test_other_processes_take_the_same_held_out_measure(compare, monkeypatch):
    row = ["--row", "one", "method=base", "steps=12", "size=64x64"]
    here = compare(*row)["quality"]["one"]["held_out"]
    monkeypatch.setattr(comparison, "_VIDEOS_WORTH_PROCESSES", 0)
    monkeypatch.setattr(comparison, "_MOST_PROCESSES", 1)
    assert compare(*row)["quality"]["one"]["held_out"] == pytest.approx(here, rel=1e-3)
    assert min(here) > 0


OWN = """
async def lazy(ctx, *, drafts: int = 1):
    return ctx.best(await ctx.gather(ctx.draft(number) for number in range(drafts)))

def red(video, prompt, fps):
    return video[..., 0].float().mean()
"""


def test_a_users_method_is_set_against_best_of_n_at_its_cost_under_a_users_reward(compare, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    method = ["--method", f"{tmp_path}/own.py:lazy", "--set", "drafts=3"]
    figures = compare(*method, "--reward", f"{tmp_path}/own.py:red", "--reward", "mini:0")
    assert list(figures["quality"]) == ["best-of-3", "one sample", "GEARS", "own.py:lazy"]
    own = figures["quality"]["own.py:lazy"]
    assert (figures["against"], own["nfe"], own["total_win_tie_loss"]) == ("best-of-3", 12, [0, 2, 0])
    assert own["total"] == own["named.red"] != own["named.mini"]

    rows = ["--row", "three", "--row", "two", "set=drafts=2", "--row", "other", "method=base"]
    assert [row["nfe"] for row in compare(*method, *rows)["quality"].values()] == [12, 8, 4]


def test_finished_rows_are_saved_when_a_later_one_is_stopped_and_items_keep_their_images(tmp_path, monkeypatch):
    for colour in ("red", "blue"):
        Image.new("RGB", (32, 32), colour).save(tmp_path / f"{colour}.png")
    (tmp_path / "prompts.csv").write_text("prompt,image\na red circle,red.png\na blue square,\n")
    images = []
    generate_many = Engine.generate_many

    def stopped_at_the_third(engine, items, **changes):
        if len(images) == 2:
            raise KeyboardInterrupt
        images.append([item.image.name for item in items])
        return generate_many(engine, items, **changes)

    monkeypatch.setattr(Engine, "generate_many", stopped_at_the_third)
    inputs = ["--prompts", tmp_path / "prompts.csv", "--image", tmp_path / "blue.png", "--method", "base"]
    rows = ["--row", "a", "--row", "b", "--row", "c", "--against", "c", "--save", tmp_path / "saved.json"]
    assert main(["quality", *SMALL, *map(str, inputs + rows)]) == 130
    saved = json.loads((tmp_path / "saved.json").read_text())
    assert (list(saved["quality"]), saved["unfinished"]) == (["a", "c"], ["b"])
    assert saved["quality"]["a"]["total_win_tie_loss"] == [0, 2, 0]
    assert images[0] == ["red.png", "blue.png"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--row", "a", "--row", "a", "steps=3"], "a name of its own"),
        (["--against", "GEARS", "--against", "nobody"], "--against must be one of"),
        (["--no-diagnosis", "--against", "GEARS, expanded"], "--against must be one of"),
        (["--decode-cost", "nan"], "--decode-cost must be"),
    ],
)
def test_a_comparison_that_cannot_be_made_is_refused(capfd, arguments, cause):
    assert main(["quality", *SMALL, *arguments]) == 2
    assert cause in capfd.readouterr().err
