"""Whole videos through the Triton kernels that GPUs other than Hopper get, in Triton's interpreter."""

import pytest

from tests.support.cogvideox import save_tiny_cogvideox
from tests.support.interpreter import run_interpreted
from tests.support.wan import save_tiny_wan

PROGRAM = """
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
from gears_engine import Engine, Tuning
from gears_engine.startup import kernel_choice
from gears_kernels import selection

def with_kernels(probe, *more):
    # On a CPU, the library's GELU is another function.
    fused = {kernel.name: kernel.fused for kernel in selection.PORTABLE if kernel.name != "linear_gelu"}
    return replace(selection.select(probe, *more), **fused)

def video():
    small = {"method": "base", "size": (32, 16), "frames": 9, "steps": 2, "negative_prompt": "dull"}
    # A self-check would be slow here, and would hide a faulty kernel by replacing it.
    tuning = Tuning(self_check=False)
    with Engine.from_pretrained(sys.argv[1], device="cpu", reward="mini", tuning=tuning, **small) as engine:
        return engine.generate("a koala").video.astype(int)

wanted = video()
with mock.patch.object(kernel_choice, "select", with_kernels):
    assert np.abs(video() - wanted).max() <= 1 < wanted.std()
"""


@pytest.mark.parametrize("save", [save_tiny_wan, save_tiny_cogvideox], ids=["wan", "cogvideox"])
def test_they_make_the_video_that_the_references_do(tmp_path, save):
    run_interpreted(PROGRAM, save(tmp_path, heads=2, head_dim=32))
