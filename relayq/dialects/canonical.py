"""Converts calls, given with Relay's op names and attributes, to canonical nodes.

A converter returns None for a form that has no canonical equivalent; the call then stays opaque.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ..ir import Node, TensorType, TupleType, composites, ops, traits
from ..ir.types import Type, is_static
from .folding import Attrs, fold
from .interpolation import linear_resize
from .reading import Value


@dataclass(frozen=True)
class DialectCall:
    op: str
    args: Sequence[Node]  # with tuples flattened
    attrs: Attrs
    type: Type
    name: str = ""

    @property
    def data(self) -> Node:
        return self.args[0]

    @property
    def result(self) -> Node:
        """Return a stand-in for the result, to ask about its type."""
        return ops.Var((), declared=self.type)


Converter = Callable[[DialectCall], Value | None]
_CONVERTERS: dict[str, Converter] = {}


def converts(names: Iterable[str], static: bool = False) -> Callable[[Converter], Converter]:
    """`static` marks a converter that needs every shape to be known."""

    def register(convert: Converter) -> Converter:
        def if_static(call: DialectCall) -> Value | None:
            return convert(call) if is_static(call.type) and all(arg.is_static for arg in call.args) else None

        _CONVERTERS.update(dict.fromkeys(names, if_static if static else convert))
        return convert

    return register


def canonicalize(call: DialectCall) -> Value | None:
    if call.result.is_tensor and (constant := fold(call.op, call.args, call.attrs, call.result.dtype)):
        return constant
    convert = _CONVERTERS.get(call.op) or (_by_its_record if call.op in ops.OPS else None)
    if convert is None or call.type is None or not all(arg.is_tensor for arg in call.args):
        return None
    value = convert(call)
    if isinstance(value, Node) and not value.name and not value.is_const and value not in call.args:
        return _with_name(value, call)
    return value


def _with_name(value: Node, call: DialectCall) -> Node:
    """Name the result, or the layer inside it where the call needed changes of layout around one."""
    inner = value
    while (
        isinstance(inner, ops.Transpose | ops.Reshape | ops.StridedSlice | ops.Pad) and inner.inputs[0] not in call.args
    ):
        inner = inner.inputs[0]
    if inner is value or call.op not in traits.LAYERS or not isinstance(inner, ops.Layer):
        return value.named(call.name)
    return ops.rebuild(value, [_with_name(value.inputs[0], call)])


def _by_its_record(call: DialectCall) -> Value | None:
    """Convert a call of an op whose record has the dialect's own attributes as its fields."""
    record = ops.OPS[call.op]
    attrs = {key: call.attrs[key] for key in record.attribute_names()}
    return ops.make(call.op, *call.args, name="", **attrs) if record.accepts(call.args, attrs) else None


@converts(name for name in ops.Elementwise.names() if not ops.OPS[name].attribute_names())
def _elementwise(call: DialectCall) -> Value | None:
    op = ops.OPS[call.op]
    operands = call.args[1:] if op is ops.Where else call.args
    if len({arg.dtype for arg in operands}) > 1:
        return None
    if op is ops.Where:
        return op.of(ops.cast(call.data, "bool"), *operands)
    if issubclass(op, ops.FloatFunction) and not call.data.is_float:
        return None
    return None if issubclass(op, ops.Logical) and call.data.dtype != "bool" else op.of(*call.args)


@converts(["clip"])
def _clip(call: DialectCall) -> Value | None:
    low, high = call.attrs["a_min"], call.attrs["a_max"]
    if not all(isinstance(bound, int | float) for bound in (low, high)):
        return None
    limits = np.finfo(call.data.dtype) if call.data.is_float else np.iinfo(call.data.dtype)
    bounded = {ops.Maximum: low > float(limits.min), ops.Minimum: high < float(limits.max)}
    if all(bounded.values()):
        # Where they cross, ONNX, PyTorch and NumPy give the upper bound, and TVM's kernel the lower.
        return ops.clip(call.data, min(low, high), high)
    if call.data.is_float and (low, high) == (limits.min, limits.max):
        # One such limit is how importers write no bound. Both together are there to remove infinities.
        return ops.binary(ops.Minimum, ops.binary(ops.Maximum, call.data, low), high)
    for (op, applies), bound in zip(bounded.items(), (low, high), strict=True):
        if applies:
            return ops.binary(op, call.data, bound)
    return call.data


