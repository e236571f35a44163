"""A clean first frame's own modulation, against running each frame alone."""

from dataclasses import replace

import pytest
import torch

from gears_engine.models.arithmetic import Arithmetic, Stream
from gears_engine.models.wan import modulated
from gears_kernels import hopper_linear
from gears_kernels.kernel import Probe
from gears_kernels.linear import Layer
from gears_kernels.selection import select

ROWS, FRAMES, FRAME_TOKENS, WIDTH = 2, 3, 5, 32


@pytest.mark.parametrize("adds_as_it_multiplies", [False, True])
@pytest.mark.parametrize("in_8_bits", [False, True])
def test_all_frames_at_once_give_what_each_gives_alone(in_8_bits, adds_as_it_multiplies):
    torch.manual_seed(0)
    ops = select(Probe(torch.device("cpu"), torch.float32, 1, WIDTH), eight_bit=True)
    if adds_as_it_multiplies:
        ops = replace(ops, add_linear=hopper_linear.add_reference)
    arithmetic = Arithmetic(ops, linears_8bit=in_8_bits)
    out, up, down = (arithmetic.prepare(Layer(torch.randn(WIDTH, WIDTH) / 6, torch.randn(WIDTH))) for _ in range(3))
    x, update = torch.randn(2, ROWS, FRAMES, FRAME_TOKENS, WIDTH)
    clean_and_noisy = torch.randn(3, ROWS, 2, WIDTH)
    vectors = clean_and_noisy[:, :, [0, 1, 1]]

    def half_block(x, update, shift, scale, gate):
        tokens = modulated.norm(arithmetic, Stream(x, update), scale, shift, 1e-6)
        stream = modulated.add_linear(arithmetic, x, gate, tokens, out)
        tokens = modulated.norm(arithmetic, stream, scale, shift, 1e-6)
        return modulated.add_feed_forward(arithmetic, x, gate, tokens, up, down).add_up()

    alone = [half_block(x[:, frame].clone(), update[:, frame], *vectors[:, :, frame]) for frame in range(FRAMES)]
    together = half_block(x.flatten(1, 2), update.flatten(1, 2), *vectors)
    torch.testing.assert_close(together, torch.cat(alone, 1))
