"""Time each kernel beside its fastest library peer and its roofline."""

import argparse
import contextlib
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from gears_bench import output
from gears_engine.core.errors import InputError
from gears_engine.models.catalog import describe

if TYPE_CHECKING:
    from gears_bench.kernel_cases import Case

_LONG_TOKENS = 32_760
_PRODUCT_SIDE = 8192
"""Of the square matrices whose product shows the card's ceiling."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="wan-1.3b", help="whose shapes to use (wan-1.3b)")
    parser.add_argument("--only", default="", metavar="TEXT", help="time only kernels with this in their name")
    parser.add_argument("--seconds", type=float, default=2, help="of sustained load per timing (2)")
    output.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    import torch

    from gears_bench.kernel_cases import attention_cases, block_cases, int8_cases, linear_cases
    from gears_engine.startup.environment import library_versions
    from gears_kernels.kernel import Probe

    if not torch.cuda.is_available():
        raise InputError("timing kernels needs a CUDA GPU")
    spec = describe(arguments.model)
    probe = Probe(
        device=torch.device("cuda"),
        dtype=torch.bfloat16,
        heads=spec.heads,
        head_dim=spec.head_dim,
        tokens=math.prod(spec.grid(spec.defaults.geometry)),
    )
    # These are generators, so a case's tensors are made only when its turn comes.
    cases = itertools.chain(
        attention_cases(probe),
        attention_cases(replace(probe, tokens=_LONG_TOKENS)),
        attention_cases(replace(probe, heads=30, head_dim=64, tokens=17_776)),  # CogVideoX-2B's.
        block_cases(probe),
        linear_cases(probe, spec.ffn_width, bits=16),
        linear_cases(probe, spec.ffn_width, bits=8),
        int8_cases(probe, spec.ffn_width),
    )
    ceilings = _ceilings(arguments.seconds)
    rows: dict[str, output.Figures] = {}
    for case in cases:
        if arguments.only not in case.name:
            continue
        figures = _time_case(case, ceilings, arguments.seconds)
        if figures is not None:
            rows[case.name] = figures

    setup = {
        "device": torch.cuda.get_device_name(),
        "versions": library_versions(),
        "seconds": arguments.seconds,
    }
    output.show({"setup": setup, "ceiling": {"measured": ceilings}, "kernel": rows}, arguments)


def _time_case(case: "Case", ceilings: dict[str, float], seconds: float) -> output.Figures | None:
    """The row of `case`, or None if our kernel is not for this GPU."""
    times_ms = {}
    for name, call in {"ours": case.ours, **case.peers}.items():
        with contextlib.suppress(NotImplementedError):  # Not installed, or not for this GPU.
            times_ms[name] = sustained_ms(call, seconds)
    if "ours" not in times_ms:
        return None
    our_ms = times_ms.pop("ours")

    figures: dict[str, Any] = {"ms": our_ms}
    if case.flops:
        figures["tflops"] = case.flops / our_ms / 1e9
    else:
        figures["tb_per_s"] = case.bytes / our_ms / 1e9
    compute_ms = case.flops / ceilings[f"{case.bits}-bit TFLOP/s"] / 1e9
    memory_ms = case.bytes / ceilings["TB/s"] / 1e9
    figures["roofline_percent"] = 100 * max(compute_ms, memory_ms) / our_ms
    if times_ms:
        fastest_peer = min(times_ms, key=lambda name: times_ms[name])
        figures["fastest_peer"] = fastest_peer
        figures["peer_ms"] = times_ms[fastest_peer]
        figures["speed_up"] = times_ms[fastest_peer] / our_ms
    return figures


def sustained_ms(call: Callable[[], Any], seconds: float) -> float:
    """Milliseconds per call, replayed from a CUDA graph, after a quarter as long again to reach the power limit.

    At that limit the clock swings with a period of about a second, so half a second can be off by 5%.
    """
    from gears_kernels.recorder import Recorder
    from gears_kernels.stopwatch import mean_ms

    call()
    replay = Recorder().capture(call)
    replays = math.ceil(1000 * seconds / mean_ms(replay, 3))
    mean_ms(replay, 1 + replays // 4)
    return mean_ms(replay, replays)


def _ceilings(seconds: float) -> dict[str, float]:
    """What a large copy and large library products reach on this card."""
    import torch

    a, b = torch.randn(2, _PRODUCT_SIDE, _PRODUCT_SIDE, device="cuda", dtype=torch.bfloat16)
    product_flops = 2 * _PRODUCT_SIDE**3
    source = torch.randn(2**28, device="cuda")
    one = torch.ones((), device="cuda")

    tb_per_s = 2 * source.nbytes / sustained_ms(source.clone, seconds) / 1e9
    tflops_16_bit = product_flops / sustained_ms(lambda: a @ b.T, seconds) / 1e9
    tflops_8_bit = 2 * tflops_16_bit  # Assumed, on a card without FP8.
    if torch.cuda.get_device_capability() >= (8, 9):
        a8 = a.to(torch.float8_e4m3fn)
        b8 = b.to(torch.float8_e4m3fn)

        def fp8_product() -> torch.Tensor:
            return torch._scaled_mm(a8, b8.T, one, one, out_dtype=a.dtype, use_fast_accum=True)

        tflops_8_bit = product_flops / sustained_ms(fp8_product, seconds) / 1e9
    return {"TB/s": tb_per_s, "16-bit TFLOP/s": tflops_16_bit, "8-bit TFLOP/s": tflops_8_bit}
