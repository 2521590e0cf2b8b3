"""Graph to Relax."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from tvm import relax

from ...compat import tensor, tvm
from ...ir import Graph, Node, Symbol, dims, ops, quantized
from ...ir.graph import topological, unflatten
from ..interface import LOOP_BODY
from ..quantized_ops import OpWriter
from ..writing import constructor, has_integer_layers, in_ops_of, scoped, slice_bounds, window_arguments
from .reader import MatchCast, parts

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
        case ops.ShapeOf():
            return relax.op.shape_to_tensor(relax.op.shape_of(*args))
        case ops.RunNumber():
            return relax.op.min(expression(ops.const(ops.RUN_NUMBER_MARK), []))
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


def _is_dense(node: Node) -> bool:
    return isinstance(node, ops.Dense) or (isinstance(node, quantized.QuantizedMatmul) and node.inputs[1].rank == 2)


def _open_where_it_grows(type_: Any, loop: ops.Loop, position: int) -> Any:
    """The type of a part of the state after a turn, given that before it."""
    axes = zip(type_.shape.values, loop.state[position].shape, loop.out_shapes[position], strict=True)
    return relax.TensorType(
        [old if inner == outer else dims.to_tvm(Symbol(), {}) for old, inner, outer in axes], type_.dtype
    )


class Writer:
    """Writes one function, giving each branch of an `if` the nodes that only it needs."""

    def __init__(self, graph: Graph, mod: Any = None, name: str = "main") -> None:
        self.graph, self.name = in_ops_of(relax.op, graph), name
        self.branches: dict[Any, Any] = {}  # the private functions that it calls
        self.builder = relax.BlockBuilder(mod)
        self.symbols: dict[Symbol, Any] = {}
        self.pure = not any(isinstance(node, ops.Opaque) and node.is_impure for node in graph.nodes)
        self.states_shapes = any(isinstance(node, ops.DynamicShapeOp | ops.Loop) for node in self.graph.nodes)
        self._whole, self._bindings = OpWriter(), dict[Any, Any]()
        self._numbers = itertools.count()
        self._transposed: dict[Node, Any] = {}
        self.dataflow = self.pure and not any(
            node.op_name in ("if", "call", "function", "loop") for node in graph.nodes
        )

    def function(self, attrs: dict[str, Any]) -> Any:
        params = {node: self._variable(node) for node in self.graph.inputs}
        self.builder.begin_scope(list(params.values()))
        body = self._scope(self.graph.outputs, dict(params), self.graph.structure)
        self.builder.end_scope()
        attrs = self._whole.attributes(attrs, functools.partial(parts, self._bindings))
        if has_integer_layers(self.graph):
            attrs = {**attrs, MARK: True}
        return relax.Function(list(params.values()), body, None, self.pure, tvm.ir.make_node("ir.DictAttrs", **attrs))

    def _variable(self, node: Node) -> Any:
        if isinstance(node, ops.Var) and node.dialect_type is not None:
            return relax.Var(node.name, node.dialect_type)
        return relax.Var(node.name if isinstance(node, ops.Var) and node.name else self._new_name(), self._type(node))

    def _new_name(self) -> str:
        return f"value{next(self._numbers)}"

    def _type(self, node: Node) -> Any:
        return relax.TensorType(self._shape(node), node.dtype)

    def _shape(self, node: Node) -> list[Any]:
        return [dims.to_tvm(dim, self.symbols) for dim in node.shape]

    def _scope(self, outputs: Sequence[Node], written: dict[Node, Any], structure: Any = 0) -> Any:
        builder = self.builder
        (builder._begin_dataflow_block if self.dataflow else builder._begin_binding_block)()
        for group in scoped(outputs, written):
            if isinstance(node := group[0], ops.If):
                self._if(group, written)
            elif not self._is_only_transposed(node):
                written[node] = self._with_its_shape(node, self._emit(node, written))
        result = unflatten(structure, [written[node] for node in outputs], relax.Tuple)
        result = builder.emit_output(result) if self.dataflow else builder.emit(result)
        return builder.normalize(relax.SeqExpr([builder._end_block()], result))

    def _is_only_transposed(self, node: Node) -> bool:
        """A dense layer's weights are written transposed, and a second copy would only take memory."""
        are_weights = (_is_dense(x) and x.inputs[0] is not node for x in self.graph.users[node])
        return node.is_const and node not in self.graph.outputs and all(are_weights)

    def _if(self, group: Sequence[Node], written: dict[Node, Any]) -> None:
        """Write the `if`s of one condition as one."""
        condition, *sides = zip(*(node.inputs for node in group), strict=True)
        results = self.builder.emit(relax.If(written[condition[0]], *(self._branch(x, written) for x in sides)))
        for number, node in enumerate(group):
            value = self._bound(node, results if len(group) == 1 else results[number])
            written[node] = self._with_its_shape(node, value)

    def _branch(self, results: Sequence[Node], written: dict[Node, Any]) -> Any:
        """As a call, where it can be: TVM's memory planner lets code reuse a branch's storage, and then crashes."""
        own = topological(results, stop=lambda node: node in written and not node.is_const)
        read = (*(x for node in own for x in node.inputs), *results)
        passed = list(dict.fromkeys(x for x in read if x in written and not x.is_const))
        if (
            all(node.is_const for node in own)
            or not all(node.is_static for node in own)
            or not all(x.is_tensor and x.is_static for x in passed)
        ):
            # What a branch defines is unknown outside it.
            outside = dict(self.symbols)
            scope = self._scope(results, dict(written), Graph.of((), results).structure)
            self.symbols = outside
            return scope
        params = {x: ops.var(f"value{number}", x.shape, x.dtype) for number, x in enumerate(passed)}
        body = Graph.of(list(params.values()), results).rewrite(ops.rebuild, replacing=params)
        writer = Writer(body, self.builder.get(), f"{self.name}{BRANCH}{len(self.branches)}")
        callee = self.builder.add_func(function := writer.function({}), writer.name)
        self.branches.update({**writer.branches, callee: function})
        self.builder._begin_binding_block()
        value = self.builder.emit(callee(*(written[x] for x in passed)))
        return self.builder.normalize(relax.SeqExpr([self.builder._end_block()], value))

    def _with_its_shape(self, node: Node, value: Any) -> Any:
        """A later op may name the symbols of this one's shape, and only a match_cast defines them."""
        if not (self.states_shapes and node.is_tensor) or node.is_const:
            return value
        is_defined = all(symbol in self.symbols for dim in node.shape for symbol in dims.symbols(dim))
        if is_defined and isinstance(value.ty.shape, relax.ShapeExpr):
            return value
        return self._match(value, self._type(node))

    def _sized(self, node: ops.DynamicShapeOp, args: Sequence[Any]) -> Any:
        shape = self._shape(node)
        if not isinstance(node, ops.Arange):
            return (relax.op.reshape if isinstance(node, ops.DynamicReshape) else relax.op.broadcast_to)(args[0], shape)
        if node.defines_its_length:
            self.builder.match_cast(self.builder.emit(relax.op.tensor_to_shape(*args)), relax.ShapeType(shape))
        return relax.op.arange(0, shape[0], 1, node.dtype)

    def _with_a_shape(self, value: Any) -> Any:
        if isinstance(value.ty.shape, relax.ShapeExpr):
            return value
        shape = [dims.to_tvm(Symbol(), {}) for _ in range(value.ty.ndim)]
        return self._match(value, relax.TensorType(shape, value.ty.dtype))

    def _match(self, value: Any, type_: Any) -> Any:
        self._bindings[variable := self.builder.match_cast(value, type_)] = value
        return variable

    def _loop(self, node: ops.Loop, args: Sequence[Any]) -> Any:
        name, count = f"{self.name.removesuffix('_body')}_loop{len(self.branches)}", len(node.state)
        writer = Writer(Graph(node.parameters, node.results, tuple(range(count))), self.builder.get(), f"{name}_body")
        writer.states_shapes = True
        body = self.builder.add_func(function := writer.function({}), writer.name)
        self.branches.update({**writer.branches, body: function})

        # A function's type must be known before it calls itself.
        outer = Writer(Graph(node.parameters, (), ()))
        params = list(map(outer._variable, node.parameters))
        state = relax.TupleType(
            [outer._type(x) if x.is_static else relax.TensorType(ndim=x.rank, dtype=x.dtype) for x in node.state]
        )
        relax.expr._update_type(loop := relax.GlobalVar(name), relax.FuncType([x.ty for x in params], state))
        builder = relax.BlockBuilder(self.builder.get())
        builder.begin_scope(params)
        builder._begin_binding_block()
        new = builder.emit(body(*params))
        fields = (builder.match_cast(new[n], _open_where_it_grows(params[n].ty, node, n)) for n in range(count))
        again = builder.emit(loop(*fields, *params[count:]))
        choice = relax.If(params[0], relax.SeqExpr([builder._end_block()], again), relax.Tuple(params[:count]))
        self.branches[loop] = builder.normalize(
            relax.Function(params, choice, state).with_attr(LOOP_BODY, body.name_hint)
        )
        builder.end_scope()
        return loop(*args)

    def _quantized_op(self, op: ops.QuantizedOp, written: dict[Node, Any]) -> Any:
        weights = op.inputs[1] if _is_dense(op) else None
        *inner, body = topological([self._whole.body(op)], stop=lambda x: x in written or x is weights)
        for node in inner:
            written[node] = self._with_its_shape(node, self._emit(node, written))
        result = self._emit(body.named(self._whole.next_label(op)), written)
        operands = [self._transposed[x] if x is weights else written[x] for x in op.inputs]
        self._whole.add(op, result, operands, transposed=weights is not None)
        return result

    def _emit(self, node: Node, written: dict[Node, Any]) -> Any:
        if isinstance(node, ops.QuantizedOp):
            return self._quantized_op(node, written)
        if isinstance(node, ops.Dense) and node.inputs[1].is_const:
            if (weight := node.inputs[1]) not in self._transposed:
                self._transposed[weight] = relax.const(tensor(weight.value.T), weight.dtype)
            value = relax.op.matmul(written[node.inputs[0]], self._transposed[weight], node.dtype)
        elif isinstance(node, ops.Loop):
            value = self._loop(node, [written[source] for source in node.inputs])
        elif isinstance(node, ops.Unflatten):
            *leading, _ = self._with_a_shape(written[node.inputs[1]]).ty.shape.values
            value = relax.op.reshape(written[node.inputs[0]], [*leading, node.shape[-1]])
        elif isinstance(node, ops.Reshape) and -1 in node.newshape:
            value = expression(node, [self._with_a_shape(written[node.inputs[0]])])
        elif isinstance(node, ops.DynamicShapeOp):
            value = self._sized(node, [written[source] for source in node.inputs])
        else:
            value = expression(node, [written[source] for source in node.inputs])
        if node.is_const:
            return value
        if isinstance(node, MatchCast):
            return self.builder.match_cast(value, node.pattern)
        return self._bound(node, value)

    def _bound(self, node: Node, value: Any) -> Any:
        value = self.builder.normalize(value)
        if node.name:
            # The builder would rewrite the name to make it an identifier.
            variable = (relax.DataflowVar if self.dataflow else relax.Var)(node.name, value.ty)
            self.builder.emit_normalized(relax.VarBinding(variable, value))
        else:
            variable = self.builder.emit(value)
        self._bindings[variable] = value
        return variable
