"""The check on first use and `gears verify`: they pass on a sound engine, and catch planted faults."""

import json
import logging
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from gears_engine import CheckpointError, Engine, GearsError, Tuning, mini
from gears_engine.checks import self_check
from gears_engine.checks.comparison import Expected
from gears_engine.checks.convolutions import convolutions_without_plans
from gears_engine.checks.streamed import StoredWeights, StreamedModule
from gears_engine.cli import main
from gears_engine.models.videoalign import network
from gears_engine.models.wan import backbone, transformer, vae
from gears_engine.startup import kernel_choice
from gears_engine.weights import lora, memory
from tests.support.families import SAVERS
from tests.support.plugins import ColourReward
from tests.support.videoalign import save_tiny_videoalign

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
BRIEF = ["--steps", "2", "--frames", "5", "--size", "48x32", "--method", "base"]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GEARS_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def mini_lora(tmp_path_factory):
    """On square layers, where a transposed product still fits."""
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for layer in (f"blocks.{block}.attn1.to_v" for block in range(4)):
        tensors[f"{layer}.lora_A.weight"] = 0.06 * torch.randn(4, 256, generator=generator)
        tensors[f"{layer}.lora_B.weight"] = 0.06 * torch.randn(256, 4, generator=generator)
    path = tmp_path_factory.mktemp("lora") / "style.safetensors"
    save_file(tensors, path)
    return str(path)


def open_mini(**options):
    return Engine.from_pretrained("mini", **{"device": "cpu", "steps": 2, "frames": 5, "method": "base", **options})


def verify(capfd, *flags):
    status = main(["verify", "--json", *map(str, flags)])
    printed = capfd.readouterr()
    assert printed.out, printed.err
    report = json.loads(printed.out)
    assert status == (0 if report["passed"] else 1)
    return report, {row["check"]: row["result"] for row in report["rows"]}


def swap_rope_axes(patch):
    rope = transformer.Transformer.rope

    def swapped(self, grid):
        frames, rows, columns = grid
        return rope(self, (frames, columns, rows)).view(frames, columns, rows, -1).transpose(1, 2).flatten(0, 2)

    patch.setattr(transformer.Transformer, "rope", swapped)


def drop_a_bias(patch):
    arrange = transformer.Transformer._block

    def without_bias(self, block):
        arranged = arrange(self, block)
        return arranged._replace(up=arranged.up._replace(bias=torch.zeros_like(arranged.up.bias)))

    patch.setattr(transformer.Transformer, "_block", without_bias)


def use_wrong_latent_statistics(patch):
    sound_decoder = vae.Decoder

    def decoder(module, dtype, ops):
        module.register_to_config(latents_std=[1 / std for std in module.config.latents_std])
        decoder = sound_decoder(module, dtype, ops)
        module.register_to_config(latents_std=[1 / std for std in module.config.latents_std])
        return decoder

    patch.setattr(vae, "Decoder", decoder)


def transpose_the_lora(patch):
    product = lora.Change.like
    patch.setattr(lora.Change, "like", lambda change, tensor: product(change, tensor).T)


FAULTS = [
    (swap_rope_axes, "transformer pass"),
    (drop_a_bias, "transformer pass"),
    (use_wrong_latent_statistics, "decode"),
    (transpose_the_lora, "transformer pass"),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("plant", "part"), FAULTS)
def test_a_planted_fault_stops_the_start_and_is_named(monkeypatch, mini_lora, device, plant, part):
    plant(monkeypatch)
    with pytest.raises(GearsError, match=f"the {part} is off by") as stopped:
        open_mini(device=device, lora=[mini_lora])
    sound_part = "decode" if part != "decode" else "transformer pass"
    assert f"the {sound_part} is off" not in str(stopped.value)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("plant", "part"), FAULTS)
