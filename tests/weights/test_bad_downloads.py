"""What a failed download leaves in place of a model's file is named, whichever file it is."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file

from gears_engine import CheckpointError
from gears_engine.core.bad_downloads import bad_download
from gears_engine.models.catalog import describe
from gears_engine.weights import checkpoint
from gears_engine.weights.tokenizer import load_tokenizer
from tests.support.loras import read_loras
from tests.support.wan import save_tiny_wan
from tests.support.wan_original import save_original

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 5676070424\n"
SPOILERS = {
    "is a Git LFS pointer": lambda whole: POINTER,
    "is a web page": lambda whole: b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>",
    "is empty": lambda whole: b"",
    "is cut off": lambda whole: whole[: len(whole) * 3 // 4],
}


def assert_each_fault_is_named(file, read):
    whole = file.read_bytes()
    for message, spoil in SPOILERS.items():
        file.write_bytes(spoil(whole))
        with pytest.raises(CheckpointError, match=re.escape(f"{file} {message}")):
            read()
    file.write_bytes(whole)


@pytest.mark.parametrize("layout", ["diffusers", "Wan's"])
def test_every_file_of_a_model_folder_is_named_before_any_weight_loads(tmp_path, monkeypatch, layout):
    folder = save_tiny_wan(tmp_path / "model", vae_blocks=2)
    if layout == "Wan's":
        folder = save_original(folder, tmp_path / "original", shards=2)
    monkeypatch.setattr(checkpoint, "Loader", lambda *_, **__: pytest.fail("weights were loaded"))
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert len(files) >= 8
    for file in files:
        assert_each_fault_is_named(
            file, lambda: checkpoint.load_modules(describe(str(folder)), folder, torch.device("cpu"), torch.float32)
        )


def test_a_lora_its_config_and_a_transformer_file_are_named(tiny_wan, tmp_path):
    spec = describe(str(tiny_wan))
    layer = "blocks.0.attn1.to_q"
    pair = {f"{layer}.lora_A.weight": torch.ones(2, 96), f"{layer}.lora_B.weight": torch.ones(96, 2)}
    lora = tmp_path / "adapter_model.safetensors"
    config = tmp_path / "adapter_config.json"
    save_file(pair, lora)
    config.write_text(json.dumps({"r": 2, "lora_alpha": 8}))
    for file in (lora, config):
        assert_each_fault_is_named(file, lambda: read_loras(spec, [lora]))

    tune = shutil.copy(tiny_wan / "transformer/diffusion_pytorch_model.safetensors", tmp_path / "tune.safetensors")
    assert_each_fault_is_named(tune, lambda: checkpoint.check_fine_tune(spec, "transformer", tune))


@pytest.mark.parametrize("name", ["spiece.model", "chat_template.jinja"])
def test_a_pointer_is_not_taken_for_a_tokenizers_vocabulary_or_template(tmp_path, name):
    (tmp_path / name).write_bytes(POINTER)
    with pytest.raises(CheckpointError, match=f"{name} is a Git LFS pointer"):
        load_tokenizer(tmp_path)


def test_a_file_cut_anywhere_is_called_cut_off_and_a_whole_one_is_not(tmp_path):
    save_file({"a": torch.ones(3), "b": torch.ones(2)}, tmp_path / "weights.safetensors", {"format": "pt"})
    torch.save({"a": torch.ones(3)}, tmp_path / "weights.pth")
    config = {"eps": -1e-06, "names": ["é猫", True, None], "inner": {}}
    (tmp_path / "escaped.json").write_text(json.dumps(config, indent=2))
    (tmp_path / "plain.json").write_text(json.dumps(config, ensure_ascii=False), encoding="utf-8")
    assert bad_download(tmp_path) is None
    for file in list(tmp_path.iterdir()):
        whole = file.read_bytes()
        for length in range(4, len(whole)):
            file.write_bytes(whole[:length])
            assert f"is cut off after {length:,} bytes" in str(bad_download(file))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", b'{"shift": 5,}'),
        ("config.json", b"{'shift': 5}"),
        ("config.json", b'{"shift": 5} x'),
        ("weights.safetensors", b"some other kind of file"),
        ("tokenizer.model", b"<unk> 0\n<s> 1"),
    ],
)
def test_other_faults_are_not_blamed_on_the_download(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert bad_download(tmp_path / name) is None
