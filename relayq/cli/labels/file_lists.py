"""Reads a label file that has a line for each of the files in DATA."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from ...errors import QuantizationError
from .tables import Row, Table, is_index_heading, is_label_heading, number_columns, whole_number


def _base_name(cell: str) -> str:
    return cell.replace("\\", "/").rpartition("/")[2]


class FileList:
    """A cell names the end of a file's path, or a path that ends with that. It may lack the suffix."""

    def __init__(self, readings: Sequence[Table], files: Sequence[PurePosixPath], source: Path) -> None:
        self._files, self._source = files, source
        names = {file.name for file in files}
        known = names | {file.stem for file in files}
        scores = [((0, False, 0), Table([]), 0)]
        for table in readings:
            for column, found in sorted(table.matches(lambda x: [y for y in [_base_name(x)] if y in known]).items()):
                if first := next((row for row in table.rows if _base_name(row[column]) in found), None):
                    # Where files are named by numbers, the labels and pandas' index look like names too.
                    header = table.header(first)
                    is_other = header and (is_label_heading(header[column]) or is_index_heading(header[column]))
                    scores.append(((len(found & names), not is_other, len(found)), table, column))
        (whole_names, *_), self._table, self._column = max(scores, key=lambda score: score[0])
        self.has_suffixes = whole_names > 0
        self.rows = [row for row in self._table.rows if _base_name(row[self._column]) in known]

    def _label_column(self) -> int:
        rows, header = self.rows, self._table.header(self.rows[0])
        others = [n for n in range(max(len(row.cells) for row in rows)) if n != self._column]
        if header:
            named = [n for n in others if is_label_heading(header[n])]
            others = named or [n for n in others if not is_index_heading(header[n])]
        if not (columns := [n for n in number_columns(rows) if n in others]):
            found = next((f"has {rows[0][n]!r}" for n in others if rows[0][n]), "has nothing")
            raise QuantizationError(
                f"Line {rows[0].line} of {self._source} {found} for the class of {rows[0][self._column]}. "
                "Give the class's number, from 0."
            )
        differ = len({tuple(whole_number(row[n]) for row in rows) for n in columns}) > 1
        may_be_index = not header and len(others) > 1 and columns == [0] and len({x[0] for x in rows}) == len(rows)
        if differ or may_be_index:
            problem = f"columns {columns[0] + 1} and {columns[-1] + 1} both hold numbers" if differ else ""
            raise QuantizationError(
                f"In {self._source}, {problem or 'column 1 may hold the classes or number the rows'}. "
                "Give it a header in which only the classes' column is called `label`."
            )
        return columns[0]

    def _label(self, row: Row, column: int) -> int:
        if (label := whole_number(row[column])) is None:
            raise QuantizationError(
                f"Line {row.line} of {self._source} has {row[column]!r} for a class. Give its number, from 0."
            )
        return label

    def labels(self) -> list[int]:
        column, uses = self._label_column(), Counter(file.name for file in self._files)
        by_name: dict[str, list[tuple[tuple[str, ...], Row]]] = {}
        for row in self.rows:
            path = PurePosixPath(row[self._column].replace("\\", "/"))
            by_name.setdefault(path.name, []).append((path.parent.parts, row))

        def label_of(file: PurePosixPath) -> int:
            own, labels = file.parent.parts, set()
            for folders, row in (*by_name.get(file.name, ()), *by_name.get(file.stem, ())):
                fits = all(a == b for a, b in zip(folders[::-1], own[::-1], strict=False))
                if fits and (uses[file.name] == 1 or len(folders) >= len(own)):
                    labels.add(self._label(row, column))
            if len(labels) != 1:
                is_garbled = not labels and any("\ufffd" in row[self._column] for row in self._table.rows)
                fix = "It is not UTF-8, so save it as that." if is_garbled else "Give each file one line, by its path."
                raise QuantizationError(f"{self._source} gives {file} {len(labels) or 'no'} labels. {fix}")
            return labels.pop()

        return list(map(label_of, self._files))
