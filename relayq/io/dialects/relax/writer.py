"""Graph to Relax."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import relax

from ....compat import tensor, tvm
from ....ir import Graph, Node, Symbol, dims, ops
from ....ir.graph import topological, unflatten
from ..writing import constructor, has_integer_layers, in_ops_of, slice_bounds, window_arguments
from .reader import MatchCast

BRANCH = "_relayq_branch"
MARK = "relayq"  # the attribute of a function with integer layers


def expression(node: Node, args: Sequence[Any]) -> Any:
    match node:
        case ops.Window():
            return constructor(relax.op, node.op)(*args, **window_arguments(node))
        case ops.Constant():
            return relax.const(tensor(node.value), node.dtype)
        case ops.Opaque():
            return node.write(args)
        case ops.Tuple():
            return relax.Tuple(list(args))
        case ops.TupleGetItem():
            return relax.TupleGetItem(*args, node.index)
        case ops.Dense():
            return relax.op.matmul(args[0], relax.op.permute_dims(args[1]), node.dtype)
        case ops.BatchMatmul():
            return relax.op.matmul(*args, node.dtype)
        case ops.Cast():
            return relax.op.astype(*args, node.dtype)
        case ops.Clip():
            number = float if node.is_float else int
            return relax.op.clip(*args, number(node.a_min), number(node.a_max))
        case ops.LeakyRelu():
            return relax.op.nn.leakyrelu(*args, node.alpha)
        case ops.Reshape():
            return relax.op.reshape(*args, node.newshape)
        case ops.Transpose():
            return relax.op.permute_dims(*args, list(node.axes))
        case ops.StridedSlice():
            return relax.op.strided_slice(*args, *slice_bounds(node))
        case ops.Pad():
            widths = [width for pair in node.pad_width for width in pair]
            return relax.op.nn.pad(*args, widths, pad_value=float(node.pad_value))
        case ops.Concatenate():
            return relax.op.concat(list(args), node.axis)
        case ops.Take():
            return relax.op.take(*args, node.axis, mode="clip")
        case ops.LayerNorm():
            return relax.op.nn.layer_norm(*args, -1, node.epsilon)
    return constructor(relax.op, node.op)(*args, **node.attrs)


class Writer:
    """Writes one function, giving each branch of an `if` the nodes that only it needs."""

    def __init__(self, graph: Graph, mod: Any = None, name: str = "main") -> None:
        self.graph, self.name = in_ops_of(relax.op, graph), name
        self.branches: dict[Any, Any] = {}  # the private functions that it calls
        self.builder = relax.BlockBuilder(mod)
        self.symbols: dict[Symbol, Any] = {}
        self.pure = not any(isinstance(node, ops.Opaque) and node.is_impure for node in graph.nodes)
        self.dataflow = self.pure and not any(node.op_name in ("if", "call", "function") for node in graph.nodes)

    def function(self, attrs: dict[str, Any]) -> Any:
        params = {node: self._variable(node) for node in self.graph.inputs}
        self.builder.begin_scope(list(params.values()))
        body = self._scope(self.graph.outputs, dict(params), self.graph.structure)
        self.builder.end_scope()
        if has_integer_layers(self.graph):
            attrs = {**attrs, MARK: True}
        return relax.Function(list(params.values()), body, None, self.pure, tvm.ir.make_node("ir.DictAttrs", **attrs))

    def _variable(self, node: Node) -> Any:
        if isinstance(node, ops.Var) and node.dialect_type is not None:
            return relax.Var(node.name, node.dialect_type)
        shape = [dims.to_tvm(dim, self.symbols) for dim in node.shape]
        return relax.Var(node.name, relax.TensorType(shape, node.dtype))

    def _scope(self, outputs: Sequence[Node], written: dict[Node, Any], structure: Any = 0) -> Any:
        builder = self.builder
        (builder._begin_dataflow_block if self.dataflow else builder._begin_binding_block)()
        for node in self._unconditional(outputs, written):
            written[node] = self._emit(node, written)
        result = unflatten(structure, [written[node] for node in outputs], relax.Tuple)
        result = builder.emit_output(result) if self.dataflow else builder.emit(result)
        return builder.normalize(relax.SeqExpr([builder._end_block()], result))

    @staticmethod
    def _unconditional(outputs: Sequence[Node], written: dict[Node, Any]) -> list[Node]:
        """The unwritten nodes that `outputs` need whichever way their `if`s go."""
        nodes = topological(outputs, stop=written.__contains__)
        needed = set(outputs)
        for node in reversed(nodes):
            if node in needed and isinstance(node, ops.If):
                then, otherwise = (set(topological([branch])) for branch in node.inputs[1:])
                needed |= {node.inputs[0], *(then & otherwise)}
            elif node in needed:
                needed.update(node.inputs)
        return [node for node in nodes if node in needed]

    def _branch(self, result: Node, written: dict[Node, Any]) -> Any:
        """As a call, where it can be: TVM's memory planner lets code reuse a branch's storage, and then crashes."""
        own = topological([result], stop=lambda node: node in written and not node.is_const)
        passed = list(dict.fromkeys(x for node in own for x in node.inputs if x in written and not x.is_const))
        if (
            len(own) < 2
            or not all(node.is_static for node in own)
            or not all(x.is_tensor and x.is_static for x in passed)
        ):
            return self._scope([result], dict(written))
        params = {x: ops.var(f"value{number}", x.shape, x.dtype) for number, x in enumerate(passed)}
        body = Graph.of(list(params.values()), [result]).rewrite(ops.rebuild, replacing=params)
        writer = Writer(body, self.builder.get(), f"{self.name}{BRANCH}{len(self.branches)}")
        callee = self.builder.add_func(function := writer.function({}), writer.name)
        self.branches.update({**writer.branches, callee: function})
        self.builder._begin_binding_block()
        value = self.builder.emit(callee(*(written[x] for x in passed)))
        return self.builder.normalize(relax.SeqExpr([self.builder._end_block()], value))

    def _emit(self, node: Node, written: dict[Node, Any]) -> Any:
        if isinstance(node, ops.If):
            value = relax.If(written[node.inputs[0]], *(self._branch(x, written) for x in node.inputs[1:]))
        elif isinstance(node, ops.Dense) and node.inputs[1].is_const:
            weight = relax.const(tensor(node.inputs[1].value.T), node.inputs[1].dtype)
            value = relax.op.matmul(written[node.inputs[0]], weight, node.dtype)
        else:
            value = expression(node, [written[source] for source in node.inputs])
        if node.is_const:
            return value
        if isinstance(node, MatchCast):
            return self.builder.match_cast(value, node.pattern)
        if not node.name:
            return self.builder.emit(value)
        # The builder would rewrite the name to make it an identifier.
        value = self.builder.normalize(value)
        variable = (relax.DataflowVar if self.dataflow else relax.Var)(node.name, value.ty)
        self.builder.emit_normalized(relax.VarBinding(variable, value))
        return variable