def test_verify_shows_a_planted_fault(monkeypatch, capfd, mini_lora, device, plant, part):
    plant(monkeypatch)
    report, results = verify(capfd, "--model", "mini", "--device", device, "--lora", mini_lora, *BRIEF)
    assert part in results, [row["detail"] for row in report["rows"] if row["result"] == "FAILED"]
    sound_part = "decode" if part != "decode" else "transformer pass"
    assert (results[part], results[sound_part], results["text encoder"]) == ("FAILED", "ok", "ok")
    assert results["search"] == "FAILED"


@pytest.mark.parametrize("device", DEVICES)
def test_verify_passes_on_mini_with_a_lora_and_lists_the_guards_errors(capfd, mini_lora, device):
    assert main(["verify", "--model", "mini", "--device", device, "--speed", "fast", "--lora", mini_lora, *BRIEF]) == 0
    lines = capfd.readouterr().out.splitlines()
    cells = {line.split(" | ")[0].removeprefix("| "): line.split(" | ")[1:] for line in lines if " | " in line}
    checks = ["text encoder", "transformer pass", "guidance difference", "decode", "rollout", "self-check", "search"]
    assert [cells[check][0] for check in (*checks, "MLLM reply")] == ["ok"] * 8
    assert "s for 4 passes; peak" in cells["search"][1]
    assert all(0.001 < float(cells[str(block)][0]) < 0.07 for block in range(4))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", SAVERS)
def test_verify_passes_on_every_family_with_all_weights_offloaded(tmp_path, monkeypatch, capfd, family, device):
    reward, template = save_tiny_videoalign(tmp_path / "reward")
    flags = ["--model", SAVERS[family](tmp_path / "model"), "--reward", reward, "--reward-template", template]
    monkeypatch.setattr(
        memory, "plan", lambda *_, **__: memory.Plan(block_budget=0, reward_on_host=True, text_encoder_bytes=0)
    )
    report, results = verify(capfd, *flags, "--device", device, "--negative-prompt", "dull", *BRIEF, "--frames", "9")
    assert results.pop("MLLM reply") == "skipped"
    assert set(results.values()) == {"ok"}, report["rows"]
    assert {"text encoder", "rollout", "reward", "self-check"} <= results.keys()
    assert report["setup"]["offloaded"] == ["transformer", "text_encoder", "reward"]


def test_verify_shows_faults_in_the_reward_and_the_text_encoder(tiny_wan, tmp_path, monkeypatch, capfd):
    reward, template = save_tiny_videoalign(tmp_path / "reward")
    monkeypatch.setattr(network, "_CLIP_MEAN", (0.0, 0.0, 0.0))
    tokenize = backbone.WanBackbone.tokenize
    monkeypatch.setattr(backbone.WanBackbone, "tokenize", lambda self, prompt: tokenize(self, prompt.upper()))
    flags = ["--model", tiny_wan, "--reward", reward, "--reward-template", template, "--negative-prompt", "dull"]
    _, results = verify(capfd, *flags, "--device", "cpu", *BRIEF)
    assert [check for check, result in results.items() if result == "FAILED"] == ["text encoder", "reward"]


@pytest.mark.parametrize("device", DEVICES)
def test_a_kernel_that_is_wrong_on_these_weights_gives_way_to_the_references(monkeypatch, caplog, device):
    with open_mini(device=device, tuning=Tuning().plain()) as engine:
        wanted = engine.generate("a red circle", seed=1).video
    select = kernel_choice.select

    def with_a_bad_kernel(probe, backend, fuse, *rest):
        ops = select(probe, backend, fuse, *rest)
        if not fuse:
            return ops
        bad = {"attention": lambda q, k, v, scale: ops.attention(q, k, v.flip(1), scale)}
        return replace(ops, **bad, chosen={**ops.chosen, "attention": "bad"})

    monkeypatch.setattr(kernel_choice, "select", with_a_bad_kernel)
    for start in ("measured", "cached"):
        caplog.clear()
        with open_mini(device=device) as engine:
            assert np.array_equal(engine.generate("a red circle", seed=1).video, wanted), start
            assert engine.environment["self_check"]["verdict"] == "torch references"
            assert engine.environment["kernels"]["attention"] == "sdpa"
        assert "the transformer pass is off by" in caplog.text
        monkeypatch.setattr(self_check, "_measure", None)


