"""CSV and TSV, as programs, spreadsheets and people write them."""

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

from gears_engine.errors import InputError
from gears_engine.prompts.rows import Row, field_named, positions, trimmed
from gears_engine.result import MAX_PROMPT_CHARACTERS

HEADER_LINES = 20

_DELIMITERS = ",;\t|"
_DECLARATION = re.compile(r'"?sep=([^"\n])"?[,;\t ]*\n', re.IGNORECASE)


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    padded: bool
    """Whether a space follows each delimiter."""


def looks_like_table(text: str) -> bool:
    """Whether text of no stated format has a header. The prompt "a quick, prompt, polite waiter" is not one."""
    header = _find_header(text, "\t")
    if header is None:
        return False
    if len(header.names) == 1:
        return not "".join(text.split("\n", header.line)[: header.line - 1]).strip()
    return not header.padded or sum(field_named(name) is not None for name in header.names) > 1


def table_rows(text: str, name: str, default_delimiter: str) -> Iterator[Row]:
    if not text.strip():
        return
    header = _find_header(text, default_delimiter)
    if header is None:
        raise InputError(
            f'{name}, line 1: no column is named "prompt", here or in the first {HEADER_LINES} lines; '
            "add a header or, for one prompt a line, name the file .txt"
        )
    columns = positions(header.names, f"{name}, line {header.line}")
    names = [trimmed(cell) for cell in header.names]
    named = max(position for position, cell in enumerate(names, 1) if cell)
    records = list(_records(text, name, header))
    # Some programs end every row with a delimiter. Where only one row has a cell too many, even an empty one, it split.
    width = max(len(names), min((len(cells) for _, cells, _ in records), default=0))
    for place, raw, source in records:
        cells = [trimmed(cell) for cell in raw] + [""] * (len(names) - len(raw))
        if cells[: len(names)] == names:
            continue
        if len(cells) > width or any(cells[named:]):
            raise InputError(
                f"{place}: the row has more cells than the header's {named}; "
                f"put double quotes around text that contains {header.delimiter!r}"
            )
        if split := _split_sentence(raw, source, columns, header):
            raise InputError(
                f"{place}: {split[-80:]!r} may be one text or two cells; "
                f"put double quotes around the text, or remove the space after {header.delimiter!r}"
            )
        if not cells[columns["prompt"]]:
            raise InputError(f"{place}: the row has other cells but no prompt; fill it in or delete the row")
        yield Row(place, **{field: cells[position] for field, position in columns.items()})


def _find_header(text: str, default_delimiter: str) -> _Header | None:
    declared = _DECLARATION.match(text)
    delimiters = declared[1] if declared else default_delimiter + _DELIMITERS
    for number, line in enumerate(text.split("\n", HEADER_LINES)[:HEADER_LINES], 1):
        if len(line) > MAX_PROMPT_CHARACTERS:
            continue
        for delimiter in delimiters:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if any(field_named(name) in ("prompt", "prompt_en") for name in names):
                return _Header(number, names, delimiter, f"{delimiter} " in line)
    return None


def _records(text: str, name: str, header: _Header) -> Iterator[tuple[str, list[str], str]]:
    """The place, cells and source text of each row below the header that is not blank."""
    lines = [f"{line}\n" for line in text.split("\n")[header.line :]]
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    start = 0
    while start < len(lines):
        place = f"{name}, line {header.line + start + 1}"
        try:
            cells = next(reader)
        except csv.Error as error:
            if "field limit" in str(error) and reader.line_num == start + 1:
                raise InputError(f"{place}: a cell is over the limit of {MAX_PROMPT_CHARACTERS:,} characters") from None
            raise InputError(
                f"{place}: a double quote is not closed at the end of its cell; "
                'close it, and write a quote inside a quoted cell as ""'
            ) from None
        if trimmed("".join(cells)):
            yield place, cells, "".join(lines[start : reader.line_num])
        start = reader.line_num


def _split_sentence(cells: list[str], source: str, columns: dict[str, int], header: _Header) -> str | None:
    """Unquoted text such as `a cat, running`, whose second half would fill the next column without a sign of harm."""
    for field in ("prompt", "negative_prompt"):
        after = columns.get(field, len(cells)) + 1
        if after < len(cells) and after != columns.get("seed") and header.delimiter != "\t":
            joined = header.delimiter.join(cells[after - 1 : after + 1])
            if cells[after - 1] and cells[after].startswith(" ") and cells[after].strip() and joined in source:
                return joined
    return None
