"""Gives integer layers the signedness that an instruction set multiplies, at no cost at run time.

A quantized module holds int8 activations, which every TVM target compiles; x86 multiplies uint8 by int8.
The two differ by 128, which folds into the ops that make and read each tensor. Results don't change.
"""

from __future__ import annotations

import numpy as np

from ..ir import Graph, Node, ops, traits

_SHIFT = 128


def is_byte_layer(node: Node) -> bool:
    """Whether `node` multiplies 8-bit data by constant int8 weights, into int32."""
    if node.op not in traits.LAYERS - {"nn.batch_matmul"} or node.dtype != "int32":
        return False
    data, weight = node.inputs
    return data.dtype in traits.NARROW_DTYPES and weight.is_const and weight.dtype == "int8"


def _with_data(layer: Node, data: Node, shift: int) -> Node:
    """`layer`, reading `data`, which is its old data plus `shift`."""
    weight = layer.inputs[1]
    sums = ops.const(-shift * weight.value.reshape(weight.dims[0], -1).sum(1, dtype="int64"), "int32")
    shifted = ops.rebuild(layer, [data, weight])
    return ops.add(shifted, ops.along(sums, 1 if layer.op in traits.CONVS else -1, layer.rank))


def _converted(x: Node, dtype: str) -> Node:
    return ops.cast(ops.add(ops.cast(x, "int32"), _SHIFT if dtype == "uint8" else -_SHIFT), dtype)


def _offset(node: Node) -> np.ndarray | None:
    """What `node` adds to its first input, if that is all it does."""
    if node.op not in ("add", "subtract") or not node.inputs[1].is_const or node.type != node.inputs[0].type:
        return None
    return node.inputs[1].value if node.op == "add" else -node.inputs[1].value


def set_signedness(graph: Graph, dtype: str) -> Graph:
    """Make every byte layer, whose padding must be explicit, read `dtype`."""
    unsigned: dict[Node, Node] = {}  # for an int8 node, the uint8 one that is 128 more
    whole: set[Node] = set()  # sums whose terms are whole numbers, so that regrouping them is exact

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        if is_byte_layer(new) and inputs[0].dtype != dtype:
            data = unsigned.get(inputs[0]) or _converted(inputs[0], dtype)
            new = _with_data(new, data, _SHIFT if dtype == "uint8" else -_SHIFT)
            whole.update([new] if new.op == "add" else [])
        elif (offset := _offset(new)) is not None and inputs[0] in whole and _is_small_whole(offset, new):
            return ops.add(inputs[0].inputs[0], offset + _offset(inputs[0]))
        elif dtype != "uint8" or not new.is_tensor:
            return new
        elif new.op == "cast" and inputs[0] in unsigned and new.dtype in ("float32", "int32", "int64"):
            whole.add(new := ops.subtract(ops.cast(unsigned[inputs[0]], new.dtype), _SHIFT))
        elif new.op == "cast" and new.dtype == "int8" and inputs[0].dtype == "int32":
            if np.array_equal(_offset(inputs[0]), -_SHIFT):  # type: ignore[arg-type]
                unsigned[new] = ops.cast(inputs[0].inputs[0], "uint8")
        elif new.op in traits.MOVEMENT and inputs[0] in unsigned:
            moved = inputs[:1] if new.op == "take" else inputs
            if all(x in unsigned for x in moved):
                attrs = {key: value + _SHIFT if key == "pad_value" else value for key, value in new.attrs.items()}
                unsigned[new] = ops.make(new.op, *map(unsigned.__getitem__, moved), *inputs[len(moved) :], **attrs)
        return new

    return graph.rewrite(visit)


def _is_small_whole(offset: np.ndarray, node: Node) -> bool:
    return not node.is_float or bool(np.all((offset == np.round(offset)) & (np.abs(offset) < 2**16)))