def _simple(names: str, convert: Converter, static: bool = False) -> None:
    converts(names.split(), static)(convert)


_simple("copy annotation.stop_fusion", lambda call: call.data)
_simple("cast cast_like", lambda call: ops.cast(call.data, call.result.dtype))
_simple("nn.gelu", lambda call: composites.gelu(call.data))
_simple("nn.gelu_tanh", lambda call: composites.gelu_tanh(call.data))
_simple("nn.silu", lambda call: ops.multiply(call.data, ops.Sigmoid.of(call.data)))
_simple("nn.relu6", lambda call: ops.clip(call.data, 0, 6))
_simple("square", lambda call: ops.multiply(call.data, call.data))
_simple("nn.prelu", lambda call: composites.prelu(call.data, call.args[1], call.attrs["axis"]))
_simple("nn.bias_add", lambda call: ops.add(call.data, ops.along(call.args[1], call.attrs["axis"], call.data.rank)))
_simple("nn.softmax", lambda call: ops.softmax(call.data, call.attrs["axis"]))
_simple("concatenate", lambda call: ops.concatenate(call.args, call.attrs["axis"] or 0))
_simple("transpose", lambda call: ops.transpose(call.data, call.attrs["axes"] or range(call.data.rank)[::-1]))
_simple("shape_of", lambda call: ops.const(call.data.dims, call.result.dtype), static=True)
_simple("zeros zeros_like", lambda call: ops.const(np.zeros(call.result.dims, call.result.dtype)), static=True)
_simple("ones ones_like", lambda call: ops.const(np.ones(call.result.dims, call.result.dtype)), static=True)
_simple("broadcast_to broadcast_to_like", lambda call: ops.broadcast_to(call.data, call.result.dims), static=True)
_simple("tile", lambda call: composites.tile(call.data, call.result.dims), static=True)
_simple("slice_like", lambda call: ops.strided_slice(call.data, [*map(range, call.result.dims)]), static=True)
_simple(
    "full full_like",
    lambda call: ops.broadcast_to(ops.cast(call.args[-1], call.result.dtype), call.result.dims),
    static=True,
)
_simple(
    "reshape reshape_like squeeze expand_dims flatten nn.batch_flatten contrib_reverse_reshape",
    lambda call: ops.reshape(call.data, call.result.dims),
    static=True,
)


@converts(["nn.dropout"])
def _dropout(call: DialectCall) -> Value:
    return call.data, ops.cast(ops.binary(ops.Equal, call.data, call.data), call.data.dtype)


def _affine_pair(call: DialectCall) -> tuple[Node, Node]:
    gamma, beta = call.args[1:3]
    return (
        gamma if call.attrs["scale"] else ops.const(np.ones(gamma.dims), gamma.dtype),
        beta if call.attrs["center"] else ops.const(np.zeros(beta.dims), beta.dtype),
    )


@converts(["nn.batch_norm"])
def _batch_norm(call: DialectCall) -> Value | None:
    if call.attrs.get("training"):
        return None
    mean, variance = call.args[3:]
    result = composites.batch_norm(
        call.data, *_affine_pair(call), mean, variance, call.attrs["axis"], call.attrs["epsilon"]
    )
    return result.named(call.name), mean, variance


@converts(["nn.layer_norm"])
def _layer_norm(call: DialectCall) -> Value | None:
    if [axis % call.data.rank for axis in call.attrs.get("axes") or [call.attrs["axis"]]] != [call.data.rank - 1]:
        return None
    return ops.LayerNorm((call.data, *_affine_pair(call)), epsilon=call.attrs["epsilon"]).folded()


