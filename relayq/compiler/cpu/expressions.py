"""A CPU lowers a few elementwise ops in its own way."""

from __future__ import annotations

import numpy as np

from ...compat import tir
from ...compat.tir import Builder, Expr
from ...ir import Node, ops
from ...ir.intervals import magnitude
from ..codegen.expressions import clamp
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
    if not (isa.saturate and isinstance(node, ops.Cast) and node.dtype in ("int8", "int16")):
        return None
    match node.inputs[0]:
        case ops.Subtract(inputs=(ops.Cast(dtype="int32", inputs=(ops.Clip(dtype="float32") as clip,)), offset)):
            count = np.iinfo(unsigned := f"u{node.dtype}").max + 1
            if clip in earlier and 0 <= clip.a_min <= clip.a_max < count and offset.is_const and offset.size == 1:
                levels = clamp(isa.saturate(earlier[clip], unsigned), clip.a_min, clip.a_max)
                return tir.cast(levels - tir.like(int(offset.value.item()) % count, levels), node.dtype)
    return None


def lower_op(b: Builder, isa: InstructionSet, earlier: dict[Node, Expr], node: Node, args: list[Expr]) -> Expr | None:
    """Return None for an op that a CPU lowers as every device does. `earlier` collects each op's first operand."""
    source, x = node.inputs[0], args[0]
    earlier[node] = x
    if isinstance(node, ops.Multiply) and node.is_float:
        return rounded_product(*args)
    if node.op in vector_math.FUNCTIONS and node.dtype == "float32":
        is_narrow = isinstance(node, ops.Exp) and node.in_softmax
        return (vector_math.narrow_exp if is_narrow else vector_math.FUNCTIONS[node.op])(b, x)
    conversion = (source.dtype, node.dtype) if isinstance(node, ops.Cast) else None
    if conversion == ("int32", "uint8") and _is_clipped_to_bytes(source):
        return isa.to_bytes(x, isa.lanes)
    if conversion == ("int64", "float32") and magnitude(source) < 2**51:
        return _int64_to_float32(x)
    return _saturated(isa, earlier, node)
