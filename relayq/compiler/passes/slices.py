"""Moves slices up a graph, so that no layer computes rows that are thrown away.

A transformer that classifies keeps one token, so most of its last block needs only that token's row.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...ir import Graph, Node, dims, ops
from ...ir.branches import branches_of
from .attention import Attention


class _Part(NamedTuple):
    """Selects some indices along one axis."""

    axis: int
    indices: range | ops.Span

    def of(self, node: Node) -> Node:
        return ops.slice_axis(node, self.axis, self.indices)


def _selected(node: Node) -> _Part | None:
    """Return the part of its data that a slice keeps, or a gather of one index."""
    match node:
        case ops.StridedSlice(inputs=[data]) if sum(x is not None for x in node.ranges) == 1:
            [part] = (_Part(axis, x) for axis, x in enumerate(node.ranges) if x is not None)
            # Any other symbol may become known only after the data is computed.
            span, known = ops.Span.of(part.indices), dims.symbols(data.shape[part.axis])
            return part if {*dims.symbols(span.start), *dims.symbols(span.length)} <= {*known} else None
        case ops.Take(inputs=[data, indices]) if indices.is_const and indices.size == 1:
            index, length = indices.value.item(), data.shape[node.axis]
            if isinstance(length, int) and 0 <= index < length:
                return _Part(node.axis, range(index, index + 1))
    return None


def _broadcast_part(operand: Node, rank: int, part: _Part) -> _Part | None:
    axis = part.axis - rank + operand.rank
    return part._replace(axis=axis) if axis >= 0 and operand.shape[axis] != 1 else None


def _reshaped_part(node: ops.Reshape, part: _Part) -> _Part | None:
    """Return the same part of the operand, if the axis passes through whole."""
    before, wanted = node.inputs[0].shape, (dims.product(node.shape[: part.axis]), node.shape[part.axis])
    axes = (axis for axis, dim in enumerate(before) if (dims.product(before[:axis]), dim) == wanted)
    return next((part._replace(axis=axis) for axis in axes), None)


def _operand_parts(node: Node, part: _Part) -> list[_Part | None] | None:
    """Return what `part` of a node needs of each operand, with None for all of one. Return None if it needs all."""
    is_rows, whole = part.axis < node.rank - 1, [None] * (len(node.inputs) - 1)
    match node:
        case ops.Elementwise() | ops.StorageCast():
            return [_broadcast_part(x, node.rank, part) for x in node.inputs]
        case ops.Dense() | ops.LayerNorm() | ops.RmsNorm() if is_rows:
            return [part, *whole]
        case ops.Reduction() if node.keepdims and part.axis not in node.axis:
            return [part]
        case ops.Transpose():
            return [part._replace(axis=node.axes[part.axis])]
        case ops.Reshape() if own := _reshaped_part(node, part):
            return [own]
        case Attention() if part.axis == node.rank - 2:
            return [part, None, None, *(_broadcast_part(x, node.rank, part) for x in node.inputs[3:])]
    return None


def _narrowed(node: Node, part: _Part, inputs: Sequence[Node]) -> Node:
    """Return `part` of a node, given the parts of its operands."""
    if isinstance(node, ops.Reshape):
        shape = (ops.Span.of(part.indices).length if n == part.axis else dim for n, dim in enumerate(node.shape))
        return ops.reshape(inputs[0], tuple(shape))
    if not isinstance(node, Attention):
        return node.with_inputs(inputs)
    product = node.scores.inputs[0]
    shapes = (part.of(product).shape, *(x.shape for x in inputs[3:]))
    variables = {x: ops.var(x.name, shape, x.dtype) for x, shape in zip(node.scores.inputs, shapes, strict=True)}
    scores = node.scores.rewrite(lambda old, new: old.with_inputs(new), replacing=variables)
    return replace(node, inputs=tuple(inputs), scores=replace(scores, inputs=tuple(variables.values())))


def _from_its_part(node: Node, inputs: list[Node]) -> Node:
    """Return a slice or a gather, given only the part that it selects."""
    if isinstance(node, ops.StridedSlice):
        return inputs[0]
    return node.with_inputs([inputs[0], ops.const(0 * inputs[1].value, inputs[1].dtype)])


def hoist_slices(graph: Graph) -> Graph:
    """Compute only a part of each tensor whose readers all take that same part."""
    if not any(map(_selected, graph.nodes)):
        return graph
    wanted: dict[Node, set[_Part | None]] = {x: {None} for x in graph.outputs}
    narrowed, branches = dict[Node, _Part](), branches_of(graph)
    reads: dict[Node, list[_Part | None]] = {}
    for node in (x for x in reversed(graph.nodes) if not x.is_leaf):
        part, *others = wanted[node]
        if part and not others and (parts := _operand_parts(node, part)):
            narrowed[node], reads[node] = part, parts
        else:
            reads[node] = [_selected(node), *[None] * len(node.inputs)][: len(node.inputs)]
        for source, own in zip(node.inputs, reads[node], strict=True):
            # Only within a reader's branch is its part sure to exist.
            wanted.setdefault(source, set()).add(own if branches[source] == branches[node] else None)
    if not any(isinstance(x, ops.Dense) for x in narrowed):
        return graph

    def visit(node: Node, inputs: list[Node]) -> Node:
        if node not in narrowed and not (node.inputs and node.inputs[0] in narrowed):
            return node.with_inputs(inputs)
        operands = zip(node.inputs, inputs, reads[node], strict=True)
        parts = [part.of(new) if part and old not in narrowed else new for old, new, part in operands]
        return _narrowed(node, narrowed[node], parts) if node in narrowed else _from_its_part(node, parts)

    return graph.rewrite(visit)