@converts(ops.Reduction.names() | {"variance"})
def _reduction(call: DialectCall) -> Value | None:
    x, given = call.data, call.attrs["axis"]
    if call.op == "min" and x.is_const and x.shape == (2,) and np.array_equal(x.value, ops.RUN_NUMBER_MARK):
        return ops.RunNumber(())
    if given == () or x.rank == 0 or call.attrs.get("unbiased") or (call.op == "mean" and not x.is_float):
        return None
    axes = {axis % x.rank for axis in (range(x.rank) if given is None else given)}
    if given is not None and call.attrs.get("exclude"):
        axes = set(range(x.rank)) - axes
    if call.op != "variance":
        return ops.reduce(ops.REDUCTIONS[call.op], x, sorted(axes), bool(call.attrs["keepdims"]))
    mean = call.args[1] if len(call.args) > 1 else ops.reduce(ops.Mean, x, sorted(axes))
    return ops.variance(x, mean, sorted(axes), bool(call.attrs["keepdims"]))


@converts(["nn.dense", "nn.matmul", "nn.batch_matmul", "matmul"])
def _product(call: DialectCall) -> Value | None:
    a, b = call.args
    dtype = call.result.dtype
    if min(a.rank, b.rank) < 2:
        if not (a.is_static and b.is_static and call.result.is_static):
            return None
        a = ops.reshape(a, (1, -1)) if a.rank == 1 else a
        b = ops.reshape(b, (-1, 1)) if b.rank == 1 else b
    a = ops.swap_last_axes(a) if call.attrs.get("transpose_a") else a
    b = ops.swap_last_axes(b) if call.attrs.get("transpose_b") or call.op == "nn.dense" else b
    product = ops.matmul(a, b, dtype)
    return ops.reshape(product, call.result.dims) if product.is_static and call.result.is_static else product


def _relayout(x: Node, source: str, target: str) -> Node:
    return ops.transpose(x, [source.index(letter) for letter in target])


def channels_first(call: DialectCall, compute: Callable[[Node, str], Node | None]) -> Node | None:
    """Run `compute(data, spatial letters)` in the canonical layout, whichever the call has."""
    layout = call.attrs.get("data_layout") or call.attrs["layout"]
    spatial = "DHW"[5 - len(layout) :]
    if sorted(layout) != sorted("NC" + spatial) or call.attrs.get("out_layout", "") not in ("", layout):
        return None
    result = compute(_relayout(call.data, layout, "NC" + spatial), spatial)
    return result and _relayout(result, "NC" + spatial, layout)


def _output_size(call: DialectCall, spatial: str) -> list[int]:
    return [call.result.dims[call.attrs["layout"].index(letter)] for letter in spatial]


def _has_static_plane(x: Node) -> bool:
    return all(isinstance(dim, int) for dim in x.shape[1:])


@converts(ops.Conv.names() | {f"{conv}_transpose" for conv in ops.Conv.names()})
def _conv(call: DialectCall) -> Value | None:
    attrs, transposed = call.attrs, call.op not in ops.Conv.names()

    def compute(x: Node, spatial: str) -> Node | None:
        order = ("IO" if transposed else "OI") + spatial
        if sorted(attrs["kernel_layout"]) != sorted(order) or not call.args[1].is_static:
            return None
        weight, groups = _relayout(call.args[1], attrs["kernel_layout"], order), attrs["groups"]
        window = ops.window_attrs(len(spatial), attrs["strides"], attrs["padding"], attrs["dilation"])
        if not transposed:
            if groups > 1 and groups == x.shape[1] == weight.shape[0]:
                # Relay lets a depthwise kernel be (channels, multiplier, *taps).
                weight = ops.reshape(weight, (-1, 1, *weight.dims[2:]))
            return ops.conv(x, weight, groups=groups, dtype=call.result.dtype, **window)
        if not _has_static_plane(x) or x.dtype != call.result.dtype:
            return None
        extra = (attrs["output_padding"] * len(spatial))[: len(spatial)]
        return composites.conv_transpose(x, weight, output_padding=extra, groups=groups, **window)

    return channels_first(call, compute)


