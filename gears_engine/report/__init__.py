"""`report.html`: one page that shows what a run's searches did. It needs no network and no server."""

import json
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

from gears_engine.errors import InputError
from gears_engine.files import replacing
from gears_engine.run_folder import Record, read_manifest, read_results

REPORT = "report.html"


def write_report(folder: Path) -> Path:
    """Write the page into a run folder, whole or not at all. Items are streamed, so memory does not grow with them."""
    manifest = read_manifest(folder)
    run = {
        "name": folder.resolve().name,
        "settings": list(_flattened(manifest["settings"])),
        "environments": [list(_flattened(environment)) for environment in manifest["environments"]],
    }
    head, tail = files(__name__).joinpath("page.html").read_text(encoding="utf-8").split("<!-- data -->")
    try:
        with replacing(folder / REPORT) as temporary, temporary.open("w", encoding="utf-8") as page:
            page.write(head + _block("run", run))
            page.writelines(_block("item", _item(record)) for record in read_results(folder))
            page.write(tail)
    except OSError as error:
        raise InputError(f"cannot write {folder / REPORT}: {error.strerror}") from error
    return folder / REPORT


def _block(kind: str, value: Record) -> str:
    # With no "<" in it, nothing in the text can end the element or open a comment.
    text = json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
    return f'<script type="application/json" class="{kind}">{text}</script>\n'


def _item(record: Record) -> Record:
    return {
        **record,
        "seed": str(record["seed"]),  # JavaScript rounds integers above 2**53.
        "scores": _scores(record["scores"]),
        "candidates": [
            [
                *(candidate[key] for key in ("id", "parent", "round", "route")),
                _scores(candidate["scores"]),
                None if candidate["prompt"] == record["prompt"] else candidate["prompt"],
                candidate.get("video"),
            ]
            for candidate in record["candidates"]
        ],
    }


def _scores(scores: Record | None) -> list[float] | None:
    return [round(scores[key], 5) for key in ("vq", "mq", "ta", "total")] if scores else None


def _flattened(values: Record, prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _shown(value)


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
