"""Folders that earlier releases wrote. The samples in `data` are never made again: they stand for those users have."""

import hashlib
import json
import shutil
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from gears_engine.cli import main
from gears_engine.cli.request import with_the_folders_defaults
from gears_engine.models.catalog import NAMED
from gears_engine.runs.identity import Identity
from gears_engine.runs.manifest import new_manifest, read_manifest
from gears_engine.runs.results import read_results
from tests.support.runs import contents, whole_results
from tests.support.scripted_runs import MINI, WEIGHTS, files_in

PROMPTS = ["a red circle", "a blue square"]
SMALL = ["--steps=2", "--population=2", "--frames=5", "--device=cpu"]


def sample(name, tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "data" / name, tmp_path / name)


@pytest.fixture
def same_weights(monkeypatch):
    """The samples were made with `mini`, which has been trained again. This lets them stand for any other model."""
    monkeypatch.setitem(NAMED, "mini", replace(NAMED["mini"], former_fingerprint=None))


def work_of(record):
    return record["video"], record["nfe"], record["decodes"], [candidate["round"] for candidate in record["candidates"]]


@pytest.mark.parametrize("release", ["0.1.0", "0.3.0"])
@pytest.mark.parametrize(("state", "done"), [("finished", 2), ("killed", 1)])
@pytest.mark.usefixtures("same_weights")
def test_a_folder_reports_exports_and_resumes(tmp_path, capsys, release, state, done):
    folder = sample(f"run-{release}-{state}", tmp_path)
    before, files_before = contents(folder), files_in(folder)
    assert main(["export-vbench", str(folder), str(tmp_path / "export"), "--videos-per-prompt=1"]) == 0
    assert files_in(folder) == files_before
    assert files_in(tmp_path / "export") == {f"{record['prompt']}-0.mp4": video for record, video in before.values()}
    assert main(["report", str(folder)]) == 0
    assert (folder / "report.html").read_text().count('class="item"') == len(before) == done

    for made in (2 - done, 0):
        assert main(["generate", *PROMPTS, "--model=mini", "--size=32x32", *SMALL, f"--out={folder}"]) == 0
        assert f"{made} done, {2 - made} done earlier" in capsys.readouterr().err
    assert (folder / "results.jsonl").read_bytes().startswith(files_before["results.jsonl"])
    assert before.items() <= contents(folder).items()
    assert json.loads((folder / "run.json").read_text())["format"] == 2
    assert [*folder.rglob("*.partial"), *folder.glob(".journal/*")] == []

    # The item that the kill interrupted takes the work that its own release would have done.
    # That release's mini had other weights, so the scores cannot be compared.
    uninterrupted = read_results(Path(__file__).parents[1] / "data" / f"run-{release}-finished")
    for record, wanted in zip(read_results(folder), uninterrupted, strict=True):
        assert work_of(record) == work_of(wanted)


@pytest.mark.parametrize("name", ["run-0.1.0-killed", "run-0.3.0-killed", "run-0.4.0"])
def test_a_folder_of_minis_former_weights_opens_but_takes_no_new_video(tmp_path, capsys, name):
    folder = sample(name, tmp_path)
    (finished,) = read_results(folder)
    before = contents(folder)
    manifest = (folder / "run.json").read_bytes()
    flags = ["--model=mini", "--size=32x32", *SMALL, f"--out={folder}"]

    for more in ([], ["--dry-run"]):
        assert main(["generate", *PROMPTS, *flags, *more]) == 2
        assert "mini has been trained again" in capsys.readouterr().err
        assert main(["generate", finished["prompt"], *flags, *more]) == 0
    assert main(["generate", finished["prompt"], *flags, "--steps=3"]) == 2
    assert main(["report", str(folder)]) == main(["score", str(folder)]) == 0
    assert contents(folder) == before
    assert (folder / "run.json").read_bytes() == manifest


def test_a_folder_of_minis_former_weights_with_no_video_starts_afresh(tmp_path):
    folder = sample("run-0.4.0", tmp_path)
    (folder / "results.jsonl").unlink()
    shutil.rmtree(folder / "videos")
    assert main(["generate", PROMPTS[0], "--model=mini", "--size=32x32", *SMALL, f"--out={folder}"]) == 0


@pytest.mark.usefixtures("same_weights")
def test_a_new_prompt_in_an_earlier_folder_gets_the_earlier_default_seed(tmp_path, capsys):
    folder = sample("run-format-1", tmp_path)
    command = ["generate", *PROMPTS, "--model=mini", *SMALL, f"--out={folder}"]
    assert main(command) == 0
    assert "1 done, 1 done earlier" in capsys.readouterr().err
    assert [record["seed"] for record in read_results(folder)] == [42, 42]
    assert main(["generate", "a green circle", *command[1:], "--dry-run", "--json"]) == 0
    assert [item["seed"] for item in json.loads(capsys.readouterr().out)["items"]] == [42]
    assert main([*command, "--steps=3"]) == 2


@pytest.mark.usefixtures("same_weights")
def test_a_folder_of_few_steps_goes_on_repairing_at_the_steps_that_its_release_chose(tmp_path):
    folder = sample("run-0.3.0-four-steps", tmp_path)
    (wanted,) = read_results(folder)
    (folder / wanted["video"]).unlink()
    command = ["generate", PROMPTS[0], "--model=mini", "--size=32x32", *SMALL, "--steps=4"]
    assert main([*command, f"--out={folder}"]) == main([*command, "--seed=42", f"--out={tmp_path / 'new'}"]) == 0
    (resumed,), (new,) = read_results(folder), read_results(tmp_path / "new")
    assert work_of(wanted) == work_of(resumed) != work_of(new)
    assert main([*command, "--repair-steps=spread", f"--out={folder}"]) == 2


