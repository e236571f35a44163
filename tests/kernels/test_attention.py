"""Our attention kernels against attention computed plainly in fp32."""

import pytest
import torch

from gears_bench.activations import KINDS, attention_input
from gears_kernels import attention, attention_8bit, hopper_attention
from gears_kernels.error_measures import relative_error
from gears_kernels.hopper_attention import NATURAL_SCALE
from gears_kernels.kernel import Probe
from gears_kernels.verification import verify
from tests.support import captured

IS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
hopper = pytest.mark.skipif(not IS_HOPPER, reason="needs a Hopper GPU")


def plain(q, k, v):
    q, k, v = (x.transpose(1, 2).float() for x in (q, k, v))
    return ((q @ k.mT * NATURAL_SCALE).softmax(-1) @ v).transpose(1, 2)


def in_8_bits(qkv, attend=attention_8bit.fused, in_fp8=False):
    out, token_scales = attend(qkv, squares=None, weight=None, rope=None, eps=0, in_fp8=in_fp8)
    if in_fp8:
        out = out.float() * token_scales[0, ..., None]
    return out.view(qkv[:, :, 2].shape)


@pytest.mark.parametrize(
    "attend", [attention_8bit.reference, pytest.param(attention_8bit.fused, marks=[pytest.mark.gpu, hopper])]
)
@pytest.mark.parametrize("gain", [1e-4, 0.02, 0.3, 1, 30])
def test_keys_that_point_with_or_against_the_queries_get_their_weight_at_any_temperature(attend, gain):
    """One channel is all there is, so the whole numbers are as large as they can get."""
    qkv = attention_input("gaussian", 1, 700, 1, 128, torch.device("cpu"))
    qkv[:, :, :2, :, 1:] = 0
    qkv[:, :, :2, :, 0] = qkv[:, :, :2, :, 0].sign()
    qkv[:, :, 2] += qkv[:, :, 1, :, :1] + 2
    qkv[:, :, 0] *= gain
    qkv = qkv.cuda() if attend is attention_8bit.fused else qkv
    assert relative_error(in_8_bits(qkv, attend), plain(*qkv.unbind(2))) < 0.045


def test_an_fp8_output_keeps_its_precision_beside_a_huge_value():
    qkv = attention_input("gaussian", 1, 1500, 2, 128, torch.device("cpu"))
    qkv[0, 7, 2, 0, 0] = 300
    rounded = in_8_bits(qkv, attention_8bit.reference, in_fp8=True)
    whole = in_8_bits(qkv, attention_8bit.reference, in_fp8=False)
    other_head = 1
    assert relative_error(rounded[:, :, other_head], whole[:, :, other_head]) < 0.03


@pytest.mark.parametrize("kind", KINDS)
def test_the_8_bit_arithmetic_survives_hard_inputs(kind):
    qkv = attention_input(kind, 1, 1500, 1, 128, torch.device("cpu"))
    assert relative_error(in_8_bits(qkv, attention_8bit.reference), plain(*qkv.unbind(2))) < 0.045


@pytest.mark.parametrize(("model", "calls"), [("mini", 24), ("siglip", 12)])
def test_8_bits_are_accurate_on_every_layer_of_a_trained_model(model, calls):
    attend = attention_8bit.fused if IS_HOPPER else attention_8bit.reference
    device = "cuda" if IS_HOPPER else "cpu"
    inputs = [qkv.to(device, torch.bfloat16) for qkv in getattr(captured, f"from_{model}")()]
    errors = [relative_error(in_8_bits(qkv, attend), plain(*qkv.unbind(2))) for qkv in inputs]
    assert len(errors) == calls
    assert max(errors) < 0.045


@pytest.mark.gpu
@hopper
@pytest.mark.parametrize("head_dim", [128, 64])
@pytest.mark.parametrize("tokens", [1, 80, 128, 129, 257, 1000, 4097])
@pytest.mark.parametrize("name", ["bf16", "fp16", "8-bit", "8-bit to fp8"])
def test_any_length_is_right_called_and_replayed(name, tokens, head_dim):
    kernel = attention_8bit.KERNEL if "8-bit" in name else attention.kernel("hopper")
    dtype = torch.float16 if name == "fp16" else torch.bfloat16
    probe = Probe(torch.device("cuda"), dtype, heads=5, head_dim=head_dim, tokens=tokens, rows=3, fp8="fp8" in name)
    verify(kernel, probe)


@pytest.mark.gpu
@hopper
@pytest.mark.parametrize("kind", KINDS)
def test_hard_inputs_at_full_length(kind):
    qkv = attention_input(kind, 1, 14_040, 2, 128, torch.device("cuda"))
    wanted = plain(*qkv.unbind(2))
    assert relative_error(hopper_attention.attend(*qkv.unbind(2), NATURAL_SCALE), wanted) < 0.003
    assert relative_error(in_8_bits(qkv), wanted) < 0.045


@pytest.mark.gpu
@hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("span", [(-100, 100), (100, -100), (100, 0), (-100, -40), (10, -10), (3, -1.5)], ids=str)
def test_logits_that_climb_or_fall_by_hundreds_do_not_overflow(span, dtype):
    qkv = attention_input("gaussian", 1, 2000, 2, 128, torch.device("cuda")).to(dtype)
    qkv[:, :, 0, :, 0] = 4
    qkv[:, :, 1, :, 0] = torch.linspace(*span, 2000, device="cuda")[:, None]
    assert relative_error(hopper_attention.attend(*qkv.unbind(2), NATURAL_SCALE), plain(*qkv.unbind(2))) < 0.004
    eight_bit = in_8_bits(qkv)
    assert relative_error(eight_bit, in_8_bits(qkv, attention_8bit.reference)) < 0.05


@pytest.mark.gpu
@hopper
def test_strided_unaligned_and_unequal_inputs():
    wide = torch.randn(3, 2, 4, 700, 131, device="cuda", dtype=torch.bfloat16).transpose(2, 3)
    q = wide[0, :, ::2, :, 1:129]
    v = wide[2, :, :333, :, 3:]
    k = wide[1, :, :333, :, :128].contiguous()
    k = k.transpose(1, 2).contiguous().transpose(1, 2)
    assert relative_error(hopper_attention.attend(q, k, v, NATURAL_SCALE / 8), plain(q / 8, k, v)) < 0.004


@pytest.mark.gpu
@hopper
def test_rows_past_two_billion_elements_are_right():
    qkv = torch.randn(2800, 500, 3, 12, 128, device="cuda", dtype=torch.bfloat16)
    qkv[:, :, 0] *= attention.query_gain(128)  # As in `attention_input`, whose fp32 copy would take 26 GB.
    assert qkv[:, :, 0].numel() > 2**31
    wanted = plain(*qkv[-1:].unbind(2))
    assert relative_error(hopper_attention.attend(*qkv.unbind(2), NATURAL_SCALE)[-1:], wanted) < 0.004
    assert relative_error(in_8_bits(qkv)[-1:], wanted) < 0.045
