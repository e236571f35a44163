# ruff: noqa: F811
"""`gears compare` and its page."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect
from scipy import stats

from gears_engine import Item
from gears_engine.cli import main
from gears_engine.core.types import Geometry
from gears_engine.models.catalog import NAMED
from gears_engine.runs.identity import Source
from tests.support.browser import MARKUP, browser, show  # noqa: F401
from tests.support.made_up_runs import candidate, result, snapshot, write_run

PLAIN = {("a", 1): 1, ("a", 2): 3, ("b", 1): 5, ("b", 2): 5, ("c", 1): 2, ("c", 2): 4}
BETTER = {("c", 2): 4, ("c", 1): 1, ("b", 2): 9, ("b", 1): 7, ("a", 2): 4, ("a", 1): 2, ("d", 1): 20}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(name, totals, nfe=100, named=None, **options):
    results = [
        result(Item(*item), [candidate("c0", float(total), named=named, video=None)], nfe=nfe)
        for item, total in totals.items()
    ]
    write_run(Path(name), results, **options)


def compared(capsys, *arguments):
    assert main(["compare", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_items_are_paired_by_prompt_and_seed_and_intervals_are_over_prompts(capsys):
    make("plain", PLAIN, steps=10)
    make("better", BETTER, nfe=300, steps=30)
    before = snapshot(Path("plain")), snapshot(Path("better"))
    figures = compared(capsys, "plain", "better")
    assert (snapshot(Path("plain")), snapshot(Path("better"))) == before

    plain, better = figures["runs"]
    assert (figures["items"], figures["prompts"], better["unpaired_items"]) == (6, 3, 1)
    expected = stats.ttest_rel([3, 8, 2.5], [2, 5, 3]).confidence_interval()
    total = better["differences"]["total"]
    assert total["interval_95"] == pytest.approx(list(expected))
    assert (total["difference"], total["wins"], total["ties"], total["losses"]) == (pytest.approx(7 / 6), 4, 1, 1)
    assert better["differences"]["vq"]["difference"] == pytest.approx(7 / 12)
    assert (plain["settings"], plain["scores"]["total"]["mean"]) == ({"steps": 10}, pytest.approx(10 / 3))
    assert better["cost"] | {"nfe": 300, "flops": 3e11, "seconds": 1.5, "device_seconds": 0.5} == better["cost"]

    assert main(["compare", "plain", "better"]) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("+1.167", "4/1/1", "FLOPs", "steps=30", "1 of the items of better"))


def test_items_of_one_prompt_and_seed_are_told_apart_by_their_ids_and_one_prompt_has_no_interval(capsys):
    make("first", {("a", 1, "x"): 1, ("a", 1, "y"): 5, ("a", 2, "old name"): 1})
    make("second", {("a", 1, "y"): 6, ("a", 1, "x"): 2, ("a", 2, "new name"): 2})
    figures = compared(capsys, "first", "second")
    expected = {"difference": 1, "interval_95": None, "wins": 3, "ties": 0, "losses": 0}
    assert figures["runs"][1]["differences"]["total"] == expected
    assert "at least two prompts" in figures["notes"][0]


def test_code_that_was_edited_between_two_runs_is_named_as_a_difference(capsys):
    for name, code in (("before", "1"), ("again", "1"), ("after", "2")):
        make(name, PLAIN, sources={"method": Source("mine.py:climb", fingerprint=code)})
    assert compared(capsys, "before", "again")["notes"] == []
    assert compared(capsys, "before", "after")["notes"] == ["The runs differ in the code of mine.py:climb."]


def test_a_run_of_an_earlier_release_gets_its_flops_from_its_passes(capsys):
    make("new", {("a", 1): 1})
    make("old", {("a", 1): 2})
    record = json.loads(Path("old/results.jsonl").read_text())
    del record["flops"], record["device_seconds"], record["size"]
    Path("old/results.jsonl").write_text(json.dumps(record) + "\n")
    cost = compared(capsys, "new", "old")["runs"][1]["cost"]
    assert (cost["flops"], cost["device_seconds"]) == (100 * NAMED["mini"].pass_flops(Geometry(32, 32, 5)), None)


def combination(**parts):
    described = {label: {"weight": weight, "known_by": known_by} for label, (weight, known_by) in parts.items()}
    return {
        "reward": Source("several", fingerprint=str(parts)),
        "environment": {"reward": {"class": "CombinedReward", "parts": described}},
        "named": dict.fromkeys(parts, 1.0),
    }


OWN = {"reward": Source("own.py:judge", fingerprint="1")}


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({}, {"reward": Source("siglip", revision="7f")}, "mini and siglip"),
        (OWN, {"reward": Source("own.py:judge", fingerprint="2")}, "the code or the weights of own.py:judge"),
        ({}, {"reward_weights": [1, 1, 2]}, "reward_weights"),
        ({}, combination(mini=(1, "mini"), judge=(0.5, "1")), "mini and several"),
        (combination(mini=(1, "mini"), judge=(0, "1")), combination(mini=(0, "mini"), judge=(1, "1")), "differ"),
    ],
)
def test_different_rewards_are_refused(capsys, first, second, cause):
    make("first", {("a", 1): 1}, **first)
    make("second", {("a", 1): 1}, **second)
    assert main(["compare", "first", "second"]) == 2
    message = capsys.readouterr().err
    assert "different rewards" in message and cause in message
    assert not Path("comparison.html").exists()


def test_a_reward_of_weight_0_is_no_obstacle_and_is_compared_if_it_is_the_same_one(capsys):
    make("alone", {("a", 1): 1}, **OWN)
    make("watched", {("a", 1): 1}, **combination(judge=(1, "1"), watch=(0, "x")))
    make("also", {("a", 1): 1}, **combination(judge=(1, "1"), watch=(0, "x")))
    make("edited", {("a", 1): 1}, **combination(judge=(1, "1"), watch=(0, "y")))
    for other, named in (("alone", []), ("also", ["judge", "watch"]), ("edited", ["judge"])):
        assert list(compared(capsys, "watched", other)["runs"][0]["scores"]) == ["total", "vq", "mq", "ta", *named]


def test_runs_of_different_rewards_are_compared_once_one_reward_has_scored_them_all(capsys):
    make("plain", PLAIN)
    make("better", BETTER, **OWN)
    Path("dark.py").write_text("def dark(video, prompt, fps): return -video.float().mean()")
    figures = compared(capsys, "plain", "better", "--reward", "dark.py:dark")
    (total,) = figures["runs"][1]["differences"].values()
    assert (total["difference"], total["losses"]) == (pytest.approx(-70 / 6, abs=1), 4)
    assert "MP4s" in figures["notes"][-1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["plain"], "at least two runs"),
        (["plain", "./plain"], "named twice"),
        (["plain", "absent"], "not a run folder"),
        (["plain", "reseeded"], "the same --seed"),
        (["plain", "reseeded", "--out", "mine.html"], "was not written by gears"),
        (["plain", "reseeded", "--reward-weights", "1,2,3"], "go with --reward"),
    ],
)
def test_a_comparison_that_cannot_be_made_is_refused(capsys, arguments, cause):
    make("plain", {("a", 1): 1})
    make("reseeded", {("a", 2): 1})
    Path("mine.html").write_text("mine")
    assert main(["compare", *arguments]) == 2
    assert cause in capsys.readouterr().err
    assert Path("mine.html").read_text() == "mine"


def test_the_page_plots_score_against_cost_and_plays_the_videos_side_by_side(tmp_path, capsys, show):
    odd_name = "50% #1 <b>猫"
    make("plain", PLAIN | {(MARKUP, 1): 3})
    make(odd_name, BETTER | {(MARKUP, 1): 3}, nfe=300)
    compared(capsys, "plain", odd_name, "--out", "pages/both.html")
    page = show(tmp_path / "pages" / "both.html")

    left, right = (point.bounding_box() for point in page.locator("svg").first.locator("circle").all())
    assert left["x"] < right["x"] and left["y"] > right["y"]
    expect(page.locator("#scores tbody tr").nth(1)).to_contain_text("+0.88")
    page.select_option("#sort", f"Where {odd_name} gains most")
    assert page.locator("h2").all_text_contents()[:2] == ["b", "b"]
    assert MARKUP in page.text_content("main") and page.locator("b").count() == 0

    first = page.locator("article").first
    first.scroll_into_view_if_needed()
    expect(first.locator("figcaption")).to_contain_text(["Total 5.00", "Total 9.00 (+4.00)"])
    page.wait_for_function("() => [...$('article').querySelectorAll('video')].every(each => each.currentTime > 0)")
    ours, theirs = (video.bounding_box() for video in first.locator("video").all())
    assert ours["y"] == theirs["y"] and ours["x"] < theirs["x"]
