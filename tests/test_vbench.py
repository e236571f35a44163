"""VBench's prompts, folder of videos and scores, on made-up files in its formats."""

import io
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gears_bench.cli import main as bench
from gears_engine.cli import main
from gears_engine.run_folder import FORMAT
from gears_engine.vbench.export import export
from gears_engine.vbench.suites import subset

SUITES = {
    "color": [f"a thing of colour {i}" for i in range(20)],
    "scene": ["prompt", '{"odd": 1}', "caf\u00e9, at night", *(f"place {i}" for i in range(17))],
}
QUALITY = "subject_consistency background_consistency temporal_flickering motion_smoothness dynamic_degree"
QUALITY += " aesthetic_quality imaging_quality"
SEMANTIC = "object_class multiple_objects human_action color spatial_relationship scene appearance_style"
SEMANTIC += " temporal_style overall_consistency"
RAW = {name: 0.2 + 0.05 * i for i, name in enumerate(f"{SEMANTIC} {QUALITY}".split())}


@pytest.fixture
def vbench(tmp_path):
    folder = tmp_path / "prompts" / "prompts_per_dimension"
    folder.mkdir(parents=True)
    (folder.parent / "all_dimension_cn.txt").write_text("not a suite")
    for name, prompts in SUITES.items():
        (folder / f"{name}.txt").write_text("\n".join(reversed(prompts)), encoding="utf-8")
    entries = [{"prompt_en": prompt, "dimension": [name, "other"]} for name in SUITES for prompt in SUITES[name]]
    (tmp_path / "VBench_full_info.json").write_text(json.dumps(entries))
    return tmp_path


def test_every_source_gives_the_same_seeded_subset(vbench, capsys):
    def printed(source, seed="0"):
        assert main(["vbench-prompts", str(vbench / source), "--per-dimension", "3", "--seed", seed]) == 0
        return capsys.readouterr().out

    first = printed("VBench_full_info.json")
    assert first == printed("") == printed("prompts") == printed("prompts/prompts_per_dimension") != printed("", "1")
    assert [json.loads(line)["dimension"] for line in first.splitlines()] == ["color"] * 3 + ["scene"] * 3


def test_generate_reads_the_subset_from_standard_input(vbench, capsys, monkeypatch):
    main(["vbench-prompts", str(vbench / "VBench_full_info.json"), "--per-dimension", "99"])
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(capsys.readouterr().out.encode())))
    assert main(["generate", "--prompts", "-", "--dry-run", "--json"]) == 0
    prompts = [item["prompt"] for item in json.loads(capsys.readouterr().out)["items"]]
    assert sorted(prompts) == sorted(SUITES["color"] + SUITES["scene"])


def test_a_prompt_in_two_suites_is_replaced_in_the_second():
    chosen = subset({"a": ["x", "y", "z", "w"], "b": ["x", "y", "z", "w"]}, 2, 0)
    assert sorted(chosen["a"] + chosen["b"]) == ["w", "x", "y", "z"]


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "cannot read"), ("a cat", "not JSON"), ("[]", "no prompts"), ('[{"prompt_en": "a"}]', "entry 1")],
)
def test_a_bad_source_of_prompts_is_refused(tmp_path, capsys, text, message):
    if text:
        (tmp_path / "info.json").write_text(text)
    assert main(["vbench-prompts", str(tmp_path / "info.json")]) == 2
    assert message in capsys.readouterr().err


def write_run(folder, items):
    """Each video holds its own prompt and seed."""
    (folder / "videos").mkdir(parents=True, exist_ok=True)
    (folder / "run.json").write_text(json.dumps({"format": FORMAT}))
    with (folder / "results.jsonl").open("w") as results:
        for number, (prompt, seed) in enumerate(items):
            (folder / f"videos/{number}.mp4").write_bytes(f"{prompt} {seed}".encode())
            print(json.dumps({"prompt": prompt, "seed": seed, "video": f"videos/{number}.mp4"}), file=results)
    return folder


def contents(folder):
    return {file.name: file.read_bytes().decode() for file in folder.iterdir()}


@pytest.fixture
def exported(tmp_path, capsys):
    def exported(items, *flags):
        run = write_run(tmp_path / "run", items)
        status = main(["export-vbench", str(run), str(tmp_path / "flat"), "--videos-per-prompt", "2", *flags])
        return status, contents(tmp_path / "flat"), capsys.readouterr().err

    return exported


