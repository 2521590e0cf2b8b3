"""Provides what every kernel is written with: its arguments, and loops that walk several views together."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from ...compat import arith, tir
from ...compat.tir import Buffer, Expr
from ...ir import Array, Dim, Node, Symbol, dims, ops
from ...runtime.program import Packing
from ..fusion import Kernel
from ..views import Storage, View, coalesce

ViewKey: TypeAlias = Node | str  # a tensor of the graph, or the role of another view


def dot(coordinates: Sequence[Expr], strides: Sequence[int]) -> Expr:
    return sum(coordinate * stride for coordinate, stride in zip(coordinates, strides, strict=True) if stride)


def memory_order(view: View) -> list[int]:
    return sorted(range(len(view.shape)), key=lambda axis: -abs(dims.estimate(view.strides[axis])))


def operation(op: str, left: Expr | int, right: Expr | int) -> Expr:
    """Write one operation of a dimension's arithmetic."""
    divides = op in ("//", "%") and not isinstance(right, int)
    operands = tir.as_index(left), tir.as_index(right)
    if divides:
        return arith.node(op, operands[0], tir.tir.Select(tir.tir.EQ(right, tir.index(0)), tir.index(1), right))
    return arith.node(op, *operands)


@dataclass(frozen=True)
class Rows:
    """Limits the kernels that are being written to a range of rows. A row is a tensor's last axis."""

    first: Expr
    count: Expr
    local: Mapping[Storage, Buffer] = field(default_factory=dict)  # These hold just that range of their tensors.


_ROWS = Symbol("rows of a block")


class KernelWriter:
    """Collects a kernel's arguments. A view or a dynamic dimension becomes one where it is first used."""

    def __init__(self, b: tir.Builder, views: Mapping[Node, View]) -> None:
        self.b = b
        self.views = views
        self.arguments: list[View | Dim] = []
        self.rows: Rows | None = None
        self._sizes: dict[Dim, Expr] = {}
        self._buffers: dict[tuple[Storage, Dim, str], Buffer] = {}

    def size(self, dim: Dim) -> Expr | int:
        if isinstance(dim, int):
            return dim
        if self.rows and dim == _ROWS:
            return self.rows.count
        if dim not in self._sizes:
            self.arguments.append(dim)
            self._sizes[dim] = self.b.scalar_argument(f"size{len(self._sizes)}")
        return self._sizes[dim]

    def dot(self, coordinates: Sequence[Expr], strides: Sequence[Dim]) -> Expr:
        pairs = zip(coordinates, strides, strict=True)
        return sum(at * self.size(stride) for at, stride in pairs if stride and not (isinstance(at, int) and not at))

    def divided(self, op: str, position: Expr, extent: Expr | int) -> Expr:
        """Return the "div" or the "mod" of a position."""
        return (tir.tir.truncdiv if op == "div" else tir.tir.truncmod)(position, extent)

    def unravel(self, position: Expr, extents: Sequence[Dim]) -> list[Expr]:
        """Split a flat position into coordinates. None of `extents` may be 0."""
        coordinates = []
        for axis, extent in enumerate(extents):
            inner = 1 if extent == 1 else dims.product(extents[axis + 1 :])
            part = position if inner == 1 else self.divided("div", position, self.size(inner))
            wraps = extent != 1 and any(outer != 1 for outer in extents[:axis])
            coordinates.append(
                0 if extent == 1 else self.b.let(self.divided("mod", part, self.size(extent)) if wraps else part)
            )
        return coordinates

    def buffer(self, view: View, dtype: str = "") -> Buffer:
        """Return the argument that points to the view's first element, and may read it as another `dtype`.

        There is one for each place, since the compiler is told that what one argument writes, no other reads.
        """
        if self.rows and view.storage in self.rows.local:
            return self.rows.local[view.storage]
        if (key := (view.storage, view.offset, dtype or stored_dtype(view.dtype))) not in self._buffers:
            self.arguments.append(view)
            self._buffers[key] = self.b.pointer_argument(key[2])
        return self._buffers[key]

    def constant(self, array: Array, packing: Packing | None = None) -> Buffer:
        return self.buffer(View.of_constant(array, packing))

    def scratch(self, size: Dim, dtype: str) -> Buffer:
        """Reserve part of the arena for this kernel alone."""
        return self.buffer(View.whole(ops.var("", (size,), dtype)))

    @contextlib.contextmanager
    def loops(self, extents: Sequence[Dim], kind: str = "serial") -> Iterator[list[Expr]]:
        with contextlib.ExitStack() as stack:
            sizes = extents if kind == "unrolled" else map(self.size, extents)
            yield [stack.enter_context(self.b.loop(size, kind)) for size in sizes]


def stored_dtype(dtype: str) -> str:
    """A float16 is held as its bits, since few targets convert it without a library."""
    return {"bool": "uint8", "float16": "uint16"}.get(dtype, dtype)


class IndexSpace:
    """Finds the fewest loops that walk several views of one shape together."""

    def __init__(
        self,
        writer: KernelWriter,
        shape: Sequence[Dim],
        views: Mapping[ViewKey, View],
        order: Sequence[int] | None = None,
        separate: int = 0,
    ) -> None:
        """Axes are taken in `order`, and the last `separate` of them stay as they are."""
        self.writer, self._rows = writer, writer.rows
        order, separate = (None, 1) if self._rows else (order, separate)
        self.views = {key: view.broadcast(shape).transposed(order or range(len(shape))) for key, view in views.items()}
        shape = [shape[axis] for axis in order or range(len(shape))]
        cut = len(shape) - separate
        merged, strides = coalesce(shape[:cut], [view.strides[:cut] for view in self.views.values()])
        self.extents = [*([_ROWS] if self._rows else merged or [1]), *shape[cut:]]
        pairs = zip(self.views.items(), strides, strict=True)
        self.strides = {key: [*(outer or [0]), *view.strides[cut:]] for (key, view), outer in pairs}

    def buffer(self, key: ViewKey) -> Buffer:
        return self.writer.buffer(self.views[key])

    def offset(self, key: ViewKey, at: Sequence[Expr]) -> Expr:
        if self._rows and self.views[key].storage not in self._rows.local:
            at = [at[0] + self._rows.first, *at[1:]]
        return self.writer.dot(at, self.strides[key])


def epilogue_views(writer: KernelWriter, kernel: Kernel) -> dict[ViewKey, View]:
    return {node: writer.views[node] for node in (kernel.result, *kernel.operands(kernel.result))}
