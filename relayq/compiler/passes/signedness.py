"""Gives integer layers the signedness that an instruction set multiplies, at no cost at run time.

A quantized module holds int8 activations, which every TVM target compiles; x86 multiplies uint8 by int8.
The same grid can be stored as either, with a zero point that differs by 128. Results don't change.
"""

from __future__ import annotations

from dataclasses import replace

from ...ir import Graph, Node, ops
from ...ir.quantization import Storage

_SHIFT = 128


def _as_unsigned(node: ops.StorageCast) -> Node:
    zero_point = node.out_type.zero_point + _SHIFT if isinstance(node.out_type.zero_point, int) else None
    out_type = replace(node.out_type, storage=Storage("uint8"), zero_point=zero_point)
    return replace(node, out_type=out_type, lowest=node.lowest + _SHIFT)


def _moved_unsigned(node: ops.Movement, data: list[Node]) -> Node:
    shifted = replace(node, pad_value=node.pad_value + _SHIFT) if isinstance(node, ops.Pad) else node
    return shifted.with_inputs([*data, *node.inputs[len(data) :]])


def _with_data(layer: ops.Layer, data: Node, shift: int) -> Node:
    """`layer`, reading `data`, which is its old data plus `shift`."""
    weight = layer.inputs[1]
    return ops.add(layer.with_inputs([data, weight]), ops.const(-shift * layer.weight_sums(weight.value), "int32"))


def set_signedness(graph: Graph, dtype: str) -> Graph:
    """Make every layer on bytes, whose padding must be explicit, read `dtype`."""
    unsigned: dict[Node, Node] = {}  # for an int8 node, the uint8 one that is 128 more
    shift = _SHIFT if dtype == "uint8" else -_SHIFT

    def visit(node: Node, inputs: list[Node]) -> Node:
        match new := ops.rebuild(node, inputs):
            case ops.Layer(multiplies_bytes=True) if inputs[0].dtype != dtype:
                data = unsigned.get(inputs[0]) or ops.cast(ops.add(ops.cast(inputs[0], "int32"), shift), dtype)
                return _with_data(new, data, shift)
            case ops.StorageCast(dtype="int8") if dtype == "uint8":
                unsigned[new] = _as_unsigned(new)
            case ops.Movement() if all(x in unsigned for x in new.moved):
                unsigned[new] = _moved_unsigned(new, [unsigned[x] for x in new.moved])
            case ops.Cast(out_dtype="float32" | "int32" | "int64") if inputs[0] in unsigned:
                return ops.subtract(ops.cast(unsigned[inputs[0]], new.dtype), _SHIFT)
        return new

    return graph.rewrite(visit)
