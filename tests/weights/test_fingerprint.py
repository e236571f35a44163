import json
import shutil
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from gears_engine.models.catalog import describe
from gears_engine.models.families import layout_of
from gears_engine.weights.fingerprint import (
    file_fingerprint,
    mllm_fingerprint,
    model_fingerprint,
    reward_fingerprint,
    stored_fingerprint,
)
from tests.support.scripted_runs import MINI, WEIGHTS, save_model
from tests.support.videoalign import save_tiny_videoalign


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(MINI, tmp_path / "model")


def fingerprint(folder, replaced=()):
    return stored_fingerprint(describe(str(folder)), folder, replaced)


def test_a_fingerprint_is_the_same_in_every_release(tmp_path):
    """Run folders hold these, so a change here would lock their users out."""
    for name in ("model_index.json", "transformer/config.json", "vae/config.json", "tokenizer/tokenizer.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"name": name}))
    save_file({"small": torch.arange(7)}, tmp_path / WEIGHTS)
    assert model_fingerprint(tmp_path, layout_of(tmp_path)).startswith("01612223ee0702f2")
    save_file({"large": torch.arange(200_000, dtype=torch.int32)}, tmp_path / "large.safetensors")
    assert file_fingerprint(tmp_path / "large.safetensors").startswith("d59f83cb6639a359")


def test_a_copy_is_the_same_model_whatever_else_it_holds(model):
    unread = ["README.md", ".git/index", "tokenizer/.DS_Store", "transformer/old.safetensors", "vae/model.bin"]
    for name in unread:
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text("never read")
    save_file(load_file(model / WEIGHTS), model / WEIGHTS, {"saved": "again"})
    assert fingerprint(model) == fingerprint(MINI)


def test_every_file_that_loading_reads_counts(model):
    found = {fingerprint(model)}
    files = [model / "model_index.json"]
    for part in ("tokenizer", "text_encoder", "transformer", "vae"):
        files += (model / part).iterdir()
    for path in files:
        content = path.read_bytes()
        path.write_bytes(content + b" " if path.suffix == ".json" else content[:-1] + bytes([content[-1] ^ 1]))
        found.add(fingerprint(model))
    assert len(found) == 1 + len(files) == 10


def test_two_models_in_one_folder_differ_by_their_transformers():
    assert stored_fingerprint(describe("mini"), MINI) != stored_fingerprint(describe("mini-4step"), MINI)


def test_a_transformer_that_a_file_replaces_does_not_count(model):
    before = fingerprint(model, replaced=["transformer"])
    (model / WEIGHTS).unlink()
    assert fingerprint(model, replaced=["transformer"]) == before


@pytest.mark.parametrize("save", [save_file, torch.save])
def test_a_fine_tune_of_any_one_tensor_is_noticed(tmp_path, save):
    generator = torch.Generator().manual_seed(0)
    sizes = [1, 5120, 300_000, 2_000_000, 300_000, 7]
    tensors = {f"t{i}": torch.randn(size, generator=generator).bfloat16() for i, size in enumerate(sizes)}
    found = set()
    for tuned in [None, *tensors]:
        changed = {name: tensor * 1.01 if name == tuned else tensor for name, tensor in tensors.items()}
        save(changed, tmp_path / "weights")
        found.add(file_fingerprint(tmp_path / "weights"))
    assert len(found) == 1 + len(tensors)


def test_a_reward_folder_is_known_by_its_latest_checkpoint(tmp_path):
    reward, _ = save_tiny_videoalign(tmp_path)
    before = reward_fingerprint(reward)
    (latest,) = reward.glob("checkpoint-*")
    (latest / "optimizer.pt").write_text("never read")
    shutil.copytree(latest, reward / "checkpoint-0")
    assert reward_fingerprint(reward) == before
    state = torch.load(latest / "model.pth")
    name = sorted(state)[3]
    torch.save(state | {name: state[name] + 1}, latest / "model.pth")
    assert reward_fingerprint(reward) != before


def test_an_mllm_folder_is_known_by_its_weights(tmp_path):
    found = set()
    for value in (1.0, 2.0):
        save_file({"weight": torch.tensor(value)}, tmp_path / "model.safetensors")
        found.add(mllm_fingerprint(tmp_path))
    assert len(found) == 2


def save_sparse(folder, stem, shards):
    """Each shard is a list of tensors' sizes in bytes. The tensors are holes, so they take no room."""
    places = {}
    for number, sizes in enumerate(shards):
        header = {}
        end = 0
        for size in sizes:
            name = f"t{len(places)}"
            places[name] = f"{stem}-{number}.safetensors"
            header[name] = {"dtype": "F32", "shape": [size // 4], "data_offsets": [end, end + size]}
            end += size
        text = json.dumps(header).encode()
        with (folder / places[name]).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def test_a_folder_the_size_of_wan_14b_takes_under_a_second(tmp_path):
    model = save_model(tmp_path / "model")
    block = [4 * 5120 * 5120] * 8 + [4 * 5120 * 13824] * 2 + [4 * 5120] * 15 + [4 * 13824, 4 * 6 * 5120]
    encoder_block = [4 * 4096 * 4096] * 4 + [4 * 4096 * 10240] * 3 + [4 * 4096] * 2 + [4 * 32 * 64]
    save_sparse(model / "transformer", "diffusion_pytorch_model", [block * 4] * 10)
    save_sparse(model / "text_encoder", "model", [[4 * 256384 * 4096], *[encoder_block * 6] * 4])
    save_sparse(model / "vae", "diffusion_pytorch_model", [[8_000_000] * 60 + [400_000] * 20 + [1536] * 114])
    (model / "tokenizer" / "tokenizer.json").write_bytes(bytes(17_000_000))
    assert sum(path.stat().st_size for path in model.rglob("*.*")) > 79e9
    started = time.process_time()
    fingerprint(model)
    assert time.process_time() - started < 1
