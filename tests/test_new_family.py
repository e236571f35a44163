"""A new family is one module and one entry in the registry."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from gears_engine import CheckpointError, Engine, GearsError, InputError
from gears_engine.cli import main
from gears_engine.models import families
from gears_engine.models.catalog import describe
from gears_engine.search import METHODS
from gears_engine.weights import hub, memory
from tests.support import pages, toy_family
from tests.support.plugins import ColourReward, Suffixer, same_result

PAGE = Path(__file__).parents[1] / "docs" / "adding-a-model.md"


@pytest.fixture(autouse=True)
def no_downloads():
    with hub.cache_only():
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return toy_family.save_toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def registered(monkeypatch, tmp_path):
    monkeypatch.setattr(families, "FAMILIES", [*families.FAMILIES, toy_family.TOY])
    monkeypatch.setenv("GEARS_CACHE", str(tmp_path / "cache"))  # No verdict of an earlier self-check is there.


def open_toy(folder, **options):
    return Engine.from_pretrained(folder, device="cpu", reward=ColourReward(), diagnoser=Suffixer(), **options)


def search(folder, **options):
    with open_toy(folder, **options) as engine:
        return engine.generate("a koala", seed=1, population=2)


def test_without_its_entry_the_folder_is_refused(folder):
    supported = "only Wan2.1 T2V, Wan2.2, Wan2.2 I2V, Wan2.1 VACE, FastWan, AnyFlow and CogVideoX-2B are supported"
    with pytest.raises(CheckpointError, match=f"is a ToyPipeline; {supported}"):
        describe(str(folder))


def test_every_method_searches_with_the_familys_sizes_schedule_and_negative_prompt(registered, folder):
    with open_toy(folder) as engine:
        assert engine.environment["self_check"]["verdict"] == "agrees"
        assert engine.settings.negative_prompt == "not a toy"
        results = {method: engine.generate("a koala", seed=1, method=method, population=2) for method in METHODS}
        with pytest.raises(InputError, match=r"width must be a multiple of 4 .* use 20 or 24"):
            engine.generate("a koala", size=(22, 12))
        with pytest.raises(InputError, match="fixed noise schedule"):
            engine.generate("a koala", shift=3)

    for result in results.values():
        assert (result.video.shape, result.fps) == ((6, 12, 20, 3), 4)
        assert result.video.std() > 5
    repair_levels = {candidate.level for candidate in results["gears"].candidates if candidate.parent}
    cosines_nearest_the_checkpoints = [math.cos(math.pi / 2 * step / 8) for step in (6, 5)]
    assert sorted(repair_levels) == pytest.approx(cosines_nearest_the_checkpoints, abs=1e-3)


def test_the_self_check_stops_a_wrong_forward_pass(registered, folder, monkeypatch):
    monkeypatch.setattr(toy_family, "query_gain", lambda head_dim: 1.0)
    with pytest.raises(GearsError, match=r"does not agree with diffusers.*transformer pass"):
        open_toy(folder)


def test_verify_passes_in_8_bits(registered, folder, capfd):
    flags = [f"--model={folder}", "--device=cpu", "--reward=mini", "--speed=fast", "--size=32x32", "--no-diagnosis"]
    status = main(["verify", *flags, "--json"])
    results = {row["check"]: row["result"] for row in json.loads(capfd.readouterr().out)["rows"]}
    for check in ("text encoder", "transformer pass", "decode", "rollout", "search"):
        assert results[check] == "ok", check
    assert status == 0


@pytest.mark.usefixtures("weights_copied_as_on_a_gpu")
def test_offloading_and_loras_need_no_code_of_the_familys(registered, folder, tmp_path, monkeypatch):
    plain = search(folder)

    lora = tmp_path / "lora.safetensors"
    pair = {"lora_A": torch.full((2, 128), 0.1), "lora_B": torch.full((128, 2), 0.1)}
    save_file({f"transformer.blocks.1.out.{half}.weight": matrix for half, matrix in pair.items()}, lora)
    assert not same_result(search(folder, lora=lora), plain)

    monkeypatch.setattr(memory, "plan", lambda *_, **__: memory.Plan(block_budget=0, text_encoder_bytes=0))
    with open_toy(folder) as engine:
        assert engine.environment["offloaded"] == ["transformer", "text_encoder"]
        assert same_result(engine.generate("a koala", seed=1, population=2), plain)


def test_the_example_of_the_manual_runs_on_the_toy_itself(tmp_path, monkeypatch):
    """The test of all pages puts a stand-in in the place of every model."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(families, "FAMILIES", list(families.FAMILIES))
    namespace = {}
    for block in pages.blocks(PAGE):
        if block.language == "python":
            exec(block.text, namespace)
    assert namespace["engine"].spec.family is toy_family.TOY
    assert namespace["result"].video.shape == (6, 12, 20, 3)


def test_describing_a_model_imports_no_torch():
    program = (
        "import sys; from gears_engine.models.catalog import NAMED, describe;"
        "[spec.pass_flops(spec.settings().geometry) for spec in NAMED.values()];"
        "describe(NAMED['mini'].source + '/.');"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
