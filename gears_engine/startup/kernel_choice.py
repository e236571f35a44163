"""Chooses the kernels for one model on one device, and the switches that can be honoured with them."""

import logging
from dataclasses import replace
from functools import partial

import torch

from gears_engine.core.errors import InputError
from gears_engine.core.tuning import Tuning
from gears_engine.core.types import Geometry
from gears_engine.models.spec import ModelSpec
from gears_engine.startup import hardware
from gears_engine.startup.int8_choice import int8_everywhere, int8_where_faster
from gears_engine.startup.self_tests import select_with_remembered_tests
from gears_kernels import attention
from gears_kernels.kernel import Probe
from gears_kernels.ops import Ops
from gears_kernels.selection import select
from gears_kernels.verification import KernelError

log = logging.getLogger(__name__)


def choose_kernels(
    spec: ModelSpec,
    device: torch.device,
    speed: str,
    tuning: Tuning,
    geometry: Geometry | None = None,
    hurried: bool = False,
) -> tuple[Ops, Tuning]:
    """The kernels that pass their self-test at the model's shapes, and `tuning` as far as it can be honoured.

    Those that have to be timed are timed for videos of `geometry`, which is by default the model's own.
    If `hurried`, self-tests that have passed on this machine are not repeated.
    """
    if tuning.attention not in ("auto", *attention.BACKENDS):
        backends = ", ".join(attention.BACKENDS)
        raise InputError(f"attention must be auto or one of {backends}, not {tuning.attention!r}")

    probe = Probe(device, hardware.default_dtype(device, spec), spec.heads, spec.head_dim)
    eight_bit = speed != "exact"
    unused_ops = spec.family.backbone_class().unused_ops
    switches = [tuning.attention, tuning.fused_kernels, eight_bit, sorted(unused_ops)]
    select_ops = partial(select, probe, tuning.attention, tuning.fused_kernels, eight_bit, unused_ops)
    try:
        with hardware.as_current(device):
            ops = select_with_remembered_tests(select_ops, probe, switches) if hurried else select_ops()
            if eight_bit and tuning.int8:
                ops = int8_everywhere(ops, probe, unused_ops)
            elif eight_bit and tuning.int8 is None and tuning.fused_kernels:
                tokens = spec.video_tokens(geometry or spec.defaults.geometry)
                ops = int8_where_faster(ops, probe, unused_ops, tokens=tokens, ffn_width=spec.ffn_width)
    except KernelError as error:
        raise InputError(str(error)) from error

    if ops.rejected:
        distinct_reasons = dict.fromkeys(ops.rejected.values())
        log.warning("Running without %s: %s", ", ".join(ops.rejected), "; ".join(distinct_reasons))
    return ops, _honoured(tuning, ops, device)


def _honoured(tuning: Tuning, ops: Ops, device: torch.device) -> Tuning:
    on_gpu = device.type == "cuda"
    wants_compile = tuning.compile
    if wants_compile is None:
        # It has something to fuse only if some operation has no kernel.
        wants_compile = "torch" in ops.chosen.values()
    # torch.compile needs Triton and a C compiler, which the failure of the simplest kernel puts in doubt.
    can_compile = on_gpu and "portable residual_norm" not in ops.rejected
    return replace(tuning, compile=wants_compile and can_compile, graphs=tuning.graphs and on_gpu)
