"""Kernels against their references: on a GPU, or through Triton's interpreter."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from scipy import stats

from gears_kernels import attention, norm_silu, qk_norm_rope, residual_norm, selection, text_attention
from gears_kernels.kernel import Probe
from gears_kernels.selection import FUSED, KernelError, relative_error, select, verify
from gears_kernels.solver_step import keyed_noise, philox

CPU = Probe(torch.device("cpu"), torch.float32, heads=3, head_dim=32)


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


def test_triton_kernels_match_their_references_in_the_interpreter():
    pytest.importorskip("triton")
    program = """
import torch
from gears_kernels.selection import FUSED, Probe, verify
for kernel in FUSED:
    if kernel.name != "linear_gelu":  # cuBLAS, not Triton.
        for heads, head_dim, tokens, rows in (3, 32, 77, 2), (1, 128, 1, 1), (2, 16, 65, 3):
            verify(kernel, Probe(torch.device("cpu"), torch.float32, heads, head_dim, tokens, rows))
"""
    subprocess.run([sys.executable, "-c", program], env={**os.environ, "TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.parametrize(
    "wrong", [lambda q, k, v: v * torch.nan, lambda q, k, v: attention.reference(q, k[:, 1:], v[:, 1:])]
)
def test_an_attention_back_end_with_wrong_values_is_refused(monkeypatch, wrong):
    monkeypatch.setitem(attention.BACKENDS, "cudnn", lambda: wrong)
    with pytest.raises(KernelError, match="cudnn cannot be used: attention is off by"):
        select(CPU, "cudnn")


@pytest.mark.parametrize(
    ("backend", "module", "function"),
    [
        ("flash-attn-3", "flash_attn_interface", "flash_attn_func"),
        ("flash-attn-2", "flash_attn", "flash_attn_func"),
        ("xformers", "xformers/ops", "memory_efficient_attention"),
    ],
)
@pytest.mark.parametrize("broken", [False, True])
def test_optional_libraries_are_found_and_a_broken_one_is_named(
    tmp_path, monkeypatch, backend, module, function, broken
):
    path = tmp_path / f"{module}.py"
    path.parent.mkdir(exist_ok=True)
    path.write_text(
        "raise OSError('undefined symbol')"
        if broken
        else f"from gears_kernels.attention import reference as {function}"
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


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [*FUSED, *selection.FP8], ids=lambda kernel: kernel.name)
@pytest.mark.parametrize(
    "shape", [{"tokens": 14_040}, {"heads": 40, "tokens": 33, "rows": 33}, {"heads": 2, "tokens": 1}], ids=str
)
def test_kernels_match_their_references_called_and_replayed(kernel, shape):
    verify(kernel, on_gpu(**shape))


@pytest.mark.gpu
def test_every_kernel_is_chosen_and_one_that_goes_stale_under_replay_is_dropped(monkeypatch):
    assert select(on_gpu(), eight_bit=True).rejected == {}
    memo = []
    stale = replace(
        norm_silu.KERNEL,
        fused=lambda *given: memo[0].clone() if memo else memo.append(norm_silu.fused(*given).clone()) or memo[0],
    )
    monkeypatch.setattr(selection, "FUSED", [stale if kernel is norm_silu.KERNEL else kernel for kernel in FUSED])
    ops = select(on_gpu())
    assert (ops.norm_silu, ops.chosen["norm_silu"]) == (norm_silu.reference, "torch")
    assert "when replayed" in ops.rejected["norm_silu"]


@pytest.mark.gpu
def test_rows_past_two_billion_elements_are_right():
    rows, tokens, width = 43, 32_760, 1536
    assert (rows - 1) * tokens * width < 2**31 < rows * tokens * width
    probe = on_gpu()
    x = torch.randn(rows, tokens, width, device="cuda", dtype=torch.bfloat16)
    vector, last = probe.floats(width), x[-1:].float()

    def assert_last_row(found, wanted):
        assert relative_error(found[-1:], wanted) < 0.012

    assert_last_row(
        residual_norm.fused(x, x, vector, vector, vector, 1e-6)[1],
        residual_norm.reference(last, last, vector, vector, vector, 1e-6)[1],
    )
    assert_last_row(
        norm_silu.fused(x, vector, None, 40 * vector, torch.empty_like(x), False),
        F.silu(F.normalize(last + vector, dim=-1) * 40 * vector),
    )

    qkv = x.view(rows, -1, 3, 12, 128)
    norm_and_rope = probe.floats(2, 12, 128), probe.floats(qkv.shape[1], 128), 1e-6
    assert_last_row(qk_norm_rope.fused(qkv, *norm_and_rope), qk_norm_rope.reference(qkv[-1:].float(), *norm_and_rope))

    _, store, bias, counts, slots, folded, *output = text_attention.KERNEL.example(on_gpu(rows=rows))
    found = text_attention.fused(x, store, bias, counts, slots, folded[:0], *output)
    assert_last_row(found, text_attention.reference(x[-1:], store, bias, counts, slots[-1:], folded[:0], *output))
