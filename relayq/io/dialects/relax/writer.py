"""Graph to Relax."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import relax

from ....compat import tensor, tvm
from ....ir import Dim, Graph, Node, Symbol, ops, traits
from ....ir.core import topological, unflatten
from ..writing import has_integer_layers, slice_bounds, window_arguments

BRANCH = "_relayq_branch"
MARK = "relayq"  # the attribute of a function with integer layers


def _constructor(op: str) -> Any:
    return getattr(relax.op.nn, op[3:]) if op.startswith("nn.") else getattr(relax.op, op)


def _pad(node: Node, x: Any) -> Any:
    widths = [width for pair in node.attrs["pad_width"] for width in pair]
    return relax.op.nn.pad(x, widths, pad_value=float(node.attrs["pad_value"]))


def expression(node: Node, args: Sequence[Any]) -> Any:
    op, attrs = node.op, node.attrs
    if op in traits.CONVS:
        return _constructor(op)(*args, groups=attrs["groups"], out_dtype=node.dtype, **window_arguments(node))
    if op in traits.POOLS:
        return _constructor(op)(*args, **window_arguments(node))
    match op:
        case "const":
            return relax.const(tensor(node.value), node.dtype)
        case "opaque":
            return attrs["foreign"].rebuild(args)
        case "tuple_getitem":
            return relax.TupleGetItem(*args, attrs["index"])
        case "nn.dense":
            return relax.op.matmul(args[0], relax.op.permute_dims(args[1]), node.dtype)
        case "nn.batch_matmul":
            return relax.op.matmul(*args, node.dtype)
        case "cast":
            return relax.op.astype(*args, node.dtype)
        case "clip":
            number = float if node.is_float else int
            return relax.op.clip(*args, number(attrs["a_min"]), number(attrs["a_max"]))
        case "nn.leaky_relu":
            return relax.op.nn.leakyrelu(*args, attrs["alpha"])
        case "reshape":
            return relax.op.reshape(*args, attrs["newshape"])
        case "transpose":
            return relax.op.permute_dims(*args, list(attrs["axes"]))
        case "strided_slice":
            return relax.op.strided_slice(*args, *slice_bounds(node))
        case "nn.pad":
            return _pad(node, *args)
        case "concatenate":
            return relax.op.concat(list(args), attrs["axis"])
        case "take":
            return relax.op.take(*args, attrs["axis"], mode="clip")
        case "nn.layer_norm":
            return relax.op.nn.layer_norm(*args, -1, attrs["epsilon"])
    return _constructor(op)(*args, **attrs)


class Writer:
    """Writes one function, giving each branch of an `if` the nodes that only it needs."""

    def __init__(self, graph: Graph, mod: Any = None, name: str = "main") -> None:
        self.graph, self.name = graph, name
        self.branches: dict[Any, Any] = {}  # the private functions that it calls
        self.builder = relax.BlockBuilder(mod)
        self.symbols: dict[str, Any] = {}
        self.pure = not any(node.attrs.get("impure") for node in graph.nodes)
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
        if "declared" in node.attrs:
            return relax.Var(node.name, node.attrs["declared"])
        return relax.Var(node.name, relax.TensorType(list(map(self._dimension, node.shape)), node.dtype))

    def _dimension(self, dim: Dim) -> Any:
        if isinstance(dim, int):
            return dim
        fresh = tvm.ir.Var(dim.name, "int64")
        return fresh if dim == Symbol() else self.symbols.setdefault(dim.name, fresh)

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
            if node in needed and node.op == "if":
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
        if node.op == "if":
            value = relax.If(written[node.inputs[0]], *(self._branch(x, written) for x in node.inputs[1:]))
        elif node.op == "nn.dense" and node.inputs[1].is_const:
            weight = relax.const(tensor(node.inputs[1].value.T), node.inputs[1].dtype)
            value = relax.op.matmul(written[node.inputs[0]], weight, node.dtype)
        else:
            value = expression(node, [written[source] for source in node.inputs])
        if node.is_const:
            return value
        if "match" in node.attrs:
            return self.builder.match_cast(value, node.attrs["match"])
        if not node.name:
            return self.builder.emit(value)
        # The builder would rewrite the name to make it an identifier.
        value = self.builder.normalize(value)
        variable = (relax.DataflowVar if self.dataflow else relax.Var)(node.name, value.ty)
        self.builder.emit_normalized(relax.VarBinding(variable, value))
        return variable
