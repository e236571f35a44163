"""The two tables that tell the solver kernel what to do with each row.

With the guided prediction v and keyed noise z, the kernel computes

    m = p * x + q * v          x' = a * x + b * m + c * m_prev + d * z

The columns are in the order in which it reads them. Rows are plain tuples, because they are built
for every step, and on small videos the host has no time to spare.
"""

from collections.abc import Callable, Sequence

from gears_engine.core.work import Noising
from gears_engine.runtime.batcher import Row

INDEX_COLUMNS = ("slot", "noise_key", "step_number", "time_row")
COEFFICIENT_COLUMNS = ("guidance", "p", "q", "a", "b", "c", "d")

SLOT = INDEX_COLUMNS.index("slot")
TIME_ROW = INDEX_COLUMNS.index("time_row")

Index = list[tuple[int, ...]]
Coefficients = list[tuple[float, ...]]


def for_step(
    rows: Sequence[Row],
    time_row: Callable[[float, float], int],
) -> tuple[Index, Coefficients]:
    """The tables for the next step of each row. `time_row` is the denoiser's."""
    index: Index = []
    coefficients: Coefficients = []
    for row in rows:
        rollout = row.rollout
        step = rollout.steps[row.done]
        solver = step.solver
        row_of_time = time_row(solver.timestep, solver.next_timestep) if step.passes else 0
        index.append((row.slot, rollout.key, solver.number, row_of_time))
        coefficients.append((step.guidance, solver.p, solver.q, solver.a, solver.b, solver.c, solver.d))
    return index, coefficients


def for_noising(slot: int, noising: Noising) -> tuple[Index, Coefficients]:
    """Tables of one row, for a step without a prediction: x' = keep * x + std * z."""
    index = {"slot": slot, "noise_key": noising.key}
    coefficients = {"a": noising.keep, "d": noising.std}
    index_row = tuple(index.get(column, 0) for column in INDEX_COLUMNS)
    coefficient_row = tuple(coefficients.get(column, 0) for column in COEFFICIENT_COLUMNS)
    return [index_row], [coefficient_row]
