# ruff: noqa: F811
"""The report, in a real browser."""

import io
import itertools
import json
import random
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from gears_engine.core.errors import InputError
from gears_engine.core.items import MAX_SEED, Item
from gears_engine.core.result import Cost, Result
from gears_engine.core.types import Candidate, Fallback, Scores
from gears_engine.runs.folder import RunFolder
from gears_engine.runs.identity import Identity
from gears_engine.runs.layout import RESULTS
from gears_engine.runs.report import write_report
from tests.support.browser import MARKUP, browser, show  # noqa: F401

COLOURS = [(200, 40, 40), (40, 200, 40), (40, 40, 200), (128, 128, 128)]
STRIPES = np.broadcast_to(np.repeat(np.array(COLOURS, np.uint8), 16, axis=0), (8, 64, 64, 3))


def result(item, rewritten="a cat, in sharp focus", winner="c0.1", fallbacks=(), kept=None):
    candidates = [
        Candidate("c0", None, 0, item.prompt, Scores(0.1, 0.2, 0.7, 1), "recycled", kept),
        Candidate("c1", None, 0, item.prompt, Scores(0.5, 0.5, 1, 2), "elite"),
        Candidate("c2", None, 0, item.prompt, None, "invalid"),
        Candidate("c0.1", "c0", 1, rewritten, Scores(0.5, 1, 1.5, 3), "final", kept),
    ]
    scores = next(candidate.scores for candidate in candidates if candidate.id == winner)
    return Result(item.seeded(), "gears", STRIPES, 8, winner, scores, candidates, list(fallbacks), Cost(712), 1.5)


def run(folder, results, settings=None, environment=None):
    with RunFolder(folder, Identity(settings or {})) as writer:
        writer.begin(environment or {})
        for each in results:
            writer.keep_image(each.item)
        return [writer.add(each) for each in results]


