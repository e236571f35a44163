"""Finds the files of a source, and picks the reader for each."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from gears_engine.core.errors import InputError
from gears_engine.prompts.headers import HEADER_LINES
from gears_engine.prompts.json_rows import json_rows, looks_like_json
from gears_engine.prompts.parquet import parquet_rows
from gears_engine.prompts.rows import Row, refuse_more_than, trimmed
from gears_engine.prompts.tables import is_header_line, looks_like_table, table_rows
from gears_engine.prompts.text import check_size, lines_of, name_of, read_text
from gears_engine.prompts.workbooks import workbook_rows

log = logging.getLogger(__name__)

_JSON_LINES = (".jsonl", ".ndjson")
_JSON = (".json", *_JSON_LINES)
_TABLES = (".csv", ".tsv")
_TEXTS = (".txt", *_TABLES, *_JSON)
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")  # The last is here to be refused, not skipped.
_PARQUET = ".parquet"
_CODE_FENCE = re.compile(r"```\w*(\n.*\n)```\s*", re.DOTALL)  # Around a list that was copied from a chat.


def read_rows(source: str, room: int, with_pictures: bool = False) -> Iterator[Row]:
    """The rows of a file, a folder or standard input. A file of more than `room` rows is refused before it is read.

    Only `with_pictures` are the images read that a Parquet file embeds.
    """
    if not source:
        raise InputError("the name of the prompt file is empty")
    try:
        is_folder = source != "-" and Path(source).is_dir()
        for file in _files(Path(source)) if is_folder else [source]:
            for row in _file_rows(file, max(room, 0), with_pictures):
                room -= 1
                yield row._replace(file=file) if row.others else row
    except OSError as error:
        raise InputError(f"cannot read {error.filename or name_of(source)}: {error.strerror or error}") from error


def _files(folder: Path) -> list[str]:
    paths = [path for path in folder.iterdir() if not path.name.startswith((".", "~$")) and not path.is_dir()]
    texts = [path for path in paths if path.suffix.lower() in _TEXTS]
    exported = {path.stem for path in texts}
    binaries = []
    for path in sorted(path for path in paths if path.suffix.lower() in (*_WORKBOOKS, _PARQUET)):
        if path.stem in exported:
            log.info("%s is skipped, since a text file of the same name is taken for its export", path)
        else:
            binaries.append(path)
    if not texts and not binaries:
        endings = ", ".join((*_TEXTS, ".xlsx", _PARQUET))
        raise InputError(f"{folder} holds no prompt files ({endings}); subfolders are not read")
    return sorted(map(str, texts + binaries))


def _file_rows(file: str, room: int, with_pictures: bool) -> Iterator[Row]:
    name = name_of(file)
    suffix = Path(file).suffix.lower()
    if suffix in _WORKBOOKS:
        check_size(Path(file).stat().st_size, name)
        return workbook_rows(file, room)
    if suffix == _PARQUET:
        return parquet_rows(file, room, with_pictures)
    text = read_text(file)
    fenced = _CODE_FENCE.fullmatch(text)
    if fenced:
        text = fenced[1]
    if suffix in _JSON or (suffix not in _TABLES and looks_like_json(text)):
        return json_rows(text, name, room, is_lines=suffix in _JSON_LINES)
    if suffix in _TABLES or looks_like_table(text):
        return table_rows(text, name, default_delimiter="," if suffix == ".csv" else "\t", room=room)
    return _line_rows(text, name, room)


def _line_rows(text: str, name: str, room: int) -> Iterator[Row]:
    if text.count("\n") >= room:
        refuse_more_than(room, (line for line in lines_of(text) if line.strip()), name)
    for number, line in enumerate(map(trimmed, lines_of(text)), 1):
        place = f"{name}, line {number}"
        if is_header_line(line):
            raise InputError(f"{place}: this is a table's header; it must be within the first {HEADER_LINES} lines")
        if line:
            yield Row(place, {"prompt": line}, {})
