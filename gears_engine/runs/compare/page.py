"""The page of a comparison: its figures, its plot, and each item's videos side by side."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

from gears_engine.runs.compare.pairing import Run
from gears_engine.runs.layout import Record
from gears_engine.runs.report.pages import Page
from gears_engine.runs.report.views import image_view, scores_view

PAGE = Page(
    title="GEARS comparison",
    header="compare.html",
    scripts=("elements.js", "videos.js", "terms.js", "listing.js", "plot.js", "compare.js"),
)


def write_page(path: Path, runs: Sequence[Run], figures: Record) -> None:
    """It links to the runs' videos by relative paths, so it can move together with them."""
    PAGE.write(path, _blocks(path, runs, figures))


def _blocks(path: Path, runs: Sequence[Run], figures: Record) -> Iterator[tuple[str, Record]]:
    addresses = [_address(run.folder, start=path.parent) for run in runs]
    yield "comparison", {**figures, "addresses": addresses}
    for records in zip(*(run.records for run in runs), strict=True):
        first = records[0]
        item = {"prompt": first["prompt"], "id": first["id"], "seed": str(first["seed"]), **image_view(first)}
        yield "item", {**item, "sides": [_side(record) for record in records]}


def _side(record: Record) -> Record:
    shown = {name: record[name] for name in ("video", "nfe", "fallbacks")}
    return shown | scores_view(record["scores"])


def _address(folder: Path, start: Path) -> str:
    relative = Path(os.path.relpath(folder.resolve(), start.resolve()))
    return f"./{quote(os.fsencode(relative.as_posix()))}/"
