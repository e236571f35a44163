"""The named Wan models, and what the engine makes of a folder's configs."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from gears_bench.random_weights import CONFIGS
from gears_engine import CheckpointError, InputError
from gears_engine.core.result import Cost
from gears_engine.core.types import Geometry
from gears_engine.models.catalog import NAMED, describe
from gears_engine.weights.checkpoint import empty_module
from tests.support.wan import edit_json

WAN_2_1 = "Wan2.1-T2V-1.3B-Diffusers"
INDEXES = {
    "wan-1.3b": {"_class_name": "WanPipeline"},
    "wan2.2-5b": {"_class_name": "WanPipeline", "boundary_ratio": None, "expand_timesteps": True},
    "wan2.2-a14b": {"_class_name": "WanPipeline", "boundary_ratio": 0.875},
    "wan2.2-i2v-a14b": {"_class_name": "WanImageToVideoPipeline", "boundary_ratio": 0.9},
    "anyflow-1.3b": {"_class_name": "AnyFlowPipeline"},
}


def write(file, config):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(config))


@pytest.fixture
def published(tmp_path):
    """Writes the configs of a named model as the hub has them, with the scheduler's shift if one is given."""

    def published(name, shift=None):
        repository = WAN_2_1 if name == "anyflow-1.3b" else NAMED[name].source.partition("/")[2]
        for part in ("transformer", "vae"):
            (tmp_path / part).mkdir()
            shutil.copy(CONFIGS / repository / f"{part}.json", tmp_path / part / "config.json")
        write(tmp_path / "model_index.json", INDEXES[name])
        if shift:
            scheduler = {"_class_name": "UniPCMultistepScheduler", "use_flow_sigmas": True, "flow_shift": shift}
            write(tmp_path / "scheduler" / "scheduler_config.json", scheduler)
        return tmp_path

    return published


@pytest.mark.parametrize(
    ("name", "hub_shift", "parameters"),
    [
        ("wan-1.3b", None, 1_418_996_800),
        ("wan2.2-5b", 5.0, 4_999_787_712),
        ("wan2.2-a14b", 3.0, 14_288_491_584),
        ("wan2.2-i2v-a14b", 3.0, 14_288_901_184),
        ("anyflow-1.3b", None, 1_421_752_384),
    ],
)
def test_a_copy_of_a_published_folder_is_the_named_model(published, name, hub_shift, parameters):
    folder = published(name, hub_shift)
    named = NAMED[name]
    read = describe(str(folder))
    assert replace(read, name=name, source=named.source, revision=named.revision, is_named=True) == named
    transformer = empty_module(read, "transformer", read.layout.transformer_config(folder))
    assert sum(map(torch.numel, transformer.parameters())) == parameters


@pytest.mark.parametrize(
    ("name", "steps", "shift", "boundary", "guidance", "size", "frames", "fps"),
    [
        ("wan2.2-a14b", 40, 12, 0.875, [4, 3], (832, 480), 81, 16),
        ("wan2.2-i2v-a14b", 40, 5, 0.9, [3.5, 3.5], (832, 480), 81, 16),
        ("wan2.2-5b", 50, 5, None, [5], (1280, 704), 121, 24),
    ],
)
def test_wan_2_2_is_sampled_as_its_makers_do(name, steps, shift, boundary, guidance, size, frames, fps):
    spec = NAMED[name]
    settings = spec.settings()
    assert (settings.steps, settings.shift, settings.boundary) == (steps, shift, boundary)
    assert [settings.guidance_of(expert) for expert in range(spec.experts)] == guidance
    assert (settings.size, settings.frames, spec.fps) == (size, frames, fps)


def test_the_5b_has_27280_tokens_and_sides_that_are_multiples_of_32():
    spec = NAMED["wan2.2-5b"]
    assert spec.video_tokens(spec.defaults.geometry) == 27_280
    with pytest.raises(InputError, match=r"multiple of 32 for wan2\.2-5b, not 720; use 704 or 736"):
        spec.settings(size=(1280, 720))


def test_a_search_counts_each_pass_at_its_own_size():
    spec = NAMED["wan-1.3b"]
    full, half = (spec.pass_flops(Geometry(width, height, 33)) for width, height in ((832, 480), (416, 240)))
    assert spec.search_flops(Cost(nfe=10, small_nfe=3), spec.settings(progressive=True)) == 7 * full + 3 * half


