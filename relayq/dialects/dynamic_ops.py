"""Converts the shape ops that dynamic dimensions left opaque to ops that take their shape as an operand.

The result means the same on both TVMs, whose own accounts of dynamic dimensions differ, and can be stored.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from ..compat import TvmObject
from ..ir import Dim, Graph, Mismatch, Node, Shape, Symbol, dims, ops
from ..ir.shapes import sizes
from . import dialect, image_ops, resizing  # noqa: F401  `image_ops` registers its converters.
from .host_ops import reading, reading_boxes  # noqa: F401  They register their converters.
from .opaque_calls import CONVERTERS, OpaqueCall, converts
from .resizing import ENDLESS
from .tensor import Tensor, arange, full, of, place_of, stack, tensor, where


def _dtype(call: OpaqueCall) -> str:
    """A shape that Relax holds as a value becomes a vector."""
    return call.node.dtype if call.node.is_tensor else "int64"


def _filled(call: OpaqueCall, value: Tensor | int, shape: Shape) -> Tensor:
    return full(shape, tensor(value).reshape().astype(_dtype(call)), _dtype(call))


converts("shape_of")(lambda call: of(sizes.vector(call.args[0].shape)).astype(_dtype(call)))
converts("ndarray_size size")(lambda call: tensor(call.args[0].size).astype(_dtype(call)))
converts("match_cast tensor_to_shape")(lambda call: call.args[0])
converts("shape shape_to_tensor")(lambda call: call.args[0] if call.args else of(sizes.vector(call.attrs["shape"])))
converts("broadcast_to dyn.broadcast_to")(lambda call: call.args[0].broadcast_to(call.shape))
converts("broadcast_to_like")(lambda call: call.args[0].broadcast_to(call.args[1].shape))
converts("zeros dyn.zeros")(lambda call: _filled(call, 0, call.shape))
converts("ones dyn.ones")(lambda call: _filled(call, 1, call.shape))
converts("zeros_like")(lambda call: _filled(call, 0, call.args[0].shape))
converts("ones_like")(lambda call: _filled(call, 1, call.args[0].shape))
converts("full_like")(lambda call: _filled(call, call.args[1], call.args[0].shape))
converts("dyn.full")(lambda call: _filled(call, call.args[0], call.shape))
converts("full")(lambda call: _filled(call, call.args[0], call.shape) if len(call.args) == 1 else None)
converts("flatten")(lambda call: call.args[0].reshape(call.args[0].size))
converts("stack")(lambda call: stack(call.args, call.attrs["axis"] or 0))


@converts("nn.batch_flatten")
def _batch_flatten(call: OpaqueCall) -> Tensor:
    [x] = call.args
    return x.reshape(x.shape[0], dims.product(x.shape[1:]))


@converts("reshape dyn.reshape")
def _reshape(call: OpaqueCall) -> Tensor | None:
    x, codes = call.args[0], call.attrs.get("newshape")
    if dialect.has_symbolic_shapes:
        return x.reshape(*call.shape)
    if min(codes or [0]) < -1:
        return None
    wanted = call.args[1].astype("int64").items() if len(call.args) > 1 else list(map(tensor, codes or ()))
    return resizing.reshape_by_codes(x, wanted, bool(call.attrs["allowzero"]))


@converts("reshape_like")
def _reshape_like(call: OpaqueCall) -> Tensor:
    (x, model), attrs = call.args, call.attrs
    after = () if attrs["lhs_end"] is None else x.shape[attrs["lhs_end"] :]
    return x.reshape(*x.shape[: attrs["lhs_begin"]], *model.shape[attrs["rhs_begin"] : attrs["rhs_end"]], *after)


@converts("squeeze")
def _squeeze(call: OpaqueCall) -> Tensor | None:
    [x], axes = call.args, call.attrs["axis"]
    if axes is None:
        return None
    squeezed = x.reshape(*(dim for axis, dim in enumerate(x.shape) if axis not in map(x.axis, axes)))
    return squeezed if squeezed.rank == call.node.rank else None


@converts("expand_dims")
def _expand_dims(call: OpaqueCall) -> Tensor:
    [x], axis = call.args, call.attrs["axis"]
    if isinstance(axis, tuple):
        return x.unsqueeze(*axis)
    return x.unsqueeze(*range(first := axis % (x.rank + 1), first + call.attrs["num_newaxis"]))


@converts("arange")
def _arange(call: OpaqueCall) -> Tensor | None:
    bounds = [call.attrs[key] for key in ("start", "stop", "step")]
    if not call.args and not all(isinstance(bound, Dim) for bound in bounds):
        return None
    return resizing.count_from(*call.args or map(tensor, bounds)).astype(_dtype(call))


@converts("strided_slice")
def _strided_slice(call: OpaqueCall) -> Tensor | None:
    [x], attrs = call.args, call.attrs
    columns = attrs["begin"], attrs["end"], attrs["strides"] or ()
    axes = attrs["axes"] or range(min(x.rank, max(map(len, columns))))
    for axis, (begin, end, step) in zip(axes, itertools.zip_longest(*columns), strict=False):
        if attrs.get("slice_mode") == "size" or not isinstance(step := step or 1, int):
            return None
        far = ENDLESS + 1 if step > 0 else -ENDLESS - 1
        first, last = tensor(-far if begin is None else begin), tensor(far if end is None else end)
        x = resizing.slice_between(x, axis, first, last, step)
    return x


@converts("dyn.strided_slice dynamic_strided_slice")
def _slice_by_values(call: OpaqueCall) -> Tensor | None:
    x, begin, end, strides = call.args
    if call.attrs.get("axes") or not strides.is_const:
        return None
    if call.attrs.get("slice_mode") == "size":
        end, strides = where(end < 0, ENDLESS + 1, begin.astype(end.dtype) + end), full(strides.shape, 1, "int64")
    bounds = (y.astype("int64").items() for y in (begin, end))
    for axis, (first, last, step) in enumerate(zip(*bounds, strides.value.tolist(), strict=False)):
        x = resizing.slice_between(x, axis, first, last, step)
    return x


@converts("slice_like")
def _slice_like(call: OpaqueCall) -> Tensor:
    x, model = call.args
    for axis in map(x.axis, call.attrs["axes"] or range(min(x.rank, model.rank))):
        x = x.slice(axis, 0, model.shape[axis])
    return x


@converts("split")
def _split(call: OpaqueCall) -> list[Tensor] | None:
    [x], axis, cuts = call.args, call.attrs["axis"], call.attrs["indices_or_sections"]
    if isinstance(cuts, int):
        # The dialects differ on sections that don't come out even.
        return x.split(axis, cuts) if dims.known_factor(x.shape[axis]) % cuts == 0 else None
    ends = itertools.pairwise(map(tensor, (0, *cuts, ENDLESS + 1)))
    return [resizing.slice_between(x, axis, start, end, 1) for start, end in ends]


@converts("reverse")
def _reverse(call: OpaqueCall) -> Tensor | None:
    return call.args[0].flip(axis) if isinstance(axis := call.attrs["axis"], int) else None


@converts("tile")
def _tile(call: OpaqueCall) -> Tensor:
    [x], counts, rank = call.args, call.attrs.get("reps") or call.attrs["repeats"], call.node.rank
    return resizing.tile(x.unsqueeze(*range(rank - x.rank)), (*[1] * (rank - len(counts)), *counts))


@converts("repeat")
def _repeat(call: OpaqueCall) -> Tensor | None:
    axis = call.attrs["axis"]
    return None if axis is None else resizing.repeat(call.args[0], axis, call.attrs["repeats"])


@converts("dyn.tile")
def _tile_by_values(call: OpaqueCall) -> Tensor:
    x, counts, rank = call.args[0], resizing.lengths(call.args[1].astype("int64")), call.node.rank
    return resizing.tile(x.unsqueeze(*range(rank - x.rank)), (*[1] * (rank - len(counts)), *counts))


@converts("dyn.nn.pad")
def _pad_by_values(call: OpaqueCall) -> Tensor | None:
    if call.attrs["pad_mode"] != "constant":
        return None
    x, widths = call.args[0], resizing.lengths(call.args[1].astype("int64"))
    return x.pad(list(zip(widths[::2], widths[1::2], strict=True)), call.args[2].astype(x.dtype))


@converts("take")
def _take(call: OpaqueCall) -> Tensor | None:
    (x, indices), attrs = call.args, call.attrs
    if attrs.get("batch_dims") or attrs["mode"] not in ("clip", "fast") or indices.is_float:
        return None
    x, axis = (x.reshape(x.size), 0) if attrs["axis"] is None else (x, attrs["axis"])
    return of(ops.take_in_mode(x.node, indices.node, axis, attrs["mode"]))


@converts("argmax argmin")
def _arg_extreme(call: OpaqueCall) -> Tensor | None:
    [x], attrs = call.args, call.attrs
    axes = attrs["axis"] if isinstance(attrs["axis"], tuple) else (attrs["axis"],)
    if len(axes) != 1 or axes[0] is None or attrs.get("exclude") or x.node.is_static:
        return None
    extreme, is_last = ops.Max if call.node.op_name == "argmax" else ops.Min, bool(attrs.get("select_last_index"))
    places = place_of(extreme, x, axes[0], bool(attrs["keepdims"]), is_last)
    # An empty axis has no extreme.
    return arange(x.shape[axes[0]]).look_up(places, 0, call.node.name, False).astype(call.node.dtype)


@converts("nn.pad")
def _pad(call: OpaqueCall) -> Tensor | None:
    x, widths = call.args[0], call.attrs["pad_width"]
    is_plain = call.attrs["pad_mode"] == "constant" and min(map(min, widths)) >= 0 and len(call.args) > 1
    return x.pad(widths, call.args[1].astype(x.dtype)) if is_plain else None


@converts("nn.conv1d_transpose nn.conv2d_transpose nn.conv3d_transpose")
def _conv_transpose(call: OpaqueCall) -> Tensor | None:
    (x, weight), attrs, rank = call.args, call.attrs, call.node.rank - 2
    layout, plane = attrs["data_layout"], "DHW"[3 - rank :]
    is_plain = sorted(layout) == sorted(f"NC{plane}") and attrs["out_layout"] in ("", layout)
    if not (is_plain and weight.node.is_static and x.dtype == call.node.dtype):
        return None
    x = x.transpose(*map(layout.index, f"NC{plane}"))
    weight = weight.transpose(*map(attrs["kernel_layout"].index, f"IO{plane}"))
    window = ops.window_attrs(rank, attrs["strides"], attrs["padding"], attrs["dilation"])
    x = resizing.conv_transpose(x, weight, window["strides"], window["dilation"], attrs["groups"], call.node.name)
    for axis, extra in enumerate((attrs["output_padding"] * rank)[:rank]):
        before, after = window["padding"][axis::rank]
        x = x.pad_axis(2 + axis, 0, max(extra - after, 0)).slice(
            2 + axis, before, x.shape[2 + axis] + extra - before - after
        )
    return x.transpose(*map(f"NC{plane}".index, layout))


class _Reader:
    def __init__(self, graph: Graph) -> None:
        self.refine = dialect.refiner(graph, {}, may_run=False)
        # What each symbol of the old graph is in the new one.
        self.values: dict[Symbol, Dim] = {}
        self.converted: dict[Node, Node] = {}
        for x in graph.inputs:
            self._match(x.shape, of(x).shape)

    def _match(self, old: Shape, new: Shape) -> None:
        for before, after in zip(old, new, strict=False):
            if isinstance(before, Symbol):
                self.values.setdefault(before, after)

    def _renamed(self, value: TvmObject) -> TvmObject:
        if isinstance(value, tuple):
            return tuple(map(self._renamed, value))
        return dims.substitute(value, self.values) if isinstance(value, dims.Expression) else value

    def _opaque(self, node: ops.Opaque, inputs: list[Node]) -> Node | Mismatch:
        if node.is_impure or not all(x.is_tensor for x in inputs):
            return Mismatch(f"{node.op_name}, which is no plain op on tensors")
        args = list(map(Tensor, inputs))
        if node.op_name == "match_cast":
            is_shape = not node.is_tensor
            self._match(node.arguments["shape"], resizing.lengths(args[0]) if is_shape else args[0].shape)
        if not self.values.keys() >= (symbols := _symbols_in(tuple(node.arguments.values()))):
            return Mismatch("a dimension that no tensor defines")
        arguments = {key: self._renamed(value) for key, value in node.arguments.items()}
        if (convert := CONVERTERS.get(node.op_name)) and (
            result := convert(OpaqueCall(node, args, arguments, self.converted))
        ) is not None:
            return ops.Tuple(tuple(x.node for x in result)) if isinstance(result, list) else result.node
        if symbols:
            return Mismatch(f"{node.op_name} to a size that is dynamic")
        new = replace(node, inputs=tuple(inputs), waits=0)
        return self.refine(new, inputs) if not new.is_static and all(x.is_static for x in inputs) else new

    def __call__(self, node: Node, inputs: list[Node]) -> Node | Mismatch:
        if isinstance(node, ops.Opaque):
            new = self._opaque(node, inputs[: len(inputs) - node.waits])
        else:
            new = node.with_inputs(inputs)
        if isinstance(new, Mismatch):
            return new
        if node.is_tensor and new.is_tensor:
            self._match(node.shape, new.shape)
        return self.converted.setdefault(node, sizes.tracked(new))


def _symbols_in(value: TvmObject) -> set[Symbol]:
    if isinstance(value, tuple):
        return set().union(*map(_symbols_in, value))
    return set(dims.symbols(value)) if isinstance(value, dims.Expression) else set()


def with_shape_ops(graph: Graph) -> Graph | Mismatch:
    """Replace opaque shape ops by the graph's own. Other opaque ops stay, unless their attributes are dynamic."""
    if not all(x.is_tensor for x in graph.inputs):
        return Mismatch("an input that is a tuple")
    if not any(isinstance(x, ops.Opaque) for x in graph.nodes):
        return graph
    with sizes.tracking():
        return dialect.with_whole_loops(graph).try_rewrite(_Reader(graph))
