"""Converts MXNet's ops to canonical nodes. MXNet has already inferred the shape of each result."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...aliases import Untyped
from ...dialects import dialect
from ...errors import QuantizationError
from ...ir import Node, composites, ops


@dataclass(frozen=True)
class MXNetCall:
    op: str
    name: str
    args: Sequence[Node]
    attrs: Mapping[str, Untyped]
    shapes: Mapping[int, tuple[int, ...]]

    @property
    def data(self) -> Node:
        return self.args[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[0]

    def get(self, key: str, default: object = None) -> Untyped:
        return default if self.attrs.get(key) is None else self.attrs[key]

    def sizes(self, key: str) -> tuple[Untyped, ...]:
        """MXNet takes a bare number for a tuple of one."""
        value = self.get(key, ())
        return tuple(value) if isinstance(value, tuple | list) else (value,)

    def refusal(self, key: str, advice: str = "") -> QuantizationError:
        return QuantizationError(
            f"from_mxnet can't convert {self.op} with {key}={self.get(key)!r}, at {self.name!r}. {advice}".strip()
        )

    def choice(self, key: str, *supported: object) -> Untyped:
        """Return an attribute that must be one of `supported`, the first of which is its default."""
        if (value := self.get(key, supported[0])) not in supported:
            raise self.refusal(key)
        return value


Converter = Callable[[MXNetCall], Node | list[Node]]
CONVERTERS: dict[str, Converter] = {}


def converts(names: str) -> Callable[[Converter], Converter]:
    def register(convert: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names.split(), convert))
        return convert

    return register


def _in_float(x: Node) -> Node:
    """MXNet computes functions of integers in float32, and truncates the result."""
    return x if x.is_float else ops.cast(x, "float32")


def _binary(op: str, swapped: bool, call: MXNetCall) -> Node:
    a, b = call.data, call.args[1] if len(call.args) > 1 else ops.const(call.get("scalar", 1), call.data.dtype)
    a, b = map(_in_float, (a, b)) if op == "power" else (a, b)
    # MXNet's comparisons give numbers.
    return ops.cast(ops.binary(ops.OPS[op], *((b, a) if swapped else (a, b))), call.data.dtype)


for _op, _aliases in {
    "add": "add plus",
    "subtract": "sub minus",
    "multiply": "mul",
    "divide": "div",
    "less": "lesser",
    "less_equal": "lesser_equal",
    **{op: op for op in ("power", "maximum", "minimum", "equal", "not_equal", "greater", "greater_equal")},
}.items():
    for _word in _aliases.split():
        converts(f"elemwise_{_word} broadcast_{_word} _{_word} _{_word}_scalar")(functools.partial(_binary, _op, False))
        converts(f"_r{_word}_scalar")(functools.partial(_binary, _op, True))

_SIMPLE: dict[str, Converter] = {
    "negative abs": lambda call: ops.make(call.op, call.data),
    "exp log sqrt rsqrt erf tanh sigmoid floor ceil": lambda call: ops.cast(
        ops.make(call.op, _in_float(call.data)), call.data.dtype
    ),
    "relu": lambda call: ops.Relu.of(call.data),
    "square": lambda call: ops.multiply(call.data, call.data),
    "hard_sigmoid": lambda call: ops.clip(
        ops.add(ops.multiply(call.data, call.get("alpha", 0.2)), call.get("beta", 0.5)), 0, 1
    ),
    "add_n ElementWiseSum": lambda call: functools.reduce(ops.add, call.args),
    "BlockGrad stop_gradient identity _copy amp_cast": lambda call: call.data,
    "amp_multicast": lambda call: list(call.args),
    "Cast cast": lambda call: ops.cast(call.data, call.get("dtype")),
    "Reshape reshape reshape_like Flatten flatten expand_dims squeeze": lambda call: ops.reshape(call.data, call.shape),
    "transpose": lambda call: ops.transpose(call.data, call.sizes("axes") or range(call.data.rank)[::-1]),
    "Concat concat": lambda call: ops.concatenate(call.args, call.get("dim", 1)),
    "broadcast_to broadcast_like broadcast_axis broadcast_axes": lambda call: ops.broadcast_to(call.data, call.shape),
    "slice_like": lambda call: ops.strided_slice(call.data, [*map(range, call.shape)]),
    "zeros_like ones_like": lambda call: ops.const(np.full(call.shape, call.op == "ones_like"), call.data.dtype),
    "_zeros _ones _full": lambda call: ops.const(
        np.full(call.shape, call.get("value", call.op == "_ones")), call.get("dtype", "float32")
    ),
}
for _names, _convert in _SIMPLE.items():
    converts(_names)(_convert)


@converts("Dropout")
def _dropout(call: MXNetCall) -> Node:
    if call.get("mode") == "always" and call.get("p", 0.5) > 0:
        raise call.refusal("mode", "It is random at inference too. Use mode='training', which then does nothing.")
    return call.data


@converts("clip")
def _clip(call: MXNetCall) -> Node:
    x, low, high = call.data, call.get("a_min"), call.get("a_max")
    if low <= high:
        return ops.clip(x, low, high)
    return ops.Where.of(ops.binary(ops.Greater, x, high), ops.const(high, x.dtype), ops.const(low, x.dtype))


@converts("_arange")
def _arange(call: MXNetCall) -> Node:
    starts_at_zero, dtype = call.get("stop") is None and not call.get("infer_range"), call.get("dtype", "float32")
    start, step = np.array([0 if starts_at_zero else call.get("start"), call.get("step", 1)]).astype(dtype)
    return ops.const(start + step * (np.arange(call.shape[0]) // call.get("repeat", 1)), dtype)


@converts("Embedding take")
def _lookup(call: MXNetCall) -> Node:
    """Only mode="raise" refuses an index that is out of range."""
    table, indices = call.args[::-1] if call.op == "Embedding" else call.args
    axis, mode = call.get("axis", 0), call.choice("mode", "clip", "wrap", "raise")
    size = table.dims[axis]
    # A narrow type may not hold the size, and a wide one may hold more than int32 does.
    indices = ops.cast(indices, "int32") if np.dtype(indices.dtype).itemsize < 4 else indices
    if mode == "wrap":
        whole = ops.cast(indices, "int64") if indices.is_float else indices
        rest = ops.subtract(whole, ops.multiply(ops.divide(whole, size), size))
        indices = ops.Where.of(ops.binary(ops.Less, rest, 0), ops.add(rest, size), rest)
    indices = ops.cast(indices if mode == "raise" else ops.clip(indices, 0, size - 1), "int32")
    return ops.take(table, ops.wrapped(indices, ops.const(0)) if mode == "raise" else indices, axis)


def _with_bias(layer: Node, call: MXNetCall, axis: int) -> Node:
    return ops.add(layer, ops.along(call.args[2], axis, layer.rank)) if len(call.args) > 2 else layer


@converts("Convolution Deconvolution")
def _conv(call: MXNetCall) -> Node:
    call.choice("layout", "NCHW", "NCW", "NCDHW")
    (x, weight, *_), groups = call.args, call.get("num_group", 1)
    window = ops.window_attrs(x.rank - 2, *map(call.sizes, ("stride", "pad", "dilate")))
    if call.op == "Convolution":
        return _with_bias(ops.conv(x, weight, groups=groups, dtype=None, **window).named(call.name), call, 1)
    if any(call.sizes("target_shape")):
        raise call.refusal("target_shape", "Give `pad` and `adj` instead.")
    extra = call.sizes("adj") or (0,) * (x.rank - 2)
    return _with_bias(composites.conv_transpose(x, weight, output_padding=extra, groups=groups, **window), call, 1)


@converts("FullyConnected")
def _dense(call: MXNetCall) -> Node:
    x = ops.reshape(call.data, (call.data.dims[0], -1)) if call.get("flatten", True) else call.data
    return _with_bias(ops.dense(x, call.args[1]).named(call.name), call, -1)


@converts("dot batch_dot")
def _product(call: MXNetCall) -> Node:
    if call.op == "dot" and any(x.rank != 2 for x in call.args):
        raise QuantizationError(f"from_mxnet converts dot only on matrices, unlike those at {call.name!r}.")
    a, b = (
        ops.swap_last_axes(x) if call.get(f"transpose_{key}") else x for key, x in zip("ab", call.args, strict=True)
    )
    return ops.matmul(a, b)


@converts("BatchNorm _contrib_SyncBatchNorm")
def _batch_norm(call: MXNetCall) -> Node:
    x, gamma, beta, mean, variance = call.args
    gamma = ops.const(np.ones(gamma.dims), gamma.dtype) if call.get("fix_gamma", True) else gamma
    return composites.batch_norm(x, gamma, beta, mean, variance, call.get("axis", 1), call.get("eps", 1e-3))


@converts("LayerNorm InstanceNorm")
def _norm(call: MXNetCall) -> Node:
    (x, gamma, beta), is_instance = call.args, call.op == "InstanceNorm"
    axis = 1 if is_instance else call.get("axis", -1)
    axes = range(2, x.rank) if is_instance else [axis]
    mean = ops.reduce(ops.Mean, x, axes)
    spread = ops.add(ops.variance(x, mean, axes, True), call.get("eps", 1e-3 if is_instance else 1e-5))
    normal = ops.multiply(ops.subtract(x, mean), ops.Rsqrt.of(spread))
    return ops.add(ops.multiply(normal, ops.along(gamma, axis, x.rank)), ops.along(beta, axis, x.rank))


@converts("L2Normalization")
def _l2_normalize(call: MXNetCall) -> Node:
    x, mode = call.data, call.choice("mode", "instance", "channel", "spatial")
    axes = [1] if mode == "channel" else range(1 if mode == "instance" else 2, x.rank)
    return ops.multiply(x, ops.Rsqrt.of(ops.add(ops.reduce(ops.Sum, ops.multiply(x, x), axes), call.get("eps", 1e-10))))


@converts("LRN")
def _local_response_norm(call: MXNetCall) -> Node:
    x, size = call.data, call.get("nsize")
    squares = ops.pad(ops.multiply(x, x), [(size // 2,) * 2 if axis == 1 else (0, 0) for axis in range(x.rank)])
    total = functools.reduce(ops.add, (ops.slice_axis(squares, 1, range(k, k + x.dims[1])) for k in range(size)))
    spread = ops.add(ops.multiply(total, call.get("alpha", 1e-4) / size), call.get("knorm", 2))
    return ops.multiply(x, ops.binary(ops.Power, spread, -call.get("beta", 0.75)))


@converts("Activation LeakyReLU")
def _activation(call: MXNetCall) -> Node:
    x = call.data
    match call.choice("act_type", "leaky", "relu", "sigmoid", "tanh", "softrelu", "softsign", "prelu", "elu", "gelu"):
        case "relu":
            return ops.Relu.of(x)
        case "leaky":
            return ops.LeakyRelu((x,), alpha=float(call.get("slope", 0.25))).folded()
        case "prelu":
            return composites.prelu(x, call.args[1], min(1, x.rank - 1))
        case "gelu":
            return composites.gelu(x)
        case "softsign":
            return ops.divide(x, ops.add(ops.Abs.of(x), 1))
        case "softrelu":
            tail = ops.Exp.of(ops.Negative.of(ops.Abs.of(x)))
            return ops.add(ops.Relu.of(x), ops.Log.of(ops.add(tail, 1)))
        case "elu":
            below = ops.subtract(ops.Exp.of(ops.binary(ops.Minimum, x, 0)), 1)
            return ops.add(ops.Relu.of(x), ops.multiply(below, call.get("slope", 0.25)))
    return ops.make(call.get("act_type"), x)


@converts("softmax")
def _softmax(call: MXNetCall) -> Node:
    call.choice("use_length", False)
    x = ops.multiply(call.data, 1 / call.get("temperature", 1))
    return ops.cast(ops.softmax(x, call.get("axis", -1) % x.rank), call.get("dtype", x.dtype))


@converts("SoftmaxActivation")
def _softmax_activation(call: MXNetCall) -> Node:
    """An "instance" is the last axis alone, whatever MXNet's manual says."""
    return ops.softmax(call.data, 1 if call.get("mode") == "channel" else call.data.rank - 1)


