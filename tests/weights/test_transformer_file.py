"""A fine-tune in one file, and fp8 weights with scales, against folders that hold the same values plainly."""

import hashlib
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from gears_engine import CheckpointError, InputError
from gears_engine.models.catalog import describe
from gears_engine.startup.needs import check_own_files
from gears_engine.weights import file_hash, large_files
from gears_engine.weights.checkpoint import load_modules, read_part
from gears_engine.weights.stored_model import file_patterns
from tests.support.cogvideox import save_tiny_cogvideox
from tests.support.loras import read_loras
from tests.support.wan import save_tiny_wan
from tests.support.wan_original import renamed, save_original

CPU = torch.device("cpu")
FP8 = torch.float8_e4m3fn
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
LAYER = "blocks.0.attn1.to_q"
QUERY = f"{LAYER}.weight"


def fine_tune(folder):
    return {name: 0.9 * tensor + 0.01 for name, tensor in load_file(folder / WEIGHTS).items()}


@pytest.fixture(scope="module")
def tuned(tiny_wan):
    return fine_tune(tiny_wan)


def saved(tensors, path):
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)
    return path


def check_transformer(spec, file):
    return check_own_files(spec, spec.defaults, transformer=file).fine_tunes.get("transformer")


def loaded(folder, file=None, loras=(), part="transformer", dtype=torch.float32):
    spec = describe(str(folder))
    modules = load_modules(spec, folder, CPU, dtype, read_loras(spec, loras), transformer=check_transformer(spec, file))
    return getattr(modules, part).state_dict()


def assert_equal(found, wanted):
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)


def quantised(tensors, scale_name="weight_scale", per_row=True, scale_shape=(-1, 1), dtype=FP8):
    """The tensors as a converter writes them, and the values that they stand for."""
    stored = dict(tensors)
    meant = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.ndim == 2:
            largest = tensor.abs().amax(1, keepdim=True) if per_row else tensor.abs().max()
            scale = largest / torch.finfo(dtype).max
            stored[name] = (tensor / scale).to(dtype)
            stored[name.removesuffix("weight") + scale_name] = scale.reshape(scale_shape)
            meant[name] = (stored[name].double() * scale.double()).float()
    return stored, meant


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, FP8, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("naming", [str, renamed], ids=["diffusers' names", "Wan's names"])
def test_a_file_takes_the_place_of_the_transformer(tiny_wan, tuned, tmp_path, naming, prefix, dtype):
    stored = {prefix + naming(name): tensor.to(dtype) for name, tensor in tuned.items()}
    wanted = {name: tensor.to(dtype).float() for name, tensor in tuned.items()}
    assert_equal(loaded(tiny_wan, saved(stored, tmp_path / "tune.safetensors")), wanted)


@pytest.mark.parametrize("prefix", ["pipe.dit.", "module._orig_mod.", "diffusion_model."])
def test_a_trainers_pickled_state_dict_is_read(tiny_wan, tuned, tmp_path, prefix):
    torch.save({prefix + renamed(name): tensor for name, tensor in tuned.items()}, tmp_path / "step=100.ckpt")
    assert_equal(loaded(tiny_wan, tmp_path / "step=100.ckpt"), tuned)


@pytest.mark.parametrize("model", ["wan", "vace in Wan's layout", "cogvideox"])
def test_the_models_own_transformer_weights_need_not_be_downloaded(tmp_path, model):
    whole = tmp_path / "whole"
    is_original = model == "vace in Wan's layout"
    if model == "cogvideox":
        save_tiny_cogvideox(whole)
    else:
        save_tiny_wan(whole, vace=is_original, vae_blocks=2)
    tuned = fine_tune(whole)
    file = saved({renamed(name) if is_original else name: t for name, t in tuned.items()}, tmp_path / "a.safetensors")
    if is_original:
        whole = save_original(whole, tmp_path / "original", shards=2)

    fetched = tmp_path / "fetched"
    for pattern in file_patterns(describe(str(whole)), replaced=["transformer"]):
        for path in whole.glob(pattern):
            (fetched / path.relative_to(whole)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, fetched / path.relative_to(whole))
    assert_equal(loaded(fetched, file), tuned)
    with pytest.raises(CheckpointError, match="diffusion_pytorch_model"):
        loaded(fetched)


