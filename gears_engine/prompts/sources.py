"""Finds the files, decodes them and picks the reader for each."""

import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from gears_engine.errors import InputError
from gears_engine.prompts.json_rows import json_rows, looks_like_json
from gears_engine.prompts.rows import Row, trimmed
from gears_engine.prompts.tables import looks_like_table, table_rows

MAX_FILE_BYTES = 2**30

_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv")
_READABLE = (".txt", *_TABLES, *_JSON)
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_CODE_FENCE = re.compile(r"```\w*(\n.*\n)```\s*", re.DOTALL)  # Around a list that was copied from a chat.
_SAVE_AS_UTF8 = 'save the file as UTF-8 (in Excel, "CSV UTF-8")'


def name_of(source: str) -> str:
    return "standard input" if source == "-" else source


def read_rows(source: str) -> Iterator[Row]:
    if not source:
        raise InputError("the name of the prompt file is empty")
    try:
        for file in _files(Path(source)) if source != "-" and Path(source).is_dir() else [source]:
            yield from _file_rows(file)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or name_of(source)}: {error.strerror}") from error


def _files(folder: Path) -> list[str]:
    paths = [path for path in folder.iterdir() if not path.name.startswith((".", "~$")) and not path.is_dir()]
    readable = [path for path in paths if path.suffix.lower() in _READABLE]
    exported = {path.stem for path in readable}
    # A workbook with no export beside it stays in, to be refused: skipping it would silently drop its prompts.
    workbooks = [path for path in paths if path.suffix.lower() in _WORKBOOKS and path.stem not in exported]
    if not readable + workbooks:
        raise InputError(f"{folder} holds no prompt files ({', '.join(_READABLE)}); subfolders are not read")
    return sorted(map(str, readable + workbooks))


def _file_rows(file: str) -> Iterator[Row]:
    name, suffix = name_of(file), Path(file).suffix.lower()
    if suffix in _WORKBOOKS:
        raise InputError(f'{name} is a workbook; save its sheet as "CSV UTF-8"')
    text = _read_text(file)
    if fenced := _CODE_FENCE.fullmatch(text):
        text = fenced[1]
    if suffix in _JSON or (suffix not in _TABLES and looks_like_json(text)):
        return json_rows(text, name)
    if suffix in _TABLES or looks_like_table(text):
        return table_rows(text, name, "," if suffix == ".csv" else "\t")
    lines = enumerate(map(trimmed, text.split("\n")), 1)
    return (Row(f"{name}, line {number}", line) for number, line in lines if line)


def _read_text(file: str) -> str:
    """The whole text, with every line ending as a line feed."""
    name = name_of(file)
    with nullcontext(sys.stdin.buffer) if file == "-" else Path(file).open("rb") as stream:
        data = stream.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{name} is larger than the limit of {MAX_FILE_BYTES:,} bytes; split it")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _not_utf8(name, error.object[: error.start]) from None
    # UTF-16 without a byte-order mark decodes without an error, as text full of NULs.
    if "\0" in text:
        raise _not_utf8(name, data[: data.index(0)])
    return re.sub(r"\r\n?", "\n", text)


def _not_utf8(name: str, before: bytes) -> InputError:
    return InputError(f"{name}, line {len((before + b'.').splitlines())}: this is not UTF-8 text; {_SAVE_AS_UTF8}")
