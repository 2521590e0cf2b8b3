"""One rule for every op that only moves or selects elements: shape ops, padding, max pooling and concatenation.

Rounding commutes with them, so they run on 8-bit data whenever its scales can follow.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..config import QConfig
from ..ir import Node, ops
from ..ir.quantization import QuantType
from ..numerics.requantize import materialize_alike
from ..numerics.values import Narrow, Wide
from . import embeddings
from .registry import Annotation, Kind, Operand, register_annotate, register_partition, register_realize

# Padding beyond this is a mask, which no quantized type holds.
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


def types_of_inputs(node: ops.Movement, out_type: QuantType) -> list[QuantType] | None:
    """Returns the types to round the moved inputs to, so that the result has `out_type`, or None if there are none."""
    scales = None if fill_of(node) else node.scales_before(out_type.static_scale)
    return None if scales is None else list(map(out_type.with_scale, scales))


def move(node: ops.Movement, data: Sequence[Node], others: Sequence[Node], fill: float) -> Node:
    filled = replace(node, pad_value=fill) if isinstance(node, ops.Pad) else node
    return filled.with_inputs([*data, *others])


def _moved_narrow(node: ops.Movement, x: Narrow, others: Sequence[Node]) -> Wide | None:
    scale = node.scale_after(x.grid.static_scale)
    if scale is None or fill_of(node):
        return None
    return Wide.of_narrow(Narrow(move(node, [x.data], others, x.grid.static_zero_point), x.grid.with_scale(scale)))


@register_realize(ops.Movement.names())
def realize(node: ops.Movement, operands: list[Operand], config: QConfig) -> Wide:
    if isinstance(node, ops.Take) and embeddings.is_lookup(node):
        return embeddings.looked_up(node, operands[1])
    count = len(node.moved)
    values, others = operands[:count], operands[count:]
    if count == 1 and values[0].stored and (result := _moved_narrow(node, values[0].stored, others)):
        return result
    fill = fill_of(node)
    # The fill is materialized too, so that integers have room for it.
    *materialized, _ = materialize_alike([*values, Wide.of(ops.const(1, "int32"), fill)], config)
    [[first], *_] = terms = [x.terms for x in materialized]
    fill = fill if first.data.is_float else round(fill / first.scale.item())
    return Wide.of(move(node, [term.data for [term] in terms], others, fill), first.scale)
