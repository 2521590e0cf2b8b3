"""Implements the Relay dialect, on TVM 0.19."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvm import relay
from tvm.relay.backend import te_compiler

from ...compat import own_pass_context, tensor, tvm
from ...ir import Array, Dim, Graph, Mismatch, Node, TensorType, TupleType, dims, traits
from ...ir.ops import Opaque, PrimFuncCall
from ...ir.types import Type
from ..interface import LOWER_PASS, Dialect, Refiner, flatten_results
from ..reading import Value, flatten, packed, unpacked
from . import functions, loops, operands, reader, writer
from .functions import typed

_NOT_OPS = ("call", "let", "function", "globalvar", "match", "if", "constructor", "refcreate", "refread", "refwrite")


def _not_an_op(node: Opaque) -> Mismatch | None:
    return Mismatch(f"a Relay {node.op_name} expression") if node.op_name in _NOT_OPS else None


def _with_sizes(type_: Any, sizes: dict[Any, Dim]) -> Type:
    if isinstance(type_, relay.TupleType):
        return TupleType(tuple(_with_sizes(field, sizes) for field in type_.fields))
    return TensorType(tuple(dims.from_tvm(dim, sizes) for dim in type_.shape), type_.dtype)


def _without_lowering() -> Any:
    context = tvm.transform.PassContext.current()
    return tvm.transform.PassContext(context.opt_level, disabled_pass=[LOWER_PASS], config=dict(context.config))


def _supply_shape_functions() -> None:
    """Register the shape functions that Relay lacks, without which these ops can't take dynamic shapes."""
    for op in ("abs", "atan", "cos", "erf", "sin"):
        if relay.op.get(op).get_attr("FShapeFunc") is None:
            relay.op.op.register_shape_func(op, False, relay.op._tensor.elemwise_shape_func)


def read_expression(expr: Any, mod: Any) -> tuple[Graph, list[Any]]:
    """Read part of a function, without inlining calls. Return its graph, and the variables of its inputs."""
    variables, name = list(relay.analysis.free_vars(expr)), relay.GlobalVar("relayq_expression")
    mod = typed(functions.with_functions(mod, {**mod.functions, name: relay.Function(variables, expr)}))
    return reader.read(mod, None, name.name_hint, kept=mod.get_global_vars()), variables


