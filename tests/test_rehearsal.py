"""A rehearsal with Triton's real compiler, for a GPU that is not there."""

import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from gears_kernels import norm_silu, nvrtc
from gears_kernels.rehearsal import Launchable, deferred, rehearsal

triton = pytest.importorskip("triton")


@pytest.fixture
def absent_gpu(monkeypatch):
    """Notes which threads compile, and counts launches."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import CompiledKernel

    seen = SimpleNamespace(compilers=[], launch=mock.Mock())
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(CompiledKernel, "run", seen.launch)
    monkeypatch.setattr(CompiledKernel, "launch_metadata", mock.Mock())
    monkeypatch.setattr(norm_silu, "_norm_silu", Launchable(norm_silu._norm_silu._kernel.fn))
    for name in ("current_device", "set_device", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_post_compile_hook = lambda **_: seen.compilers.append(threading.current_thread())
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
        (other := threading.Thread(target=launch_two_variants)).start()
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
        nvrtc.launch("linear", {}, (1, 1, 1), 32, 0)