def test_a_real_run_is_named_by_its_original_prompt(tmp_path):
    small = ["--model", "mini", "--size", "32x32", "--frames", "5", "--steps", "2", "--population", "1"]
    assert main(["generate", "a red circle", "--videos-per-prompt", "5", "--out", str(tmp_path / "run"), *small]) == 0
    assert main(["export-vbench", str(tmp_path / "run"), str(tmp_path / "flat")]) == 0
    assert {file.name: file.read_bytes() for file in (tmp_path / "flat").iterdir()} == {
        f"a red circle-{i}.mp4": next(tmp_path.glob(f"run/videos/*-s{42 + i}-*")).read_bytes() for i in range(5)
    }


def test_an_unfinished_run_is_incomplete_and_can_be_exported_again(exported, tmp_path):
    (tmp_path / "prompts.txt").write_text("a\nb\nc")
    flags, items = ("--prompts", str(tmp_path / "prompts.txt")), [("a", 8), ("b", 8), ("a", 7)]
    status, files, messages = exported(items, *flags)
    assert (status, files) == (1, {"a-0.mp4": "a 7", "a-1.mp4": "a 8", "b-1.mp4": "b 8"})
    assert "'b': the run has no video 0 of" in messages
    assert "'c': the run has no video 0, 1 of" in messages
    status, files, _ = exported([*items, ("b", 7), ("c", 7), ("c", 8)], *flags)
    assert (status, len(files)) == (0, 6)


def test_nothing_is_overwritten_and_strays_are_reported(exported, tmp_path):
    (tmp_path / "flat").mkdir()
    (tmp_path / "flat" / "a-0.mp4").write_text("old")
    (tmp_path / "flat" / "notes.txt").write_text("mine")
    status, files, messages = exported([("a", 1), ("a", 2)])
    assert (status, files) == (1, {"a-0.mp4": "old", "a-1.mp4": "a 2", "notes.txt": "mine"})
    assert "'a-0.mp4' exists with other contents" in messages
    assert "'notes.txt' is in" in messages


@pytest.mark.parametrize(("prompt", "message"), [("../up", "slash"), ("a\0b", "NUL"), ("\u00e9" * 125, "256 bytes")])
def test_a_prompt_that_cannot_be_a_name_is_reported(exported, prompt, message):
    status, files, messages = exported([(text, seed) for text in (prompt, "x" * 249) for seed in (1, 2)])
    assert (status, len(files)) == (1, 2)
    assert message in messages


def test_prompts_that_differ_only_in_case_are_pointed_out(exported):
    status, files, messages = exported([(prompt, seed) for prompt in ("a Cat", "a cat") for seed in (1, 2)])
    assert (status, len(files)) in ((0, 4), (1, 2))  # The second on a disk that ignores case.
    assert "differ only in case" in messages


@given(st.lists(st.tuples(st.text("a-1./ $\u00e9", min_size=1, max_size=2), st.integers(0, 3)), min_size=1, max_size=8))
def test_every_video_is_exported_under_its_prompt_or_reported(items):
    with tempfile.TemporaryDirectory() as folder:
        outcome = export(write_run(Path(folder, "run"), items), Path(folder, "flat"), 2)
        files = contents(Path(folder, "flat"))
        assert sorted(entry.name for entry in Path(folder).iterdir()) == ["flat", "run"]
    assert sorted(files.values()) == sorted(f"{prompt} {seed}" for prompt, seed in items if "/" not in prompt)
    assert all(name.rpartition("-")[0] == text.rpartition(" ")[0] for name, text in files.items())
    assert (not outcome.problems) == all(f"{prompt}-{i}.mp4" in files for prompt, _ in items for i in (0, 1))


def write_results(folder, scores):
    for name, score in scores.items():
        (folder / f"{name}_eval_results.json").write_text(json.dumps({name: [score, [{"video_results": 70}]]}))
        (folder / f"{name}_full_info.json").write_text("[]")
    return str(folder)


def test_the_scores_are_those_of_vbenchs_own_script(tmp_path, capsys):
    assert bench(["quality", "--vbench", write_results(tmp_path, RAW), "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    # What VBench's scripts/cal_final_score.py gives for RAW.
    assert [figures[name] for name in ("total", "quality", "semantic")] == pytest.approx(
        [0.66014, 0.631832, 0.773371], abs=1e-5
    )


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("{}", "the results lack scene;"),
        ('{"scene": [NaN, []]}', "finite score"),
        ('{"scene": [0.5, []], "color": [0.9, []]}', "color is 0.35"),
        ("[]", "not a result file"),
        ("{", "cannot read"),
    ],
)
def test_results_that_cannot_give_a_total_are_refused(tmp_path, capsys, extra, message):
    folder = write_results(tmp_path, {name: score for name, score in RAW.items() if name != "scene"})
    (tmp_path / "extra.json").write_text(extra)
    assert bench(["quality", "--vbench", folder, str(tmp_path / "extra.json")]) == 2
    assert message in capsys.readouterr().err
