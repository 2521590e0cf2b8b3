"""A CPU lowers a few elementwise ops in its own way."""

from __future__ import annotations

import numpy as np

from ...compat import tir
from ...compat.tir import Builder, Expr
from ...ir import Node, ops
from ...ir.intervals import bounds_within, magnitude
from ..codegen.expressions import clamp, rounding_of
from . import vector_math
from .isa import InstructionSet

# An integer that is added to the bits of this float64 is added to its value, if its magnitude is below 2**51.
_CARRIER, _CARRIER_BITS = 1.5 * 2**52, 0x4338 << 48


def _is_clipped_to_bytes(node: Node) -> bool:
    node = node.inputs[0] if isinstance(node, ops.Cast) else node
    return isinstance(node, ops.Clip) and node.a_min >= 0 and node.a_max < 256


def rounded_product(x: Expr, y: Expr) -> Expr:
    """LLVM would fuse a plain product into a following add, which rounds once where the reference rounds twice."""
    return tir.llvm_intrinsic(tir.dtype_of(x), "llvm.arithmetic.fence", x * y)


def _int64_to_float32(x: Expr) -> Expr:
    """Few CPUs convert vectors of int64. A float64 holds `x` exactly, so that it is still rounded only once."""
    wide = tir.reinterpret(x + tir.like(_CARRIER_BITS, x), tir.vector_dtype("float64", tir.lanes_of(x)))
    return tir.cast(wide - tir.like(_CARRIER, wide), "float32")


def _saturated(isa: InstructionSet, earlier: dict[Node, Expr], node: Node) -> Expr | None:
    """Where `node` ends a quantization, clip and offset the narrow integers, of which more fit in a vector."""
    if not (isa.saturate and (rounding := rounding_of(node)) and rounding.clip in earlier):
        return None
    clip, unsigned = rounding.clip, f"u{node.dtype.removeprefix('u')}"
    is_bounded = bounds_within(clip.inputs[0], earlier)[1] < 2**30
    if (saturated := isa.saturate(earlier[clip], unsigned, isa.lanes, is_bounded)) is None:
        return None
    levels = clamp(saturated, clip.a_min, clip.a_max)
    return tir.cast(levels - tir.like(rounding.offset % (np.iinfo(unsigned).max + 1), levels), node.dtype)


def lower_op(b: Builder, isa: InstructionSet, earlier: dict[Node, Expr], node: Node, args: list[Expr]) -> Expr | None:
    """Return None for an op that a CPU lowers as every device does. `earlier` collects each op's first operand."""
    source, x = node.inputs[0], args[0]
    earlier[node] = x
    if isinstance(node, ops.Multiply) and node.is_float:
        return rounded_product(*args)
    if node.op in vector_math.FUNCTIONS and node.dtype == "float32":
        is_narrow = isinstance(node, ops.Exp) and node.in_softmax
        return (vector_math.narrow_exp if is_narrow else vector_math.FUNCTIONS[node.op])(b, x)
    if (saturated := _saturated(isa, earlier, node)) is not None:
        return saturated
    conversion = (source.dtype, node.dtype) if isinstance(node, ops.Cast) else None
    if conversion == ("int32", "uint8") and _is_clipped_to_bytes(source):
        return isa.to_bytes(x, isa.lanes)
    if conversion == ("int64", "float32") and magnitude(source) < 2**51:
        return _int64_to_float32(x)
    return None
