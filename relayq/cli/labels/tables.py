"""Reads a label file as a table. The names in DATA show which delimiter it has, and which column names them."""

from __future__ import annotations

import collections
import contextlib
import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import QuantizationError

_NUMBER = r"[-+]?\d+(?:\.\d*)?(?:e[-+]?\d\d?)?"
# Where spaces part a number from a name, the name may hold spaces too.
_NAME_AND_NUMBER = rf"(.*?[^\s,;:])[\s,;:]+({_NUMBER})[\s,;]*", rf"({_NUMBER})[\s,;:)]+(.+)"
_LABEL_WORDS = {"label", "labels", "class", "target", "category", "truth", "gt", "y"}
_INDEX_HEADINGS = r"|index|unnamed: \d+"  # as pandas writes them


def normalized(text: str) -> str:
    """macOS stores an accent in a file's name apart from its letter."""
    return unicodedata.normalize("NFC", text)


def whole_number(cell: str) -> int | None:
    text = cell.replace(",", ".") if re.fullmatch(r"\d+,0{1,2}", cell) else cell
    return int(float(text)) if re.fullmatch(_NUMBER, text, re.IGNORECASE) and float(text).is_integer() else None


@dataclass(frozen=True)
class Row:
    line: int
    cells: Sequence[str]

    def __getitem__(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Table:
    rows: Sequence[Row]

    def matches(self, names_in: Callable[[str], Sequence[str]]) -> dict[int, set[str]]:
        """Return, by column, all that `names_in` finds in the cells."""
        found = collections.defaultdict[int, set[str]](set)
        for row in self.rows:
            for column, cell in enumerate(row.cells):
                found[column].update(names_in(cell))
        return found

    def header(self, first: Row) -> Row | None:
        """Return the row of headings above `first`, if there is one. A title may come before it."""
        above = (row for row in self.rows if row.line < first.line and len(row.cells) > 1)
        texts = [row for row in above if all(whole_number(cell) is None for cell in row.cells)]
        named = [row for row in texts if any(map(is_label_heading, row.cells))]
        return named[-1] if named else texts[0] if texts else None


def is_label_heading(cell: str) -> bool:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", cell)
    return "." not in cell and not _LABEL_WORDS.isdisjoint(map(str.lower, words))


def is_index_heading(cell: str) -> bool:
    return bool(re.fullmatch(_INDEX_HEADINGS, cell, re.IGNORECASE))


def number_columns(rows: Sequence[Row]) -> list[int]:
    """Return the columns that mostly hold whole numbers."""
    counts = collections.Counter(n for row in rows for n, x in enumerate(row.cells) if whole_number(x) is not None)
    return sorted(column for column, count in counts.items() if 2 * count > len(rows))


def _table(lines: Iterator[tuple[int, Sequence[str]]]) -> Table:
    rows = (Row(number, [cell.strip() for cell in cells]) for number, cells in lines)
    return Table([row for row in rows if "".join(row.cells).strip(",;")])


def _delimited(text: str, delimiter: str) -> Table:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    # Under the wrong delimiter, a quote may open a field that is too long.
    with contextlib.suppress(csv.Error):
        return _table((reader.line_num, cells) for cells in reader)
    return Table([])


def _name_and_number(text: str, pattern: str) -> Table:
    def cells(line: str) -> Sequence[str]:
        return [x.strip("\"'") for x in match.groups()] if (match := re.fullmatch(pattern, line)) else [line]

    return _table(enumerate((cells(line.strip()) for line in io.StringIO(text, newline=None)), 1))


def readings(path: Path) -> list[Table]:
    """Return the table under each delimiter, the most usual first."""
    content = path.read_bytes()
    # JSON's rule tells UTF-16 and a byte order mark, as Windows writes them.
    text = normalized(content.decode(json.detect_encoding(content), errors="replace"))
    if text.startswith(("{", "PK\x03\x04")):
        raise QuantizationError(f"{path} is JSON or a workbook, and not a table of text. Save it as CSV.")
    tables = [_delimited(text, delimiter) for delimiter in ",;\t|"]
    return [*tables, *(_name_and_number(text, pattern) for pattern in _NAME_AND_NUMBER), _delimited(text, " ")]
