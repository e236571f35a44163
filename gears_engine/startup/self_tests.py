"""Remembers that this machine's kernels passed their self-tests, so that a later command need not repeat them."""

from collections.abc import Callable
from typing import Any

from gears_engine.checks.self_check import code_digest
from gears_engine.host.early_context import driver_version
from gears_engine.host.packages import installed_packages
from gears_engine.startup.environment import device_name
from gears_engine.weights.measurements import measured_once
from gears_kernels.kernel import Probe
from gears_kernels.ops import Ops


def select_with_remembered_tests(select: Callable[..., Ops], probe: Probe, switches: list[Any]) -> Ops:
    """`select` takes `compare`. `switches` are its other arguments, as JSON values.

    Each kernel is still launched, which shows that it can be built. If one cannot, or the
    choice differs in any way from the one that passed, all are tested in full.
    """
    tested: list[Ops] = []

    def test_in_full() -> dict[str, str]:
        ops = select(compare=True)
        tested.append(ops)
        return ops.chosen

    def none_was_rejected(_: object) -> bool:
        """The cause of a rejection may pass, as a lack of memory does."""
        return not tested[0].rejected

    identity = [*_setup(probe), switches]
    passed = measured_once("self-tests", identity, test_in_full, parse=dict, is_lasting=none_was_rejected)
    if tested:
        return tested[0]
    ops = select(compare=False)
    if ops.chosen == passed and not ops.rejected:
        return ops
    return select(compare=True)


def _setup(probe: Probe) -> list[Any]:
    """All else that a kernel's values depend on."""
    driver = driver_version() if probe.device.type == "cuda" else None
    shapes = [str(probe.dtype), probe.heads, probe.head_dim]
    return [device_name(probe.device), driver, installed_packages(), code_digest(), shapes]
