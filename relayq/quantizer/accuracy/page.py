"""Writes HTML with no script and no link to another file. Every piece of text is escaped here."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from html import escape

_WIDTH, _HEIGHT, _LEFT, _TOP = 760, 150, 44, 34
_COLOURS = ("#0072b2", "#e69f00")
_STYLE = (
    "body{font:14px system-ui,sans-serif;margin:2em;color:#222}table{border-collapse:collapse}"
    "td,th{padding:2px 8px;border-bottom:1px solid #ddd}td{font-variant-numeric:tabular-nums}"
)


def plot(title: str, names: Sequence[str], series: Mapping[str, Sequence[float | None]], highest: float = 100) -> str:
    """Draw bars from zero, with a group for each name. Those above `highest` are cut off there."""
    top = min(max((value or 0 for values in series.values() for value in values), default=0), highest)
    top, pitch = max(top, 1), _WIDTH / max(len(names), 1)
    parts = [f'<text x="0" y="16" font-weight="bold">{escape(title)}</text>']
    for fraction in (0, 0.5, 1):
        y = _TOP + _HEIGHT * (1 - fraction)
        parts.append(f'<path d="M{_LEFT} {y}h{_WIDTH}" stroke="#ccc"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{top * fraction:.3g}</text>')
    width = 0.8 * pitch / len(series)
    for number, ((label, values), colour) in enumerate(zip(series.items(), _COLOURS, strict=False)):
        parts.append(f'<text x="{_WIDTH - 120 + 50 * number}" y="16" fill="{colour}">{escape(label)}</text>')
        for position, (name, value) in enumerate(zip(names, values, strict=True)):
            if value is not None:
                x, height = _LEFT + position * pitch + number * width, _HEIGHT * min(max(value / top, 0), 1)
                box = f'x="{x:.1f}" y="{_TOP + _HEIGHT - height:.1f}" width="{width:.1f}" height="{height:.1f}"'
                parts.append(f'<rect {box} fill="{colour}"><title>{escape(name)}: {value:.1f}</title></rect>')
    size = f'viewBox="0 0 {_LEFT + _WIDTH} {_TOP + _HEIGHT + 14}" width="{_LEFT + _WIDTH}"'
    return f'<div><svg {size} role="img" font-size="12" fill="currentColor">{"".join(parts)}</svg></div>'


def section(
    summary: str, plots: Sequence[str], header: Sequence[str], rows: Sequence[Sequence[str]], left: Collection[int]
) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        sides = ("left" if column in left else "right" for column in range(len(cells)))
        pairs = zip(sides, cells, strict=True)
        return (
            "<tr>"
            + "".join(f'<{tag} style="text-align:{side}">{escape(text)}</{tag}>' for side, text in pairs)
            + "</tr>"
        )

    table = "\n".join([row("th", header), *(row("td", cells) for cells in rows)])
    # Notebooks would read text between dollar signs as mathematics.
    classes = "tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}"><p>{escape(summary)}</p>{"".join(plots)}<table>{table}</table></div>'


def document(title: str, body: str) -> str:
    head = f'<meta charset="utf-8"><title>{escape(title)}</title><style>{_STYLE}</style>'
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body><h1>{escape(title)}</h1>{body}</body></html>\n'