def test_a_shift_that_someone_chose_for_two_experts_is_used_and_told(published):
    spec = describe(str(published("wan2.2-a14b", shift=8.0)))
    assert spec.settings().shift == 8
    assert "of its kind use 12" in spec.shift_note(None)


@pytest.mark.parametrize("name", [name for name in NAMED if name.endswith("-4step")])
def test_a_four_step_preset_takes_the_shifted_timesteps_without_guidance(name):
    settings = NAMED[name].settings()
    assert settings.timesteps == pytest.approx([1000 * 5 * even / (1 + 4 * even) for even in (1, 0.75, 0.5, 0.25)])
    assert (settings.sampler, settings.branches) == ("euler", 1)
    assert describe(NAMED[name].source).name == name.removesuffix("-4step")


@pytest.mark.parametrize("name", ["wan2.2-a14b-4step", "wan2.2-i2v-a14b-4step"])
def test_each_expert_of_a_preset_gets_the_lora_that_was_trained_for_it(name):
    files = {lora.expert: lora.file.rpartition("/")[2] for lora in NAMED[name].loras}
    assert files == {0: "high_noise_model.safetensors", 1: "low_noise_model.safetensors"}
    assert all(("I2V" in lora.file) == ("i2v" in name) for lora in NAMED[name].loras)


@pytest.mark.parametrize("base", ["wan-1.3b", "wan2.2-5b"])
def test_a_fastwan_folder_gets_its_three_steps_with_no_further_shift(published, base):
    folder = published(base, shift=3.0)
    edit_json(folder / "model_index.json", _class_name="WanDMDPipeline")
    spec = describe(str(folder))
    settings = spec.settings()
    assert (settings.timesteps, settings.sampler, settings.branches) == ((1000, 757, 522), "renoise", 1)
    assert spec.shift_note(None) is None
    with pytest.raises(InputError, match="steps must be 3"):
        spec.settings(steps=50)


def test_anyflow_is_known_by_its_transformer_even_inside_a_wan_pipeline(published):
    folder = published("wan-1.3b")
    edit_json(folder / "transformer" / "config.json", gate_value=0.25, deltatime_type="r")
    settings = describe(str(folder)).settings()
    assert (settings.steps, settings.sampler, settings.branches) == (4, "euler", 1)


@pytest.mark.parametrize(
    ("index", "transformer", "cause"),
    [
        ({"_class_name": "AnyFlowFARPipeline"}, {}, "causal"),
        ({"_class_name": "AnyFlowPipeline"}, {"_class_name": "AnyFlowFARTransformer3DModel"}, "causal"),
        ({"_class_name": "WanCausalDMDPipeline"}, {}, "is a WanCausalDMDPipeline"),
        ({}, {"deltatime_type": "t+r"}, "deltatime_type"),
        ({"_class_name": "WanImageToVideoPipeline"}, {"in_channels": 36, "image_dim": 1280}, "through CLIP"),
        ({"_class_name": "WanImageToVideoPipeline"}, {}, "no way to take an image"),
        ({}, {"in_channels": 48}, "48 input channels"),
        ({"boundary_ratio": 875}, {}, "boundary_ratio .* between 0 and 1"),
        ({"_class_name": "WanVACEPipeline", "boundary_ratio": 0.875}, {"vace_layers": [0]}, "VACE that is built"),
    ],
)
def test_a_relative_that_cannot_be_run_is_refused_with_the_cause(published, index, transformer, cause):
    folder = published("wan-1.3b")
    edit_json(folder / "model_index.json", **index)
    edit_json(folder / "transformer" / "config.json", **transformer)
    with pytest.raises(CheckpointError, match=cause):
        describe(str(folder))


def test_another_vae_gets_neither_wans_spectrum_nor_its_tiny_decoder(tiny_wan):
    spec = describe(str(tiny_wan))
    assert (spec.defaults.spectrum, spec.tiny_decoder) == (None, None)
    assert not {"progressive", "tiny_decoder"} & set(spec.defaults.turbo_savings)


@pytest.mark.parametrize(
    ("name", "has_image", "complaint"),
    [
        ("wan2.2-a14b", True, "takes no image"),
        ("cogvideox-2b", True, "takes no image"),
        ("wan2.2-i2v-a14b", False, "--image"),
    ],
)
def test_an_image_is_never_ignored_and_never_made_up(name, has_image, complaint):
    NAMED[name].require_image_fits(not has_image)
    with pytest.raises(InputError, match=complaint):
        NAMED[name].require_image_fits(has_image)
