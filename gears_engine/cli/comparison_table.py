"""Prints a comparison of runs."""

import json
from collections.abc import Sequence

from gears_engine.runs.layout import Record

_COST_TITLES = {
    "nfe": "NFE",
    "flops": "FLOPs",
    "decodes": "decodes",
    "mllm_calls": "MLLM calls",
    "seconds": "seconds",
    "device_seconds": "device seconds",
}


def print_comparison(figures: Record) -> None:
    runs = figures["runs"]
    print(f"Items: {figures['items']:,}. Prompts: {figures['prompts']:,}. Reference: {figures['reference']}.")
    for name in runs[0]["scores"]:
        header = [name, "mean", "95% interval", "difference", "95% interval", "won/tied/lost"]
        _print_table([header, *(_score_row(run, name) for run in runs)])

    costs = [[run["name"], *(_cost(run["cost"][name]) for name in _COST_TITLES)] for run in runs]
    _print_table([["cost of an item", *_COST_TITLES.values()], *costs])
    print()
    for run in runs:
        given = {name: value for name, value in run["settings"].items() if value is not None}
        if given:
            shown = ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in given.items())
            print(f"{run['name']} has {shown}")
    for note in figures["notes"]:
        print(note)


def _score_row(run: Record, name: str) -> list[str]:
    score = run["scores"][name]
    row = [run["name"], _number(score["mean"]), _bounds(score["interval_95"])]
    if run["differences"] is None:
        return [*row, "", "", ""]
    against = run["differences"][name]
    return [
        *row,
        _number(against["difference"], sign="+"),
        _bounds(against["interval_95"], sign="+"),
        f"{against['wins']}/{against['ties']}/{against['losses']}",
    ]


def _number(value: float | None, sign: str = "") -> str:
    return "-" if value is None else f"{value:{sign}#.4g}"


def _bounds(bounds: Sequence[float] | None, sign: str = "") -> str:
    return "-" if bounds is None else " to ".join(_number(bound, sign) for bound in bounds)


def _cost(value: float | None) -> str:
    return "-" if value is None else f"{value:.5g}"


def _print_table(rows: list[list[str]]) -> None:
    name_width, *widths = (max(len(cell) for cell in column) for column in zip(*rows, strict=True))
    print()
    for name, *cells in rows:
        padded = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        print("  ".join([name.ljust(name_width), *padded]).rstrip())