def test_videos_play_enlarged_and_in_the_right_colours_after_the_folder_moved(tmp_path, show):
    run(tmp_path / "run", [result(Item("a cat"), kept=STRIPES)])
    write_report(tmp_path / "run")
    page = show((tmp_path / "run").rename(tmp_path / "50% #1 猫") / "report.html")
    expect(page.locator("video")).to_have_count(5)
    for video in page.locator("video").all():
        video.scroll_into_view_if_needed()
        page.wait_for_function("video => video.currentTime > 0.2", arg=video.element_handle())
        pixels = np.asarray(Image.open(io.BytesIO(video.screenshot())).convert("RGB"), int)
        height, width, _ = pixels.shape
        assert min(height, width) > 64
        # Without a GPU, Chromium's conversion puts saturated blue up to 9 off. The wrong matrix shows in red and green.
        assert (np.abs(pixels[height // 2, width // 8 :: width // 4] - COLOURS) <= (4, 4, 12)).all()


def test_the_summary_and_the_lineage_show_what_the_search_did(tmp_path, show):
    fallbacks = [Fallback("diagnosis", "timed out", "c0"), Fallback("text", "too long")]
    cat, dog = result(Item("a cat", MAX_SEED)), result(Item("a dog"), winner="c1", fallbacks=fallbacks)
    records = run(tmp_path, [cat, dog, result(Item("a fox"))], {"steps": 50}, {"versions": {"torch": "2.11"}})
    (tmp_path / records[0]["video"]).unlink()
    page = show(write_report(tmp_path))
    expect(page.locator("#summary dd")).to_have_text(["3", "2.67", "67%", "+0.67", "2"])
    expect(page.locator("#setup dt, #setup dd")).to_have_text(["steps", "50", "versions.torch", "2.11"])
    first = page.locator("article").first
    expect(first).to_contain_text(f"seed {MAX_SEED}")
    expect(first).to_contain_text("The video is missing")
    expect(first.locator("td:first-child")).to_have_text(["c0", "↳ c0.1", "c1", "c2"])
    expect(first.locator(".badge")).to_have_text(["recycled", "final", "winner", "elite", "invalid"])
    expect(first.locator(".won .number")).to_have_text(["1", "0.50", "1.00", "1.50", "3.00", "+2.00"])
    expect(first.locator(".won ins")).to_have_text([", in sharp focus"])
    expect(page.locator(".fallback")).to_have_text(
        ["Fallback in diagnosis of c0: timed out", "Fallback in text: too long"]
    )


def test_markup_in_any_text_stays_text(tmp_path, show):
    item = Item(f"prompt {MARKUP}", 1, f"name {MARKUP}", f"negative {MARKUP}")
    found = result(item, f"rewritten {MARKUP}", fallbacks=[Fallback("text", f"reason {MARKUP}")])
    run(tmp_path, [found], {f"key {MARKUP}": f"setting {MARKUP}"}, {"device": f"device {MARKUP}"})
    page = show(write_report(tmp_path))
    shown = page.text_content("header") + page.text_content("main")
    for label in ("prompt", "name", "negative", "rewritten", "reason", "key", "setting", "device"):
        assert f"{label} {MARKUP}" in shown
    assert page.locator("b").count() == 0


def test_ten_thousand_items_can_be_paged_searched_sorted_and_filtered(tmp_path, show):
    [record] = run(tmp_path, [result(Item("a cat"))])
    with (tmp_path / RESULTS).open("w") as file:
        for i in range(10_000):
            changes = {
                "prompt": f"Scene {i}",
                "seed": 42,
                "video": f"videos/{i}.mp4",
                "scores": record["scores"] | {"total": -abs(i - 1234)},
                "fallbacks": [{"stage": "text", "reason": f"cut{i}!", "candidate": None}] * (i % 1000 == 999),
            }
            print(json.dumps(record | changes), file=file)
    page = show(write_report(tmp_path))

    def shows(numbers):
        expect(page.locator("h2")).to_have_text([f"Scene {i}" for i in numbers])
        assert page.locator("video").count() <= 20

    shows(range(20))
    page.click("#next")
    shows(range(20, 40))
    page.fill("#page", "9999")
    page.press("#page", "Enter")
    shows(range(9980, 10_000))
    expect(page.locator("#next")).to_be_disabled()
    page.fill("#search", "7777 SHARP scene")
    shows([7777])
    page.fill("#search", "cut2999!")
    shows([2999])
    page.fill("#search", "(.*")
    expect(page.locator("#empty")).to_have_text("No item matches.")
    page.fill("#search", "")
    page.check("#fallbacks")
    shows(range(999, 10_000, 1000))
    page.select_option("#sort", "Lowest total")
    shows([*range(9999, 1000, -1000), 999])


def test_failures_results_no_longer_asked_for_and_the_expanded_prompt_are_shown(tmp_path, show):
    cat, dog = Item("a cat", 1), Item(f"a dog {MARKUP}", 2, "shot2")
    expanded = replace(result(cat, "a cat at dusk, in sharp focus"), expanded_prompt="a cat at dusk")
    run(tmp_path, [expanded, result(Item("a kat"))])
    with RunFolder(tmp_path) as folder:
        folder.plan([cat, dog])
        folder.begin({})
        folder.fail(dog, InputError(f"reason {MARKUP}"))
    page = show(write_report(tmp_path))
    expect(page.locator("#count")).to_have_text("2 of 2 items, and 1 failed")
    expect(page.locator("#failures .failure")).to_be_visible()
    assert page.locator("#failures .text").all_text_contents() == [dog.prompt, "id shot2 · seed 2", f"reason {MARKUP}"]
    expect(page.locator("#unasked")).to_contain_text("1 result no longer asked for")
    expect(page.locator("article > div ins")).to_have_text([" at dusk", ", in sharp focus", "cat, in sharp focus"])
    page.fill("#search", "no longer asked")
    expect(page.locator("h2")).to_have_text(["a kat"])


def beam_search(item, steps=50):
    """Like the default `dlbs` search: 8 look-aheads at each step, of which 4 go on."""
    candidates = []
    for step in range(1, steps + 1):
        for number in range(8):
            parent = f"s{step - 1}-{number // 2}" if step > 1 else None
            route = "final" if step == steps else ("elite", "discarded")[number // 4]
            candidates.append(Candidate(f"s{step}-{number}", parent, step, item.prompt, Scores(1, 2, 3, 6), route))
    return replace(result(item), method="dlbs", candidates=candidates, winner=f"s{steps}-0")


def test_a_beam_search_is_shown_in_its_own_terms_and_its_long_tree_is_folded(tmp_path, show):
    run(tmp_path, [beam_search(Item("a cat"))])
    page = show(write_report(tmp_path))
    expect(page.locator("article .figures")).to_contain_text("Winning beam")
    assert "repair" not in page.inner_text("body").lower()
    expect(page.locator("tr")).to_have_count(0)
    page.get_by_text("Candidates (400)").click()
    expect(page.get_by_text("Step 50: 8 candidates, with the winner")).to_be_visible()
    page.get_by_text("Step 7: 8 candidates").click()
    expect(page.locator("tbody .badge")).to_have_text(["kept"] * 4 + ["pruned"] * 4)
    expect(page.locator("#legend")).to_contain_text("The beam ends at this step")


@pytest.mark.parametrize(
    ("method", "label"), [("best-of-n", "sample"), ("evosearch", "offspring"), ("own.py:constructor", "candidate")]
)
def test_only_gears_is_said_to_repair(tmp_path, show, method, label):
    run(tmp_path, [replace(result(Item("a cat")), method=method)])
    page = show(write_report(tmp_path))
    expect(page.locator("article dt")).to_have_text(["VQ", "MQ", "TA", "Total", f"Winning {label}"])
    expect(page.locator("#summary dt")).to_have_text(["Items", "Mean total", "Fallbacks"])


def test_typing_in_the_search_box_builds_no_card_again(tmp_path, show):
    run(tmp_path, [beam_search(Item(f"a cat, take {number}", seed=0), steps=5) for number in range(6)])
    page = show(write_report(tmp_path))
    page.evaluate("() => { window.built = 0; document.createElement = () => { built++; }; }")
    page.locator("#search").press_sequentially("take 3")
    expect(page.locator("h2")).to_have_text(["a cat, take 3"])
    page.fill("#search", "")
    expect(page.locator("h2")).to_have_text([f"a cat, take {number}" for number in range(6)])
    assert page.evaluate("built") == 0


def test_after_opening_a_video_and_going_back_the_controls_and_the_list_agree(tmp_path, show):
    [record] = run(tmp_path, [result(Item("a cat"), fallbacks=[Fallback("text", "too long")])])
    with (tmp_path / RESULTS).open("a") as file:
        for number in range(60):
            changes = {"prompt": f"dog {number}", "video": f"videos/{number}.mp4", "seconds": number}
            changes["fallbacks"] = record["fallbacks"] if number % 2 else []
            (tmp_path / changes["video"]).hardlink_to(tmp_path / record["video"])
            print(json.dumps(record | changes), file=file)
    page = show(write_report(tmp_path))
    page.fill("#search", "dog")
    page.select_option("#sort", "Slowest")
    page.check("#fallbacks")
    page.click("#next")
    page.get_by_role("link", name="MP4").first.click()
    page.wait_for_url("**/19.mp4")
    page.go_back()

    expect(page.locator("h2")).to_have_text([f"dog {number}" for number in range(19, 0, -2)])
    assert [page.input_value(control) for control in ("#search", "#sort", "#page")] == ["dog", "Slowest", "2"]
    expect(page.locator("#fallbacks")).to_be_checked()


@pytest.mark.parametrize("width", [320, 800, 1120])
def test_the_legend_explains_the_words_and_no_score_is_out_of_view_in_a_narrow_window(tmp_path, show, width):
    run(tmp_path, [result(Item("a cat " * 30), rewritten="x" * 300, kept=STRIPES)])
    page = show(write_report(tmp_path))
    page.set_viewport_size({"width": width, "height": 700})
    explained = page.locator("#legend dt").all_inner_texts()
    assert {"VQ", "MQ", "TA", "NFE", "elite", "recycled", "discarded", "final", "invalid"} <= set(explained)
    edges = page.eval_on_selector_all(".number, dd", "all => all.map(each => each.getBoundingClientRect().right)")
    assert max(edges) <= width
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    expect(page.locator(".won [data-label=Total]")).to_be_visible()


def test_a_parent_and_its_repair_play_large_side_by_side_and_in_step(tmp_path, show):
    run(tmp_path, [result(Item("a cat"), kept=np.repeat(STRIPES, 3, axis=0))])
    page = show(write_report(tmp_path))
    stage = page.locator(".stage")
    stage.scroll_into_view_if_needed()
    expect(stage.locator("strong")).to_have_text(["draft c0", "repair c0.1"])
    page.evaluate("() => { window.pair = [...document.querySelectorAll('.stage video')]; }")
    page.wait_for_function("() => pair.every(each => each.currentTime > 0.1)")
    left, right = (video.bounding_box() for video in stage.locator("video").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
    assert min(left["width"], left["height"]) >= 400

    are_together = "pair.every(each => !each.paused) && Math.abs(pair[0].currentTime - pair[1].currentTime) < 0.06"
    time_of_rejoining = f"""async () => {{
        pair[0].currentTime = 1;
        pair[1].currentTime = 2.5;
        while (!({are_together})) await new Promise(requestAnimationFrame);
        return pair[0].currentTime;
    }}"""
    assert page.evaluate(time_of_rejoining) >= 1  # Starting again would bring them together too.
    stage.get_by_label("Position").fill("0.9")
    assert page.evaluate("pair.map(each => each.currentTime)") == pytest.approx([2.7, 2.7], abs=0.01)
    stage.get_by_text("Play").click()
    page.wait_for_function(f"() => pair[0].currentTime < 2 && {are_together}")


def test_a_rewrite_shows_what_was_removed_and_added_also_in_chinese(tmp_path, show):
    english = result(Item("a blurry cat sits on a mat"), "a cat runs fast on a cat mat")
    chinese = result(Item("一只猫在草地上睡觉"), "一只猫在雪山上跳舞")
    run(tmp_path, [english, chinese])
    page = show(write_report(tmp_path))
    expect(page.locator(".won del")).to_have_text(["blurry ", "sits", "草地", "睡觉"])
    expect(page.locator(".won ins")).to_have_text(["runs fast", "cat ", "雪山", "跳舞"])

    choose = random.Random(0)
    texts = ["".join(choose.choices(["a", "cat", " ", " ", ",", "猫", "🐨"], k=size % 25)) for size in range(400)]
    choose.shuffle(texts)
    pairs = [*itertools.pairwise(texts), ("a b " * 5000, "b c " * 5000)]
    diffs = page.evaluate("pairs => pairs.map(pair => wordDiff(...pair))", [list(pair) for pair in pairs])
    for pair, runs in zip(pairs, diffs, strict=True):
        sides = ["".join(run.get("same") or run[side] for run in runs) for side in ("removed", "added")]
        assert tuple(sides) == pair


def test_the_first_frame_and_named_scores_are_shown_and_one_number_only_once(tmp_path, show):
    scores = Scores(2, 2, 2, 2, {"own": 2, f"name {MARKUP}": -0.00123, "lost": None})
    item = Item("a cat", image=Image.new("RGB", (48, 32), "red"))
    found = replace(result(item), scores=scores, winner="c0", candidates=[Candidate("c0", None, 0, "a cat", scores)])
    run(tmp_path, [found])
    page = show(write_report(tmp_path))
    page.wait_for_function("() => document.querySelector('article img').naturalWidth === 48")
    names = ["Total", "own", f"name {MARKUP}", "lost", "Winning draft"]
    assert page.locator("article dt").all_text_contents() == names
    expect(page.locator("article dd")).to_have_text(["2.00", "2.00", "-0.0012", "\u2013", "c0"])
    expect(page.locator(".won .named")).to_contain_text("own 2.00")
    page.select_option("#sort", "Highest own")


def test_scores_from_two_decoders_are_never_subtracted(tmp_path, show):
    def scores(total):
        return Scores(0, 0, 1, total)

    candidates = [
        Candidate("c0", None, 0, "a cat", scores(10), "recycled", is_preview=True, preview_scores=scores(10)),
        Candidate("c0.1", "c0", 1, "a cat", scores(3), preview_scores=scores(11)),
    ]
    run(tmp_path, [replace(result(Item("a cat")), candidates=candidates)])
    page = show(write_report(tmp_path))
    expect(page.locator(".won [data-label='vs parent']")).to_have_text("+1.00")
    expect(page.locator("article .figures")).to_contain_text("Gain+1.00")
    expect(page.locator("tbody tr").first).to_contain_text("tiny decoder")


def test_a_run_with_no_finished_item_has_a_report(tmp_path, show):
    run(tmp_path, [])
    page = show(write_report(tmp_path))
    expect(page.get_by_text("No item has finished yet.")).to_be_visible()
    assert "NaN" not in page.text_content("header")


def test_a_failure_keeps_the_earlier_report(tmp_path):
    with pytest.raises(InputError, match="not a run folder"):
        write_report(tmp_path)
    run(tmp_path, [])
    earlier = write_report(tmp_path).read_bytes()
    (tmp_path / RESULTS).write_text("damaged\n")
    with pytest.raises(InputError, match="line 1"):
        write_report(tmp_path)
    assert (tmp_path / "report.html").read_bytes() == earlier
