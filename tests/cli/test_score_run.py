"""`gears score RUN`."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from gears_engine import rewards
from gears_engine.cli import main
from gears_engine.runs.results import read_results
from tests.support.made_up_runs import snapshot

OWN = """
def red(video, prompt, fps):
    return {"ta": video[..., 0].double().mean(), "length": len(prompt) + fps}

def cyan(video, prompt, fps):
    return -video[..., 0].double().mean()
"""
SEARCH = ["--size=48x32", "--frames=5", "--steps=3", "--method=best-of-n", "--population=3", "--negative-prompt=dull"]


@pytest.fixture(scope="module")
def made(tiny_wan, tmp_path_factory):
    """A folder with a model, a user's rewards, and a run that kept everything."""
    folder = tmp_path_factory.mktemp("rescoring")
    (folder / "own.py").write_text(OWN)
    shutil.copytree(tiny_wan, folder / "model")
    rewards = [f"--reward={folder}/own.py:red", "--reward=mini:0", "--reward-weights=1,1,3"]
    kept = ["--keep-latents", "--keep-candidates", f"--out={folder}/run"]
    assert (
        main(["generate", "a cat", "a red dog", f"--model={folder}/model", "--device=cpu", *SEARCH, *rewards, *kept])
        == 0
    )
    return folder


def scored(capsys, run, *flags, status=0):
    assert main(["score", str(run), "--device=cpu", "--json", *flags]) == status
    printed = capsys.readouterr()
    return json.loads(printed.out), printed.err


def test_the_same_reward_gives_the_same_scores_from_latents_and_the_run_is_untouched(made, capsys):
    before = snapshot(made / "run")
    figures, messages = scored(capsys, made / "run", f"--reward={made}/own.py:red", "--reward=mini:0")
    assert snapshot(made / "run") == before
    assert (figures["decoded_from"], figures["best_changed"], "MP4" in messages) == ("latents", 0, False)
    for item, record in zip(figures["items"], read_results(made / "run"), strict=True):
        assert item["scores"] == record["scores"]
        assert [each["scores"] for each in item["candidates"]] == [each["scores"] for each in record["candidates"]]


def test_another_reward_shows_which_items_it_would_have_decided_otherwise(made, capsys):
    assert main(["score", str(made / "run"), f"--reward={made}/own.py:cyan", "--device=cpu"]) == 0
    assert "Another candidate now scores highest in 2 of 2 items" in capsys.readouterr().out


def test_without_latents_it_reads_the_mp4s_says_so_and_goes_on_past_a_damaged_one(made, tmp_path, capsys):
    run = shutil.copytree(made / "run", tmp_path / "run")
    records = list(read_results(run))
    for record in records:
        for candidate in record["candidates"]:
            candidate["latent"] = None
    (run / "results.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (run / records[0]["candidates"][0]["video"]).write_bytes(b"cut")

    figures, messages = scored(capsys, run, f"--reward={made}/own.py:red", status=1)
    assert "of the MP4s" in messages and "has changed since" in messages
    (item,) = figures["items"]
    assert item["scores"]["ta"] != records[1]["scores"]["ta"] == pytest.approx(item["scores"]["ta"], abs=3)


def test_a_folder_never_chooses_the_code_that_scores_it(made, capsys):
    assert main(["score", str(made / "run")]) == 2
    assert "name a reward with --reward" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["videoalign", "siglip", "mini"])
def test_a_built_in_reward_that_a_run_named_need_not_be_named_again(name):
    assert rewards.built_in_recorded_as(rewards.recorded_name(name)) == name


def test_a_moved_model_decodes_the_latents_and_another_is_refused(made, tmp_path, capsys):
    model = shutil.copytree(made / "model", tmp_path / "moved")
    scored(capsys, made / "run", "--reward=mini", f"--model={model}")
    weights = next(model.glob("vae/*.safetensors"))
    save_file({name: torch.zeros_like(tensor) for name, tensor in load_file(weights).items()}, weights)
    assert main(["score", str(made / "run"), "--reward=mini", f"--model={model}"]) == 2
    assert "is not the model that made the run" in capsys.readouterr().err


@pytest.mark.gpu
def test_on_a_gpu_too_the_same_reward_gives_the_same_scores(tmp_path, capsys):
    flags = ["--model=mini", "--steps=3", "--method=best-of-n", "--population=2", "--keep-latents"]
    assert main(["generate", "a red circle moving right", *flags, f"--out={tmp_path}/run"]) == 0
    capsys.readouterr()
    assert main(["score", f"{tmp_path}/run", "--json"]) == 0
    (item,) = json.loads(capsys.readouterr().out)["items"]
    assert [each["scores"] for each in item["candidates"]] == [each["recorded_scores"] for each in item["candidates"]]
