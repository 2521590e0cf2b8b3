"""The elementwise ops that a CPU spells in its own way."""

from __future__ import annotations

from ...compat import tir
from ...compat.tir import Builder, Expr
from ...ir import Node
from . import vector_math
from .isa import MicroKernel


def _is_clipped_to_bytes(node: Node) -> bool:
    node = node.inputs[0] if node.op == "cast" else node
    return node.op == "clip" and node.attrs["a_min"] >= 0 and node.attrs["a_max"] < 256


def spell(b: Builder, micro: MicroKernel, node: Node, args: list[Expr]) -> Expr | None:
    source, x = node.inputs[0], args[0]
    if node.op == "multiply" and node.is_float:
        # LLVM would fuse this into a following add, which rounds once where the reference rounds twice.
        return tir.llvm_intrinsic(tir.dtype_of(x), "llvm.arithmetic.fence", x * args[1])
    if node.op in vector_math.FUNCTIONS and node.dtype == "float32":
        return (vector_math.narrow_exp if node.attrs.get("in_softmax") else vector_math.FUNCTIONS[node.op])(b, x)
    if (node.op, source.dtype, node.dtype) == ("cast", "int32", "uint8") and _is_clipped_to_bytes(source):
        return micro.narrow(x)
    return None
