"""Writes rows as JSON Lines that Arrow can read, and so `datasets` too.

Arrow wants one type in each column, and `datasets` takes the types from the file's first 10 MB. A
prompt file promises neither. So rows wait on the disk until every column's type is known, and those
rows that first show a type are written first.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from gears_engine.core.files import replacing
from gears_engine.runs.layout import Record

_LOOKS_LIKE_A_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T][\d:]+Z?)?")
"""Arrow reads such texts as times, unless it has seen another text in their column."""
_NAMES_A_FILE = re.compile(r"(.*_)?file_names?", re.DOTALL)
"""`datasets` would take such a column for videos."""
_EXACT_IN_A_FLOAT = 2**53
_INT64_LIMIT = 2**63


@dataclass
class _Column:
    kinds: set[str] = field(default_factory=set)
    """Of its values or, for lists, of their elements."""
    shapes: set[str] = field(default_factory=set)

    def note(self, value: Any) -> bool:
        """Returns whether the value shows something new about the column."""
        if value is None:
            return False
        known = len(self.kinds) + len(self.shapes)
        is_list = isinstance(value, list)
        self.shapes.add("list" if is_list else "single")
        self.kinds.update(_kind(each) for each in (value if is_list else [value]) if each is not None)
        return len(self.kinds) + len(self.shapes) > known

    def uniform(self, value: Any) -> Any:
        """The value in the column's type. Where there is no common one, that is text, with JSON for the rest."""
        if value is None:
            return None
        if len(self.shapes) > 1 or "other" in self.kinds:
            return _as_text(value)
        if isinstance(value, list):
            return [self.uniform(each) for each in value]
        if self.kinds <= {"int", "long"} or self.kinds == {"bool"}:
            return value
        if self.kinds <= {"int", "float"}:
            return float(value) if math.isfinite(value) else None
        return _as_text(value)


class Table:
    """`spool` is an empty binary file. A row has fields of ours, and columns that are the user's."""

    def __init__(self, spool: IO[bytes], reserved: set[str]) -> None:
        """No user's column gets a name that is `reserved`."""
        self.rows = 0
        self._spool = spool
        self._reserved = reserved
        self._fields: dict[str, _Column] = {}
        self._columns: dict[str, _Column] = {}
        self._leading: set[int] = set()

    def add(self, fields: Record, columns: Record) -> None:
        # Arrow refuses half of a surrogate pair, so that becomes a question mark.
        line = json.dumps([fields, columns], ensure_ascii=False).encode(errors="replace")
        for values, known in zip(json.loads(line), (self._fields, self._columns), strict=True):
            for name, value in values.items():
                if known.setdefault(name, _Column()).note(value):
                    self._leading.add(self.rows)
        self._spool.write(line + b"\n")
        self.rows += 1

    def write(self, path: Path) -> None:
        """Whole or not at all."""
        column_names = self._column_names()
        with replacing(path) as file:
            for fields, columns in self._leading_rows_first():
                row = {name: known.uniform(fields.get(name)) for name, known in self._fields.items()}
                for name, known in self._columns.items():
                    row[column_names[name]] = known.uniform(columns.get(name))
                file.write(json.dumps(row).encode() + b"\n")

    def _leading_rows_first(self) -> Iterator[list[Record]]:
        for wants_leading in (True, False):
            self._spool.seek(0)
            for number, line in enumerate(self._spool):
                if (number in self._leading) == wants_leading:
                    yield json.loads(line)

    def _column_names(self) -> dict[str, str]:
        ours = self._reserved | self._fields.keys()
        taken = ours | self._columns.keys()
        names = {}
        for name in self._columns:
            names[name] = name
            if name in ours or _NAMES_A_FILE.fullmatch(name):
                while names[name] in taken:
                    names[name] += "_column"
                taken.add(names[name])
        return names


def _kind(value: Any) -> str:
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, float):
        return "float"
    if isinstance(value, int) and abs(value) < _INT64_LIMIT:
        return "int" if abs(value) <= _EXACT_IN_A_FLOAT else "long"
    if isinstance(value, str):
        return "date" if _LOOKS_LIKE_A_DATE.fullmatch(value) else "text"
    return "other"


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