def test_the_verdict_is_cached_until_the_weights_change(tmp_path, caplog, tiny_wan):
    folder = shutil.copytree(tiny_wan, tmp_path / "model")
    adapter = tmp_path / "bias.safetensors"
    save_file({"blocks.0.attn1.to_q.diff_b": torch.ones(96)}, adapter)
    caplog.set_level(logging.INFO, "gears_engine")

    def is_checked(model, **options):
        caplog.clear()
        small = {"size": (32, 32), "frames": 1, "method": "base", "guidance": 1}
        with Engine.from_pretrained(model, device="cpu", reward=ColourReward(), **small, **options) as engine:
            assert engine.environment["self_check"]["verdict"] == "agrees"
        return "against diffusers" in caplog.text

    assert [is_checked(tiny_wan), is_checked(tiny_wan), is_checked(folder)] == [True, False, False]
    assert [is_checked(folder, lora=[f"{adapter}:{scale}"]) for scale in (1, 2, 1)] == [True, True, False]
    file = folder / "vae" / "diffusion_pytorch_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["decoder.conv_out.bias"] += 0.1
    save_file(tensors, file)
    assert is_checked(folder)
    for entry in (tmp_path / "cache" / "self-check").iterdir():
        entry.write_text("{}")
    assert is_checked(folder)


def test_the_check_can_be_turned_off_and_the_run_says_so(monkeypatch):
    swap_rope_axes(monkeypatch)
    with open_mini(tuning=Tuning(self_check=False)) as engine:
        assert engine.environment["self_check"] == {"verdict": "skipped"}


def test_weights_that_are_not_finite_are_called_damaged(tmp_path):
    folder = shutil.copytree(mini.WEIGHTS, tmp_path / "model")
    file = folder / "transformer" / "diffusion_pytorch_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["blocks.1.ffn.net.2.bias"][0] = torch.nan
    save_file(tensors, file)
    with pytest.raises(CheckpointError, match="damaged: the transformer pass is not finite"):
        Engine.from_pretrained(folder, device="cpu", reward="mini", method="base", size=(32, 32), guidance=1)


def test_the_tolerance_follows_the_librarys_own_rounding():
    exact = {"part": torch.ones(100)}
    found = {"part": torch.full((100,), 1.02)}
    for rounded, agrees in ((1.01, True), (1.001, False)):
        (finding,) = Expected(exact, {"part": torch.full((100,), rounded)}).judge(found)
        assert finding.agrees == agrees
    (finding,) = Expected(exact, found).judge({"part": torch.full((100,), torch.nan)})
    assert not finding.agrees


def test_convolutions_without_plans_are_the_same_and_get_no_bias():
    conv = torch.nn.Conv3d(2, 3, 3, stride=(1, 2, 1), padding=1)
    x = torch.randn(1, 2, 3, 5, 4)
    with convolutions_without_plans(), torch.profiler.profile(record_shapes=True) as profile:
        found = conv(x)
    (event,) = (event for event in profile.events() if event.name == "aten::conv3d")
    assert event.input_shapes[2] == []
    assert torch.backends.cudnn.enabled
    torch.testing.assert_close(found, conv(x))


def test_a_streamed_module_equals_a_loaded_one_and_holds_one_layer_at_a_time():
    def build():
        return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 2))

    loaded = build()
    x = torch.randn(3, 8)
    with torch.device("meta"):
        empty = build()
    module = StreamedModule(empty, StoredWeights(loaded.state_dict(), x.device, spare_bytes=0)).at(torch.float32, ())
    filled = []
    module[1].register_forward_pre_hook(lambda *_: filled.extend(bool(p.isfinite().all()) for p in module.parameters()))
    assert torch.equal(module(x), loaded(x))
    assert filled == [False, False, True, True, False, False]
