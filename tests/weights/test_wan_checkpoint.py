import json
import shutil

import pytest
import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import load_file, save_file

from gears_engine import CheckpointError
from gears_engine.models.catalog import describe
from gears_engine.weights.checkpoint import empty_module, load_modules
from tests.support.plugins import same_result

WEIGHTS = {
    "transformer": "transformer/diffusion_pytorch_model.safetensors",
    "vae": "vae/diffusion_pytorch_model.safetensors",
    "text_encoder": "text_encoder/model.safetensors",
}
SHARED = "shared.weight"
EMBED = "encoder.embed_tokens.weight"


@pytest.fixture
def folder(tiny_wan, tmp_path):
    return shutil.copytree(tiny_wan, tmp_path / "model")


def edit(folder, part, **changes):
    tensors = {**{name: t.clone() for name, t in load_file(folder / WEIGHTS[part]).items()}, **changes}
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / WEIGHTS[part])


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.mark.parametrize(
    ("part", "changes", "message"),
    [
        ("transformer", {"blocks.1.attn2.norm_k.weight": None}, "lacks tensors: blocks.1.attn2.norm_k.weight"),
        ("transformer", {"blocks.2.extra": torch.ones(1)}, "unused tensors: blocks.2.extra"),
        ("transformer", {"proj_out.bias": torch.ones(1)}, "misshapen tensors: proj_out.bias"),
        ("vae", {"decoder.conv_out.bias": None}, "lacks tensors: decoder.conv_out.bias"),
        ("text_encoder", {SHARED: None, EMBED: None}, f"lacks tensors: {EMBED}, {SHARED}"),
        ("text_encoder", {EMBED: torch.zeros(128, 24)}, f"untied tensors: {SHARED} differs from {EMBED}"),
    ],
)
def test_a_faulty_tensor_is_an_error_that_names_it(open_engine, folder, part, changes, message):
    edit(folder, part, **changes)
    with pytest.raises(CheckpointError, match=message):
        open_engine(folder)


@pytest.mark.parametrize("lost", [WEIGHTS["vae"], "tokenizer/tokenizer.json", "model_index.json", "vae/config.json"])
@pytest.mark.parametrize("how", ["deleted", "truncated"])
def test_a_damaged_file_is_an_error_that_names_it(open_engine, folder, lost, how):
    (folder / lost).unlink() if how == "deleted" else (folder / lost).write_bytes((folder / lost).read_bytes()[:50])
    with pytest.raises(CheckpointError, match=lost.partition("/")[0]):
        open_engine(folder)


def test_an_embedding_stored_once_with_tying_off_is_tied(open_engine, folder):
    edit(folder, "text_encoder", **{EMBED: None})
    edit_json(folder / "text_encoder/config.json", tie_word_embeddings=False)
    engine = open_engine(folder, method="base")
    assert same_result(engine.generate("a cat"), open_engine(method="base").generate("a cat"))
    assert not same_result(engine.generate("a cat"), engine.generate("a dog"), exactly=False)


def test_a_sharded_hub_checkpoint_gives_the_same_video_and_records_its_revision(
    open_engine, folder, tmp_path, monkeypatch
):
    transformer = WanTransformer3DModel.from_pretrained(folder / "transformer")
    (folder / WEIGHTS["transformer"]).unlink()
    transformer.save_pretrained(folder / "transformer", max_shard_size="200KB")
    snapshot = tmp_path / "abc123"

    def snapshot_download(name, revision, allow_patterns):
        for path in (path for pattern in allow_patterns for path in folder.glob(pattern)):
            (snapshot / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, snapshot / path.relative_to(folder))
        requests.append((name, revision, allow_patterns))
        return str(snapshot)

    requests = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    engine = open_engine("someone/wan", method="base")
    assert requests[-1][:2] == ("someone/wan", "abc123")
    assert engine.environment["revisions"]["model"] == "abc123"
    assert same_result(engine.generate("a cat"), open_engine(method="base").generate("a cat"))


def test_a_key_that_the_hubs_configs_have_left_over_gives_no_warning(tiny_wan, monkeypatch):
    warnings = []
    monkeypatch.setattr("diffusers.configuration_utils.logger.warning", warnings.append)
    for key in ("clip_output", "unheard_of"):
        empty_module(describe(str(tiny_wan)), "vae", {"base_dim": 8, key: False})
    assert warnings and all("unheard_of" in warning for warning in warnings)


def test_sixteen_bit_loading_keeps_in_fp32_what_diffusers_does(tiny_wan):
    modules = load_modules(describe(str(tiny_wan)), tiny_wan, torch.device("cpu"), torch.bfloat16)
    ours = modules.transformer.state_dict()
    theirs = WanTransformer3DModel.from_pretrained(tiny_wan / "transformer", torch_dtype=torch.bfloat16).state_dict()
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    assert {tensor.dtype for tensor in ours.values()} == {torch.float32, torch.bfloat16}


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("transformer/config.json", {"image_dim": 1280}, "through CLIP.*supported"),
        ("model_index.json", {"boundary_ratio": 0.875}, "cannot read.*transformer_2"),
        ("vae/config.json", {"is_residual": True}, "vae lacks tensors"),
    ],
)
def test_a_folder_whose_configs_describe_another_model_is_refused(open_engine, folder, file, changes, message):
    edit_json(folder / file, **changes)
    with pytest.raises(CheckpointError, match=message):
        open_engine(folder)
