"""What every kernel is written with: its arguments, and loops that walk several views together."""

from __future__ import annotations

import contextlib
import hashlib
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from ..compat import tir
from ..compat.tir import Buffer, Expr
from ..ir import Array, Node, ops
from .fusion import Kernel
from .views import Storage, View, coalesce

ViewKey: TypeAlias = Node | str  # a tensor of the graph, or the role of another view
_constants: weakref.WeakValueDictionary[tuple[str, bytes], Storage] = weakref.WeakValueDictionary()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def unravel(b: tir.Builder, position: Expr, extents: Sequence[int]) -> list[Expr]:
    coordinates = []
    for axis, extent in enumerate(extents):
        inner = math.prod(extents[axis + 1 :])
        part = position if inner == 1 or extent == 1 else tir.tir.truncdiv(position, inner)
        wraps = extent > 1 and math.prod(extents[:axis]) > 1
        coordinates.append(0 if extent == 1 else b.let(tir.tir.truncmod(part, extent) if wraps else part))
    return coordinates


def dot(coordinates: Sequence[Expr], strides: Sequence[int]) -> Expr:
    return sum(coordinate * stride for coordinate, stride in zip(coordinates, strides, strict=True) if stride)


def memory_order(view: View) -> list[int]:
    return sorted(range(len(view.shape)), key=lambda axis: -abs(view.strides[axis]))


class KernelWriter:
    def __init__(self, b: tir.Builder, views: Mapping[Node, View]) -> None:
        self.b = b
        self.views = views
        self.arguments: list[View] = []

    def buffer(self, view: View, dtype: str = "") -> Buffer:
        """A new argument, which points to the view's first element, and may read it as another `dtype`."""
        self.arguments.append(view)
        return self.b.pointer_argument(dtype or stored_dtype(view.dtype))

    def constant(self, array: Array) -> Buffer:
        """Layers with the same weights, such as the steps of a recurrent one, share them."""
        view = View.whole(ops.const(array))
        key = view.dtype, hashlib.sha256(np.ascontiguousarray(array).data).digest()
        return self.buffer(replace(view, storage=_constants.setdefault(key, view.storage)))

    def scratch(self, size: int, dtype: str) -> Buffer:
        """Part of the arena, for this kernel alone."""
        return self.buffer(View.whole(ops.var("", (size,), dtype)))

    @contextlib.contextmanager
    def loops(self, extents: Sequence[int], kind: str = "serial") -> Iterator[list[Expr]]:
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(self.b.loop(extent, kind)) for extent in extents]


def stored_dtype(dtype: str) -> str:
    """A float16 is held as its bits, since few targets convert it without a library."""
    return {"bool": "uint8", "float16": "uint16"}.get(dtype, dtype)


class IndexSpace:
    """The fewest loops that walk several views of one shape together."""

    def __init__(
        self,
        writer: KernelWriter,
        shape: Sequence[int],
        views: Mapping[ViewKey, View],
        order: Sequence[int] | None = None,
        separate: int = 0,
    ) -> None:
        """Axes are taken in `order`, and the last `separate` of them stay as they are."""
        self.writer = writer
        self.views = {key: view.broadcast(shape).transposed(order or range(len(shape))) for key, view in views.items()}
        shape = [shape[axis] for axis in order or range(len(shape))]
        cut = len(shape) - separate
        merged, strides = coalesce(shape[:cut], [view.strides[:cut] for view in self.views.values()])
        self.extents = [*(merged or [1]), *shape[cut:]]
        pairs = zip(self.views.items(), strides, strict=True)
        self.strides = {key: [*(outer or [0]), *view.strides[cut:]] for (key, view), outer in pairs}
        self._buffers: dict[ViewKey, Buffer] = {}

    def buffer(self, key: ViewKey) -> Buffer:
        if key not in self._buffers:
            self._buffers[key] = self.writer.buffer(self.views[key])
        return self._buffers[key]

    def offset(self, key: ViewKey, at: Sequence[Expr]) -> Expr:
        return dot(at, self.strides[key])


def epilogue_views(writer: KernelWriter, kernel: Kernel) -> dict[ViewKey, View]:
    return {node: writer.views[node] for node in (kernel.result, *kernel.operands(kernel.result))}
