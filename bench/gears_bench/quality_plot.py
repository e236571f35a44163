"""Draws score against cost, for `gears-bench quality`."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure

from gears_bench import output

_QUALITIES = {"total": "Search reward", "held_out": "Held-out measure"}
"""The measures that get a panel, with their titles."""
_BUDGET_SETTINGS = {"population", "keep", "budget"}
"""Rows that differ only in these are points of one curve."""


def plot(
    table: Mapping[str, output.Figures], rows: Mapping[str, Mapping[str, Any]], decode_cost: float, path: Path
) -> None:
    first_row = next(iter(table.values()))
    qualities = [quality for quality in _QUALITIES if quality in first_row]
    figure = Figure(figsize=(5 * len(qualities) + 2, 4.6), layout="constrained")
    (panels,) = figure.subplots(1, len(qualities), squeeze=False)
    dark_then_light = [*range(0, 20, 2), *range(1, 20, 2)]
    for axes, quality in zip(panels, qualities, strict=True):
        axes.set_prop_cycle(color=[colormaps["tab20"](index) for index in dark_then_light])
        for (label, names), marker in zip(_curves(rows), itertools.cycle("osD^"), strict=False):
            points = sorted((table[name]["pass_equivalents"], *table[name][quality]) for name in names)
            costs, values, half_widths = zip(*points, strict=True)
            errors = [half_width or 0 for half_width in half_widths]
            axes.errorbar(costs, values, errors, marker=marker, markersize=4, capsize=2, linewidth=1, label=label)
        axes.set_title(f"{_QUALITIES[quality]}, with 95% intervals")
        axes.set_xlabel(f"Pass equivalents: NFE + {decode_cost:g} for each decode and score")
        axes.grid(alpha=0.3)
    legend = figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", fontsize=8)
    for label_text in legend.get_texts():
        label_text.set_parse_math(False)  # A row's name is text, also where it holds dollar signs.
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _curves(rows: Mapping[str, Mapping[str, Any]]) -> list[tuple[str, list[str]]]:
    """The label and the rows of each curve, the longest first."""
    names_by_settings: dict[frozenset[tuple[str, Any]], list[str]] = {}
    for name, changes in rows.items():
        shared = frozenset((key, str(value)) for key, value in changes.items() if key not in _BUDGET_SETTINGS)
        names_by_settings.setdefault(shared, []).append(name)

    curves = []
    for shared, names in names_by_settings.items():
        settings = dict(shared)
        is_whole_method = len(names) > 1 and settings.keys() == {"method"}
        curves.append((settings["method"] if is_whole_method else names[0], names))
    return sorted(curves, key=lambda curve: -len(curve[1]))
