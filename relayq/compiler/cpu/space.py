"""A `Space` is the index space of a CPU kernel, which loads and stores vectors and runs the fused ops."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence

from ...compat import tir
from ...compat.tir import Expr
from ...ir import Node
from ..codegen.expressions import as_bool, evaluate, from_bool
from ..codegen.loops import IndexSpace, ViewKey, dot, stored_dtype
from ..fusion import Kernel
from . import access
from .expressions import lower_op
from .writer import Writer

# For each axis that a vector's lanes run along, this has how many do.
Lanes = Mapping[int, int]


@functools.lru_cache(1024)
def _lane_groups(counts: tuple[int, ...], strides: tuple[int | None, ...]) -> dict[tuple[int, ...], dict[int, int]]:
    """Return each lane's offset, grouped by its steps along the dynamic axes, whose strides are None."""
    groups: dict[tuple[int, ...], dict[int, int]] = {}
    for lane, steps in enumerate(itertools.product(*map(range, counts))):
        dynamic_steps = tuple(n if stride is None else 0 for n, stride in zip(steps, strides, strict=True))
        groups.setdefault(dynamic_steps, {})[lane] = dot(steps, [stride or 0 for stride in strides])
    return groups


class Space(IndexSpace):
    """Its loads and stores move vectors."""

    writer: Writer

    def _groups(self, key: ViewKey, lanes: Lanes) -> list[tuple[Expr, list[int], list[int]]]:
        """Group the lanes that are a fixed distance apart, and return each group's place, lanes and offsets."""
        strides = [self.strides[key][axis] for axis in lanes]
        fixed = tuple(stride if isinstance(stride, int) else None for stride in strides)
        groups = _lane_groups(tuple(lanes.values()), fixed)
        return [(self.writer.dot(steps, strides), list(own), list(own.values())) for steps, own in groups.items()]

    def load(self, key: ViewKey, at: Sequence[Expr], lanes: Lanes, shift: Expr = 0) -> Expr:
        buffer, base, groups = self.buffer(key), self.offset(key, at) + shift, self._groups(key, lanes)
        parts = [access.load(buffer, base + place, offsets) for place, _, offsets in groups]
        loaded = [lane for _, own, _ in groups for lane in own]
        value = tir.shuffle(parts, sorted(range(len(loaded)), key=loaded.__getitem__))
        return as_bool(value) if self.views[key].dtype == "bool" else value

    def store(self, key: ViewKey, at: Sequence[Expr], lanes: Lanes, value: Expr) -> None:
        if self.views[key].dtype == "bool":
            value = from_bool(value, stored_dtype("bool"))
        for place, own, offsets in self._groups(key, lanes):
            access.store(self.writer.b, self.buffer(key), self.offset(key, at) + place, offsets, value, own)

    def evaluate(self, kernel: Kernel, root: Node, at: Sequence[Expr], lanes: Lanes, anchor: Expr = None) -> Expr:
        """Return the elementwise expression of `root`, given the value of the kernel's anchor."""

        def operand(node: Node) -> Expr:
            return anchor if node is kernel.anchor else self.load(node, at, lanes)

        b = self.writer.b
        return evaluate(b, kernel, root, operand, functools.partial(lower_op, b, self.writer.machine.isa, {}))

    def finish(self, kernel: Kernel, at: Sequence[Expr], lanes: Lanes, anchor: Expr = None) -> None:
        """Run the kernel's epilogue, and store its result."""
        self.store(kernel.result, at, lanes, self.evaluate(kernel, kernel.result, at, lanes, anchor))
