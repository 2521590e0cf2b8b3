"""Implements the Relax dialect, on apache-tvm."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvm import relax

from ...compat import TVM_LOCK, own_pass_context, structural_equal, tensor, tvm
from ...ir import Array, Graph, Mismatch, Node, TupleType, dims, traits
from ...ir.ops import Opaque, PrimFuncCall, Tuple, Var
from ...ir.types import Type, symbols_of
from ..interface import LOWER_PASS, Dialect, flatten_results
from ..reading import Value, flatten
from . import kernels, reader, writer
from .broadcasts import with_explicit_broadcasts
from .detections import with_counted_detections
from .refine import NOT_OPS, Refiner


def _whole(value: Value) -> Node:
    """Return the node whose result `value` is, whether or not that was unpacked."""
    return value if isinstance(value, Node) else _whole(value[0]).inputs[0]


def _not_an_op(node: Opaque) -> Mismatch | None:
    return Mismatch("a Relax function call or side effect") if node.op_name in NOT_OPS or node.is_impure else None


def _is_plain_kernel(node: Opaque) -> bool:
    """Return whether it calls a TIR function that takes nothing but tensors."""
    return node.op_name == "call_tir" and node.expression is not None and len(node.expression.args) == 2


def _all_but(mod: Any, name: str) -> dict[Any, Any]:
    """Return every function but the named one and its branches."""
    return {var: body for var, body in mod.functions.items() if var.name_hint.partition(writer.BRANCH)[0] != name}


class RelaxDialect(Dialect):
    name = "Relax"
    function_class = relax.Function
    has_symbolic_shapes = True
    ops = relax.op

    def function_names(self, mod: Any) -> list[str]:
        return [name for name in super().function_names(mod) if writer.BRANCH not in name]

    def wrap(self, function: Any) -> Any:
        return tvm.IRModule({"main": function.with_attr("global_symbol", "main")})

    def read(self, mod: Any, params: Any = None, function: str | None = None) -> Graph:
        with own_pass_context():
            name = function or self.entry_point(mod)
            return reader.read(with_counted_detections(relax.transform.Normalize()(mod), name), params, name)

    def has_legalized_layers(self, mod: Any) -> bool:
        return any(kernels.multiplies_and_adds(x) for x in mod.functions.values() if isinstance(x, tvm.tirx.PrimFunc))

    def write(self, graph: Graph) -> Any:
        if graph.origin is None:
            function = (own := writer.Writer(graph)).function({"global_symbol": "main"})
            return tvm.IRModule({**own.branches, relax.GlobalVar("main"): function})
        mod, name = graph.origin.module, graph.origin.function
        attrs = {key: value for key, value in mod[name].attrs.items() if key != "params"}
        if "num_input" in attrs:
            attrs["num_input"] = min(int(attrs["num_input"]), len(graph.inputs))
        others = _all_but(mod, name)
        function = (own := writer.Writer(graph, tvm.IRModule(others), name)).function(attrs)
        others.update(own.branches)
        builder = relax.BlockBuilder(tvm.IRModule(others, mod.attrs, mod.global_infos))
        variable = mod.get_global_var(name)
        if structural_equal(variable.ty, function.ty, map_free_vars=True):
            # Other functions may call this one, through the same variable.
            return tvm.IRModule({**others, variable: function}, mod.attrs, mod.global_infos)
        builder.add_func(function, name)
        return builder.get()

    def write_stages(self, graph: Graph, stages: Mapping[str, Graph]) -> Any:
        assert graph.origin
        mod, entry = graph.origin.module, graph.origin.function
        others = _all_but(mod, entry)
        writers = [writer.Writer(stage, tvm.IRModule(others), name) for name, stage in stages.items()]
        functions = {own.name: own.function({"global_symbol": own.name}) for own in writers}
        others.update(branch for own in writers for branch in own.branches.items())
        builder = relax.BlockBuilder(tvm.IRModule(others, mod.attrs, mod.global_infos))
        values = [relax.Var(x.name, x.dialect_type) for x in graph.inputs if isinstance(x, Var)]
        callees = [builder.add_func(function, name) for name, function in functions.items()]
        with TVM_LOCK, builder.function(entry, values):
            for callee, stage in zip(callees, stages.values(), strict=True):
                result = builder.emit(callee(*values))
                values = [] if callee is callees[-1] else [builder.emit(result[i]) for i in range(len(stage.outputs))]
            builder.emit_func_output(result)
        return builder.get()

    def refiner(self, graph: Graph, shapes: Mapping[str, Sequence[int]], may_run: bool) -> Refiner:
        return Refiner(graph, shapes, may_run)

    def _trace(self, build: Callable[..., Any], inputs: Sequence[Node], mod: Any = None) -> tuple[Any, list[Node]]:
        """Return a module whose `traced` function calls `build`, and the nodes that its parameters stand for."""
        passed = [node for node in dict.fromkeys(inputs) if not node.is_const]
        sizes = dims.variables_for(x.shape for x in passed)
        types = (relax.TensorType([sizes.get(dim, dim) for dim in x.shape], x.dtype) for x in passed)
        variables = {x: relax.Var(f"input{i}", type_) for i, (x, type_) in enumerate(zip(passed, types, strict=True))}
        lowered = {v: f for v, f in mod.functions.items() if not isinstance(f, relax.Function)} if mod else {}
        builder = relax.BlockBuilder(tvm.IRModule(lowered))
        with TVM_LOCK, builder.function("traced", list(variables.values())):
            args = [variables[x] if x in variables else writer.expression(x, []) for x in inputs]
            builder.emit_func_output(builder.emit(build(*args)))
        return builder.get(), passed

    def _read_traced(self, mod: Any, passed: Sequence[Node]) -> Value:
        function = mod["traced"]
        params = dict(zip(function.params, passed, strict=True))
        sizes = (pair for p, x in params.items() for pair in zip(reader.dimensions(p.ty), x.shape, strict=True))
        symbols: reader.Symbols = {variable: dim for variable, dim in sizes if not isinstance(dim, int)}
        return reader.Reader(mod, dict(params), (), symbols).read(function.body)

    def call(self, build: Callable[..., Any], inputs: Sequence[Node]) -> Node:
        return _whole(self._read_traced(*self._trace(build, inputs)))

    def result_type(self, node: Opaque, inputs: Sequence[Node]) -> Type | Mismatch:
        if mismatch := _not_an_op(node):
            return mismatch
        if _is_plain_kernel(node):
            declared = (reader.dimensions(x.ty) for x in node.expression.args[1].fields)
            pairs = [pair for x in inputs for pair in zip(next(declared), x.shape, strict=False)]
            return reader.read_type(node.expression.ty, {x: dim for x, dim in pairs if isinstance(x, tvm.ir.Var)})
        if node.op_name in traits.TIR_CALLS | traits.EXTERNAL_CALLS:
            return Mismatch("a call of a kernel that states its own shapes")
        return self.call(lambda *args: node.write(args), inputs).type

    def lower(self, node: Opaque, graph: Graph, target: Any) -> Node | Mismatch:
        if mismatch := _not_an_op(node):
            return mismatch
        module = graph.origin and graph.origin.module
        if module and _is_plain_kernel(node) and not node.is_static:
            return PrimFuncCall(
                node.inputs, function=module[node.expression.args[0]], declared=node.type, name=node.name
            )
        mod, passed = self._trace(lambda *args: writer.expression(node, args), node.inputs, module)
        with own_pass_context(), target:
            for lowering in (
                relax.backend.DispatchSampling,
                relax.backend.DispatchSortScan,
                relax.transform.LegalizeOps,
            ):
                mod = lowering()(mod)
        value, known = self._read_traced(mod, passed), symbols_of(Tuple(node.inputs).type)

        def to_prim_func(old: Node, inputs: list[Node]) -> Node | Mismatch:
            if not isinstance(old, Opaque):
                return old.with_inputs(inputs)
            call = old.expression
            if old.op_name != "call_tir" or len(call.args) > 2 or not symbols_of(old.type) <= known:
                return Mismatch(f"{node.op_name}, which TVM doesn't lower to kernels of known shapes")
            return PrimFuncCall(tuple(inputs), function=mod[call.args[0]], declared=old.type, name=old.name)

        if isinstance(lowered := Graph.of((), flatten(value)).try_rewrite(to_prim_func, keep=passed), Mismatch):
            return lowered
        return Tuple(lowered.outputs) if isinstance(node.type, TupleType) else lowered.outputs[0]

    def virtual_machine(self, mod: Any, target: Any) -> Callable[[Sequence[Array]], list[Array]]:
        with tvm.transform.PassContext(disabled_pass=[LOWER_PASS]):
            machine = relax.VirtualMachine(tvm.compile(with_explicit_broadcasts(mod), target), tvm.cpu())
        entry = machine[self.entry_point(mod)]
        return lambda arrays: flatten_results(entry(*map(tensor, arrays)))
