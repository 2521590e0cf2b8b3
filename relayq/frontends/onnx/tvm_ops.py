"""Builds the ops that have no record, and that TVM has kernels for. NumPy computes them on constants."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ...compat import Expr
from ...dialects import dialect
from ...dialects.tensor import Tensor, arange, full, of, where
from ...ir import Array, Dim, Node, TensorType, dims, ops

_NUMPYS_NAMES = {"mod": "fmod", "bitwise_not": "invert", **{f"a{x}": f"arc{x}" for x in ("sin", "cos", "tan")}}
_REDUCERS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def call(
    op: str,
    write: Callable[..., Expr],
    inputs: Sequence[Tensor],
    shape: Sequence[Dim],
    dtype: str,
    reference: Callable[..., Array] | None = None,
) -> Tensor:
    nodes = tuple(x.node for x in inputs)
    result: Node = ops.Opaque(
        nodes, callee=op, write=lambda args: write(*args), declared=TensorType(tuple(shape), dtype)
    )
    if result.is_empty:
        result = ops.const(np.empty(result.dims, dtype))
    elif reference and all(x.is_const or x.is_empty for x in nodes):
        with np.errstate(all="ignore"):
            result = ops.const(reference(*(x.value if x.is_const else np.empty(x.dims, x.dtype) for x in nodes)), dtype)
    return of(result)


def elementwise(op: str, *inputs: Tensor) -> Tensor:
    shape, reference = dims.broadcast(*(x.shape for x in inputs)), getattr(np, _NUMPYS_NAMES.get(op, op))
    return call(op, getattr(dialect.ops, op), inputs, shape, inputs[0].dtype, reference)


def accumulate(op: str, x: Tensor, axis: int) -> Tensor:
    """Compute `op`, which is "cumsum" or "cumprod"."""
    axis, write = x.axis(axis), getattr(dialect.ops, op)
    # TVM's kernel ends the process if the axis is empty, as a dynamic one may be.
    length = x.shape[axis]
    padded = x if isinstance(length, int) else x.pad_axis(axis, 0, 1)
    result = call(op, lambda x: write(x, axis), [padded], padded.shape, x.dtype, lambda x: getattr(np, op)(x, axis))
    return result.slice(axis, 0, length)


def product(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    axes = sorted(set(map(x.axis, axes)))
    shape = x.reduce(ops.Sum, axes, keepdims).shape
    # TVM's kernel writes nothing if an axis is empty, as a dynamic one may be.
    for axis in axes:
        x = x if isinstance(x.shape[axis], int) else x.pad_axis(axis, 0, 1, 1)

    def reference(x: Array) -> Array:
        return np.prod(x, tuple(axes), keepdims=keepdims)

    return call("prod", lambda x: dialect.ops.prod(x, axes, keepdims), [x], shape, x.dtype, reference) if axes else x


def _sortable(x: Tensor) -> Tensor:
    """Map `x` to a dtype that TVM sorts, in the same order."""
    if x.is_float or x.dtype == "int64":
        return x
    return x.astype("int64") + (np.iinfo("int64").min if x.dtype == "uint64" else 0)


def best(x: Tensor, axis: int, count: Dim, largest: bool) -> Tensor:
    """Return the indices of the `count` largest or smallest, best first. Of equal ones, the earlier comes first."""
    axis, x = x.axis(axis), _sortable(x)
    # Relax asks whether to descend, and Relay whether to ascend.
    direction = largest == (dialect.name == "Relax")
    is_partial = isinstance(count, int) and count != x.shape[axis]

    def write(x: Expr) -> Expr:
        if is_partial:
            return dialect.ops.topk(x, count, axis, "indices", direction, "int64")
        return dialect.ops.argsort(x, axis, direction, "int64")

    def reference(x: Array) -> Array:
        order = np.argsort((-x if x.dtype.kind == "f" else ~x) if largest else x, axis, kind="stable")
        return order.take(range(count), axis) if is_partial and isinstance(count, int) else order

    shape = x.with_length(axis, count) if is_partial else x.shape
    return call("topk" if is_partial else "argsort", write, [x], shape, "int64", reference).slice(axis, 0, count)


def argsort(x: Tensor) -> Tensor:
    return best(x, -1, x.shape[-1], largest=False)


def scatter(x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str = "update") -> Tensor:
    """Compute ONNX's ScatterElements. TVM doesn't check indices, so they are clipped first."""
    if x.dtype == "bool":
        return scatter(x.astype("int32"), indices, updates.astype("int32"), axis, reduction).differs(0)
    if indices.node.is_empty:
        return x
    axis = x.axis(axis)

    def write(*args: Expr) -> Expr:
        return dialect.ops.scatter_elements(*args, axis, reduction)

    def reference(x: Array, indices: Array, updates: Array) -> Array:
        result = x.copy()
        places: list[Array] = [*np.indices(indices.shape, sparse=True)]
        places[axis] = indices
        if reduction in _REDUCERS:
            _REDUCERS[reduction].at(result, tuple(places), updates)
        else:
            result[tuple(places)] = updates
        return result

    inputs = [x, indices.astype("int64").clip(0, x.shape[axis] - 1), updates]
    return call("scatter_elements", write, inputs, x.shape, x.dtype, reference)


def compact(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices at which a vector is true, padded to its length, and their number."""
    [length], ones = mask.shape, mask.astype("int64")
    slots = where(mask, accumulate("cumsum", ones, 0) - 1, length)
    packed = scatter(full([length + 1], length, "int64"), slots, arange(length), 0)
    return packed.slice(0, 0, length), ones.reduce(ops.Sum, [0], keepdims=False)


def where_true(mask: Tensor) -> Tensor:
    """Return the indices at which a vector is true. Their number depends on the data."""
    packed, count = compact(mask)
    return packed.slice(0, 0, count.length())