@converts("SoftmaxOutput")
def _softmax_output(call: MXNetCall) -> Node:
    x = call.data
    if call.get("multi_output") or call.get("preserve_shape"):
        return ops.softmax(x, 1 if call.get("multi_output") else x.rank - 1)
    return ops.reshape(ops.softmax(ops.reshape(x, (x.dims[0], -1)), 1), x.dims)


@converts("Pooling")
def _pool(call: MXNetCall) -> Node:
    call.choice("layout", "NCHW", "NCW", "NCDHW")
    x, kind = call.data, call.choice("pool_type", "max", "avg")
    if call.get("global_pool"):
        return ops.reduce(ops.Max if kind == "max" else ops.Mean, x, range(2, x.rank))
    call.choice("pooling_convention", "valid", "full")
    size, strides, padding = map(call.sizes, ("kernel", "stride", "pad"))
    pooled = composites.pool(kind, x, size, strides, padding, None, call.shape[2:], call.get("count_include_pad", True))
    window = ops.window_attrs(x.rank - 2, strides, padding, None)
    last_starts = (np.array(call.shape[2:]) - 1) * window["strides"] - window["padding"][: x.rank - 2]
    if kind == "max" and x.is_float and (last_starts >= x.dims[2:]).any():
        # That window holds only padding, which is finite in MXNet.
        return ops.binary(ops.Maximum, pooled, float(np.finfo(x.dtype).min))
    return pooled


