"""A rehearsal with Triton's real compiler, for a GPU that is not there."""

import re
import subprocess
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from gears_kernels import (
    attention_8bit,
    fp8,
    hopper_text_attention,
    int8_attention,
    int8_linear,
    linear,
    norm_silu,
    nvrtc,
    selection,
)
from gears_kernels.kernel import Probe
from gears_kernels.rehearsal import Launchable, deferred, rehearsal
from gears_kernels.short_sums import short_sums

triton = pytest.importorskip("triton")


def triton_kernels():
    """Each module of ours, and the name of a kernel in it."""
    modules = [module for name, module in sys.modules.items() if name.startswith("gears_kernels.")]
    return [(module, name) for module in modules for name, value in vars(module).items() if type(value) is Launchable]


@pytest.fixture
def absent_gpu(monkeypatch):
    """Notes which threads compile, and counts launches."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import CompiledKernel

    seen = SimpleNamespace(compilers=[], compiled=set(), architecture=90, launch=mock.Mock())
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", seen.architecture, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(CompiledKernel, "run", seen.launch)
    monkeypatch.setattr(CompiledKernel, "launch_metadata", mock.Mock())
    for module, name in triton_kernels():
        monkeypatch.setattr(module, name, Launchable(getattr(module, name)._kernel.fn))
    for name in ("current_device", "set_device", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())

    def note(fn, compile, **_):
        seen.compilers.append(threading.current_thread())
        seen.compiled.add((fn.name, compile["enable_fp_fusion"]))

    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_post_compile_hook = note
        yield seen


def launch_two_variants():
    for channels in (32, 64, 32, 64):
        x = torch.zeros(2, 16, channels)
        norm_silu.fused(x, torch.zeros(channels), None, None, x, False)


def test_each_variant_compiles_once_on_another_thread_and_nothing_is_launched(absent_gpu):
    with rehearsal():
        launch_two_variants()
    assert len(absent_gpu.compilers) == 2 and threading.current_thread() not in absent_gpu.compilers
    with rehearsal():
        launch_two_variants()
    assert absent_gpu.launch.call_count == 0
    launch_two_variants()
    assert (len(absent_gpu.compilers), absent_gpu.launch.call_count) == (2, 4)
    assert triton.knobs.runtime.jit_cache_hook is None


def test_another_threads_launches_go_on_as_usual(absent_gpu):
    with rehearsal():
        other = threading.Thread(target=launch_two_variants)
        other.start()
        other.join()
    assert (absent_gpu.compilers, absent_gpu.launch.call_count) == ([other, other], 4)


def test_kernels_load_at_the_same_time(absent_gpu):
    together = threading.Barrier(3, timeout=10)
    with rehearsal():
        assert all(deferred(number, together.wait) for number in range(3))
    assert not deferred(0, together.abort) and not together.broken


def test_a_compilers_error_ends_the_rehearsal(absent_gpu):
    pytest.importorskip("cuda.bindings")
    with pytest.raises(RuntimeError, match=r"linear\.cu does not compile"), rehearsal():
        nvrtc.launch("linear", defines={}, grid=(1, 1, 1), threads=32, shared_bytes=0)


def rehearse_every_triton_kernel(monkeypatch, probe):
    """With CPU tensors, and stand-ins for the launches that are not Triton's."""
    monkeypatch.setattr(linear, "library_product", linear.product)
    monkeypatch.setattr(nvrtc, "require_hopper", mock.Mock())
    monkeypatch.setattr(nvrtc, "launch", mock.Mock())
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(multi_processor_count=132))
    with rehearsal():
        for kernel in (*selection.PORTABLE, hopper_text_attention.KERNEL):
            kernel.fused(*kernel.example(probe))
        short_sums(probe.floats(33, 24))
        if probe.fp8:
            fp8.KERNEL.fused(*fp8.KERNEL.example(probe))
            attention_8bit.quantise(*attention_8bit.KERNEL.example(probe)[:5])
            int8_attention.fused(*int8_attention.KERNEL.example(probe))
            x, _, weight, bias, scale, _ = linear.example(replace(probe, fp8=False, int8=True))
            int8_linear.fused(x, weight, bias, scale)


def test_every_triton_kernel_compiles_for_hopper_with_fused_arithmetic(absent_gpu, monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    probe = Probe(torch.device("cpu"), torch.bfloat16, heads=2, head_dim=128, tokens=33, fp8=True)
    rehearse_every_triton_kernel(monkeypatch, probe)
    assert absent_gpu.compiled == {(name, True) for _, name in triton_kernels()}


def spilled_bytes(kernel, folder):
    file = folder / "kernel.cubin"
    file.write_bytes(kernel.asm["cubin"])
    report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file], text=True)
    return int(re.search(r"STACK:(\d+)", report)[1])


@pytest.mark.parametrize(("architecture", "shared_kib"), [(80, 163), (86, 99), (89, 99), (120, 99)])
def test_the_int8_kernels_compile_for_other_cards_and_fit_their_shared_memory(
    absent_gpu, architecture, shared_kib, tmp_path
):
    """At the largest head size and a deep layer, which need the most."""
    absent_gpu.architecture = architecture
    probe = Probe(torch.device("cpu"), torch.bfloat16, heads=2, head_dim=128)
    layer = linear.Layer(probe.values(256, 1536), probe.values(256)).in_int8()
    with rehearsal():
        int8_attention.fused(*int8_attention.KERNEL.example(probe))
        int8_linear.fused(probe.values(2, 333, 1536), layer.weight, layer.bias, layer.scale, gelu=True)

    compiled = {}
    for module, name in triton_kernels():
        for variants, *_ in getattr(module, name)._kernel.device_caches.values():
            (compiled[name],) = variants.values()
    assert len(compiled) == 4
    for name, kernel in compiled.items():
        assert f".target sm_{architecture}" in kernel.asm["ptx"] and kernel.asm["cubin"].startswith(b"\x7fELF")
        assert kernel.metadata.shared <= shared_kib * 1024, name
        assert spilled_bytes(kernel, tmp_path) == 0, name
    for name in ("_int8_attention", "_int8_product"):
        ptx = compiled[name].asm["ptx"]
        assert re.search(r"mma\.sync\S*\.s32\.s8\.s8\.s32", ptx), "INT8 runs on the tensor cores"
        assert "cp.async" in ptx, "loads run ahead of the products"
    assert re.search(r"mma\.sync\S*\.f16\.f16\.f16\.f16", compiled["_int8_attention"].asm["ptx"])
