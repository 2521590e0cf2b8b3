"""What each canonical op computes, in NumPy. Integer kernels match this bit for bit.

Each float op rounds to its own dtype, so nothing is fused into a multiply-add; a cast to an integer truncates.
NaN passes through maxima, minima and clips, but never wins a max pool. An integer divided by zero is zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from . import traits
from .core import Array, Graph, Node


def _divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "divide": _divide,
    # NumPy 2's `power` takes a square root for 0.5, which differs at minus infinity.
    "power": np.float_power,
    "exp": lambda x, in_softmax=False: np.exp(x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf, otypes=[float]),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "nn.relu": lambda x: np.maximum(x, 0),
    "nn.leaky_relu": lambda x, alpha: np.where(x > 0, x, x * x.dtype.type(alpha)),
    "clip": lambda x, a_min, a_max: np.clip(x, x.dtype.type(a_min), x.dtype.type(a_max)),
    "cast": lambda x, dtype: x.astype(dtype),
}


def lowest(dtype: str) -> float:
    """The value that never wins a maximum."""
    return -math.inf if "float" in dtype else np.iinfo(dtype).min


def windows(data: Array, window: Sequence[int], attrs: Mapping[str, Any], fill: float = 0) -> Array:
    """A view of channels-first `data` with axes (batch, channel, *positions, *taps)."""
    rank = len(window)
    if any(attrs["padding"]):
        widths = [(0, 0), (0, 0), *zip(attrs["padding"][:rank], attrs["padding"][rank:], strict=True)]
        data = np.pad(data, widths, constant_values=fill)
    spans = [(size - 1) * step + 1 for size, step in zip(window, attrs["dilation"], strict=True)]
    view: Any = sliding_window_view(data, spans, axis=tuple(range(2, 2 + rank)))
    return view[(..., *(slice(None, None, step) for step in (*attrs["strides"], *attrs["dilation"])))]


def _conv(data: Array, weight: Array, attrs: Mapping[str, Any]) -> Array:
    rank, groups = data.ndim - 2, attrs["groups"]
    # float64 holds every sum of 8-bit products exactly, and has a fast matmul.
    patches = np.moveaxis(windows(data.astype("float64"), weight.shape[2:], attrs), 1, 1 + rank)
    positions = patches.shape[: 1 + rank]
    rows = patches.reshape(math.prod(positions), groups, -1).transpose(1, 0, 2)
    product = rows @ weight.astype("float64").reshape(groups, len(weight) // groups, -1).transpose(0, 2, 1)
    return np.moveaxis(product.transpose(1, 0, 2).reshape(*positions, -1), -1, 1)


def _pool(op: str, data: Array, attrs: Mapping[str, Any]) -> Array:
    size = attrs["pool_size"]
    taps = tuple(range(-len(size), 0))
    if op in traits.MAX_POOLS:
        least = lowest(str(data.dtype))
        return np.fmax.reduce(windows(data, size, attrs, least), taps, initial=least)
    total = windows(data, size, attrs).sum(taps, dtype=data.dtype)
    return _divide(total, np.array(math.prod(size), data.dtype))


def _compute(op: str, args: Sequence[Array], attrs: Mapping[str, Any]) -> Array:
    x = args[0]
    if op in traits.ELEMENTWISE:
        return (_ELEMENTWISE.get(op) or getattr(np, op))(*args, **attrs)
    if op in traits.CONVS:
        return _conv(x, args[1], attrs)
    if op in traits.POOLS:
        return _pool(op, x, attrs)
    if op in traits.REDUCTIONS:
        return getattr(np, op)(x, axis=attrs["axis"], keepdims=attrs["keepdims"])
    match op:
        case "nn.dense":
            return x.astype("float64") @ args[1].astype("float64").T
        case "nn.batch_matmul":
            return x.astype("float64") @ args[1].astype("float64")
        case "reshape":
            return x.reshape(attrs["newshape"])
        case "transpose":
            return x.transpose(attrs["axes"])
        case "broadcast_to":
            return np.broadcast_to(x, attrs["shape"])
        case "strided_slice":
            for axis, part in enumerate(attrs["ranges"]):
                x = x if part is None else x.take(part, axis)
            return x
        case "nn.pad":
            return np.pad(x, attrs["pad_width"], constant_values=attrs["pad_value"])
        case "concatenate":
            return np.concatenate(args, attrs["axis"])
        case "take":
            return x.take(args[1], attrs["axis"], mode="clip")
        case "nn.softmax":
            weights = np.exp(x - x.max(attrs["axis"], keepdims=True))
            return weights / weights.sum(attrs["axis"], keepdims=True)
        case "nn.layer_norm":
            centered = x - x.mean(-1, keepdims=True)
            return centered / np.sqrt(x.var(-1, keepdims=True) + attrs["epsilon"]) * args[1] + args[2]
        case "if":
            return args[1] if x.item() else args[2]
    raise NotImplementedError(f"{op} has no NumPy reference")


def evaluate_node(node: Node, args: Sequence[Array]) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(_compute(node.op, args, node.attrs)).astype(node.dtype, copy=False)


def evaluate(graph: Graph, feed: Mapping[str, Array]) -> list[Array]:
    """Run a graph that has no opaque node."""
    values = {node: np.asarray(feed[node.name], node.dtype) for node in graph.inputs}
    for node in graph.nodes:
        if node not in values:
            values[node] = node.value if node.is_const else evaluate_node(node, [values[x] for x in node.inputs])
    return [values[node] for node in graph.outputs]
