"""`gears export-pairs`, and the libraries that open its result."""

import json
import shutil
import tracemalloc

import datasets
import numpy as np
import pandas
import pytest
from PIL import ExifTags, Image
from safetensors.numpy import load_file

from gears_engine import Item
from gears_engine.cli import main
from gears_engine.core.video import read_video
from gears_engine.runs.layout import RESULTS
from gears_engine.runs.pairs.choosing import PairRule
from gears_engine.runs.pairs.export import export_pairs
from tests.support.made_up_runs import candidate, result, snapshot, write_run


@pytest.fixture
def export(tmp_path):
    def export(*flags, status=0):
        destination = tmp_path / "pairs"
        shutil.rmtree(destination, ignore_errors=True)
        assert main(["export-pairs", str(tmp_path / "run"), str(destination), *flags]) == status
        if destination.exists():
            return [json.loads(line) for line in (destination / "metadata.jsonl").read_text().splitlines()]

    return export


def names(rows):
    return [(row["chosen_candidate"], row["rejected_candidate"]) for row in rows]


def test_candidates_whose_ids_suit_no_file_keep_videos_of_their_own(tmp_path, export):
    ids = ["修", "改", "_-2", "a b", "a/b", "x" * 300, "x" * 301]
    candidates = [candidate(name, 20.0 - 2 * number) for number, name in enumerate(ids)]
    write_run(tmp_path / "run", [result(Item("a cat"), candidates)])
    rows = export("--all-pairs")
    assert len(rows) == 21
    for row in rows:
        frames, _ = read_video(tmp_path / "pairs" / row["chosen_file_name"])
        assert frames.mean() == pytest.approx(10 * row["chosen_score"], abs=3)


def open_dataset(tmp_path, *source, **options):
    splits = datasets.load_dataset(*source, cache_dir=str(tmp_path / "datasets"), **options)
    assert list(splits) == ["train"]
    dataset = splits["train"]
    for side in ("chosen", "rejected"):
        assert isinstance(dataset.features[side], datasets.Video)
        dataset = dataset.cast_column(side, datasets.Video(decode=False))
    return dataset


def test_a_pair_has_its_videos_scores_prompts_latents_image_and_columns_and_the_run_is_untouched(tmp_path, export):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (48, 32), "red").save(tmp_path / "photo.png", exif=exif)
    item = Item("a cat", 7, "shot 1", columns={"topic": "pets"}, image=tmp_path / "photo.png")
    candidates = [
        candidate(name, total, prompt, {"calm": -total}, latent=np.full((4, 2, 4, 4), total, np.float32))
        for name, total, prompt in [("c0", 5.0, "a cat"), ("c1", 2.0, "a cat"), ("c0.1", 9.0, "a cat, sharp")]
    ]
    write_run(tmp_path / "run", [result(item, candidates)])
    before = snapshot(tmp_path / "run")
    (row,) = export()
    assert snapshot(tmp_path / "run") == before

    expected = {"prompt": "a cat", "seed": 7, "id": "shot 1", "topic": "pets", "margin": 7}
    expected |= {"chosen_score": 9, "rejected_score": 2, "chosen_score_vq": 4.5, "rejected_score_calm": -2}
    expected |= {"chosen_prompt": "a cat, sharp", "rejected_prompt": "a cat"}
    assert row | expected == row
    pairs = tmp_path / "pairs"
    for side, total in (("chosen", 9), ("rejected", 2)):
        assert read_video(pairs / row[f"{side}_file_name"])[0].mean() == pytest.approx(10 * total, abs=2)
        assert load_file(pairs / row[f"{side}_latent"])["latent"].mean() == total
    image = Image.open(pairs / row["image_path"])
    assert (image.size, image.getpixel((0, 0)), dict(image.getexif())) == ((32, 48), (255, 0, 0), {})
    assert len(open_dataset(tmp_path, str(pairs))) == 1

    assert names(export("--same-prompt")) == [("c0", "c1")]
    assert names(export("--all-pairs")) == [("c0.1", "c1"), ("c0.1", "c0"), ("c0", "c1")]
    assert names(export("--all-pairs", "--min-margin", "4")) == [("c0.1", "c1"), ("c0.1", "c0")]
    assert names(export("--score", "calm")) == [("c1", "c0.1")]


def test_ties_previews_and_unfinished_beams_are_never_paired(tmp_path, export):
    def with_odd_one(odd, **options):
        return result(Item(odd.id), [candidate("best", 5.0), candidate("worst", 4.0), odd], **options)

    results = [
        result(Item("tie"), [candidate("a", 3.0), candidate("b", 3.0)]),
        with_odd_one(candidate("preview", 1.0, is_preview=True)),
        with_odd_one(candidate("look-ahead", 1.0, route="discarded"), method="dlbs"),
        with_odd_one(candidate("not kept", 1.0, video=None)),
    ]
    write_run(tmp_path / "run", results)
    assert names(export("--all-pairs")) == [("best", "worst")] * 3


