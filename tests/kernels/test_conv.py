"""The convolution's options, and the mixing of frames for Winograd's method."""

import re

import pytest
import torch
import torch.nn.functional as F

from gears_kernels import conv, hopper_linear, norm_silu, nvrtc, winograd
from gears_kernels.error_measures import relative_error
from gears_kernels.hopper_linear import Epilogue
from gears_kernels.kernel import Probe
from tests.support.interpreter import run_interpreted


def test_six_products_give_four_frames_of_a_convolution():
    frames, taps = torch.randn(6, 50), torch.randn(3, 50)
    products = winograd.mix(winograd.FRAME_MIXING, frames) * winograd.mix(winograd.TAP_MIXING, taps)
    wanted = (frames.unfold(0, 3, 1) * taps.T).sum(-1)
    torch.testing.assert_close(winograd.mix(winograd.PRODUCT_SUMS, products), wanted)


def winograd_cases(probe):
    """From frames and from products, with and without each part."""
    products, scale, bias, residual, total, gain, history, mixtures = winograd.KERNEL.example(probe)
    return [
        (products, scale, bias, residual, total, gain, history, mixtures),
        (products, scale, bias, None, None, gain, history, mixtures),
        (products, scale, bias, residual, total),
        (residual, 1.0, None, None, None, gain, history, mixtures),
    ]


def assert_winograd_kernel_matches(device, dtype, tolerance):
    for case in winograd_cases(Probe(torch.device(device), dtype, heads=1, head_dim=32, tokens=5, rows=1)):
        found, wanted = ([part.clone() if torch.is_tensor(part) else part for part in case] for _ in range(2))
        winograd.fused(*found)
        winograd.reference(*wanted)
        for ours, theirs in zip(found, wanted, strict=True):
            assert not torch.is_tensor(ours) or relative_error(ours, theirs) < tolerance


def test_the_winograd_kernel_does_what_its_matrices_say():
    run_interpreted(
        "import torch; from tests.kernels.test_conv import assert_winograd_kernel_matches as check;"
        "check('cpu', torch.float32, 1e-5)"
    )


def test_the_history_ends_as_the_last_two_activations():
    frames, gain = torch.randn(8, 1, 2, 6), torch.randn(6)
    history = torch.zeros(2, 1, 2, 6)
    winograd.reference(frames, 1.0, None, None, None, gain, history, torch.empty(6, 2, 1, 2, 6))
    torch.testing.assert_close(history, norm_silu.activation(frames[-2:], gain))


@pytest.mark.parametrize("outputs", [64, 128, 256])
def test_the_convolution_with_a_residual_compiles_unserialised_and_spills_nothing(outputs):
    pytest.importorskip("cuda.bindings")
    layout = conv.layout_for(outputs, taps_y=3, epilogue=Epilogue.RESIDUAL)
    defines = hopper_linear.defines(16, Epilogue.RESIDUAL, layout, torch.bfloat16, convolve=True)
    _, report = nvrtc.compile_cubin("linear.cu", defines)
    assert int(re.search(r"(\d+) bytes spill stores", report)[1]) == 0
    assert "Performance Loss" not in report


def hopper_probe():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it needs a Hopper GPU")
    return Probe(torch.device("cuda"), torch.bfloat16, heads=1, head_dim=32)


@pytest.mark.gpu
def test_on_a_gpu_the_winograd_kernel_does_what_its_matrices_say():
    assert_winograd_kernel_matches("cuda", torch.float16, 0.002)


@pytest.mark.gpu
@pytest.mark.parametrize("outputs", [64, 128, 384, 512])
@pytest.mark.parametrize(("taps", "origin"), [((2, 3, 3), (0, 0)), ((1, 2, 2), (1, 0))])
def test_bias_residual_and_relu_go_into_a_strided_window(outputs, taps, origin):
    probe = hopper_probe()
    x = probe.values(2 + taps[0], 17, 33, 128)
    weight = probe.values(outputs, *taps, 128, std=0.03)
    bias, residual = probe.values(outputs), probe.values(3, 17, 33, outputs)
    whole = x.new_zeros(3, 34, 66, outputs)
    conv.fused(x, weight, (1, 1), bias=bias, residual=residual, relu=True, out=whole[:, 1::2, ::2], origin=origin)

    plain = F.conv3d(x.movedim(-1, 0).double(), weight.movedim(-1, 1).double(), padding=(0, 1, 1)).movedim(0, -1)
    wanted = torch.zeros_like(whole)
    wanted[:, 1::2, ::2] = F.relu(plain[:, origin[0] :][:, :17, :33] + bias + residual)
    assert relative_error(whole, wanted) < 0.004


@pytest.mark.gpu
@pytest.mark.parametrize("outputs", [64, 192, 256])
def test_each_run_of_frames_meets_its_own_weights(outputs):
    probe = hopper_probe()
    x = probe.values(6, 17, 33, 64)  # An odd number of tiles a frame.
    weight = probe.values(3, outputs, 1, 3, 3, 64, std=0.03)
    assert relative_error(conv.fused(x, weight, (1, 1)), conv.reference(x.float(), weight.float(), (1, 1))) < 0.004
