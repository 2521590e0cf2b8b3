"""ONNX expressions, and the model that computes them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from ...aliases import Untyped
from ...ir import Array, Node, Symbol, dims, ops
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


@dataclass(frozen=True)
class Later:
    """`make(node)`, once, and only if it is needed. So no graph is too deep to write."""

    make: Callable[[Node], Value]
    node: Node


# A node stands for its own value.
Value: TypeAlias = Call | Later | Node | Array


def call(op: str, *inputs: Value, name: str = "", **attrs: object) -> Call:
    return Call(op, inputs, attrs, name)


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
        self._results: dict[Call, str] = {}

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
        return value.name if isinstance(value, Node) else self._constant(np.asarray(value))

    def name_result(self, value: Value, name: str) -> None:
        """Before anything is written."""
        if isinstance(root := self._resolved(value), Call) and root not in self._results:
            self._results[root] = name
        elif not (isinstance(root, Node) and root.name == name):
            self._results[call("Identity", root)] = name

    def write(self) -> None:
        stack = list(reversed(self._results))
        while stack:
            if waiting := [
                x for x in map(self._resolved, stack[-1].inputs) if isinstance(x, Call) and x not in self._names
            ]:
                stack += reversed(waiting)
            elif (done := stack.pop()) not in self._names:
                name, inputs = self._node_names.new(done.name or done.op), list(map(self._name_of, done.inputs))
                unused = [self._tensors.new(name) for _ in range(done.result)]
                self._names[done] = self._results.get(done) or self._tensors.new(name)
                outputs = [*unused, self._names[done]]
                self.nodes.append(helper.make_node(done.op, inputs, outputs, name, domain=done.domain, **done.attrs))


def _port(name: str, x: Node) -> ValueInfoProto:
    def size(dim: dims.Dim) -> int | str | None:
        is_named = isinstance(dim, Symbol) and not dim.name.startswith(dims.ANONYMOUS)
        return dim if isinstance(dim, int) else dim.name if isinstance(dim, Symbol) and is_named else None

    return helper.make_tensor_value_info(name, type_code(x.dtype), list(map(size, x.shape)))


def assemble(inputs: Sequence[Node], outputs: Mapping[str, Node], write: Callable[[Node], Value]) -> ModelProto:
    """`write` gives the value of any node but an input."""
    assembler = _Assembler(write, [*(x.name for x in inputs), *outputs])
    for name, x in outputs.items():
        assembler.name_result(x, name)
    assembler.write()
    ports = [_port(x.name, x) for x in inputs], [_port(*pair) for pair in outputs.items()]
    graph = helper.make_graph(assembler.nodes, "main", *ports, assembler.constants)
    domains = {"": OPSET, **{node.domain: 1 for node in assembler.nodes if node.domain}}
    opsets = [helper.make_opsetid(*pair) for pair in domains.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="relayq")
