"""Whole rollouts and decodes against the stock diffusers pipeline."""

import numpy as np
import pytest
import torch
from diffusers import WanPipeline, WanVACEPipeline

from gears_engine import Item, Tuning
from gears_engine.models.decoding import CausalConv, DecodeState
from gears_engine.models.wan import vae_memory
from gears_kernels.error_measures import relative_error
from gears_kernels.kernel import Probe
from gears_kernels.selection import select
from tests.support.stock_runs import StockRun, multistep_on_wans_grid
from tests.support.wan import save_tiny_wan


@pytest.fixture(scope="module")
def pipeline(tiny_wan):
    pipeline = WanPipeline.from_pretrained(tiny_wan)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def stock(pipeline, run, sampler, output_type):
    algorithm = {"ode": "dpmsolver++", "sde": "sde-dpmsolver++"}[sampler]
    pipeline.scheduler = multistep_on_wans_grid(shift=5, algorithm=algorithm)
    return run.by_stock(pipeline, output_type, guidance_scale=run.context.settings.guidance)


def roll_out(engine, prompt, sampler):
    run = StockRun(engine, Item(prompt))
    return run, run.by_engine(sampler)


PLAIN = Tuning(fold_padding=False, fold_values=False, share_first_block=False)


@pytest.mark.parametrize(
    ("prompt", "sampler", "options"),
    [
        ("a koala", "ode", {}),
        ("a koala", "sde", {}),
        ("a koala", "sde", {"guidance": 1}),
        ("a koala", "sde", {"tuning": PLAIN}),
        ("x" * 30, "sde", {}),  # With the end and padding tokens, the most keys that are folded.
        ("x" * 31, "sde", {}),
        ("  caf\u00c3\u00a9 &amp;amp;\n tea ", "sde", {}),
        ("ab" * 255, "sde", {}),  # One padding row.
        ("a long story " * 54, "sde", {}),  # Past the limit, so none.
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_whole_rollout_matches_diffusers(open_engine, pipeline, prompt, sampler, options):
    run, ours = roll_out(open_engine(**options), prompt, sampler)
    assert relative_error(ours, stock(pipeline, run, sampler, "latent")) < 1e-4


def test_the_comparison_is_sensitive_to_the_prompt(open_engine):
    engine = open_engine()
    assert relative_error(roll_out(engine, "a koala", "sde")[1], roll_out(engine, "a panda", "sde")[1]) > 2e-3


@pytest.mark.parametrize("chunk_values", [1, 8 * 16 * 32 * 48, 10**9], ids=["4 frames", "8", "all"])
def test_the_delivered_frames_match_diffusers(open_engine, pipeline, monkeypatch, chunk_values):
    monkeypatch.setattr(vae_memory, "_CHUNK_VALUES", chunk_values)
    engine = open_engine(method="base")
    ours = engine.generate("a koala").video
    theirs = 255 * stock(pipeline, StockRun(engine, Item("a koala")), "sde", "np")[0]
    assert theirs.std() > 20
    assert np.abs(ours - theirs).max() < 0.55


@pytest.fixture(scope="module")
def tiny_vace(tmp_path_factory):
    return save_tiny_wan(tmp_path_factory.mktemp("vace"), vace=True)


@pytest.mark.parametrize(("prompt", "options"), [("a koala", {}), ("x" * 31, {"tuning": PLAIN, "guidance": 1})])
def test_vace_matches_its_pipeline_given_no_video(open_engine, tiny_vace, prompt, options):
    engine, pipeline = open_engine(tiny_vace, method="base", **options), WanVACEPipeline.from_pretrained(tiny_vace)
    engine.generate(prompt, frames=5, steps=1)  # Another geometry's control must not linger.
    run, ours = roll_out(engine, prompt, "sde")
    assert relative_error(ours, stock(pipeline, run, "sde", "latent")) < 1e-4
    assert np.abs(engine.generate(prompt).video - 255 * stock(pipeline, run, "sde", "np")[0]).max() < 0.55


@pytest.mark.parametrize("pixels", [2, 8])
def test_a_convolution_that_makes_several_pixels_at_once_is_the_same_convolution(pixels):
    torch.manual_seed(0)
    conv, x = torch.nn.Conv3d(4, 3, 3), torch.randn(3, 5, 16, 4)
    ops = select(Probe(x.device, x.dtype, 1, 16))
    ours = CausalConv(conv, torch.float32, ops, pixels)(x, DecodeState(x)) + conv.bias
    wanted = conv(torch.nn.functional.pad(x.movedim(-1, 0), (1, 1, 1, 1, 2, 0))).movedim(0, -1)
    torch.testing.assert_close(ours, wanted)