def test_a_file_for_another_model_is_refused_from_the_configs_alone(tiny_wan, tuned, tmp_path):
    configs = shutil.copytree(tiny_wan, tmp_path / "configs", ignore=shutil.ignore_patterns("*.safetensors"))
    without_a_bias = {name: tensor for name, tensor in tuned.items() if name != "proj_out.bias"}
    cases = {
        "size and family.*misshapen": fine_tune(save_tiny_wan(tmp_path / "narrow", heads=2)),
        "size and family.*unused tensors": fine_tune(save_tiny_wan(tmp_path / "vace", vace=True)),
        "size and family.*lacks tensors: blocks": fine_tune(save_tiny_cogvideox(tmp_path / "cogvideox")),
        "lacks tensors: proj_out.bias": without_a_bias,
        "give a LoRA as --lora": {f"{LAYER}.lora_A.weight": torch.ones(4, 96)},
        "one tensor twice": tuned | {f"model.diffusion_model.{QUERY}": tuned[QUERY]},
        f"quantised to integers.*{QUERY}": tuned | {QUERY: tuned[QUERY].to(torch.int8)},
    }
    for number, (message, tensors) in enumerate(cases.items()):
        with pytest.raises(CheckpointError, match=message):
            check_transformer(describe(str(configs)), saved(tensors, tmp_path / f"{number}.safetensors"))


def test_a_transformer_that_is_no_weights_file_is_refused(tiny_wan, tmp_path):
    (tmp_path / "tune.gguf").write_bytes(b"GGUF")
    cases = {tmp_path: "a folder", tmp_path / "absent": "not a file", tmp_path / "tune.gguf": "GGUF"}
    for file, message in cases.items():
        with pytest.raises(InputError, match=message):
            check_transformer(describe(str(tiny_wan)), file)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale_shape": (-1,)},
        {"per_row": False, "scale_shape": ()},
        {"per_row": False, "scale_shape": (1,), "scale_name": "scale_weight"},
        {"scale_name": "scale_weight", "dtype": torch.float8_e5m2},
    ],
    ids=["rows", "rows as a vector", "whole", "ComfyUI", "e5m2"],
)
@pytest.mark.parametrize("place", ["file", "sharded folder in Wan's layout"])
def test_scales_are_multiplied_out(tiny_wan, tuned, tmp_path, options, place):
    stored, meant = quantised(tuned, **options)
    if options.get("scale_name") == "scale_weight":
        stored |= {"scaled_fp8": torch.zeros(2, dtype=FP8), f"{LAYER}.scale_input": torch.tensor(0.5)}
    if place == "file":
        stored = {f"model.diffusion_model.{renamed(name)}": tensor for name, tensor in stored.items()}
        found = loaded(tiny_wan, saved(stored, tmp_path / "tune.safetensors"))
    else:
        folder = shutil.copytree(tiny_wan, tmp_path / "model")
        saved(stored, folder / WEIGHTS)
        folder = save_original(folder, tmp_path / "original", shards=3)
        found = dict(read_part(describe(str(folder)), folder, "transformer").tensors)
    assert_equal(found, meant)


def test_a_text_encoder_with_scales_is_multiplied_out(tiny_wan, tmp_path):
    folder = shutil.copytree(tiny_wan, tmp_path / "model")
    file = folder / "text_encoder/model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items() if "embed_tokens" not in name}
    stored, meant = quantised(tensors)
    saved(stored, file)
    assert_equal(loaded(folder, part="text_encoder"), meant | {"encoder.embed_tokens.weight": meant["shared.weight"]})


def test_a_lora_is_added_to_a_scaled_file_before_any_rounding(tiny_wan, tuned, tmp_path):
    stored, meant = quantised(tuned)
    difference = torch.linspace(-0.1, 0.1, 96 * 96).view(96, 96)
    lora = saved({f"{LAYER}.diff": difference}, tmp_path / "lora.safetensors")
    found = loaded(tiny_wan, saved(stored, tmp_path / "tune.safetensors"), [lora], dtype=torch.bfloat16)
    assert_equal(found[QUERY], (meant[QUERY] + difference).bfloat16())


