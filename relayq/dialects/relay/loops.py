"""Opens the `while` loops that Relay's front ends write, so that they can be quantized and compiled.

Such a loop is a recursive closure, which the graph can't look into. TensorFlow's also passes the weights from each
iteration to the next. Its body becomes a global function, in which those are constants.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tvm import relay

from ...compat import tvm
from ...ir import Graph, Node, TupleType, ops, traits
from ...ir.loops import While
from ..reading import Value, flatten, packed, unpacked
from . import functions, reader, writer


def _is_while_loop(let: Any) -> bool:
    """Match `let loop = fn(...) { if (...) { loop(...) } else { ... } }; loop`."""
    if not (isinstance(let, relay.Let) and let.body == let.var and isinstance(let.value, relay.Function)):
        return False
    choice = let.value.body
    return isinstance(choice, relay.If) and getattr(choice.true_branch, "op", None) == let.var


def _source(expr: Any, mod: Any) -> Any:
    """Return the operand that a global function passes on, if `expr` is such a field of its result, or else `expr`."""
    call = expr.tuple_value if isinstance(expr, relay.TupleGetItem) else None
    if not (isinstance(call, relay.Call) and isinstance(call.op, relay.GlobalVar)):
        return expr
    callee = mod[call.op]
    field = callee.body.fields[expr.index] if isinstance(callee.body, relay.Tuple) else None
    return dict(zip(callee.params, call.args, strict=True)).get(field, expr)


def _has_layers(expr: Any, mod: Any) -> bool:
    called = (mod[name] for name in functions.reached(mod, functions.callees(expr)))
    return any(op.name in traits.LAYERS for x in (expr, *called) for op in functions.parts(x, tvm.ir.Op))


def _body(results: Sequence[Any], constants: Mapping[Any, Any]) -> tuple[Any, list[Any]]:
    """Return a function that computes `results`, and the variables that its parameters stand for."""
    free = [x for x in relay.analysis.free_vars(relay.Tuple(results)) if x not in constants]
    params = {x: relay.Var(x.name_hint, x.checked_type) for x in free}
    body = relay.bind(relay.Tuple(results), {**constants, **params})
    return relay.Function(list(params.values()), body, relay.TupleType([x.checked_type for x in results])), free


class _Outliner:
    def __init__(self, graph: Graph) -> None:
        assert graph.origin
        self.graph, self.mod, self.prefix = graph, graph.origin.module, f"{graph.origin.function}_loop"
        self.bodies: dict[Any, Any] = {}

    def visit(self, node: Node, inputs: list[Node]) -> Node:
        closure = inputs[0] if isinstance(node, ops.Opaque) and node.op_name == "call" else None
        if not (isinstance(closure, ops.Opaque) and _is_while_loop(let := closure.expression)):
            return node.with_inputs(inputs)
        loop, free = let.value, list(relay.analysis.free_vars(let))
        has_flat_operands = (len(inputs) - 1, len(closure.inputs)) == (len(loop.params), len(free))
        if not (has_flat_operands and _has_layers(loop.body.true_branch, self.mod)):
            return node.with_inputs(inputs)
        iterations = zip(loop.params, loop.body.true_branch.args, inputs[1:], strict=True)
        invariant = {param: first for param, update, first in iterations if _source(update, self.mod) == param}
        captured = dict(zip(free, closure.inputs, strict=True))
        constants = {var: writer.expression(x, []) for var, x in (invariant | captured).items() if x.is_const}
        outlined, type_ = self._outlined(let, constants, node)
        variables = list(relay.analysis.free_vars(outlined))
        firsts = [x for param, x in zip(loop.params, inputs[1:], strict=True) if param not in constants]

        def write(args: Sequence[Any]) -> Any:
            return relay.bind(outlined, dict(zip(variables, args, strict=False)))(*args[len(variables) :])

        return ops.Opaque((*map(captured.__getitem__, variables), *firsts), callee="call", write=write, declared=type_)

    def _outlined(self, let: Any, constants: Mapping[Any, Any], call: Node) -> tuple[Any, Any]:
        """Return the same loop, which calls its body and has no parameters for `constants`, and its result's type."""
        loop, choice = let.value, let.value.body
        kept = {
            param: x for param, x in zip(loop.params, choice.true_branch.args, strict=True) if param not in constants
        }
        body, free = _body(list(kept.values()), constants)
        self.bodies[name := relay.GlobalVar(f"{self.prefix}{len(self.bodies)}")] = body
        result, type_ = choice.false_branch, call.type
        if isinstance(result, relay.Tuple) and isinstance(type_, TupleType):
            # The float weights would otherwise stay in the module, as results that nothing reads.
            read = {x.index for x in self.graph.users[call] if isinstance(x, ops.TupleGetItem)}
            unread = {index for index, x in enumerate(result.fields) if x in constants} - read
            result = relay.Tuple([relay.const(0) if index in unread else x for index, x in enumerate(result.fields)])
            type_ = TupleType(
                tuple(ops.const(0, "int32").type if n in unread else x for n, x in enumerate(type_.fields))
            )
        new, again = name(*free), relay.Var(let.var.name_hint)
        repeat = again(*(relay.TupleGetItem(new, index) for index in range(len(kept))))
        choice = relay.If(relay.bind(choice.cond, constants), repeat, relay.bind(result, constants))
        return relay.Let(again, relay.Function(list(kept), choice), again), type_


