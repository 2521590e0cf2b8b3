"""Rewrites some nodes as a loop over tiles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ....ir import Dim, Mismatch, Node, Symbol, dims, ops
from ....ir.dims import ceil_div
from .nodes import StoreTile, Tile, TileLoop
from .rows import TileRows, operand_rows, row_axis, row_count


@dataclass(frozen=True)
class TiledRegion:
    rows: dict[Node, TileRows]  # that an iteration computes of each member, which are in their order
    operands: dict[Node, list[TileRows | None]]  # the rows that each member reads of its operands
    results: Sequence[Node]  # the members that other nodes read

    @staticmethod
    def of(members: Sequence[Node], results: Sequence[Node]) -> TiledRegion | Mismatch:
        """Work back from the results to the rows that a tile needs of each member."""
        if len(set(map(row_count, results))) != 1:
            return Mismatch("results that differ in their number of rows")
        rows: dict[Node, TileRows | None] = dict.fromkeys(results, TileRows())
        inside, own, operands = set(members), {}, {}
        for node in reversed(members):
            if (needed := rows.get(node)) is None:
                return Mismatch(f"{node.op_name}, whose result is needed whole")
            if isinstance(read := operand_rows(node, needed), Mismatch):
                return read
            own[node], operands[node] = needed, read
            for source, wanted in zip(node.inputs, read, strict=True):
                if source in inside and rows.setdefault(source, wanted) != wanted:
                    return Mismatch(f"{source.op_name}, whose readers need different rows")
        return TiledRegion(dict(reversed(own.items())), operands, results)

    @property
    def extent(self) -> int:
        return row_count(self.results[0])


class _TileBuilder:
    """Builds a tile's nodes. The last tile overlaps the one before, and rows beyond an edge are masked."""

    def __init__(self, region: TiledRegion, size: int) -> None:
        self.region, self.size, self.iteration = region, size, Symbol()
        self.start: Dim = dims.Binary("min", self.iteration * size, region.extent - size)
        self.tiles: dict[tuple[Node, TileRows], Node] = {}

    def _sliced(self, x: Node, rows: TileRows) -> Node:
        axis, end = row_axis(x), rows.scale * self.region.extent + rows.offset + rows.extra
        before, after = max(-rows.offset, 0), max(end - row_count(x), 0)
        if before or after:
            widths = tuple((before, after) if own == axis else (0, 0) for own in range(x.rank))
            x = ops.Pad((x,), pad_width=widths, pad_value=0).folded()
        span = ops.Span(rows.scale * self.start + (rows.offset + before), rows.scale * self.size + rows.extra)
        return Tile(
            (x,), ranges=tuple(span if own == axis else None for own in range(x.rank)), iteration=self.iteration
        )

    def of(self, x: Node, rows: TileRows | None) -> Node:
        if rows is not None and (x, rows) not in self.tiles:
            self.tiles[x, rows] = self._computed(x, rows) if x in self.region.rows else self._sliced(x, rows)
        return x if rows is None else self.tiles[x, rows]

    def _computed(self, node: Node, rows: TileRows) -> Node:
        wanted, axis = self.region.operands[node], row_axis(node)
        inputs = [self.of(*pair) for pair in zip(node.inputs, wanted, strict=True)]
        if isinstance(node, ops.Reshape):
            return ops.reshape(
                inputs[0], (*node.shape[:axis], rows.scale * self.size + rows.extra, *node.shape[axis + 1 :])
            )
        if not isinstance(node, ops.Pad):
            return node.with_inputs(inputs)
        if any(node.pad_width[axis]):
            is_inside = ops.const(np.ones((row_count(node.inputs[0]), *[1] * (node.rank - 1 - axis)), bool))
            inputs = [ops.Where.of(self.of(is_inside, wanted[0]), inputs[0], ops.const(node.pad_value, node.dtype))]
        widths = tuple((0, 0) if own == axis else width for own, width in enumerate(node.pad_width))
        return replace(node, inputs=tuple(inputs), pad_width=widths) if any(map(any, widths)) else inputs[0]


def as_tile_loop(region: TiledRegion, size: int) -> dict[Node, Node]:
    """Return a replacement for each result, which is computed `size` rows at a time."""
    builder = _TileBuilder(region, size)
    for member, rows in region.rows.items():
        builder.of(member, rows)
    stored = (
        StoreTile((builder.of(x, TileRows()),), axis=row_axis(x), start=builder.start, extent=region.extent)
        for x in region.results
    )
    whole = TileLoop(tuple(stored), iteration=builder.iteration, count=ceil_div(region.extent, size))
    return {result: ops.get_item(whole, index) for index, result in enumerate(region.results)}
