"""Prints scores as a table."""

from collections.abc import Mapping, Sequence

_COLUMN_WIDTH = 7


def print_scores(rows: Sequence[tuple[Mapping[str, float | None], str]], scale: str) -> None:
    """Each row is a video's scores by name, and what to call the video."""
    widths = {name: max(_COLUMN_WIDTH, len(name)) for scores, _ in rows for name in scores}

    header = " ".join(name.rjust(width) for name, width in widths.items())
    print(f"{header}  video")
    for scores, video in rows:
        cells = " ".join(_cell(scores.get(name)).rjust(width) for name, width in widths.items())
        print(f"{cells}  {video}")
    print(f"Scale: {scale}. Higher is better.")


def _cell(score: float | None) -> str:
    return "-" if score is None else f"{score:.3f}"
