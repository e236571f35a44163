"""Prints scores as a table."""

from collections.abc import Mapping, Sequence
from typing import Any

from gears_engine.core.scoring import STEERING

_COLUMN_WIDTH = 7


def print_scores(rows: Sequence[tuple[Mapping[str, Any], str]], scale: str) -> None:
    """Each row is a video's scores, as a record holds them, and its name."""
    flattened = [{**scores, **scores.get("named", {})} for scores, _ in rows]
    named = dict.fromkeys(name for scores, _ in rows for name in scores.get("named", {}))
    widths = {name: max(_COLUMN_WIDTH, len(name)) for name in (*STEERING, *named)}

    header = " ".join(name.rjust(width) for name, width in widths.items())
    print(f"{header}  video")
    for scores, (_, video) in zip(flattened, rows, strict=True):
        cells = " ".join(_cell(scores.get(name)).rjust(width) for name, width in widths.items())
        print(f"{cells}  {video}")
    print(f"Scale: {scale}. Higher is better.")


def _cell(score: float | None) -> str:
    return "-" if score is None else f"{score:.3f}"
