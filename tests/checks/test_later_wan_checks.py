"""The self-check and `gears verify` on Wan2.2 and the distilled models."""

import json
from dataclasses import replace

import pytest
import torch

from gears_engine import GearsError
from gears_engine.cli import main
from gears_engine.models.wan import backbone, image_input, time_table
from tests.support.families import later_wan

BRIEF = ["--frames", "5", "--size", "64x32", "--method", "base", "--negative-prompt", "dull", "--reward", "mini"]
BOTH_EXPERTS = {"transformer pass of the high-noise expert", "transformer pass of the low-noise expert"}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GEARS_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("kind", "flags", "own_rows"),
    [
        ("a14b", ["--steps", "2", "--speed", "fast"], BOTH_EXPERTS | {"precision guard"}),
        ("i2v", ["--timesteps", "1000,937.5,833.3,625"], BOTH_EXPERTS | {"image encoding"}),
        ("5b", ["--steps", "2"], {"transformer pass", "transformer pass from an image", "image encoding"}),
        ("anyflow", [], {"transformer pass"}),
        ("fastwan", [], {"transformer pass"}),
    ],
)
def test_verify_passes_on_each_kind(tmp_path_factory, capfd, kind, flags, own_rows):
    folder = later_wan(kind, tmp_path_factory)
    status = main(["verify", "--json", "--model", str(folder), "--device", "cpu", "--no-self-check", *BRIEF, *flags])
    rows = json.loads(capfd.readouterr().out)["rows"]
    assert [row for row in rows if row["result"] == "FAILED"] == []
    assert status == 0
    passed = {row["check"] for row in rows if row["result"] == "ok"}
    assert passed >= own_rows | {"text encoder", "decode", "rollout", "search"}


def use_the_first_expert_twice(patch):
    build = backbone.WanBackbone.__init__

    def with_one_expert(self, spec, modules, *more):
        build(self, spec, replace(modules, transformer_2=modules.transformer), *more)

    patch.setattr(backbone.WanBackbone, "__init__", with_one_expert)


def give_the_first_frame_the_noisy_timestep(patch):
    patch.setattr(image_input.CleanFirstFrame, "time_rows", image_input.NoImage.time_rows)


def zero_the_conditions_later_frames(patch):
    def only_first_frame(latent):
        return image_input.condition_of(torch.cat((latent[:1], 0 * latent[1:])))

    patch.setattr(backbone, "condition_of", only_first_frame)


def forget_the_next_timestep(patch):
    row = time_table.TimeTable.row
    patch.setattr(time_table.TimeTable, "row", lambda table, timestep, _: row(table, timestep, 0))


@pytest.mark.parametrize(
    ("kind", "plant", "faulty", "sound"),
    [
        ("a14b", use_the_first_expert_twice, "transformer pass of the low-noise expert", "high-noise expert"),
        ("5b", give_the_first_frame_the_noisy_timestep, "transformer pass from an image", "transformer pass"),
        ("i2v", zero_the_conditions_later_frames, "image encoding", "decode"),
        ("anyflow", forget_the_next_timestep, "transformer pass", "decode"),
    ],
)
def test_a_fault_that_only_one_kind_can_have_stops_the_start(
    open_engine, tmp_path_factory, monkeypatch, kind, plant, faulty, sound
):
    plant(monkeypatch)
    with pytest.raises(GearsError, match=f"the {faulty} is off by") as stopped:
        open_engine(later_wan(kind, tmp_path_factory), size=(64, 32))
    assert f"{sound} is off" not in str(stopped.value)