@converts("_contrib_AdaptiveAvgPooling2D")
def _adaptive_pool(call: MXNetCall) -> Node:
    if call.shape[2:] == (1, 1):
        return ops.reduce(ops.Mean, call.data, [2, 3])
    return dialect.call(lambda x: dialect.ops.nn.adaptive_avg_pool2d(x, call.shape[2:]), [call.data])


@converts("_contrib_BilinearResize2D")
def _resize(call: MXNetCall) -> Node:
    """To a size of 1, MXNet takes the first row or column. TVM would take the middle one, or divide by zero."""
    mode = "align_corners" if call.get("align_corners", True) else "half_pixel"
    sides = call.shape[2:]
    x = ops.strided_slice(call.data, [None, None, *(range(1) if side == 1 else None for side in sides)])
    if all(old in (1, new) for old, new in zip(x.dims[2:], sides, strict=True)):
        return ops.broadcast_to(x, call.shape)
    size = tuple(max(side, 2) for side in sides)
    resized = dialect.call(lambda x: dialect.ops.image.resize2d(x, size, coordinate_transformation_mode=mode), [x])
    return ops.strided_slice(resized, [*map(range, call.shape)])


@converts("sum mean max min")
def _reduction(call: MXNetCall) -> Node:
    x, given = call.data, np.ravel(call.get("axis", ())).astype(int) % call.data.rank
    axes = [axis for axis in range(x.rank) if not len(given) or (axis in given) != bool(call.get("exclude"))]
    return ops.reshape(ops.reduce(ops.REDUCTIONS[call.op], x, axes), call.shape)


