"""Wan's own checkpoint layout, against the same weights in diffusers'."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from diffusers import AutoencoderKLWan

from gears_bench.random_weights import CONFIGS
from gears_engine import CheckpointError
from gears_engine.models.catalog import describe
from gears_engine.weights.checkpoint import load_modules
from gears_engine.weights.stored_model import file_patterns
from tests.support.plugins import same_result
from tests.support.wan import save_tiny_5b, save_tiny_a14b, save_tiny_wan
from tests.support.wan_original import save_original

VAE = "Wan2.1_VAE.pth"
ENCODER = "models_t5_umt5-xxl-enc-bf16.pth"
QUICK = {"method": "base", "steps": 2}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_tiny_wan(tmp_path_factory.mktemp("wan"), vae_blocks=2)


@pytest.fixture
def folder(source, tmp_path):
    return save_original(source, tmp_path / "original", shards=3)


@pytest.mark.parametrize("vace", [False, True])
def test_both_layouts_give_the_same_video_without_the_hub(open_engine, tmp_path, monkeypatch, vace):
    source = save_tiny_wan(tmp_path / "diffusers", vae_blocks=2, vace=vace)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    ours, theirs = (open_engine(model, **QUICK) for model in (save_original(source, tmp_path / "original"), source))
    # A CPU's rounding depends on how the memory-mapped weights are aligned.
    assert same_result(ours.generate("a cat"), theirs.generate("a cat"), exactly=False)


@pytest.mark.parametrize("kind", ["T2V-A14B", "I2V-A14B", "TI2V-5B"])
def test_both_layouts_of_wan_2_2_give_the_same_weights_and_defaults(tmp_path, kind):
    """A real folder in Wan's layout has the published VAE, whose statistics it does not store."""
    source = tmp_path / "diffusers"
    published = json.loads((CONFIGS / f"Wan2.2-{kind}-Diffusers" / "vae.json").read_text())
    if kind == "TI2V-5B":
        save_tiny_5b(source)
        narrow = {"base_dim": 8, "decoder_base_dim": 16}
    else:
        save_tiny_a14b(source, from_image=kind == "I2V-A14B")
        narrow = {"base_dim": 8}
    AutoencoderKLWan.from_config(published | narrow).save_pretrained(source / "vae")
    original = save_original(source, tmp_path / "original", shards=2)

    fetched = tmp_path / "fetched"
    for pattern in file_patterns(describe(str(original))):
        for path in original.glob(pattern):
            (fetched / path.relative_to(original)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, fetched / path.relative_to(original))

    def loaded(folder):
        spec = describe(str(folder))
        modules = load_modules(spec, folder, torch.device("cpu"), torch.float32)
        vae_config = {key: modules.vae.config[key] for key in published if key not in ("_class_name", "clip_output")}
        settings = [getattr(spec.defaults, name) for name in ("shift", "boundary", "guidance_2", "steps", "size")]
        facts = [spec.experts, spec.takes_image, spec.pixel_stride, spec.fps, settings, json.dumps(vae_config)]
        return facts, [module.state_dict() for module in (*modules.transformers, modules.vae)]

    (our_facts, ours), (their_facts, theirs) = loaded(fetched), loaded(source)
    assert our_facts == their_facts
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_a_sharded_hub_checkpoint_is_downloaded_whole(open_engine, source, folder, tmp_path, monkeypatch):
    def snapshot_download(name, revision, allow_patterns):
        for path in (path for pattern in allow_patterns for path in folder.glob(pattern)):
            (tmp_path / "abc" / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, tmp_path / "abc" / path.relative_to(folder))
        return str(tmp_path / "abc")

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    assert same_result(
        *(open_engine(model, **QUICK).generate("a cat") for model in ("someone/wan", source)), exactly=False
    )


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        (VAE, {"encoder.conv1.weight": None}, "VAE.pth lacks tensors: encoder.conv1.weight"),
        (VAE, {"decoder.head.2.bias": None}, "VAE.pth lacks tensors: decoder.conv_out.bias"),
        (ENCODER, {"blocks.0.extra": torch.ones(1)}, "bf16.pth has unused tensors: blocks.0.extra"),
        (ENCODER, {"step": 7}, "something other than named tensors"),
    ],
)
def test_a_faulty_tensor_is_an_error_that_names_it(open_engine, folder, file, changes, message):
    state = {**torch.load(folder / file), **changes}
    torch.save({name: tensor for name, tensor in state.items() if tensor is not None}, folder / file)
    with pytest.raises(CheckpointError, match=message):
        open_engine(folder)


@pytest.mark.parametrize("lost", [VAE, ENCODER, "diffusion_pytorch_model-00002-of-00003.safetensors", "google"])
def test_a_damaged_file_is_an_error_that_names_it(open_engine, folder, lost):
    path = folder / lost
    shutil.rmtree(path) if path.is_dir() else path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(CheckpointError, match=lost):
        open_engine(folder)


@pytest.mark.parametrize(("changes", "message"), [({"model_type": "i2v"}, "for i2v"), ({"in_dim": 48}, "48 input")])
def test_other_wan_models_are_refused(open_engine, folder, changes, message):
    (folder / "config.json").write_text(json.dumps({**json.loads((folder / "config.json").read_text()), **changes}))
    with pytest.raises(CheckpointError, match=message):
        open_engine(folder)


def test_a_dry_run_needs_only_the_config_and_no_torch(tmp_path):
    published = {"dim": 1536, "ffn_dim": 8960, "in_dim": 16, "num_heads": 12, "num_layers": 30, "out_dim": 16}
    (tmp_path / "config.json").write_text(json.dumps({**published, "model_type": "t2v"}))
    code = "import sys; from gears_engine.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, "generate", "a cat", "--model", str(tmp_path), "--dry-run", "--json"]
    plan = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert plan["pflops"] == pytest.approx(51.92, abs=0.005)
