"""Decides whether attention and the linear layers get the INT8 kernels.

Whether these are faster depends on the card, so each is timed there against what it would replace.
The times are cached, which also gives later runs on that card the same arithmetic.
"""

import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import torch

from gears_engine.core.errors import InputError
from gears_engine.models.arithmetic import QKV_PARTS, Arithmetic, Stream
from gears_engine.startup.environment import device_name, library_versions
from gears_engine.weights.measurements import measured_once
from gears_kernels import int8
from gears_kernels.int8_selection import compile_int8, with_int8
from gears_kernels.kernel import Probe
from gears_kernels.linear import Layer
from gears_kernels.ops import ATTENTION, LINEARS, Ops
from gears_kernels.stopwatch import milliseconds_of_each
from gears_kernels.verification import first_line

log = logging.getLogger(__name__)

_METHOD_VERSION = 1
"""Part of the cache key. Raise it when the kernels or the timed work change."""
_HOPPER = (9, 0)
"""It has 8-bit kernels of its own, in `csrc/`."""
_TIMED_TOKENS = 8192
"""In all rows together. They fill any card, and fit a small one."""
_MOST_ROWS = 16
_LEAST_SPEED_UP = 1.05
"""A smaller gain may be noise, and is not worth the rounding."""
_EPS = 1e-6


def int8_everywhere(ops: Ops, probe: Probe, unused: Collection[str]) -> Ops:
    """For a user who asked for INT8, so a kernel that cannot be used is an error."""
    if probe.device.type == "cuda":
        if torch.cuda.get_device_capability(probe.device) < int8.FIRST_CAPABILITY:
            raise InputError("int8=True needs an Ampere GPU or a later one")
        compile_int8(probe, unused)
    for part in (ATTENTION, LINEARS):
        try:
            ops = with_int8(ops, part, probe, unused)
        except Exception as error:  # Also a missing C compiler.
            raise InputError(f"INT8 {part} cannot be used: {first_line(error)}") from error
    return ops


def int8_where_faster(ops: Ops, probe: Probe, unused: Collection[str], *, tokens: int, ffn_width: int) -> Ops:
    """`tokens` is the length of the video."""
    if not _is_worth_trying(probe.device):
        return ops
    compile_int8(probe, unused)
    timed_tokens = min(tokens, _TIMED_TOKENS)
    timed_probe = replace(probe, tokens=timed_tokens, rows=min(_TIMED_TOKENS // timed_tokens, _MOST_ROWS))

    for part in (ATTENTION, LINEARS):
        try:
            in_int8 = with_int8(ops, part, probe, unused)
            timing = _cached_timing(part, ops, in_int8, timed_probe, ffn_width)
        except NotImplementedError:  # It is not meant for these shapes, which is no fault.
            continue
        except Exception as error:  # Also a GPU that Triton cannot target, or that has no memory left.
            ops = replace(ops, rejected={**ops.rejected, f"int8 {part}": first_line(error)})
            continue
        wins = timing["int8_ms"] * _LEAST_SPEED_UP <= timing["other_ms"]
        timings = {**ops.int8_timings, part: {**timing, "kept": wins}}
        ops = replace(in_int8 if wins else ops, int8_timings=timings)
    torch.cuda.empty_cache()  # The memory plan reads what is free.
    return ops


def _is_worth_trying(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    capability = torch.cuda.get_device_capability(device)
    return capability >= int8.FIRST_CAPABILITY and capability != _HOPPER


def _cached_timing(part: str, other: Ops, in_int8: Ops, probe: Probe, ffn_width: int) -> dict[str, float]:
    def measure() -> dict[str, float]:
        log.info("Timing INT8 %s on this GPU, once", part)
        work = _attention_work if part == ATTENTION else partial(_linear_work, ffn_width=ffn_width)
        with torch.inference_mode():
            other_ms, int8_ms = milliseconds_of_each([work(other, probe), work(in_int8, probe)])
        return {"int8_ms": round(int8_ms, 4), "other_ms": round(other_ms, 4)}

    def parse(entry: dict[str, float]) -> dict[str, float]:
        return {name: float(entry[name]) for name in ("int8_ms", "other_ms")}

    shape = [probe.rows, probe.tokens, probe.heads, probe.head_dim, ffn_width, str(probe.dtype)]
    identity = [_METHOD_VERSION, part, device_name(probe.device), library_versions(), other.chosen, shape]
    return measured_once("int8", identity, measure, parse)


def _attention_work(ops: Ops, probe: Probe) -> Callable[[], object]:
    arithmetic = Arithmetic(ops, attention_8bit=ATTENTION in ops.eight_bit)
    qkv = probe.values(probe.rows, probe.tokens, QKV_PARTS, probe.heads, probe.head_dim, std=0.5)
    return partial(arithmetic.attend_normed, qkv)


def _linear_work(ops: Ops, probe: Probe, ffn_width: int) -> Callable[[], object]:
    """A block's large layers, with their norms, since FP8 quantises in those and INT8 apart from them."""
    arithmetic = Arithmetic(ops, linears_8bit=LINEARS in ops.eight_bit)
    width = probe.width

    def layer(depth: int, outputs: int) -> Layer:
        weight = probe.values(outputs, depth, std=depth**-0.5)
        return arithmetic.prepare(Layer(weight, bias=probe.values(outputs)))

    qkv = layer(width, QKV_PARTS * width)
    out = layer(width, width)
    up = layer(width, ffn_width)
    down = layer(ffn_width, width)
    x = probe.values(probe.rows, probe.tokens, width)
    scale, shift, gate = probe.floats(3, probe.rows, width)

    def work() -> None:
        tokens = arithmetic.norm(Stream(x), scale, shift, _EPS)
        arithmetic.linear(tokens, qkv)
        stream = arithmetic.add_linear(x, gate, tokens, out)
        tokens = arithmetic.norm(stream, scale, shift, _EPS)
        arithmetic.add_feed_forward(x, gate, tokens, up, down)

    return work
