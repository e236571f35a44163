"""Kernels against their references: on a GPU, or through Triton's interpreter."""

import contextlib
import itertools
import re
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from scipy import stats

from gears_kernels import (
    attention,
    conv,
    fp8,
    hopper_attention,
    hopper_linear,
    hopper_norm,
    hopper_text_attention,
    linear,
    norm_silu,
    nvrtc,
    qk_norm_rope,
    residual_norm,
    selection,
    text_attention,
)
from gears_kernels.error_measures import relative_error
from gears_kernels.kernel import Probe
from gears_kernels.selection import PORTABLE, select
from gears_kernels.solver_step import keyed_noise, philox
from gears_kernels.verification import KernelError, verify
from tests.support.interpreter import run_interpreted

CPU = Probe(torch.device("cpu"), torch.float32, heads=3, head_dim=32)


@contextlib.contextmanager
def skipped_if_unsupported():
    try:
        yield
    except NotImplementedError as error:
        pytest.skip(str(error))


def on_gpu(heads=12, head_dim=128, dtype=torch.bfloat16, **shape):
    return Probe(torch.device("cuda"), dtype, heads, head_dim, **shape)


@pytest.mark.parametrize(
    ("key", "counter", "wanted"),
    [
        (0, [0] * 4, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (-1, [0xFFFFFFFF] * 4, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            0x299F31D0A4093822,
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_gives_its_authors_known_answers(key, counter, wanted):
    assert [int(word) for word in philox(torch.tensor(key), list(torch.tensor(counter)))] == wanted


def test_keyed_noise_is_normal_and_independent_between_keys_steps_and_elements():
    noise = keyed_noise(torch.tensor([0, 1, 0]), torch.tensor([0, 0, 1]), 100_001)
    assert stats.kstest(noise.flatten(), "norm").pvalue > 0.01
    series = torch.stack([*noise[:, :-3], *(noise[0, lag : lag + 99_998] for lag in (1, 2, 3))])
    assert (series.corrcoef() - torch.eye(6)).abs().max() < 0.015
    assert torch.equal(keyed_noise(torch.tensor([1]), torch.tensor([0]), 7)[0], noise[1, :7])


def test_every_cuda_kernel_compiles_with_its_products_unserialised_and_no_accumulator_spilled():
    pytest.importorskip("cuda.bindings")
    variants = [
        ("attention.cu", hopper_attention.defines(8, 128, fp8.E4M3)),
        ("attention.cu", {**hopper_attention.defines(8, 128, fp8.E4M3), "CLUSTER": 4}),
        (
            "linear.cu",
            hopper_linear.defines(
                16, hopper_linear.Epilogue.STORE, hopper_linear.ALTERNATE, torch.float16, convolve=True
            ),
        ),
        ("quantise_attention.cu", {"FP16": 0, "HEAD_DIM": 128, "RUN": 64, "LONGEST": 506}),
        ("norm_fp8.cu", hopper_norm.defines(1920, torch.float16)),
        ("norm_fp8.cu", hopper_norm.defines(5120, torch.bfloat16)),
    ]
    for bits, head_dim in hopper_attention.LAYOUTS:
        variants.append(("attention.cu", hopper_attention.defines(bits, head_dim, torch.float16)))
    of_linears = [epilogue for epilogue in hopper_linear.Epilogue if epilogue != hopper_linear.Epilogue.RESIDUAL]
    for bits, epilogue, layout in itertools.product((16, 8), of_linears, hopper_linear.LAYOUTS):
        variants.append(("linear.cu", hopper_linear.defines(bits, epilogue, layout, torch.bfloat16)))
    measuring = hopper_linear.defines(8, hopper_linear.Epilogue.MEASURE, hopper_linear.ALTERNATE, torch.bfloat16)
    variants.append(("linear.cu", {**measuring, "CLUSTER": 4, "ACROSS": 2, "WIDEST_ACROSS": 2}))

    for file, defines in variants:
        cubin, report = nvrtc.compile_cubin(file, defines)
        assert cubin.startswith(b"\x7fELF")
        assert int(re.search(r"(\d+) bytes spill stores", report)[1]) < 256, defines
        assert "Performance Loss" not in report, defines


def test_a_compiled_kernel_is_cached_and_a_truncated_entry_is_rebuilt(tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiler = mock.Mock(wraps=nvrtc.compile_cubin)
    monkeypatch.setattr(nvrtc, "compile_cubin", compiler)
    kernel = "attention.cu", hopper_attention.defines(16, 128, torch.bfloat16)
    first, second = nvrtc.cached_cubin(*kernel), nvrtc.cached_cubin(*kernel)
    (entry,) = tmp_path.rglob("*.checked")
    entry.write_bytes(entry.read_bytes()[:1000])
    assert first == second == nvrtc.cached_cubin(*kernel)
    assert compiler.call_count == 2


def test_triton_kernels_match_their_references_in_the_interpreter():
    program = """
import torch
from gears_kernels.kernel import Probe
from gears_kernels.selection import PORTABLE
from gears_kernels.verification import verify
for kernel in PORTABLE:
    if kernel.name not in ("linear", "linear_gelu"):  # cuBLAS, not Triton.
        for heads, head_dim, tokens, rows in (3, 32, 77, 2), (1, 128, 1, 1), (2, 16, 65, 3):
            verify(kernel, Probe(torch.device("cpu"), torch.float32, heads, head_dim, tokens, rows))
"""
    run_interpreted(program)


def prompts_of_any_length(probe):
    """Arguments of `text_attention`: a row for each length around those of the kernel's pieces, after a short one."""
    counts = probe.integers([5, 1, 128, 129, 160, 161, 224, 225, 512])
    slots = torch.arange(len(counts), device=probe.device)
    query = probe.values(len(counts), probe.tokens, probe.width, std=3.0)
    store = probe.values(len(counts), 512, 2, probe.heads, probe.head_dim, std=0.2)
    is_padding = torch.arange(512, device=probe.device) >= counts[:, None]
    logit_bias = probe.floats(len(counts), 512).masked_fill(is_padding, -torch.inf)
    squares = query.float().square().sum(-1, keepdim=True)
    value_scales = store[:, :, 1].float().abs().flatten(1).amax(1) / fp8.E4M3_MAX if probe.fp8 else None
    return query, squares, store, logit_bias, counts, slots, value_scales, 1, 1e-6


def test_hoppers_triton_kernels_match_their_references_in_the_interpreter():
    program = """
from dataclasses import replace
from unittest import mock
import torch
from gears_kernels import hopper_text_attention, nvrtc
from gears_kernels.kernel import Probe
from gears_kernels.short_sums import short_sums
from gears_kernels.verification import verify
from tests.kernels.test_kernels import prompts_of_any_length

nvrtc.require_hopper = mock.Mock()
hopper_text_attention._programs_per_head = lambda *_: 1
torch.cuda.get_device_properties = mock.Mock()
probe = Probe(torch.device("cpu"), torch.float32, heads=2, head_dim=128, tokens=133)
verify(replace(hopper_text_attention.KERNEL, example=prompts_of_any_length), probe)

x = probe.floats(2, 35, 3, 24)
assert torch.allclose(short_sums(x), x.sum(-1), atol=1e-5)
"""
    run_interpreted(program)


@pytest.mark.gpu
@pytest.mark.parametrize("in_fp8", [False, True], ids=["16-bit", "fp8"])
def test_text_attention_is_right_for_prompts_of_any_length(in_fp8):
    kernel = replace(hopper_text_attention.KERNEL, example=prompts_of_any_length)
    with skipped_if_unsupported():
        verify(kernel, on_gpu(tokens=1300, fp8=in_fp8))


@pytest.mark.parametrize(
    "wrong",
    [lambda q, k, v, scale: v * torch.nan, lambda q, k, v, scale: attention.reference(q, k[:, 1:], v[:, 1:], scale)],
)
def test_an_attention_back_end_with_wrong_values_is_refused(monkeypatch, wrong):
    monkeypatch.setitem(attention.BACKENDS, "cudnn", lambda: wrong)
    with pytest.raises(KernelError, match="cudnn cannot be used: attention is off by"):
        select(CPU, "cudnn")


@pytest.mark.parametrize(
    ("backend", "module", "function", "scale"),
    [
        ("flash-attn-3", "flash_attn_interface", "flash_attn_func", "softmax_scale"),
        ("flash-attn-2", "flash_attn", "flash_attn_func", "softmax_scale"),
        ("xformers", "xformers/ops", "memory_efficient_attention", "scale"),
    ],
)
@pytest.mark.parametrize("broken", [False, True])
def test_optional_libraries_are_found_and_a_broken_one_is_named(
    tmp_path, monkeypatch, backend, module, function, scale, broken
):
    path = tmp_path / f"{module}.py"
    path.parent.mkdir(exist_ok=True)
    path.write_text(
        "raise OSError('undefined symbol')"
        if broken
        else "from gears_kernels.attention import reference\n"
        f"{function} = lambda *qkv, {scale}: reference(*qkv, {scale})"
    )
    monkeypatch.syspath_prepend(tmp_path)
    try:
        if broken:
            with pytest.raises(KernelError, match="undefined symbol"):
                select(CPU, backend)
        else:
            assert select(CPU, backend).chosen["attention"] == backend
    finally:
        for name in {module.replace("/", "."), module.partition("/")[0]}:
            sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("capability", "version", "is_tried"),
    [((8, 9), "2.11.0+cu130", False), ((8, 9), "2.12.0", True), ((9, 0), "2.11.0", True), ((12, 0), "2.11.0", True)],
)
def test_the_fp8_product_is_not_tried_where_it_can_stall_the_gpu(monkeypatch, capability, version, is_tried):
    tried = []
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(selection, "INSTALLED", True)
    monkeypatch.setattr(selection, "compile_together", lambda cases, **_: tried.extend(cases))
    monkeypatch.setattr(selection, "verify", lambda *call: tried.append(call))
    ops = select(on_gpu(), eight_bit=True)
    assert any(probe.fp8 for _, probe in tried) == ("linears" in ops.eight_bit) == is_tried
    assert ("stall" in ops.rejected.get("FP8 linears", "")) != is_tried
    assert select(on_gpu()).rejected == {}


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [*PORTABLE, *selection.HOPPER, fp8.KERNEL], ids=lambda kernel: kernel.name)
@pytest.mark.parametrize("in_fp8", [False, True], ids=["16-bit", "fp8"])
@pytest.mark.parametrize(
    "shape",
    [
        {"tokens": 14_040},
        {"heads": 40, "tokens": 33, "rows": 33},
        {"heads": 2, "tokens": 1},
        {"heads": 30, "head_dim": 64, "dtype": torch.float16, "tokens": 1350},
    ],
    ids=str,
)
def test_kernels_match_their_references_called_and_replayed(kernel, shape, in_fp8):
    with skipped_if_unsupported():
        verify(kernel, on_gpu(**shape, fp8=in_fp8))


@pytest.mark.gpu
def test_every_kernel_is_chosen_and_one_that_goes_stale_under_replay_is_dropped(monkeypatch):
    assert select(on_gpu(), eight_bit=True).rejected == select(on_gpu(30, 64), eight_bit=True).rejected == {}

    def stale_when_captured(x, bias, residual, gain, out, keep):
        if torch.cuda.is_current_stream_capturing():
            return out.clone()
        return norm_silu.fused(x, bias, residual, gain, out, keep)

    stale = replace(norm_silu.KERNEL, fused=stale_when_captured)
    monkeypatch.setattr(selection, "PORTABLE", [stale if kernel is norm_silu.KERNEL else kernel for kernel in PORTABLE])
    ops = select(on_gpu())
    assert (ops.norm_silu, ops.chosen["norm_silu"]) == (norm_silu.reference, "torch")
    assert "when replayed" in ops.rejected["portable norm_silu"]


@pytest.mark.gpu
def test_rows_past_two_billion_elements_are_right():
    rows, tokens, width = 43, 32_760, 1536
    assert (rows - 1) * tokens * width < 2**31 < rows * tokens * width
    probe = on_gpu()
    x = torch.randn(rows, tokens, width, device="cuda", dtype=torch.bfloat16)
    vector = probe.floats(width)
    last = x[-1:].float()

    def assert_last_row(found, wanted):
        assert relative_error(found[-1:], wanted) < 0.012

    assert_last_row(
        residual_norm.fused(x, None, None, vector, vector, 1e-6, False)[0],
        F.layer_norm(last, [width], vector, vector, 1e-6),
    )
    assert_last_row(
        norm_silu.fused(x, vector, None, 40 * vector, torch.empty_like(x), False),
        F.silu(F.normalize(last + vector, dim=-1) * 40 * vector),
    )
    values, token_scales = fp8.fused(x)
    assert relative_error(values[-1:].float() * token_scales[0, -1:, :, None], last) < 0.03

    qkv = x.view(rows, -1, 3, 12, 128)
    norm_and_rope = probe.floats(2, 12, 128), probe.floats(qkv.shape[1], 128), 1e-6
    assert_last_row(qk_norm_rope.fused(qkv, *norm_and_rope), qk_norm_rope.reference(qkv[-1:].float(), *norm_and_rope))

    *store, slots, _, _, eps = text_attention.KERNEL.example(on_gpu(rows=rows))[2:]
    squares = token_scales[1, ..., None].square()
    assert_last_row(
        text_attention.fused(x, squares, *store, slots, None, 0, eps)[1],
        text_attention.reference(x[-1:], squares[-1:], *store, slots[-1:], None, 0, eps)[1],
    )

    layer = linear.Layer(probe.values(width, width, std=width**-0.5), probe.values(width))
    with skipped_if_unsupported():
        assert_last_row(hopper_linear.fused(x, None, *layer, 1)[0], F.linear(x[-1:], *layer[:2]))
        values, token_scales = hopper_norm.fused(x, None, None, vector, vector, 1e-6, True)
        normed = values[-1:].float() * token_scales[0, -1:, :, None]
        assert relative_error(normed, F.layer_norm(last, [width], vector, vector, 1e-6)) < 0.03


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [64, 384, 8960])
@pytest.mark.parametrize("tokens", [1, 80, 333])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rows_with_weights_of_their_own_and_deep_layers(depth, tokens, dtype):
    probe = on_gpu(dtype=dtype)
    stream = probe.values(3, tokens, 1536)
    x = probe.values(3, tokens, 2 * depth)[..., ::2]
    for shape in ((3, 1536), (1536,)):
        layer = linear.Layer(probe.values(*shape, depth, std=depth**-0.5), bias=None)
        wanted = stream.float() + x.float() @ layer.weight.float().mT
        with skipped_if_unsupported():
            hopper_linear.add_fused(stream, 0, None, x, None, *layer)
        assert relative_error(stream, wanted) < 0.004


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("pixels", "weight", "padding"),
    [
        ((3, 1, 1), (192, 3, 3, 3, 64), (1, 1)),
        ((5, 60, 105), (384, 3, 3, 2, 192), (1, 0)),
        ((3, 17, 33), (384, 1, 2, 2, 256), (1, 1)),
        ((4, 9, 16), (768, 3, 1, 1, 384), (0, 0)),
    ],
    ids=str,
)
def test_convolutions_of_any_size_and_taps(pixels, weight, padding, dtype):
    probe = on_gpu(dtype=dtype)
    x = probe.values(*pixels, 2 * weight[-1])[..., ::2]
    weight = probe.values(*weight, std=0.02)
    wanted = F.conv3d(x.movedim(-1, 0).double(), weight.movedim(-1, 1).double(), padding=(0, *padding))
    with skipped_if_unsupported():
        assert relative_error(conv.fused(x, weight, padding), wanted.movedim(0, -1)) < 0.003


@pytest.mark.gpu
def test_a_convolution_past_two_billion_elements_is_right():
    probe = on_gpu()
    x = torch.randn(60, 480, 416, 192, device="cuda", dtype=probe.dtype)
    weight = probe.values(192, 3, 3, 3, 192)
    with skipped_if_unsupported():
        assert relative_error(conv.fused(x, weight, (1, 1))[-1:], conv.reference(x[-3:], weight, (1, 1))) < 0.005