@pytest.mark.parametrize(
    ("header", "is_refused"),
    [
        ({"lora_alpha": "8"}, True),
        ({"lora_config": '{"lora_alpha": 8}'}, True),
        ({"lora_alpha": "2"}, False),
        ({"lora_adapter_metadata": '{"transformer.lora_alpha": 8}'}, False),
        (None, False),
    ],
)
@pytest.mark.usefixtures("same_weights")
def test_a_lora_whose_alpha_the_earlier_release_ignored_is_refused(tmp_path, capsys, header, is_refused):
    folder, lora = sample("run-format-1", tmp_path), tmp_path / "style.safetensors"
    layer = "blocks.0.attn1.to_v"
    save_file(
        {f"{layer}.lora_A.weight": torch.ones(2, 256), f"{layer}.lora_B.weight": torch.ones(256, 2)}, lora, header
    )
    manifest = json.loads((folder / "run.json").read_text())
    manifest["settings"]["lora"] = [{"sha256": hashlib.sha256(lora.read_bytes()).hexdigest(), "scale": 1.0}]
    (folder / "run.json").write_text(json.dumps(manifest))
    before = files_in(folder)
    assert main(["generate", PROMPTS[0], "--model=mini", f"--lora={lora}", *SMALL, f"--out={folder}"]) == 2 * is_refused
    assert ("ignored the alpha" in capsys.readouterr().err) == (files_in(folder) == before) == is_refused


@pytest.mark.usefixtures("same_weights")
def test_a_local_mllm_that_was_named_by_a_relative_path_is_still_the_same(tmp_path, monkeypatch):
    folder = sample("run-format-1", tmp_path)
    manifest = json.loads((folder / "run.json").read_text())
    manifest["settings"]["mllm_model"] = manifest["environments"][0]["diagnoser"]["model"] = "./vlm"
    (folder / "run.json").write_text(json.dumps(manifest))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "vlm").mkdir()
    command = ["generate", PROMPTS[0], "--model=mini", "--mllm-model=./vlm", *SMALL, f"--out={folder}"]
    assert main(command) == 0
    (tmp_path / "vlm" / "model.safetensors").write_text("other weights")
    assert main(command) == 2


@pytest.mark.parametrize("kept_bytes", [0, 40, 2500, -1])
@pytest.mark.parametrize("place", ["videos/*", "candidates/*/c1.mp4"])
def test_a_cut_video_is_noticed_without_a_checksum(tmp_path, place, kept_bytes):
    folder = sample("run-0.3.0-model-folder", tmp_path)
    assert len(whole_results(folder)) == 1
    (video,) = folder.glob(place)
    video.write_bytes(video.read_bytes()[:kept_bytes])
    assert whole_results(folder) == []


def test_a_model_folder_keeps_its_earlier_shift_and_is_known_by_its_content_from_then_on(tmp_path, capsys):
    def generate(model, *flags):
        same = ["--method=best-of-n", "--size=32x32", "--reward=mini", "--negative-prompt=", "--keep-candidates"]
        return main(["generate", PROMPTS[0], f"--model={model}", *SMALL, *same, *flags, f"--out={folder}"])

    model = shutil.copytree(MINI, tmp_path / "shifted")
    scheduler = model / "scheduler" / "scheduler_config.json"
    scheduler.write_text(json.dumps(json.loads(scheduler.read_text()) | {"flow_shift": 8.0}))
    folder = sample("run-0.3.0-model-folder", tmp_path)
    manifest = read_manifest(folder)
    assert (manifest["settings"]["shift"], manifest["settings"]["eta"]) == (5, 0.9)
    assert generate(model) == 2  # Nothing shows that this is the folder that it names.
    assert "model was '/models/shifted'" in capsys.readouterr().err

    (folder / "run.json").write_text((folder / "run.json").read_text().replace("/models/shifted", str(model)))
    copy = shutil.copytree(model, tmp_path / "copy")
    assert generate(copy) == generate(model) == 0
    assert capsys.readouterr().err.count("0 done, 1 done earlier") == 2
    assert generate(model, "--shift=8") == 2
    with (model / WEIGHTS).open("r+b") as weights:
        weights.seek(-2, 2)
        weights.write(b"\1\1")
    assert (generate(model), generate(copy)) == (2, 0)
    assert "model has changed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "device", "flags", "wanted"),
    [
        ("Qwen/Qwen3.5-2B", "cuda:0", {}, "Qwen/Qwen3.5-2B"),
        ("Qwen/Qwen3.5-2B", "cuda:0", {"mllm_model": "mine"}, "mine"),
        ("Qwen/Qwen3.5-2B", "cuda:0", {"mllm_url": "a server"}, None),
        ("Qwen/Qwen3.5-0.8B", "cpu", {}, None),
        ("a/strangers-model", "cuda:0", {}, None),
    ],
)
def test_a_folder_keeps_the_default_mllm_that_it_ran_on_a_gpu(model, device, flags, wanted):
    environment = {"diagnoser": {"kind": "local", "model": model, "device": device}}
    manifest = new_manifest(Identity()) | {"environments": [environment]}
    arguments = Namespace(**{"mllm_model": None, "mllm_url": None, **flags})
    assert with_the_folders_defaults(arguments, manifest).mllm_model == wanted
