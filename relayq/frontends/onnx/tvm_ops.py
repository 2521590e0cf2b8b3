"""Builds the ops that have no record, and that TVM has kernels for. NumPy computes them on constants."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ...compat import Expr
from ...dialects import dialect
from ...dialects.tensor import Tensor, of
from ...ir import Array, Dim, Node, TensorType, dims, ops

_NUMPYS_NAMES = {"mod": "fmod", "bitwise_not": "invert", **{f"a{x}": f"arc{x}" for x in ("sin", "cos", "tan")}}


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


def product(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    axes = sorted(set(map(x.axis, axes)))
    shape = x.reduce(ops.Sum, axes, keepdims).shape
    # TVM's kernel writes nothing if an axis is empty, as a dynamic one may be.
    for axis in axes:
        x = x if isinstance(x.shape[axis], int) else x.pad_axis(axis, 0, 1, 1)

    def reference(x: Array) -> Array:
        return np.prod(x, tuple(axes), keepdims=keepdims)

    return call("prod", lambda x: dialect.ops.prod(x, axes, keepdims), [x], shape, x.dtype, reference) if axes else x
