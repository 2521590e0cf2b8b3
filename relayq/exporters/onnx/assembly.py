"""ONNX expressions, and the model that computes them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from ...aliases import Untyped
from ...ir import Array, Graph, Node, Symbol, dims, ops
from ...ir.branches import in_scope
from ...ir.names import Names

OPSET, _IR_VERSION = 17, 8


@dataclass(frozen=True, eq=False)
class Call:
    op: str
    inputs: Sequence[Value]
    attrs: Mapping[str, Untyped] = field(default_factory=dict)
    name: str = ""
    domain: str = ""
    result: int = 0  # the one that is wanted, which is also the last


@dataclass(frozen=True, eq=False)
class Body:
    """The graph of a loop, with a function that gives the value of any of its nodes but an input."""

    graph: Graph
    write: Callable[[Node], Value]


@dataclass(frozen=True)
class Later:
    """`make(node)`, once, and only if it is needed. So no graph is too deep to write."""

    make: Callable[[Node], Value]
    node: Node


# A node stands for its own value.
Value: TypeAlias = Call | Later | Node | Array


def call(op: str, *inputs: Value, name: str = "", **attrs: object) -> Call:
    return Call(op, inputs, attrs, name)


def last_state(loop: Value, position: int) -> Call:
    """Return a part of the state that a `Loop` ends with. ONNX gives none for the first, which is the condition."""
    return call("Identity", Call("Result", [loop], result=position - 1))


def floats(value: object) -> Array:
    return np.asarray(value, "float32")


def integers(value: object) -> Array:
    return np.asarray(value, "int64")


def type_code(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def cast(x: Value, dtype: str) -> Call:
    return call("Cast", x, to=type_code(dtype))


class _Assembler:
    def __init__(self, write: Callable[[Node], Value], ports: Sequence[str]) -> None:
        self.nodes, self.constants = list[NodeProto](), list[TensorProto]()
        self._write, self._tensors, self._node_names = write, Names(ports), Names()
        self._names, self._meanings = dict[Hashable, str](), dict[Hashable, Value]()
        self.results: dict[Call, str] = {}
        self.domains: set[str] = set()
        self._inputs: dict[Node, str] = {}  # of loops' bodies
        self._outputs: dict[object, list[str]] = {}

    def _constant(self, array: Array) -> str:
        key = array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).digest()
        # ONNX Runtime fails to make weights unsigned, as its precise mode does, if they share their zero points.
        if key not in self._names or (array.dtype == "int8" and array.ndim == 1):
            self._names[key] = self._tensors.new("constant")
            self.constants.append(numpy_helper.from_array(array, self._names[key]))
        return self._names[key]

    def _resolved(self, value: Value) -> Call | Node | Array:
        """A node is one of the inputs."""
        while isinstance(value, Later | Node) and not isinstance(value, ops.Var):
            if value not in self._meanings:
                self._meanings[value] = value.make(value.node) if isinstance(value, Later) else self._write(value)
            value = self._meanings[value]
        return value

    def _name_of(self, value: Value) -> str:
        if isinstance(value := self._resolved(value), Call):
            return self._names[value]
        return self._inputs.get(value, value.name) if isinstance(value, Node) else self._constant(np.asarray(value))

    def name_result(self, value: Value, name: str) -> None:
        """Before anything is written."""
        if isinstance(root := self._resolved(value), Call) and root not in self.results:
            self.results[root] = name
        elif not (isinstance(root, Node) and root.name == name):
            self.results[call("Identity", root)] = name

    def _operands(self, value: Call) -> list[Untyped]:
        """Return what a call reads, with None for each constant."""
        return [x if isinstance(x, Call | Node) else None for x in map(self._resolved, value.inputs)]

    def _unwritten(self, results: Sequence[Call]) -> list[Call]:
        order, seen, stack = list[Call](), set[Call](), [(x, False) for x in reversed(results)]
        while stack:
            call, is_expanded = stack.pop()
            if is_expanded:
                order.append(call)
            elif call not in seen and call not in self._names:
                seen.add(call)
                stack += [(call, True), *((x, False) for x in reversed(self._operands(call)) if isinstance(x, Call))]
        return order

    def _subgraph(self, inputs: Sequence[ValueInfoProto], values: Sequence[Value]) -> GraphProto:
        """Its nodes can read those around it, but not the other way round."""
        outside, self.nodes = (self.nodes, set(self._names)), []
        self.write(results := [call("Identity", x) for x in values])
        outputs = [ValueInfoProto(name=self._names[x]) for x in results]
        graph = helper.make_graph(self.nodes, self._node_names.new("graph"), inputs, outputs)
        self._names = {key: x for key, x in self._names.items() if key in outside[1] or isinstance(key, tuple)}
        self.nodes = outside[0]
        return graph

    def _loop_body(self, body: Body, operands: Sequence[str]) -> GraphProto:
        """ONNX gives a body the iteration's number, then the state, whose first part is the condition."""
        state = body.graph.inputs[: len(body.graph.outputs)]
        names = [*(self._tensors.new("state") for _ in state), *operands[len(state) :]]
        self._inputs.update(zip(body.graph.inputs, names, strict=False))
        ports = [_port(self._tensors.new("iteration"), ops.const(0, "int64"))]
        ports += (_port(self._inputs[x], x, is_named=False) for x in state)
        outside, self._write = self._write, body.write
        graph, self._write = self._subgraph(ports, body.graph.outputs), outside
        return graph

    def _add(self, group: Sequence[Call]) -> None:
        """Write one call, or the `If`s of one condition as one."""
        first, attrs = group[0], dict(group[0].attrs)
        name, count = self._node_names.new(first.name or first.op), first.result
        if first.op == "Result":
            self._names[first] = self._outputs[self._resolved(first.inputs[0])][first.result]
            return
        inputs = list(map(self._name_of, first.inputs[: 1 if first.op == "If" else None]))
        if first.op == "If":
            sides = (("then_branch", 1), ("else_branch", 2))
            attrs = {key: self._subgraph([], [x.inputs[side] for x in group]) for key, side in sides}
        elif isinstance(body := attrs.get("body"), Body):
            attrs, count = {"body": self._loop_body(body, inputs)}, len(body.graph.outputs) - 2
            inputs = ["", *inputs[: len(body.graph.outputs)]]
        unused = [self._tensors.new(name) for _ in range(count)]
        self._names.update((x, self.results.get(x) or self._tensors.new(name)) for x in group)
        self._outputs[first] = outputs = [*unused, *(self._names[x] for x in group)]
        self.domains.add(first.domain)
        self.nodes.append(helper.make_node(first.op, inputs, outputs, name, domain=first.domain, **attrs))

    def write(self, results: Sequence[Call]) -> None:
        calls = self._unwritten(results)
        for group in in_scope(calls, results, self._operands, lambda x: x.op == "If"):
            self._add(group)


def _port(name: str, x: Node, is_named: bool = True) -> ValueInfoProto:
    def size(dim: dims.Dim) -> int | str | None:
        if isinstance(dim, Symbol) and is_named and not dim.name.startswith(dims.ANONYMOUS):
            return dim.name
        return dim if isinstance(dim, int) else None

    return helper.make_tensor_value_info(name, type_code(x.dtype), list(map(size, x.shape)))


def assemble(inputs: Sequence[Node], outputs: Mapping[str, Node], write: Callable[[Node], Value]) -> ModelProto:
    """`write` gives the value of any node but an input."""
    assembler = _Assembler(write, [*(x.name for x in inputs), *outputs])
    for name, x in outputs.items():
        assembler.name_result(x, name)
    assembler.write(list(assembler.results))
    ports = [_port(x.name, x) for x in inputs], [_port(*pair) for pair in outputs.items()]
    graph = helper.make_graph(assembler.nodes, "main", *ports, assembler.constants)
    domains = {**dict.fromkeys(assembler.domains, 1), "": OPSET}
    opsets = [helper.make_opsetid(*pair) for pair in domains.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="relayq")
