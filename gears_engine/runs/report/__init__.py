"""`report.html`: one page that shows what a run's searches did. It needs no network and no server."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gears_engine.runs.layout import REPORT, Record, name_of
from gears_engine.runs.manifest import read_manifest
from gears_engine.runs.notes import read_failures, read_unasked
from gears_engine.runs.report.pages import ITEM_SCRIPTS, Page
from gears_engine.runs.report.views import item_view
from gears_engine.runs.results import read_results

_PAGE = Page(title="GEARS run", header="report.html", scripts=(*ITEM_SCRIPTS, "listing.js", "report.js"))


def write_report(folder: Path) -> Path:
    """Write the page into a run folder."""
    _PAGE.write(folder / REPORT, _blocks(folder, read_manifest(folder)))
    return folder / REPORT


def _blocks(folder: Path, manifest: Record) -> Iterator[tuple[str, Record]]:
    unasked = read_unasked(folder)
    run = {
        "name": folder.resolve().name,
        "settings": list(_flattened(manifest["settings"])),
        "environments": [list(_flattened(environment)) for environment in manifest["environments"]],
        "failures": [_failure(failure, name in unasked) for name, failure in read_failures(folder).items()],
    }
    yield "run", run
    for record in read_results(folder):
        yield "item", {**item_view(record), "unasked": name_of(record) in unasked}


def _failure(failure: Record, is_unasked: bool) -> Record:
    shown: Record = {}
    for name in ("prompt", "id", "seed", "reason"):
        if failure.get(name) is not None:
            shown[name] = str(failure[name])
    shown["unasked"] = is_unasked
    return shown


def _flattened(values: Record, prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _shown(value)


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
