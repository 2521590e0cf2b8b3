"""One rule for every op that only moves or selects elements: shape ops, padding, max pooling and concatenation.

Rounding commutes with them, so they run on 8-bit data whenever a grid can be carried through.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..config import QConfig
from ..ir import Node, ops
from ..numerics.requantize import settle_alike
from ..numerics.values import Grid, Narrow, Wide
from . import embeddings
from .registry import Annotation, Kind, Operand, register_annotate, register_partition, register_realize

# Padding beyond this is a mask, which no grid holds.
_LARGEST_PAD = 1e12


def fill_of(node: ops.Movement) -> float:
    return node.pad_value if isinstance(node, ops.Pad) else 0


@register_partition(ops.Movement.names())
def partition(node: ops.Movement, config: QConfig) -> str | None:
    if isinstance(node, ops.Take) and embeddings.is_lookup(node):
        return embeddings.reason_to_stay_float(node, config)
    return None if abs(fill_of(node)) < _LARGEST_PAD else "it pads with a mask"


@register_annotate(ops.Movement.names())
def annotate(node: ops.Movement, config: QConfig) -> Annotation:
    moved = 0 if embeddings.is_lookup(node) else len(node.moved)
    return Annotation([Kind.ACTIVATION] * moved + [Kind.FLOAT] * (len(node.inputs) - moved), Kind.ACTIVATION)


def grids_of_inputs(node: ops.Movement, grid: Grid) -> list[Grid] | None:
    """The grids on which to round the moved inputs, so that the result is on `grid`; None if there are none."""
    scales = None if fill_of(node) else node.scales_before(grid.static_scale)
    return None if scales is None else [replace(grid, scale=scale) for scale in scales]


def move(node: ops.Movement, data: Sequence[Node], others: Sequence[Node], fill: float | Node) -> Node:
    assert not isinstance(fill, Node), "only grids that are known now are moved"
    filled = replace(node, pad_value=fill) if isinstance(node, ops.Pad) else node
    return filled.with_inputs([*data, *others])


def _moved_narrow(node: ops.Movement, x: Narrow, others: Sequence[Node]) -> Wide | None:
    scale = node.scale_after(x.grid.static_scale)
    if scale is None or fill_of(node):
        return None
    return Wide.of_narrow(Narrow(move(node, [x.data], others, x.grid.zero_point), replace(x.grid, scale=scale)))


@register_realize(ops.Movement.names())
def realize(node: ops.Movement, operands: list[Operand], config: QConfig) -> Wide:
    if isinstance(node, ops.Take) and embeddings.is_lookup(node):
        return embeddings.looked_up(node, operands[1])
    count = len(node.moved)
    values, others = operands[:count], operands[count:]
    if count == 1 and values[0].stored and (result := _moved_narrow(node, values[0].stored, others)):
        return result
    fill = fill_of(node)
    # The fill is settled too, so that integers have room for it.
    *settled, _ = settle_alike([*values, Wide.of(ops.const(1, "int32"), fill)], config)
    [[first], *_] = terms = [x.terms for x in settled]
    fill = fill if first.data.is_float else round(fill / first.scale.item())
    return Wide.of(move(node, [term.data for [term] in terms], others, fill), first.scale)
