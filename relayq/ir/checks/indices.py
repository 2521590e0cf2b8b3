"""Finds the indices that a gather or a scatter must not take from outside an axis."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from .. import ops
from ..dims import Dim
from ..intervals import interval
from ..node import Node
from .codes import LARGEST_INDEX, Check, Codes, zero_unless

LengthOf = Callable[[Node, int], Node]  # an axis's, as an int64 scalar

# TVM's kernels for these read or write wherever an index points. Their first operand is the data.
_ALONG_AN_AXIS = ("gather", "gather_elements", "scatter_elements")
_BY_TUPLES = ("gather_nd", "scatter_nd")
# With an operand for each leading axis, and then so many others.
_BY_OPERANDS = {"adv_index": 0, "index_tensor": 0, "index_put": 1}
_SAME_VALUES = (ops.Reshape, ops.DynamicReshape, ops.Transpose)


@dataclass(frozen=True)
class Lookup:
    """Describes a lookup, in which `indices` pick from an axis of `length`."""

    indices: Node
    length: Dim
    may_be_negative: bool
    size: Node = field(compare=False)  # the value of `length`
    user: Node = field(compare=False)

    def at_its_source(self) -> Lookup | None:
        """Return the lookup before any narrowing cast, which may hide a bad index, or None if it can't fail."""
        node, length = self.indices, self.length
        low, high = interval(node)
        if isinstance(length, int) and -length * self.may_be_negative <= low and high < length:
            return None
        is_wide_cast = (
            isinstance(node, ops.Cast) and node.dtype in ("int32", "int64") and node.inputs[0].dtype != "bool"
        )
        if is_wide_cast or isinstance(node, _SAME_VALUES) or (isinstance(node, ops.BroadcastTo) and node.is_static):
            return replace(self, indices=node.inputs[0]).at_its_source()
        return self

    def _checks(self, start: str) -> tuple[Check, Check]:
        """Return the checks for an index that a status can hold, and for any other."""
        name = self.user.name or self.user.op_name
        if isinstance(length := self.length, int):
            least = -length * self.may_be_negative
            rule = f"the axis that {name!r} looks up has {length} entries, so it must be from {least} to {length - 1}"
        else:
            rule = f"the axis that {name!r} looks up has no such entry in this request"
        end = f", but {rule}. Use the model's own tokenizer or ids; to clamp them, clip them first."
        return Check("index", f"{start} the index ", end), Check("index", f"{start} a huge or NaN index{end}")

    def statuses(self, codes: Codes) -> Node:
        """Compute a status for each index."""
        (plain, huge), x = map(codes, self._checks(codes.origin(self.indices))), self.indices
        if x.is_float or x.dtype == "uint64":
            # No int64 may hold these. NaN fails the comparison.
            wide = ops.cast(x, "float64" if x.dtype.endswith("64") else "float32")
            fits = ops.binary(ops.Less, ops.Abs.of(wide), LARGEST_INDEX)
            x = ops.Where.of(fits, wide, ops.const(2 * LARGEST_INDEX, wide.dtype))
        x = ops.cast(x, "int64")
        fits = _between(x, ops.const(-LARGEST_INDEX, "int64"), ops.const(LARGEST_INDEX, "int64"))
        least = ops.Negative.of(self.size) if self.may_be_negative else ops.const(0, "int64")
        failure = ops.add(zero_unless(fits, ops.add(x, plain - huge)), huge)
        return zero_unless(ops.LogicalNot.of(_between(x, least, self.size)), failure)


def _between(x: Node, least: Node, end: Node) -> Node:
    return ops.LogicalAnd.of(ops.GreaterEqual.of(x, least), ops.Less.of(x, end))


def lookup_of(take: ops.Take, length_of: LengthOf) -> Lookup:
    (data, indices), length = take.inputs, take.inputs[0].shape[take.axis]
    given, may_be_negative = ops.given_indices(indices, length) or (indices, False)
    return Lookup(given, length, may_be_negative, length_of(data, take.axis), take)


def _indexed_axes(node: ops.Opaque, has_tuples_last: bool) -> Iterator[tuple[int, list[int], int | None]]:
    """Yield each operand that holds indices, the data's axes that it covers, and any axis of its tuples."""
    op, given, operands = node.op_name, node.arguments, node.operands
    if op in _ALONG_AN_AXIS or (op == "take" and given.get("mode") == "fast" and given.get("axis") is not None):
        yield 1, [given["axis"] % operands[0].rank], None
    elif op in _BY_OPERANDS:
        yield from ((n, [n - 1], None) for n in range(1, len(operands) - _BY_OPERANDS[op]))
    elif op in _BY_TUPLES:
        axis, first = (operands[1].rank - 1) * has_tuples_last, given.get("batch_dims") or 0
        if isinstance(count := operands[1].shape[axis], int):
            yield 1, list(range(first, first + count)), axis


def made_safe(node: ops.Opaque, length_of: LengthOf, has_tuples_last: bool) -> tuple[Node, list[Lookup]]:
    """Return the op on indices that are clipped, so that it stays within its memory, and what to check of them."""
    inputs, lookups = list(node.inputs), list[Lookup]()
    if not all(x.is_tensor for x in inputs[: len(inputs) - node.waits]):
        return node, []
    for position, axes, tuples in _indexed_axes(node, has_tuples_last):
        data, whole, parts = inputs[0], inputs[position], list[Node]()
        if whole.dtype == "bool":
            return node, []
        for number, axis in enumerate(axes):
            part = whole if tuples is None else ops.slice_axis(whole, tuples, range(number, number + 1))
            lookups.append(Lookup(part, data.shape[axis], True, size := length_of(data, axis), node))
            wrapped = ops.wrapped(ops.cast(part, "int64"), size)
            clipped = ops.binary(ops.Maximum, ops.Minimum.of(wrapped, ops.subtract(size, 1)), 0)
            parts.append(ops.cast(clipped, whole.dtype))
        inputs[position] = ops.concatenate(parts, tuples or 0) if parts else whole
    return node.with_inputs(inputs), lookups