def test_datasets_and_pandas_open_awkward_prompts_and_columns_as_they_are(tmp_path, export):
    columns = [
        {"file_name": "a.txt", "margin": "wide", "chosen": True, "mixed": 1, "weight": 1, "tags": [], "meta": {"a": 1}},
        {"source_file_name": "b", "margin_column": 2, "mixed": "two", "weight": 0.5, "tags": ["x"], "meta": [{}]},
        {"huge": 2**70, "half": "\ud83d"},
    ]
    prompts = ["a train leaves", 'a test \u2028 猫 "quoted"\n', "=val dev"]
    items = [Item(prompt, 2**63 - 1, "007", columns=its) for prompt, its in zip(prompts, columns, strict=True)]
    write_run(tmp_path / "run", [result(item, [candidate("test", 2.0), candidate("val", 1.0)]) for item in items])
    export()

    pairs = tmp_path / "pairs"
    for dataset in (open_dataset(tmp_path, str(pairs)), open_dataset(tmp_path, "videofolder", data_dir=str(pairs))):
        values = dataset.to_dict()
        assert (values["prompt"], values["seed"], values["id"]) == (prompts, [2**63 - 1] * 3, ["007"] * 3)
        assert (values["margin"], values["margin_column_column"]) == ([1, 1, 1], ["wide", None, None])
        assert (values["mixed"], values["weight"]) == (["1", "two", None], [1, 0.5, None])
        assert (values["tags"], values["meta"]) == ([[], ["x"], None], ['{"a": 1}', "[{}]", None])
        assert (values["file_name_column"][0], values["huge"][2]) == ("a.txt", str(2**70))
        assert read_video(dataset[0]["chosen"]["path"])[0].mean() == pytest.approx(20, abs=2)
    assert pandas.read_json(pairs / "metadata.jsonl", lines=True)["prompt"].tolist() == prompts


def test_a_large_run_is_never_held_in_memory_and_a_column_may_begin_in_its_last_item(tmp_path):
    run = tmp_path / "run"
    prompt = "a cat " * 3000
    (record,) = write_run(run, [result(Item(prompt), [candidate("a", 2.0, prompt), candidate("b", 1.0, prompt)])])
    with (run / RESULTS).open("w") as file:
        for number in range(600):
            columns = {"late": 1.5, "day": "soon"} if number == 599 else {"day": "2024-01-05"}
            print(json.dumps(record | {"video": f"videos/{number}.mp4", "seed": number, "columns": columns}), file=file)

    tracemalloc.start()
    export_pairs(run, tmp_path / "pairs", PairRule())
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 15e6 < 30e6 < (tmp_path / "pairs" / "metadata.jsonl").stat().st_size
    dataset = open_dataset(tmp_path, str(tmp_path / "pairs"))
    assert sorted(dataset["seed"][:]) == list(range(600))
    assert [late for late in dataset["late"][:] if late] == [1.5]


def test_an_item_with_a_changed_or_foreign_file_is_left_out_and_named(tmp_path, export, capsys):
    run = tmp_path / "run"
    results = [result(Item(prompt), [candidate("a", 2.0), candidate("b", 1.0)]) for prompt in ("cut", "outside", "ok")]
    records = write_run(run, results)
    (run / records[0]["candidates"][1]["video"]).write_bytes(b"cut")
    (tmp_path / "private.mp4").write_bytes(b"private")
    records[1]["candidates"][1]["video"] = "../private.mp4"
    (run / RESULTS).write_text("".join(json.dumps(record) + "\n" for record in records))
    assert [row["prompt"] for row in export(status=1)] == ["ok"]
    assert len(list((tmp_path / "pairs" / "videos").iterdir())) == 2
    messages = capsys.readouterr().err
    assert "has changed since" in messages and "lies outside" in messages


@pytest.mark.parametrize(
    ("flags", "kept", "cause"),
    [
        ([], {"video": None}, "--keep-candidates"),
        (["--min-margin", "5"], {}, "pass the filters"),
        (["--min-margin", "nan"], {}, "0 or more"),
        (["--score", "calm"], {}, "it has vq, mq, ta, total"),
    ],
)
def test_an_export_without_pairs_says_why_and_leaves_nothing(tmp_path, export, capsys, flags, kept, cause):
    write_run(tmp_path / "run", [result(Item("a cat"), [candidate("a", 2.0, **kept), candidate("b", 1.0, **kept)])])
    assert export(*flags, status=2) is None
    assert cause in capsys.readouterr().err


def test_a_folder_that_holds_anything_is_left_alone(tmp_path, capsys):
    write_run(tmp_path / "run", [result(Item("a cat"), [candidate("a", 2.0), candidate("b", 1.0)])])
    before = snapshot(tmp_path)
    assert main(["export-pairs", str(tmp_path / "run"), str(tmp_path / "run")]) == 2
    assert "not an empty folder" in capsys.readouterr().err
    assert snapshot(tmp_path) == before
