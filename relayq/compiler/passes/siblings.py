"""Joins dense layers that read the same data, such as those of queries, keys and values, into one wider product.

Their epilogues are joined too, and each reader gets a slice of the result. No value changes.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...ir import Graph, Node, ops
from ...ir.branches import branches_of
from ...ir.node import Joined
from ...ir.passes.groups import GroupedDense

_CHANNEL_MULTIPLE = 16  # which keeps each slice aligned for vectors
# Adding a positive zero would lose the sign of a negative one.
_NEUTRAL: dict[type[Node], float] = {ops.Add: -0.0, ops.Subtract: 0.0, ops.Multiply: 1.0}


def _operand_form(x: Node, depth: int = 1) -> Hashable | None:
    """Operands of one form differ only in their constants. Returns None for one that can't be joined.

    Each is a constant for each channel, a tensor with a value for each row, or an op on those, as for a zero point.
    """
    channels = x.shape[-1] if x.rank else 1
    if x.is_const:
        return x.dtype if x.size == channels else None
    if channels == 1:
        return x
    forms = [_operand_form(y, depth - 1) for y in x.inputs] if depth and isinstance(x, ops.Elementwise) else [None]
    return None if None in forms else (x.op, *forms, *x.attrs.items())


@dataclass(frozen=True)
class _Step:
    """One op of an epilogue. Its operand at `position` is the value so far."""

    node: Node
    position: int

    @property
    def form(self) -> Hashable:
        operands = (None if n == self.position else _operand_form(x) for n, x in enumerate(self.node.inputs))
        return self.node.op, *operands, *self.node.attrs.items()

    @property
    def has_neutral_constant(self) -> bool:
        return type(self.node) in _NEUTRAL and self.position == 0 and self.node.inputs[1].is_const


def _product_form(graph: Graph, node: Node) -> Hashable | None:
    """Returns what layers must share to be joined, or None for any other node. A tied table stays as it is."""
    if isinstance(node, GroupedDense) and node.table is None:
        return *node.inputs, node.bits, node.scales is None, node.zero_points is None
    if isinstance(node, ops.Dense) and node.has_matrices and graph.has_one_use(node.inputs[1]):
        return node.inputs[0], node.inputs[1].dtype, node.dtype
    return None


def _epilogue(graph: Graph, layer: Node) -> list[_Step] | None:
    """Returns None if joining the layer would leave an op unfused, or an output to be copied."""
    steps, last = list[_Step](), layer
    while graph.has_one_use(last) and last not in graph.outputs:
        [user] = graph.users[last]
        others = [x for x in user.inputs if x is not last]
        is_step = isinstance(user, ops.Elementwise) and user.shape == last.shape and user.inputs.count(last) == 1
        if not (is_step and all(map(_operand_form, others))):
            break
        steps.append(_Step(user, user.inputs.index(last)))
        last = user
    return None if last in graph.outputs or any(isinstance(x, ops.Elementwise) for x in graph.users[last]) else steps


def _aligned(epilogues: Sequence[list[_Step]]) -> list[list[_Step | None]] | None:
    """Lines up the epilogues' steps. A None is where one lacks a step, such as a bias, that can be made neutral."""
    left, rows = list(map(collections.deque, epilogues)), []
    while longest := max(left, key=len):
        form = (lead := longest[0]).form
        rows.append(row := [steps.popleft() if steps and steps[0].form == form else None for steps in left])
        if None in row and not lead.has_neutral_constant:
            return None
    return rows


def _joined_product(layers: Sequence[Node]) -> Node:
    first, name = layers[0], "+".join(x.name for x in layers if x.name)
    if not isinstance(first, GroupedDense):
        return replace(first, inputs=(first.inputs[0], Joined.of([x.inputs[1] for x in layers], 0)), name=name)
    weights, scales, zero_points = (
        getattr(first, field) and Joined.of([getattr(x, field) for x in layers], 2)
        for field in ("weights", "scales", "zero_points")
    )
    return replace(first, weights=weights, scales=scales, zero_points=zero_points, name=name)


def _joined_operand(own: Sequence[Node], widths: Sequence[int]) -> Node:
    if (first := own[0]).is_const:
        parts = [x.value.ravel() for x in own]
        if first.size == 1 and len({x.tobytes() for x in parts}) == 1:
            return first
        return ops.const(np.concatenate(list(map(np.broadcast_to, parts, widths))))
    if _operand_form(first) is first:
        return first
    operands = zip(*(x.inputs for x in own), strict=True)
    return replace(first, inputs=tuple(_joined_operand(x, widths) for x in operands))


def _joined_step(value: Node, row: Sequence[_Step | None], widths: Sequence[int]) -> Node:
    lead = next(filter(None, row))

    def operand(position: int) -> Node:
        own = [x.node.inputs[position] if x else ops.const(_NEUTRAL[type(lead.node)], value.dtype) for x in row]
        return _joined_operand(own, widths)

    operands = (value if n == lead.position else operand(n) for n in range(len(lead.node.inputs)))
    return replace(lead.node, inputs=tuple(operands))


def _slices(epilogues: dict[Node, list[_Step]]) -> dict[Node, Node]:
    """Joins the layers, and returns the slice that replaces the end of each epilogue."""
    value, widths = _joined_product(list(epilogues)), [layer.dims[-1] for layer in epilogues]
    for row in _aligned(list(epilogues.values())) or ():
        value = _joined_step(value, row, widths)
    ends = (steps[-1].node if steps else layer for layer, steps in epilogues.items())
    bounds = itertools.pairwise([0, *itertools.accumulate(widths)])
    return {end: ops.slice_axis(value, -1, range(*next(bounds))) for end in ends}


def join_siblings(graph: Graph) -> Graph:
    families, branches = collections.defaultdict[Hashable, dict[Node, list[_Step]]](dict), branches_of(graph)
    for node in graph.nodes:
        if not (form := _product_form(graph, node)) or node.dims[-1] % _CHANNEL_MULTIPLE:
            continue
        family, steps = families[form, branches[node]], _epilogue(graph, node)
        if steps is not None and _aligned([*family.values(), steps]) is not None:
            family[node] = steps
    replacements = {old: new for x in families.values() if len(x) > 1 for old, new in _slices(x).items()}
    return graph.with_replacements(replacements) if replacements else graph
