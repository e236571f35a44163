"""`results.jsonl`: a line for each finished item. Writers hold the folder's turn.

A result that replaces another is appended like any other, and the later line counts. `rewrite` drops the earlier one.
"""

import json
import os
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from gears_engine.core.errors import InputError
from gears_engine.core.files import replacing
from gears_engine.runs.layout import RESULTS, Record, name_of


def read_results(folder: Path) -> Iterator[Record]:
    """The current record of each item, in the order of finishing, with the fields that its line leaves out."""
    for record, _ in _current_lines(folder / RESULTS):
        record.setdefault("columns", {})
        record.setdefault("expanded_prompt", None)
        record.setdefault("settings", {})
        record.setdefault("cut_short", False)
        for name in ("image", "size", "flops", "device_seconds"):
            record.setdefault(name, None)
        record["latent"] = None
        for candidate in record.get("candidates", ()):
            candidate.setdefault("level", None)
            candidate.setdefault("latent", None)
            if candidate.get("id") == record.get("winner"):
                record["latent"] = candidate["latent"]
        yield record


def every_record(folder: Path) -> Iterator[Record]:
    """As the file has them, replaced ones included. It reads the file once, where `read_results` does so twice."""
    path = folder / RESULTS
    if path.exists():
        with path.open("rb") as file:
            yield from (record for record, _ in _lines(file))


def append(folder: Path, record: Record) -> None:
    with (folder / RESULTS).open("a+b") as file:
        _finish_last_line(file)
        file.write(_line(record))
        file.flush()
        os.fsync(file.fileno())


def mend_last_line(folder: Path) -> None:
    if (folder / RESULTS).exists():
        with (folder / RESULTS).open("a+b") as file:
            _finish_last_line(file)


def rewrite(folder: Path, new_columns: Mapping[str, Record], without: Container[str] = ()) -> None:
    """Leave one line for each item but those named in `without`, and give those in `new_columns` theirs."""
    path = folder / RESULTS
    with replacing(path) as file:
        for record, line in _current_lines(path):
            if name_of(record) in without:
                continue
            columns = new_columns.get(name_of(record))
            if columns:
                line = _line({**record, "columns": columns})
            file.write(line)


def _line(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _current_lines(path: Path) -> Iterator[tuple[Record, bytes]]:
    if not path.exists():
        return
    # Both passes use one handle, since a running command may replace the file in between.
    with path.open("rb") as file:
        last_positions = {record["video"]: position for position, (record, _) in enumerate(_lines(file))}
        file.seek(0)
        for position, (record, line) in enumerate(_lines(file)):
            if last_positions.get(record["video"]) == position:
                yield record, line


def _lines(file: BinaryIO) -> Iterator[tuple[Record, bytes]]:
    """Blank lines are passed over, and so is a last line that a kill tore."""
    for number, line in enumerate(file, 1):
        try:
            record = json.loads(line)
            name_of(record)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            if line.endswith(b"\n") and line.strip():
                raise InputError(f"line {number} of {file.name} is damaged; delete it to redo that item") from error
        else:
            yield record, line


def _finish_last_line(file: BinaryIO) -> None:
    """Cut off a line that a kill or a full disk tore, and end one that an editor left without its line break."""
    start = file.seek(0, os.SEEK_END)
    tail = b""
    while start and b"\n" not in tail:
        step = min(start, len(tail) + 1)
        start = file.seek(start - step)
        tail = file.read(step) + tail
    unended = tail.rpartition(b"\n")[2]
    if not unended:
        return
    try:
        json.loads(unended)
        file.write(b"\n")
    except ValueError:
        file.truncate(file.seek(-len(unended), os.SEEK_END))
