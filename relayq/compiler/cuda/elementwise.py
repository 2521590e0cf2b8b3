"""Writes kernels that visit each element once: elementwise expressions, gathers, copies and fills."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...compat import tir
from ...compat.tir import Expr
from ...ir import ops
from ..codegen.expressions import clamp
from ..codegen.loops import ViewKey, epilogue_views, memory_order
from ..codegen.operands import take_views
from ..fusion import Kernel
from ..views import View
from .writer import ANCHORED, Space, Writer, at_most, widest_access


def _space(writer: Writer, target: View, views: Mapping[ViewKey, View]) -> Space:
    return Space(writer, target.shape, views, memory_order(target))


def write_elementwise(writer: Writer, kernel: Kernel) -> None:
    space = _space(writer, writer.views[kernel.result], epilogue_views(writer, kernel))
    with space.runs() as (at, count):
        space.finish(kernel, at, count)


def write_copy(writer: Writer, source: View, target: View) -> None:
    space = _space(writer, target, {"source": source, "target": target})
    with space.runs(widest_access(target.dtype)) as (at, count):
        space.store("target", at, count, space.load("source", at, count))


def write_fill(writer: Writer, value: float, targets: Sequence[View]) -> None:
    filling = tir.constant(value, targets[0].dtype)
    for target in targets:
        space = _space(writer, target, {"target": target})
        with space.runs(widest_access(target.dtype)) as (at, count):
            space.store("target", at, count, lambda lane: filling)


@ANCHORED.writes(ops.Take)
def write_take(writer: Writer, kernel: Kernel, node: ops.Take) -> None:
    data, indices = (writer.views[source] for source in node.inputs)
    axis, views = node.axis, {**epilogue_views(writer, kernel), **take_views(node, data, indices)}
    space, stride = _space(writer, writer.views[kernel.result], views), data.strides[axis]
    with space.runs(1 if space.strides["indices"][-1] else 4) as (at, count):
        index: Expr = clamp(tir.cast(space.load("indices", at, 1)(0), "int64"), 0, 2**31 - 1)
        shift = at_most(tir.cast(index, "int32"), writer.size(data.shape[axis]) - 1) * writer.size(stride)
        space.finish(kernel, at, count, space.load("data", at, count, shift, [stride]))


@ANCHORED.writes(ops.Count)
def write_count(writer: Writer, kernel: Kernel, node: ops.Count) -> None:
    space = Space(writer, node.shape, epilogue_views(writer, kernel))
    with space.runs(1) as (at, count):
        value = tir.constant(0, "int32") + at[0] + writer.size(node.start)
        space.finish(kernel, at, count, lambda lane: tir.cast(value, "int64"))
