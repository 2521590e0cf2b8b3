"""Reads an opaque op again, once the shapes of its operands are known."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import tvm_ffi
from tvm import relax

from ...compat import Expr, Module, TvmObject, arith, own_pass_context, tvm
from ...ir import Graph, Node, ops
from ..reading import packed
from . import writer
from .reader import KnownShape, MatchCast, Reader, dimensions

NOT_OPS = ("call", "function", "if")


def _sizes(node: Node) -> Sequence[int] | None:
    return node.sizes if isinstance(node, KnownShape) else node.dims if node.is_tensor and node.is_static else None


class Refiner:
    def __init__(self, graph: Graph, shapes: Mapping[str, Sequence[int]], may_run: bool) -> None:
        self.module: Module = graph.origin and graph.origin.module
        self.may_run = may_run
        self.sizes: dict[Expr, Expr] = {}  # of TVM's symbolic dimensions
        for x in graph.inputs:
            if isinstance(x, ops.Var) and x.name in shapes:
                self._match(x.dialect_type, shapes[x.name])

    def _match(self, pattern: TvmObject, sizes: Sequence[int]) -> None:
        for dim, size in zip(dimensions(pattern), sizes, strict=False):
            if isinstance(dim, tvm.ir.Var):
                self.sizes.setdefault(dim, arith.number(size))

    def _with_sizes(self, expr: Expr) -> Expr:
        operators = tuple(getattr(tvm.tirx, operator.node) for operator in arith.OPERATORS.values())
        replacements = [(tvm.ir.Var, lambda x: self.sizes.get(x, x)), (operators, lambda x: arith.simplify(x, {}))]
        return tvm_ffi.structural_map(expr, replacements)

    def __call__(self, node: ops.Opaque, inputs: list[Node]) -> Node:
        are_known = all(_sizes(x) is not None for x in inputs)
        if isinstance(node, MatchCast):
            if not are_known:
                return replace(node, inputs=tuple(inputs), pattern=self._with_sizes(node.pattern))
            self._match(node.pattern, _sizes(inputs[0]) or ())
            return inputs[0]
        if isinstance(node, KnownShape):
            return node
        bound = replace(node, inputs=tuple(inputs), write=lambda args: self._with_sizes(node.write(args)))
        if not are_known or node.is_impure or node.op_name in NOT_OPS:
            return bound
        return self._read_again(bound)

    def _read_again(self, node: ops.Opaque) -> Node:
        literals = {x: writer.expression(x, []) for x in node.inputs if x.is_const or isinstance(x, KnownShape)}
        variables = {x: relax.Var("x", relax.TensorType(x.dims, x.dtype)) for x in node.inputs if x not in literals}
        try:
            call = relax.BlockBuilder().normalize(node.write([(literals | variables)[x] for x in node.inputs]))
        except (RuntimeError, TypeError) as error:
            raise ValueError(str(error).strip().splitlines()[-1].rstrip(".")) from None
        known = {expr: x for x, expr in (variables | literals).items()}
        result = packed(Reader(self.module, dict(known)).read(call, node.name))
        is_folded = result.is_const or isinstance(result, KnownShape)
        if self.may_run and not is_folded and not relax.analysis.free_vars(call):
            return self._computed(call) or result
        return result

    def _computed(self, call: Expr) -> Node | None:
        kernels = {name: f for name, f in self.module.functions.items() if not isinstance(f, relax.Function)}
        with own_pass_context():
            mod = relax.transform.Normalize()(tvm.IRModule({**kernels, "computed": relax.Function([], call)}))
            mod = relax.transform.FoldConstant()(mod)
        result = packed(Reader(mod, {}).read(mod["computed"].body))
        return (
            result if all(x.is_const for x in (result.inputs if isinstance(result, ops.Tuple) else [result])) else None
        )