def test_reading_a_scaled_file_expands_no_tensor_until_it_is_asked_for(tiny_wan, tuned, tmp_path):
    stored, meant = quantised(tuned)
    file = saved(stored, tmp_path / "tune.safetensors")
    weights = read_part(describe(str(tiny_wan)), tiny_wan, "transformer", file).tensors
    assert_equal(weights[QUERY], meant[QUERY])
    assert_equal(weights[QUERY], meant[QUERY])  # The first look changed nothing.
    assert {tensor.dtype for tensor in weights.stored.values() if tensor.ndim == 2} == {FP8}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{QUERY}_scale": None}, f"lacks the scales of {QUERY}$"),
        ({f"{QUERY}_scale": torch.ones(1, 96)}, "one for each row"),
        ({f"{QUERY}_scale": torch.ones(96, 3)}, "one for each row"),
        ({f"{QUERY}_scale": torch.ones(96, 1, dtype=torch.uint8)}, "floating-point scale"),
        ({f"{QUERY}_scale": torch.tensor(torch.inf)}, "not finite"),
        ({f"{LAYER}.scale_weight": torch.ones(1)}, "unused tensors"),
        ({f"{QUERY}_scale_2": torch.ones(1)}, "unused tensors"),
        ({"blocks.9.weight_scale": torch.ones(1)}, "unused tensors"),
        ({QUERY: torch.ones(96, 96, dtype=torch.int8)}, "int8; only fp8"),
        ({QUERY: torch.ones(96, 96)}, "float32; only fp8"),
    ],
)
def test_a_scale_that_is_missing_or_ambiguous_is_an_error(tiny_wan, tuned, tmp_path, changes, message):
    stored = quantised(tuned)[0] | changes
    stored = {name: tensor for name, tensor in stored.items() if tensor is not None}
    with pytest.raises(CheckpointError, match=message):
        check_transformer(describe(str(tiny_wan)), saved(stored, tmp_path / "tune.safetensors"))


def test_a_file_that_lost_all_its_scales_is_refused(tiny_wan, tuned, tmp_path):
    stretched = {name: tensor for name, tensor in quantised(tuned)[0].items() if name in tuned}
    only_marked = {name: tensor.to(FP8) for name, tensor in tuned.items()} | {"scaled_fp8": torch.zeros(2, dtype=FP8)}
    for number, stored in enumerate([stretched, only_marked]):
        with pytest.raises(CheckpointError, match="lacks the scales"):
            check_transformer(describe(str(tiny_wan)), saved(stored, tmp_path / f"{number}.safetensors"))


@pytest.mark.parametrize("window_bytes", [1, 50_000, 2**31])
def test_a_file_too_large_for_one_mapping_is_mapped_in_windows(tiny_wan, tuned, tmp_path, monkeypatch, window_bytes):
    stored, meant = quantised(tuned, scale_name="scale_weight", per_row=False, scale_shape=())
    file = saved(stored | {"scaled_fp8": torch.empty(0, dtype=FP8)}, tmp_path / "tune.safetensors")

    def refuse(*_, **__):
        raise RuntimeError("unable to mmap: Cannot allocate memory")

    monkeypatch.setattr(torch.UntypedStorage, "from_file", refuse)
    monkeypatch.setattr(large_files, "WINDOW_BYTES", window_bytes)
    with pytest.raises(RuntimeError, match="unable to mmap"):
        load_file(file)
    assert_equal(loaded(tiny_wan, file), meant)

    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match="cut off"):
        loaded(tiny_wan, file)


def test_a_file_is_hashed_once_until_it_changes(tmp_path, monkeypatch):
    reads = []
    file_digest = hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, kind: reads.append(file) or file_digest(file, kind))
    file = tmp_path / "tune.safetensors"
    later = tmp_path / "later"
    file.write_bytes(b"first")
    assert file_hash.sha256(file) == file_hash.sha256(file) == hashlib.sha256(b"first").hexdigest()
    assert len(reads) == 1

    later.write_bytes(b"other")
    os.utime(later, ns=(file.stat().st_atime_ns, file.stat().st_mtime_ns))
    later.replace(file)
    assert file_hash.sha256(file) == hashlib.sha256(b"other").hexdigest()
