"""Compares search settings on the same items."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from gears_bench import output
from gears_bench.intervals import mean_with_interval, paired
from gears_engine import Engine, Item, mini

Measures = dict[str, list[float]]
"""By name, one value per item."""

_BUDGET_SETTINGS = {"population", "keep", "budget"}
"""Rows that differ only in these are points of one curve."""


def measure(engine: Engine, items: Sequence[Item], changes: Mapping[str, Any]) -> Measures:
    measures: Measures = {}
    for result in engine.generate_many(items, **changes):
        found = {"nfe": result.nfe, "fallbacks": len(result.fallbacks), **asdict(result.scores)}
        if engine.spec.name == "mini":
            found["held_out"] = mini.held_out(result.video, result.prompt)
        for name, value in found.items():
            measures.setdefault(name, []).append(value)
    return measures


def tabulate(samples: Mapping[str, Measures], against: str) -> dict[str, output.Figures]:
    table: dict[str, output.Figures] = {}
    for label, measures in samples.items():
        row = table[label] = {name: sum(values) / len(values) for name, values in measures.items()}
        for name in sorted(measures.keys() & {"total", "held_out"}, reverse=True):
            row[name] = mean_with_interval(measures[name])
            row[f"{name}_gain"], row[f"{name}_win_tie_loss"] = paired(measures[name], samples[against][name])
    return table


def plot(table: Mapping[str, output.Figures], rows: Mapping[str, Mapping[str, Any]], path: Path) -> None:
    curves: dict[tuple[Any, ...], list[str]] = {}
    for name, changes in rows.items():
        curves.setdefault(tuple(sorted(c for c in changes.items() if c[0] not in _BUDGET_SETTINGS)), []).append(name)
    titles = {"total": "Search reward", "held_out": "Held-out measure"}
    measures = [measure for measure in titles if measure in next(iter(table.values()))]
    figure = Figure(figsize=(5 * len(measures) + 2, 4.2), layout="constrained")
    for axes, measure in zip(figure.subplots(1, len(measures), squeeze=False)[0], measures, strict=True):
        for (key, names), marker in zip(curves.items(), itertools.cycle("osD"), strict=False):
            nfe, means, errors = zip(
                *sorted((table[name]["nfe"], *table[name][measure]) for name in names), strict=True
            )
            label = names[0] if len(names) == 1 or len(key) != 1 else key[0][1]
            axes.errorbar(nfe, means, errors, marker=marker, markersize=4, capsize=2, linewidth=1, label=label)
        axes.set(xlabel="NFE", title=f"{titles[measure]}, with 95% intervals")
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", fontsize=8)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
