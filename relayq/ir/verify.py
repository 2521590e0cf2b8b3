"""Checks what must hold of a graph after every pass. A node's own operands are checked when it is made."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .graph import Graph
from .node import Node, Op, Var
from .quantized import has_group_scales


def _quantization_faults(node: Node) -> Iterator[str]:
    if (type_ := node.quantization) is None:
        return
    if np.dtype(node.dtype).kind not in "iu" or type_.storage.bits > (limits := np.iinfo(node.dtype)).bits:
        yield f"{node} can't store {type_.storage.bits}-bit integers"
    elif isinstance(type_.zero_point, int) and not limits.min <= type_.zero_point <= limits.max:
        yield f"{node} can't store its zero point"
    if type_.is_static and not type_.fits(node.shape):
        yield f"{node} has scales of shape {type_.static_scale.shape}"
    # The groups of a layer's weights may have either sign, since their layer applies those scales itself.
    elif not (
        (abs(type_.static_scale) if node.is_const and has_group_scales(type_) else type_.static_scale) >= 0
    ).all():
        yield f"{node} has a scale that is negative or NaN"


def _is_alike(old: Node, new: Node) -> bool:
    """Return whether a pass kept an output's type. It may learn more about a dynamic dimension."""
    if not (old.is_tensor and new.is_tensor):
        return old.is_tensor == new.is_tensor or old.type is None
    pairs = zip(old.shape, new.shape, strict=False)
    return (old.dtype, old.rank) == (new.dtype, new.rank) and all(a == b for a, b in pairs if isinstance(a, int))


def faults(before: Graph, after: Graph) -> Iterator[str]:
    """Yield a description of each invariant that a pass broke."""
    if after.inputs != before.inputs or len(after.outputs) != len(before.outputs):
        yield "the inputs, or the number of outputs, changed"
    for old, new in zip(before.outputs, after.outputs, strict=False):
        if not _is_alike(old, new):
            yield f"the output {old} became {new}"
    inputs = set(after.inputs)
    for node in after.nodes:
        if isinstance(node, Var) and node not in inputs:
            yield f"{node} is read, but is no input"
        if isinstance(node, Op) and not all(x.is_tensor for x in node.inputs):
            yield f"{node} has an operand that is no tensor"
        yield from _quantization_faults(node)
