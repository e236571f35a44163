"""Models with two transformers, whose files would load into either without an error."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from gears_engine import CheckpointError, InputError
from gears_engine.cli import main
from gears_engine.models.catalog import NAMED, describe
from gears_engine.startup.needs import Needs, check_own_files, fetch_model
from gears_engine.weights.checkpoint import load_modules
from gears_engine.weights.experts import suggested_expert
from gears_engine.weights.stored_model import HubLora
from tests.support.hub_server import serving
from tests.support.wan import edit_json, save_tiny_a14b
from tests.support.wan_original import renamed

WEIGHTS = "diffusion_pytorch_model.safetensors"
BIAS = "blocks.0.attn1.to_q.bias"
HIGH, LOW = 0, 1


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_a14b(tmp_path_factory.mktemp("experts"))


@pytest.fixture(scope="module")
def from_image(tmp_path_factory):
    return save_tiny_a14b(tmp_path_factory.mktemp("experts"), from_image=True)


def stored(folder):
    return [load_file(folder / part / WEIGHTS) for part in ("transformer", "transformer_2")]


def fetched(spec, **options):
    return fetch_model(spec, check_own_files(spec, spec.defaults, asked=["timesteps"], **options))


def loaded(files):
    modules = load_modules(
        files.spec, files.folder, torch.device("cpu"), torch.float32, files.loras, **files.fine_tunes
    )
    return [transformer.state_dict() for transformer in modules.transformers]


def adding(amount, path):
    """A LoRA that adds `amount` to one bias."""
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({"blocks.0.self_attn.q.diff_b": torch.full((96,), float(amount))}, path)
    return str(path)


def added(files):
    pairs = zip(loaded(files), stored(files.folder), strict=True)
    return [round(float((ours[BIAS] - base[BIAS]).mean()), 3) for ours, base in pairs]


@pytest.mark.parametrize(
    ("name", "expert"),
    [
        ("Wan2.2-T2V-A14B-4steps-lora-rank64-Seko-V1.1/high_noise_model.safetensors", HIGH),
        ("wan2.2_t2v_A14b_low_noise_lora_rank64_lightx2v_4step_1217.safetensors", LOW),
        ("Wan2.2-I2V-A14B-HighNoise-fp16.safetensors", HIGH),
        ("Wan2_2-T2V-A14B-LOW_fp8_e4m3fn_scaled_KJ.safetensors", LOW),
        ("Wan22_A14B_T2V_HIGH_Lightning_4steps_lora_250928_rank128_fp16.safetensors", HIGH),
        ("low_poly_style_high.safetensors", HIGH),
        ("koala-low-e50.safetensors", LOW),
        ("high_noise_model/diffusion_pytorch_model.safetensors", HIGH),
        ("low_noise/epoch10/adapter_model.safetensors", LOW),
        ("high_noise/koala_low_noise.safetensors", LOW),
        ("low_poly.safetensors", None),
        ("high_speed_camera_v2.safetensors", None),
        ("slow_noise_free_glow.safetensors", None),
        ("yellow.safetensors", None),
        ("high_noise_and_low_noise.safetensors", None),
    ],
)
def test_published_names_say_their_expert_and_others_say_none(name, expert):
    assert suggested_expert(Path(name)) == expert


def test_each_expert_gets_its_own_weights_and_only_its_own_loras(model, tmp_path):
    spec = describe(str(model))
    torch.testing.assert_close(loaded(fetched(spec)), stored(model), atol=0, rtol=0)
    loras = [
        f"high:{adding(1, tmp_path / 'a.safetensors')}",
        f"low:{adding(10, tmp_path / 'b.safetensors')}:2",
        f"both:{adding(100, tmp_path / 'c.safetensors')}",
        adding(1000, tmp_path / "d_low_noise.safetensors"),
    ]
    assert added(fetched(spec, loras=loras)) == [101, 1120]


def test_a_fine_tune_replaces_one_expert_and_spares_its_download(model, tmp_path):
    high, low = stored(model)
    tuned = {name: tensor + 1 for name, tensor in low.items()}
    file = tmp_path / "tune.safetensors"
    save_file({renamed(name): tensor for name, tensor in tuned.items()}, file)
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "transformer_2" / WEIGHTS).unlink()
    spec = describe(str(folder))
    torch.testing.assert_close(loaded(fetched(spec, transformer=f"low:{file}")), [high, tuned], atol=0, rtol=0)

    patterns = Needs(spec, spec.defaults, reward=None, transformer=f"low:{file}").model_patterns()
    assert {path.parent.name for pattern in patterns for path in model.glob(pattern) if path.name == WEIGHTS} == {
        "transformer",
        "vae",
    }


@pytest.mark.parametrize(
    ("keyword", "entries", "message"),
    [
        ("loras", ["low:{}/x_high_noise.safetensors"], "look swapped.*`low:`.*high-noise"),
        ("loras", ["high:{}/x_LOW_fp16.safetensors:0.5"], "look swapped.*`high:`.*low-noise"),
        ("loras", ["{}/style.safetensors"], "does not say which.*--lora high:FILE.*both:FILE"),
        ("transformer", ["high:{}/x_LOW_fp16.safetensors"], "look swapped"),
        ("transformer", ["{}/style.safetensors"], "does not say which.*--transformer low:FILE$"),
        ("transformer", ["{}/x_high_noise.safetensors", "high:{}/style.safetensors"], "both .* would replace the high"),
    ],
)
def test_a_file_that_is_swapped_or_for_no_clear_expert_is_refused(model, tmp_path, keyword, entries, message):
    for name in ("x_high_noise", "x_LOW_fp16", "style"):
        adding(1, tmp_path / f"{name}.safetensors")
    spec = describe(str(model))
    with pytest.raises(InputError, match=message):
        check_own_files(spec, spec.defaults, **{keyword: [entry.format(tmp_path) for entry in entries]})


def test_a_model_with_one_transformer_takes_any_name_and_no_prefix(tiny_wan, tmp_path, monkeypatch):
    spec = describe(str(tiny_wan))
    monkeypatch.chdir(tmp_path)
    names = [adding(1, Path("x_low_noise.safetensors")), adding(1, Path("high:a.safetensors")) + ":0.5"]
    assert [lora.experts for lora in check_own_files(spec, spec.defaults, loras=names).loras] == [(0,), (0,)]
    with pytest.raises(InputError, match=r"one transformer.*without `low:`"):
        check_own_files(spec, spec.defaults, loras=["low:x_low_noise.safetensors"])


def test_a_folder_that_links_to_the_other_experts_file_is_refused(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    target = (folder / "transformer" / WEIGHTS).rename(tmp_path / "wan2.2_t2v_low_noise_14B_fp16.safetensors")
    (folder / "transformer" / WEIGHTS).symlink_to(target)
    with pytest.raises(InputError, match=r"look swapped.*transformer is for high noise"):
        fetched(describe(str(folder)))


def test_experts_of_two_sizes_are_refused(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    one_block = {name: tensor for name, tensor in stored(model)[LOW].items() if not name.startswith("blocks.1.")}
    save_file(one_block, folder / "transformer_2" / WEIGHTS)
    edit_json(folder / "transformer_2/config.json", num_layers=1)
    with pytest.raises(CheckpointError, match="experts differ in shape"):
        loaded(fetched(describe(str(folder))))


def test_weights_are_told_apart_by_which_expert_has_what(model, tmp_path):
    swapped = shutil.copytree(model, tmp_path / "swapped")
    retrained = shutil.copytree(model, tmp_path / "retrained")
    for part, other in (("transformer", "transformer_2"), ("transformer_2", "transformer")):
        shutil.copy(model / other / WEIGHTS, swapped / part / WEIGHTS)
    shutil.copy(model / "transformer" / WEIGHTS, retrained / "transformer_2" / WEIGHTS)
    lora = adding(1, tmp_path / "a.safetensors")
    tune = shutil.copy(model / "transformer" / WEIGHTS, tmp_path / "tune.safetensors")

    spec = describe(str(model))
    variants = [fetched(describe(str(folder))) for folder in (model, swapped, retrained)]
    variants += [fetched(spec, loras=[f"{expert}:{lora}"]) for expert in ("high", "low", "both")]
    variants += [fetched(spec, transformer=f"{expert}:{tune}") for expert in ("high", "low")]
    assert len({str(files.identity) for files in variants}) == len(variants)


def test_a_run_goes_on_with_the_same_files_and_not_with_one_moved_to_the_other_expert(model, tmp_path, capfd):
    lora = adding(1, tmp_path / "a.safetensors")
    tune = shutil.copy(model / "transformer" / WEIGHTS, tmp_path / "tune.safetensors")
    flags = [f"--model={model}", f"--out={tmp_path / 'run'}", "--reward=mini", "--device=cpu", "--negative-prompt=dull"]
    flags += ["--method=base", "--size=32x32", "--frames=5", "--steps=2", "--no-self-check"]

    def generate(lora_expert, tune_expert):
        files = [f"--lora={lora_expert}:{lora}", f"--transformer={tune_expert}:{tune}"]
        return main(["generate", "a red circle", *flags, *files]), capfd.readouterr().err

    assert [generate("high", "low")[0] for _ in range(2)] == [0, 0]
    for experts, cause in ((("low", "low"), "lora was"), (("high", "high"), "transformer was")):
        status, messages = generate(*experts)
        assert status == 2 and cause in messages


def test_a_presets_loras_are_downloaded_alone_and_count_as_the_model(model, tmp_path, monkeypatch):
    repository = tmp_path / "repository"
    for name, amount in (("v1/high_noise_model", 1), ("v1/low_noise_model", 10), ("v2/low_noise_model", 20)):
        adding(amount, repository / f"{name}.safetensors")
    own = f"low:{adding(100, tmp_path / 'a.safetensors')}"

    def preset(low_version):
        names = ("v1/high_noise_model.safetensors", f"{low_version}/low_noise_model.safetensors")
        loras = tuple(HubLora("some/loras", name, expert) for expert, name in enumerate(names))
        return replace(describe(str(model)), loras=loras)

    with serving({"some/loras": repository}, tmp_path, monkeypatch) as server:
        assert len(Needs(preset("v1"), None, None).list_preset_loras()) == 2
        files = fetched(preset("v1"), loras=[own])
        assert not any("v2" in path for path in server.downloaded())
        assert added(files) == [1, 110]
        assert [len(files.record()[key]) for key in ("preset_loras", "loras")] == [2, 1]
        assert files.fingerprints != fetched(preset("v2")).fingerprints
        with pytest.raises(CheckpointError, match="some/loras"):
            fetched(preset("v3"))


def test_the_named_presets_give_each_file_to_the_expert_that_it_is_named_for_at_a_fixed_commit():
    loras = [lora for spec in NAMED.values() if spec.experts == 2 for lora in spec.loras]
    assert len(loras) == 4
    assert all(suggested_expert(Path(lora.file)) == lora.expert and len(lora.revision) == 40 for lora in loras)


def lightx2v_lora(base):
    """Every kind of key in their files, and the change that their loader makes for it."""
    torch.manual_seed(0)
    tensors = {}
    changes = {}
    for name, tensor in base.items():
        layer, _, role = f"diffusion_model.{renamed(name)}".rpartition(".")
        if tensor.ndim == 2:
            down, up = torch.randn(4, tensor.shape[1]), torch.randn(len(tensor), 4)
            tensors |= {f"{layer}.lora_down.weight": down, f"{layer}.lora_up.weight": up}
            changes[name] = up @ down
            if "ffn" in name:
                tensors[f"{layer}.alpha"] = torch.tensor(2)
                changes[name] /= 2
        else:
            changes[name] = torch.randn_like(tensor)
            ending = {"weight": "diff", "bias": "diff_b", "modulation": "diff_m"}[role]
            tensors[f"{layer}.{ending}"] = changes[name]
    return tensors, changes


STRAY = {
    "diffusion_model.blocks.0.cross_attn.k_img.lora_down.weight": torch.ones(4, 96),
    "diffusion_model.blocks.0.cross_attn.k_img.lora_up.weight": torch.ones(96, 4),
    "diffusion_model.blocks.1.cross_attn.v_img.diff_b": torch.ones(96),
    "diffusion_model.blocks.1.cross_attn.norm_k_img.diff": torch.ones(96),
    "diffusion_model.img_emb.proj.0.diff": torch.ones(96),
}


def test_every_lightx2v_key_is_applied_and_the_stray_image_keys_are_skipped_aloud(from_image, tmp_path, caplog):
    high, low = stored(from_image)
    tensors, changes = lightx2v_lora(low)
    assert {"diffusion_model.head.diff_m", "diffusion_model.patch_embedding.diff"} <= tensors.keys()
    file = tmp_path / "x_low_noise.safetensors"
    save_file(tensors | STRAY, file)
    with caplog.at_level(logging.WARNING):
        files = fetched(describe(str(from_image)), loras=[f"{file}:0.5"])
    torch.testing.assert_close(loaded(files), [high, {name: low[name] + 0.5 * changes[name] for name in low}])
    assert all(name in caplog.text for name in STRAY)


def test_no_other_key_is_skipped_and_none_on_a_model_of_text(model, from_image, tmp_path):
    for folder, extra, named in ((from_image, {"blocks.0.other.diff": torch.ones(1)}, "other"), (model, {}, "k_img")):
        file = tmp_path / f"{named}_low_noise.safetensors"
        save_file(STRAY | extra, file)
        with pytest.raises(CheckpointError, match=f"match nothing.*{named}"):
            fetched(describe(str(folder)), loras=[str(file)])
