"""Reads a label file that has a line for each class, which names its folder."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from ...errors import QuantizationError
from .tables import Row, Table, is_index_heading, number_columns, whole_number


class ClassList:
    def __init__(self, readings: Sequence[Table], folders: Collection[str], source: Path) -> None:
        self._folders, self._source = folders, source
        scores = [(0, 0, Table([]), 0)]
        for table in readings:
            starting, equal = table.matches(self._starts_of), table.matches(lambda x: [x] if x in folders else [])
            scores += [(len(starting[n]), len(equal[n]), table, n) for n in sorted(starting)]
        *_, self._table, self._column = max(scores, key=lambda score: score[:2])
        self._rows = self._rows_by_folder()

    def _starts_of(self, cell: str) -> list[str]:
        """Return the folders whose name the cell starts with. Other words may follow."""
        return [cell[: end.start()] for end in re.finditer(r"[\s,;]|$", cell) if cell[: end.start()] in self._folders]

    def _rows_by_folder(self) -> dict[str, list[Row]]:
        """A cell that is a folder's whole name wins over one that starts with it, as "tiger" over "tiger shark"."""
        equal, starting = dict[str, list[Row]](), dict[str, list[Row]]()
        for row in self._table.rows:
            if names := self._starts_of(cell := row[self._column]):
                (equal if names[-1] == cell else starting).setdefault(names[-1], []).append(row)
        return starting | equal

    @property
    def names_each_folder_once(self) -> bool:
        return bool(self._folders) and all(len(self._rows.get(name, ())) == 1 for name in self._folders)

    def _stated_numbers(self) -> list[dict[int, int]]:
        """Return the number on each line, for each column that numbers the classes. A header has none."""
        rows, columns = self._table.rows, []
        for column in number_columns(rows):
            numbers = {row.line: n for row in rows if (n := whole_number(row[column])) is not None}
            first = min(min(numbers), *(found[0].line for found in self._rows.values()))
            if all(row.line in numbers for row in rows if row.line >= first):
                is_index = rows[0].line < first and is_index_heading(rows[0][column])
                columns.append((is_index, column == self._column, numbers))
        # Folders' names that are numbers say nothing, unless other cells describe them.
        described = any(len(row.cells) > 1 for row in rows)
        columns = [x for x in columns if described or not x[1]]
        if any(is_name and [*numbers.values()] != sorted(numbers.values()) for _, is_name, numbers in columns):
            raise QuantizationError(
                f"{self._source} has the folders' numbers out of order, so either they or the lines number the "
                "classes. Sort it, or keep only the folders' names."
            )
        others = [(is_index, numbers) for is_index, is_name, numbers in columns if not is_name]
        return [numbers for is_index, numbers in others if not is_index] or [numbers for _, numbers in others]

    def _numbers_by_line(self, classes: int) -> dict[int, int]:
        lines, choices = [row.line for row in self._table.rows], []
        for stated in self._stated_numbers():
            lines, numbers = list(stated), list(stated.values())
            if sorted(numbers) == list(range(1, classes + 1)):
                choices.append({line: number - 1 for line, number in stated.items()})
            elif len(set(numbers)) == len(numbers) and all(0 <= number < classes for number in numbers):
                choices.append(stated)
            elif len(set(numbers)) == len(numbers) and numbers != sorted(numbers):
                raise QuantizationError(
                    f"{self._source} has numbers from {min(numbers)} to {max(numbers)}, but the model's classes are "
                    f"0 to {classes - 1}. Correct them, or remove them and list the classes in order."
                )
        if any(choice != choices[0] for choice in choices):
            raise QuantizationError(f"{self._source} numbers the classes in several columns. Keep one.")
        if not choices and len(lines) != classes:
            raise QuantizationError(
                f"{self._source} lists {len(lines)} classes, but the model has {classes}. "
                "List each once, with no title or header."
            )
        return choices[0] if choices else {line: number for number, line in enumerate(lines)}

    def numbers(self, classes: int) -> dict[str, int]:
        """Return each folder's class: the number beside its name, or else that of its line."""
        for name in sorted(self._folders):
            if not (rows := self._rows.get(name)):
                raise QuantizationError(f"{self._source} lists neither the class {name!r} nor its files. Add it.")
            if len(rows) > 1:
                raise QuantizationError(
                    f"Lines {rows[0].line} and {rows[1].line} of {self._source} could both be the class {name!r}. "
                    "Give each class a name of its own, and put a comma after it."
                )
        by_line = self._numbers_by_line(classes)
        return {name: by_line[row.line] for name, [row] in self._rows.items()}