class RelayDialect(Dialect):
    name = "Relay"
    function_class = relay.Function
    has_symbolic_shapes = False
    ops = relay

    def as_module(self, mod: Any) -> Any:
        return functions.own_copy(super().as_module(mod))

    def wrap(self, function: Any) -> Any:
        return tvm.IRModule.from_expr(function)

    def read(self, mod: Any, params: Any = None, function: str | None = None) -> Graph:
        return reader.read(typed(mod), params, function or self.entry_point(mod))

    def outline_loops(self, graph: Graph) -> Graph:
        return loops.outline_loops(graph)

    def with_whole_loops(self, graph: Graph) -> Graph:
        return loops.with_whole_closures(super().with_whole_loops(graph))

    def with_narrow_operands(self, mod: Any) -> Any:
        return operands.in_each_function(typed(mod), operands.narrowed)

    def write(self, graph: Graph) -> Any:
        if graph.origin is None:
            called: dict[Any, Any] = {}
            main = writer.write_function(graph, functions=called)
            return typed(tvm.IRModule({**called, relay.GlobalVar("main"): main}))
        mod, name = graph.origin.module, graph.origin.function
        function = writer.write_function(graph, mod[name].attrs)
        if name != "main" and any(name in functions.callees(other) for other in mod.functions.values()):
            function = functions.returning(function, mod[name].ret_type)
        return typed(functions.replaced(mod, name, function))

    def write_stages(self, graph: Graph, stages: Mapping[str, Graph]) -> Any:
        assert graph.origin
        mod, params = graph.origin.module.clone(), list(map(writer.variable, graph.inputs))
        for name, stage in stages.items():
            mod[name] = writer.write_function(stage)
        # A call can be checked only against a function that has its type.
        mod, values, result = typed(mod), params, None
        for name, stage in stages.items():
            result = mod.get_global_var(name)(*values)
            values = [relay.TupleGetItem(result, index) for index in range(len(stage.outputs))]
        return typed(functions.replaced(mod, graph.origin.function, relay.Function(params, result)))

    def with_input_shapes(self, mod: Any, shapes: Mapping[str, Sequence[int]]) -> Any:
        name = self.entry_point(mod)
        function = typed(mod)[name]
        fixed = {
            old: relay.var(old.name_hint, shape=shapes[old.name_hint], dtype=old.checked_type.dtype)
            for old in function.params
            if old.name_hint in shapes
        }
        params = [fixed.get(old, old) for old in function.params]
        return typed(functions.replaced(mod, name, relay.Function(params, relay.bind(function.body, fixed))))

    def _traced(self, build: Callable[..., Any], inputs: Sequence[Node]) -> Value:
        variables = [writer.variable(node, f"input{index}") for index, node in enumerate(inputs)]
        body = build(*variables)
        mod = typed(self.wrap(relay.Function(variables, body.astuple() if hasattr(body, "astuple") else body)))
        return reader.Reader(mod, dict(zip(mod["main"].params, inputs, strict=True))).read(mod["main"].body)

    def _computed(self, node: Opaque, constants: Sequence[Node]) -> Value:
        mod = typed(self.wrap(relay.Function([], node.write([writer.expression(x, []) for x in constants]))))
        with own_pass_context():
            mod = typed(relay.transform.FoldConstant()(mod))
        return reader.Reader(mod, {}).read(mod["main"].body)

    def refiner(self, graph: Graph, shapes: Mapping[str, Sequence[int]], may_run: bool) -> Refiner:
        def refine(node: Opaque, inputs: list[Node]) -> Node:
            if node.op_name in _NOT_OPS or not all(x.is_tensor and x.is_static for x in inputs):
                return node.with_inputs(inputs)
            if may_run and all(x.is_const for x in inputs):
                return packed(self._computed(node, inputs))
            if all(x.is_static for x in (node, *node.inputs)) and not all(x.is_const for x in inputs):
                return node.with_inputs(inputs)
            return packed(self._traced(lambda *args: node.write(args), inputs))

        return refine

    def call(self, build: Callable[..., Any], inputs: Sequence[Node]) -> Node:
        value = self._traced(build, inputs)
        return value if isinstance(value, Node) else flatten(value)[0].inputs[0]

    def result_type(self, node: Opaque, inputs: Sequence[Node]) -> Type | Mismatch:
        if mismatch := _not_an_op(node):
            return mismatch
        # Unlike Any, a variable keeps its identity through Relay's type relations.
        sizes = dims.variables_for(x.shape for x in inputs)
        variables = [relay.var("x", shape=[sizes.get(dim, dim) for dim in x.shape], dtype=x.dtype) for x in inputs]
        try:
            inferred = relay.transform.InferTypeLocal(node.write(variables))
        except tvm.error.TVMError:
            return Mismatch(f"{node.op_name}, which needs fixed shapes")
        return _with_sizes(inferred, {variable: dim for dim, variable in sizes.items()})

    def lower(self, node: Opaque, graph: Graph, target: Any) -> Node | Mismatch:
        if mismatch := _not_an_op(node):
            return mismatch
        # Ops that Relay fuses may read a scalar argument while they compile, and those that it doesn't can't take one.
        # QNN's read their scales.
        fuses = relay.op.get(node.op_name).get_attr("TOpPattern") != relay.op.OpPattern.OPAQUE
        inlined = {x for x in node.inputs if x.is_const and ((fuses and x.rank == 0) or node.op_name in traits.QNN)}
        passed = [x for x in dict.fromkeys(node.inputs) if x not in inlined]
        variables = {x: writer.variable(x, f"input{index}") for index, x in enumerate(passed)}
        args = [variables[x] if x in variables else writer.expression(x, []) for x in node.inputs]
        mod = typed(self.wrap(relay.Function(list(variables.values()), writer.expression(node, args))))
        with own_pass_context(), target:
            simplified = typed(relay.transform.SimplifyInference()(relay.qnn.transform.CanonicalizeOps()(mod)))
            if not tvm.ir.structural_equal(simplified["main"], mod["main"]):
                return self._read_parts(simplified, passed)
            lowered = te_compiler.get().lower(mod["main"].with_attr("Primitive", 1), target)
        function = lowered.funcs[lowered.prim_fn_var]
        return PrimFuncCall(tuple(passed), function=function, declared=node.type, name=node.name)

    def _read_parts(self, mod: Any, inputs: Sequence[Node]) -> Node:
        """Read the simpler ops into which Relay decomposed one that it has no kernel for, such as instance norm."""
        main = mod["main"]
        [result] = flatten(
            reader.Reader(mod, dict(zip(main.params, map(unpacked, inputs), strict=True))).read(main.body)
        )
        return result

    def virtual_machine(self, mod: Any, target: Any) -> Callable[[Sequence[Array]], list[Array]]:
        # Not `target`: other tools' int8 layers saturate on named x86 CPUs, and with VNNI abort in LLVM 22.
        name = self.entry_point(mod)
        _supply_shape_functions()
        with own_pass_context(), _without_lowering():
            executable = relay.vm.compile(typed(mod if name == "main" else self.wrap(mod[name])), "llvm")
        machine = tvm.runtime.vm.VirtualMachine(executable, tvm.cpu())
        return lambda arrays: flatten_results(machine.run(*map(tensor, arrays)))