def outline_loops(graph: Graph) -> Graph:
    """Return the same function of a new module, which lacks the functions that only the old loops called."""
    assert graph.origin
    if not any(node.op_name == "let" for node in graph.nodes):
        return graph
    outliner, mod, name = _Outliner(graph), graph.origin.module, graph.origin.function
    outlined = graph.rewrite(outliner.visit)
    if not outliner.bodies:
        return graph
    others = {var.name_hint for var in mod.functions} - functions.reached(mod, [name])
    mod = functions.typed(functions.with_functions(mod, {**mod.functions, **outliner.bodies}))
    for var, body in outliner.bodies.items():
        # Reading inlines the functions that it calls, and may find more loops in them.
        inner = outline_loops(reader.read(mod, None, var.name_hint))
        assert inner.origin
        written = writer.write_function(inner)
        mod = functions.replaced(inner.origin.module, var.name_hint, functions.returning(written, body.ret_type))
    mod = functions.replaced(mod, name, writer.write_function(outlined, mod[name].attrs))
    return reader.read(functions.typed(functions.only(mod, functions.reached(mod, [name, *others]))), None, name)


def _as_while(let: Any, captured: Sequence[Node], firsts: Sequence[Node], graph: Graph) -> Node:
    assert graph.origin
    mod, loop, choice = graph.origin.module, let.value, let.value.body
    variables = [*loop.params, *relay.analysis.free_vars(let)]

    def applied(expr: Any, operands: Sequence[Node]) -> Value:
        return reader.Reader(mod, dict(zip(variables, operands, strict=True))).read(expr)

    state = [ops.Var((), declared=reader.read_type(x.checked_type)) for x in loop.params]
    fixed = [x if x.is_const else ops.Var((), declared=x.type) for x in captured]
    flag, number = ops.var("", (), "bool"), ops.var("", (), "int64")
    new = flatten(applied(relay.Tuple(choice.true_branch.args), [*state, *fixed]))
    results = *flatten(applied(choice.cond, [*new, *fixed])), ops.add(number, 1), *new
    inputs = flag, number, *state, *(x for x in fixed if not x.is_const)
    body = Graph(inputs, results, tuple(range(len(results))), graph.origin)
    starts = *flatten(applied(choice.cond, [*firsts, *captured])), ops.const(0, "int64"), *firsts
    declared = TupleType((flag.type, number.type, *(reader.read_type(x.checked_type) for x in loop.params)))
    whole = While((*starts, *(x for x in captured if not x.is_const)), body=body, declared=declared)
    return packed(applied(choice.false_branch, [*flatten(unpacked(whole))[2:], *captured]))


def with_whole_closures(graph: Graph) -> Graph:
    """Replace each call of a `while` loop that takes only tensors."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        closure = inputs[0] if isinstance(node, ops.Opaque) and node.op_name == "call" else None
        if not (isinstance(closure, ops.Opaque) and _is_while_loop(let := closure.expression)):
            return node.with_inputs(inputs)
        choice, variables = let.value.body, (*let.value.params, *relay.analysis.free_vars(let))
        others = relay.Tuple([choice.cond, *choice.true_branch.args, choice.false_branch])
        takes_tensors = all(isinstance(x.checked_type, relay.TensorType) for x in variables)
        if not takes_tensors or let.var in list(relay.analysis.free_vars(others)):
            return node.with_inputs(inputs)
        return _as_while(let, closure.inputs, inputs[1:], graph)

    return graph.rewrite(visit) if graph.origin and any(node.op_name == "let" for node in graph.nodes) else graph
