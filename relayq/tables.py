"""Formats results as text tables and as JSON."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence

from .aliases import Json


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]], left: Collection[int] = (0,)) -> str:
    """Columns are aligned to the right, except those in `left`."""
    lines = [header, *([cell if cell.isprintable() else repr(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligned = (
        [
            cell.ljust(width) if index in left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(line, widths, strict=True))
        ]
        for line in lines
    )
    return "\n".join("  ".join(cells).rstrip() for cells in aligned)


def cell(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)


def json_text(value: Json) -> str:
    """JSON has no NaN or infinity, so those become the strings "NaN", "Infinity" and "-Infinity", as in protobuf's."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=str), indent=1)
