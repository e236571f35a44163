"""Puts a page together from the files in `assets`, as one file that needs no network and no server."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from gears_engine.core.errors import InputError
from gears_engine.core.files import replacing
from gears_engine.runs.layout import Record

STYLE = "page.css"
ITEM_SCRIPTS = ("elements.js", "videos.js", "diff.js", "terms.js", "candidates.js", "item.js")
"""In this order they give `preparedItem`, `itemCard` and `legend`, and touch nothing on a page."""

_TITLE_WITHIN_BYTES = 1024


@dataclass(frozen=True)
class Page:
    """A header above a list of items. Its fields but `title` name assets."""

    title: str
    """Every release writes it near the start, which tells our page from a user's."""
    header: str
    scripts: Sequence[str]
    styles: Sequence[str] = (STYLE,)

    def write(self, path: Path, blocks: Iterable[tuple[str, Record]]) -> None:
        """Whole or not at all. `blocks`, each with its kind, are streamed, so memory does not grow with them."""
        head, tail = self._template().split("<!-- data -->")
        try:
            self.refuse_foreign_file(path)
            with replacing(path) as page:
                page.write(head.encode())
                for kind, value in blocks:
                    page.write(_block(kind, value).encode())
                page.write(tail.encode())
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from error

    def refuse_foreign_file(self, path: Path) -> None:
        if not path.exists():
            return
        if path.is_dir():
            raise InputError(f"{path} is a folder; the page needs the name of a file")
        with path.open("rb") as page:
            start = page.read(_TITLE_WITHIN_BYTES)
        if start and f"<title>{self.title}</title>".encode() not in start:
            raise InputError(
                f"{path} was not written by gears, so it is left as it is; move it to make way for the page"
            )

    def _template(self) -> str:
        parts = {
            "title": self.title,
            "style": joined_assets(self.styles),
            "header": joined_assets([self.header]),
            "script": joined_assets(self.scripts),
        }
        template = joined_assets(["shell.html"])
        for name, part in parts.items():
            template = template.replace(f"<!-- {name} -->", part)
        return template


def joined_assets(names: Iterable[str]) -> str:
    folder = files(__package__) / "assets"
    return "\n".join((folder / name).read_text(encoding="utf-8") for name in names)


def _block(kind: str, value: Record) -> str:
    # With no "<" in it, nothing in the text can end the element or open a comment.
    text = json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
    return f'<script type="application/json" class="{kind}">{text}</script>\n'