@converts(ops.Pool.names())
def _pool(call: DialectCall) -> Value | None:
    attrs, kind = call.attrs, "max" if call.op in ops.MaxPool.names() else "avg"
    counts_padding = kind == "max" or bool(attrs["count_include_pad"]) or not any(attrs["padding"])

    def compute(x: Node, spatial: str) -> Node | None:
        plain = counts_padding and not attrs["ceil_mode"]
        if not plain and (not _has_static_plane(x) or (kind == "avg" and not x.is_float)):
            return None
        size = (attrs["pool_size"] * len(spatial))[: len(spatial)]
        output_size = _output_size(call, spatial) if attrs["ceil_mode"] else None
        window = ops.window_attrs(len(spatial), attrs["strides"], attrs["padding"], attrs["dilation"])
        return composites.pool(kind, x, size, output_size=output_size, count_include_pad=counts_padding, **window)

    return channels_first(call, compute)


_ADAPTIVE_POOLS = {
    name: kind
    for kind in ("max", "avg")
    for name in (f"nn.global_{kind}_pool2d", *(f"nn.adaptive_{kind}_pool{rank}d" for rank in (1, 2, 3)))
}


@converts(_ADAPTIVE_POOLS)
def _adaptive_pool(call: DialectCall) -> Value | None:
    kind = _ADAPTIVE_POOLS[call.op]

    def compute(x: Node, spatial: str) -> Node | None:
        counts = _output_size(call, spatial)
        if kind == "avg" and not x.is_float:
            return None
        if all(count == 1 for count in counts):
            return ops.reduce(ops.Max if kind == "max" else ops.Mean, x, range(2, x.rank))
        if not _has_static_plane(x) or any(dim % count for dim, count in zip(x.dims[2:], counts, strict=True)):
            return None
        size = [dim // count for dim, count in zip(x.dims[2:], counts, strict=True)]
        return x if set(size) == {1} else composites.pool(kind, x, size, size)

    return channels_first(call, compute)


def coordinates_of(attrs: Attrs) -> str:
    return attrs.get("coordinate_transformation_mode") or ("align_corners" if attrs["align_corners"] else "asymmetric")


def repeats_its_elements(attrs: Attrs) -> bool:
    """Return whether, with a whole factor, a resize's output i reads its input i // factor."""
    mode = coordinates_of(attrs)
    roundings = {"asymmetric": ("", "floor"), "half_pixel": ("round", "round_prefer_floor", "round_prefer_ceil")}
    return attrs["method"] == "nearest_neighbor" and attrs.get("rounding_method", "") in roundings.get(mode, ())


@converts(["nn.upsampling", "image.resize2d"], static=True)
def _resize(call: DialectCall) -> Value | None:
    if call.attrs["method"] in ("linear", "bilinear") and call.result.dtype == call.data.dtype:
        return linear_resize(call.data, call.result.dims, coordinates_of(call.attrs))
    pairs = list(zip(call.result.dims, call.data.dims, strict=True))
    if (
        not repeats_its_elements(call.attrs)
        or any(new % old for new, old in pairs)
        or call.result.dtype != call.data.dtype
    ):
        return None
    return composites.upsample_nearest(call.data, [new // old for new, old in pairs])


@converts(["repeat"], static=True)
def _repeat(call: DialectCall) -> Value | None:
    if call.attrs["axis"] is None:
        return None
    return composites.upsample_nearest(
        call.data, [n // d for n, d in zip(call.result.dims, call.data.dims, strict=True)]
    )


@converts(["stack"], static=True)
def _stack(call: DialectCall) -> Value:
    axis = (call.attrs["axis"] or 0) % call.result.rank
    shape = (*call.data.dims[:axis], 1, *call.data.dims[axis:])
    return ops.concatenate([ops.reshape(field, shape) for field in call.args], axis)


@converts(["reverse"], static=True)
def _reverse(call: DialectCall) -> Value | None:
    axis = call.attrs["axis"]
    return ops.slice_axis(call.data, axis, range(call.data.dims[axis])[::-1]) if isinstance(axis, int) else None


@converts(["strided_slice"])
def _strided_slice(call: DialectCall) -> Value | None:
    x, attrs = call.data, call.attrs
    if call.result.is_empty:
        return ops.const(np.empty(call.result.dims, x.dtype))
    count = max(len(attrs[key] or ()) for key in ("begin", "end", "strides"))
    ranges: list[range | None] = [None] * x.rank
    for position, axis in enumerate(attrs["axes"] or range(min(count, x.rank))):
        # The result's length says where the slice stops, by the dialect's own rules.
        begin, step = (((attrs[key] or ())[position:] or (None,))[0] for key in ("begin", "strides"))
        dim, length = x.shape[axis], call.result.shape[axis]
        if not all(isinstance(number, int) for number in (dim, length, begin or 0, step or 1)) or not length:
            return None
        step = 1 if attrs.get("slice_mode") == "size" else step or 1
        first = range(x.dims[axis])[begin::step].start
        ranges[axis] = range(first, first + step * call.result.dims[axis], step)
    return ops.strided_slice(x, ranges)


@converts(["split"])
def _split(call: DialectCall) -> Value | None:
    assert isinstance(call.type, TupleType)
    axis = call.attrs["axis"]
    parts = [field.shape[axis] for field in call.type.fields if isinstance(field, TensorType)]
    sizes = [size for size in parts if isinstance(size, int) and size]
    if sizes != parts or sum(sizes) != call.data.shape[axis]:
        return None
    return tuple(ops.slice_axis(call.data, axis, range(*ends)) for ends in pairwise(np.cumsum([0, *sizes]).tolist()))


@converts(["take"])
def _take(call: DialectCall) -> Value | None:
    (x, indices), attrs = call.args, call.attrs
    if attrs.get("batch_dims") or (attrs["axis"] is None and not x.is_static):
        return None
    x, axis = (ops.reshape(x, (-1,)), 0) if attrs["axis"] is None else (x, attrs["axis"])
    if (mode := attrs["mode"]) == "wrap" and indices.is_const and isinstance(x.shape[axis], int):
        return ops.take(x, indices.value % x.dims[axis], axis)
    return ops.take_in_mode(x, indices, axis, mode) if mode in ("clip", "fast") and not indices.is_float else None


_NUMPYS_MODES: Attrs = {"replicate": "edge", "circular": "wrap"}


@converts(["nn.pad", "nn.mirror_pad"])
def _pad(call: DialectCall) -> Value | None:
    x, widths = call.data, call.attrs["pad_width"]
    mode = (call.attrs.get("pad_mode") or call.attrs["mode"]).lower()
    if not all(isinstance(width, int) and width >= 0 for pair in widths for width in pair):
        return None
    if mode == "constant":
        return ops.pad(x, widths, call.args[1].value.item()) if call.args[1].is_const else None
    if any(any(pair) and not isinstance(dim, int) for pair, dim in zip(widths, x.shape, strict=True)):
        return None
    return composites.pad_with_own_values(x, widths, _NUMPYS_MODES.get(mode, mode))


@converts(["layout_transform"])
def _layout_transform(call: DialectCall) -> Value | None:
    source, target = call.attrs.get("src_layout", ""), call.attrs.get("dst_layout", "")
    return _relayout(call.data, source, target) if source.isupper() and sorted(source) == sorted(target) else None
