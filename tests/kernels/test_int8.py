"""The INT8 kernels against their references, and both against plain fp32."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from gears_bench.activations import KINDS, attention_input
from gears_kernels import attention, head_norm, int8, int8_attention, linear
from gears_kernels.error_measures import relative_error
from gears_kernels.hopper_attention import NATURAL_SCALE
from gears_kernels.kernel import Probe
from gears_kernels.linear import Layer
from gears_kernels.verification import verify
from tests.support.interpreter import run_interpreted

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def attention_error(qkv):
    attend = int8_attention.fused if qkv.is_cuda else int8_attention.reference
    wanted = attention.reference(*qkv.float().unbind(2), NATURAL_SCALE)
    return relative_error(attend(*qkv.unbind(2)), wanted)


def test_the_rotation_is_a_kronecker_power_in_groups_of_256():
    four = 0.5 - torch.eye(4)
    sixteen = torch.kron(four, four)
    group = torch.kron(sixteen, sixteen)
    assert torch.equal(int8.rotated(torch.eye(512)), torch.block_diag(group, group))
    assert [4 ** int8.rotation_stages(width) for width in (1536, 8960, 1920, 96, 7)] == [256, 256, 64, 16, 1]


@given(st.integers(1, 40), st.sampled_from([1, 4, 16, 64, 256]))
def test_the_rotation_keeps_products_and_means_and_undoes_itself(groups, group_size):
    a, b = torch.randn(2, 5, groups * group_size, generator=torch.Generator().manual_seed(groups))
    assert torch.allclose(int8.rotated(a) @ int8.rotated(b).T, a @ b.T, atol=1e-3)
    assert torch.allclose(int8.rotated(a + 3), int8.rotated(a) + 3, atol=1e-5)
    assert torch.allclose(int8.rotated(int8.rotated(a)), a, atol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("depth", [1536, 1920, 8960])
def test_layers_are_close_for_tokens_of_any_size_with_outlier_channels_and_a_mean(device, depth):
    probe = Probe(torch.device(device), torch.bfloat16, heads=1, head_dim=depth)
    x = probe.floats(1, 64, depth) + 1
    x[..., 7] *= 60
    x = (x * torch.logspace(-4, 4, 64, device=device)[:, None]).bfloat16()
    weight = probe.values(320, depth, std=depth**-0.5)
    layer = Layer(weight, bias=weight.new_zeros(320)).in_int8()
    apply = linear.library if device == "cuda" else linear.reference
    found, _ = apply(x, None, *layer, 0)
    assert max(map(relative_error, found[0], F.linear(x[0].float(), weight.float()))) < 0.03
    assert relative_error(layer.unquantised(torch.float32), weight) < 0.012


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("device", "tokens"), [("cpu", 1500), pytest.param("cuda", 14_040, marks=pytest.mark.gpu)])
def test_attention_survives_hard_inputs(kind, device, tokens):
    assert attention_error(attention_input(kind, 1, tokens, 1, 128, torch.device(device))) < 0.03


def test_the_kernels_match_their_references_in_the_interpreter():
    program = """
import torch
from gears_kernels import head_norm, int8_attention, linear
from gears_kernels.error_measures import relative_error
from gears_kernels.kernel import Probe
from gears_kernels.verification import verify

for heads, head_dim, tokens, rows in (3, 32, 141, 2), (2, 128, 64, 1), (1, 64, 1, 1):
    probe = Probe(torch.device("cpu"), torch.float32, heads, head_dim, tokens, rows, int8=True)
    for kernel in int8_attention.KERNEL, linear.KERNEL, linear.GELU, head_norm.KERNEL:
        verify(kernel, probe)
# More tiles than a band has.
verify(linear.KERNEL, Probe(torch.device("cpu"), torch.float32, 3, 32, tokens=1160, rows=1, int8=True))

# Equal weights and values far past fp16's range, then a tile of zeros.
q = torch.zeros(1, 200, 1, 32)
v = torch.full_like(q, 1e6)
v[:, 64:128] = 0
assert relative_error(int8_attention.fused(q, q, v), v.mean(1, keepdim=True).expand_as(v)) < 0.002
"""
    run_interpreted(program)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kernel", [int8_attention.KERNEL, linear.KERNEL, linear.GELU, head_norm.KERNEL], ids=lambda kernel: kernel.name
)
@pytest.mark.parametrize(
    "shape",
    [
        {"heads": 12, "tokens": 4097},
        {"heads": 30, "head_dim": 64, "dtype": torch.float16, "tokens": 1350},
        {"heads": 3, "head_dim": 32, "tokens": 1, "rows": 3},
    ],
    ids=str,
)
def test_the_kernels_match_their_references_called_and_replayed(kernel, shape):
    usual = Probe(torch.device("cuda"), torch.bfloat16, heads=12, head_dim=128, int8=True)
    verify(kernel, replace(usual, **shape))


@pytest.mark.gpu
def test_large_values_under_even_weights_do_not_overflow():
    qkv = attention_input("gaussian", 1, 4097, 2, 128, torch.device("cuda"))
    qkv[:, :, 0] = 0
    qkv[:, :, 2] = 1e6 * qkv[:, :, 2].abs()
    qkv[:, 64:128, 2] = 0
    assert attention_error(qkv) < 0.005