@converts("where")
def _where(call: MXNetCall) -> Node:
    condition, then, otherwise = call.args
    condition = condition if condition.rank == then.rank else ops.along(condition, 0, then.rank)
    return ops.Where.of(ops.cast(condition, "bool"), then, otherwise)


@converts("SwapAxis swapaxes")
def _swap_axes(call: MXNetCall) -> Node:
    axes, first, second = list(range(call.data.rank)), call.get("dim1", 0), call.get("dim2", 0)
    axes[first], axes[second] = axes[second], axes[first]
    return ops.transpose(call.data, axes)


@converts("slice crop")
def _slice(call: MXNetCall) -> Node:
    if 0 in call.shape:
        # As from an end of -1 with a step of -1. No canonical slice is empty.
        rank = call.data.rank
        empty = {"axes": [*range(rank)], "begin": [0] * rank, "end": list(call.shape), "strides": [1] * rank}
        return dialect.call(lambda x: dialect.ops.strided_slice(x, **empty), [call.data])
    bounds = [(*call.sizes(key), *[None] * call.data.rank) for key in ("begin", "end", "step")]
    return ops.strided_slice(
        call.data, [range(dim)[slice(*part)] for dim, *part in zip(call.data.dims, *bounds, strict=False)]
    )


@converts("slice_axis")
def _slice_axis(call: MXNetCall) -> Node:
    axis = call.get("axis")
    return ops.slice_axis(call.data, axis, range(call.data.dims[axis])[call.get("begin") : call.get("end")])


@converts("SliceChannel split")
def _split(call: MXNetCall) -> list[Node]:
    axis = call.get("axis", 1)
    size = call.data.dims[axis] // len(call.shapes)
    parts = (ops.slice_axis(call.data, axis, range(k * size, (k + 1) * size)) for k in range(len(call.shapes)))
    return [ops.reshape(part, call.shape) for part in parts]


@converts("repeat UpSampling")
def _repeat(call: MXNetCall) -> Node:
    call.choice("sample_type", "nearest")
    call.choice("num_args", 1)
    x = ops.reshape(call.data, (-1,)) if len(call.shape) == 1 else call.data
    return composites.upsample_nearest(x, [new // old for new, old in zip(call.shape, x.dims, strict=True)])


@converts("tile")
def _tile(call: MXNetCall) -> Node:
    return composites.tile(call.data, call.shape)


@converts("Pad pad")
def _pad(call: MXNetCall) -> Node:
    widths, mode = (
        np.reshape(call.get("pad_width"), (-1, 2)).tolist(),
        call.choice("mode", "constant", "edge", "reflect"),
    )
    if mode == "constant":
        return ops.pad(call.data, widths, call.get("constant_value", 0))
    return composites.pad_with_own_values(call.data, widths, mode)
