"""One rule for every op that only moves or selects elements: shape ops, padding, max pooling and concatenation.

Rounding commutes with them, so they run on 8-bit data whenever a grid can be carried through.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..config import QConfig
from ..ir import Array, Node, ops, traits
from ..numerics.requantize import settle_alike
from ..numerics.values import Grid, Narrow, Wide
from .registry import Annotation, Kind, register_annotate, register_partition, register_realize

# Padding beyond this is a mask, which no grid holds.
_LARGEST_PAD = 1e12


def moved_inputs(node: Node) -> Sequence[Node]:
    return node.inputs[:1] if node.op == "take" else node.inputs


@register_partition(traits.MOVEMENT)
def partition(node: Node, config: QConfig) -> str | None:
    if node.op == "take" and node.inputs[0].is_const:
        return "an embedding table is read a few rows at a time, so 8 bits would gain no speed"
    return None if abs(node.attrs.get("pad_value", 0)) < _LARGEST_PAD else "it pads with a mask"


@register_annotate(traits.MOVEMENT)
def annotate(node: Node, config: QConfig) -> Annotation:
    moved = len(moved_inputs(node))
    return Annotation([Kind.ACTIVATION] * moved + [Kind.FLOAT] * (len(node.inputs) - moved), Kind.ACTIVATION)


def _channel_pairs(node: Node) -> list[tuple[int, int]]:
    """The axes that pass through `node` whole, as (axis of its input, axis of its result)."""
    source, attrs = node.inputs[0], node.attrs
    match node.op:
        case "transpose":
            return [(before, after) for after, before in enumerate(attrs["axes"])]
        case "reshape" if node.is_static:
            before, after = ({(math.prod(x.dims[:a]), x.dims[a]): a for a in range(x.rank)} for x in (source, node))
            return [(axis, after[key]) for key, axis in before.items() if key in after]
        case "nn.pad":
            return [(axis, axis) for axis, widths in enumerate(attrs["pad_width"]) if not any(widths)]
        case "strided_slice":
            return [(axis, axis) for axis, part in enumerate(attrs["ranges"]) if part is None]
        case "take" | "concatenate" if node.rank == source.rank:
            return [(axis, axis) for axis in range(node.rank) if axis != attrs["axis"]]
    return [(0, 0), (1, 1)] if node.op in traits.MAX_POOLS else []


def _carried(scale: Array, pairs: Sequence[tuple[int, int]], rank: int, new_rank: int) -> Array | None:
    if scale.size == 1:
        return scale.reshape(())
    shape = (1,) * (rank - scale.ndim) + scale.shape
    axis = next((new for old, new in pairs if shape[old] == scale.size), None)
    return None if axis is None else scale.reshape([-1 if index == axis else 1 for index in range(new_rank)])


def _keeps_grid(node: Node) -> bool:
    return node.attrs.get("pad_value", 0) == 0


def grids_of_inputs(node: Node, grid: Grid) -> list[Grid] | None:
    """The grids on which to round the moved inputs, so that the result is on `grid`; None if there are none."""
    scale, sources = grid.static_scale, moved_inputs(node)
    if node.op == "concatenate" and scale.size > 1 and grid.varies_only_along(node.attrs["axis"], node.rank):
        axis = node.attrs["axis"]
        ends = np.cumsum([source.dims[axis] for source in sources[:-1]])
        return [replace(grid, scale=part) for part in np.split(scale, ends, axis - node.rank)]
    carried = _carried(scale, [pair[::-1] for pair in _channel_pairs(node)], node.rank, sources[0].rank)
    return [replace(grid, scale=carried)] * len(sources) if carried is not None and _keeps_grid(node) else None


def move(node: Node, data: Sequence[Node], others: Sequence[Node], pad_value: Any) -> Node:
    if node.op == "nn.pad":
        return ops.make(node.op, *data, name=node.name, **{**node.attrs, "pad_value": pad_value})
    return ops.rebuild(node, [*data, *others])


def _moved_narrow(node: Node, x: Narrow, others: Sequence[Node]) -> Wide | None:
    scale = _carried(x.grid.static_scale, _channel_pairs(node), x.data.rank, node.rank)
    if scale is None or not _keeps_grid(node):
        return None
    return Wide.of_narrow(Narrow(move(node, [x.data], others, x.grid.zero_point), replace(x.grid, scale=scale)))


@register_realize(traits.MOVEMENT)
def realize(node: Node, operands: list[Any], config: QConfig) -> Wide:
    count = len(moved_inputs(node))
    values, others = operands[:count], operands[count:]
    if count == 1 and values[0].stored and (result := _moved_narrow(node, values[0].stored, others)):
        return result
    fill = node.attrs.get("pad_value", 0)
    # The fill is settled too, so that integers have room for it.
    *settled, _ = settle_alike([*values, Wide.of(ops.const(1, "int32"), fill)], config)
    [[first], *_] = terms = [x.terms for x in settled]
    fill = fill if first.data.is_float else round(fill / first.scale.item())
    return Wide.of(move(node, [term.data for [term] in terms], others, fill), first.scale)
