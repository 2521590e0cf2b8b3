"""Walks an ONNX graph, with its subgraphs and functions, and converts each node that the outputs need."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, helper

from ...aliases import Untyped
from ...dialects.tensor import Tensor
from ...errors import QuantizationError
from ...ir import Dim, ops
from . import converters, files, schemas  # noqa: F401  The converters register themselves.
from .converters.quantized import carry_rounding
from .expansion import FunctionKey, Unrolling, check_inlined_size, domain_of, subgraphs
from .registry import CONVERTERS, OnnxCall, QuantizationInfo, Value

# They change no result in inference, or only its precision, which is float32 or better throughout.
_WITHOUT_EFFECT = {
    "consumed_inputs",
    "is_test",
    "momentum",
    "saturate",
    "round_mode",
    "seed",
    "stash_type",
    "precision",
}
_DEEPEST_CALL = 64


class Refusal(QuantizationError):
    """Says why one node can't be read."""

    def __init__(self, node: NodeProto, opset: int | None, reason: str) -> None:
        op = f"{node.domain}.{node.op_type}" if domain_of(node) else node.op_type
        which = repr(node.name) if node.name else f"that gives {next(filter(None, node.output), '')!r}"
        super().__init__(f"The node {which} ({op}, opset {opset}) can't be read: {reason.rstrip('.')}.")
        self.reason = reason


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in imports}


def names_read(node: NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {
            *(x.name for x in (*graph.input, *graph.initializer)),
            *(x for inner in graph.node for x in inner.output),
        }
        read = [*(name for inner in graph.node for name in names_read(inner)), *(x.name for x in graph.output)]
        yield from (name for name in read if name not in own)


def in_order(nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[int]:
    """Return the positions of those that `outputs` need, operands first. Some tools don't sort a graph."""
    makers = {name: position for position, node in enumerate(nodes) for name in node.output if name}
    order: list[int] = []
    seen: set[int] = set()
    stack = [(makers[name], False) for name in reversed(outputs) if name in makers]
    while stack:
        position, is_expanded = stack.pop()
        if is_expanded:
            order.append(position)
        elif position not in seen:
            seen.add(position)
            stack.append((position, True))
            stack += [(makers[name], False) for name in reversed([*names_read(nodes[position])]) if name in makers]
    return order


@dataclass
class Reader:
    """Reads one graph or function body."""

    model_path: Path | None
    functions: Mapping[FunctionKey, FunctionProto]
    quantized: QuantizationInfo
    unrolling: Unrolling
    opsets: Mapping[str, int]
    values: collections.ChainMap[str, Value | onnx.TensorProto] = field(default_factory=collections.ChainMap)
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)  # a function's attributes
    prefix: str = ""
    depth: int = 0
    fixed_dims: dict[Dim, int] = field(default_factory=dict)
    place: tuple[str, ...] = ()
    iterations: tuple[Tensor, ...] = ()

    @staticmethod
    def of(model: onnx.ModelProto, model_path: Path | None, quantized: QuantizationInfo) -> Reader:
        functions = {(domain_of(x), x.name, x.overload): x for x in model.functions}
        check_inlined_size(model, functions)
        return Reader(model_path, functions, quantized, Unrolling(), _opsets(model.opset_import))

    def run_graph(
        self, graph: GraphProto, inputs: Mapping[str, Value], prefix: str = "", outputs: Sequence[str] = ()
    ) -> list[Value]:
        """Return the values of `outputs`, by default the graph's own."""
        sparse = {x.values.name: Tensor(files.sparse_constant(x, self.model_path)) for x in graph.sparse_initializer}
        values = self.values.new_child({**{x.name: x for x in graph.initializer}, **sparse, **inputs})
        inner = replace(self, values=values, prefix=self.prefix + prefix)
        return inner._run(graph.node, outputs or [x.name for x in graph.output])

    def run_subgraph(
        self, graph: GraphProto, inputs: Sequence[Value], prefix: str = "", iteration: Tensor | None = None
    ) -> list[Value]:
        if len(inputs) > len(graph.input):
            raise ValueError(f"its body takes {len(graph.input)} inputs, and is given {len(inputs)}")
        inner = self if iteration is None else replace(self, iterations=(*self.iterations, iteration))
        return inner.run_graph(graph, {port.name: x for port, x in zip(graph.input, inputs, strict=False)}, prefix)

    def _run(self, nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[Value]:
        for node in (nodes[position] for position in in_order(nodes, outputs)):
            try:
                self.values.update(zip(node.output, self._results(node), strict=False))
            except QuantizationError:
                raise
            except (ValueError, TypeError, LookupError, ArithmeticError) as error:
                raise Refusal(node, self.opsets.get(domain_of(node)), str(error)) from error
        return list(map(self._value, outputs))

    def _value(self, name: str) -> Value:
        if name and name not in self.values:
            raise ValueError(f"nothing gives {name!r}")
        if isinstance(value := self.values[name] if name else None, onnx.TensorProto):
            # Where it was defined, so that every iteration of a loop shares it.
            next(scope for scope in self.values.maps if name in scope)[name] = value = self._constant(value)
        return value

    def _constant(self, proto: onnx.TensorProto) -> Tensor:
        kind = files.type_name(proto.data_type)
        return Tensor(files.constant(proto, self.model_path), kind if kind.endswith("int4") else "")

    def _attribute(self, attribute: AttributeProto) -> Untyped:
        match value := helper.get_attribute_value(attribute):
            case bytes():
                return value.decode()
            case [bytes(), *_]:
                return [text.decode() for text in value]
            case onnx.TensorProto():
                return self._constant(value)
            case onnx.SparseTensorProto():
                return Tensor(files.sparse_constant(value, self.model_path))
        return value

    def _with_arguments(self, node: NodeProto) -> NodeProto:
        """Bind the node's attributes that refer to those of its function."""
        if not any(attribute.ref_attr_name for attribute in node.attribute):
            return node
        bound = helper.make_node(node.op_type, node.input, node.output, node.name, None, node.domain, node.overload)
        for attribute in node.attribute:
            if given := self.arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
                bound.attribute.append(given)
                bound.attribute[-1].name = attribute.name
        return bound

    def _results(self, node: NodeProto) -> Sequence[Value]:
        node, domain, inputs = self._with_arguments(node), domain_of(node), list(map(self._value, node.input))
        name = self.prefix + (node.name or node.op_type) if self.prefix else node.name
        if function := self.functions.get((domain, node.op_type, node.overload)):
            return self._call(function, node, name, inputs, {x.name: x for x in function.attribute_proto})
        if (opset := self.opsets.get(domain)) is None:
            raise ValueError("the model imports no opset of its domain")
        schema = schemas.find(node.op_type, opset, domain)
        if (domain, node.op_type) in CONVERTERS:
            results = self._convert(node, name, opset, inputs, schemas.defaults(schema))
        elif schema and (body := schemas.function_body(schema, node, opset, inputs)):
            try:
                results = self._call(body, node, name, inputs, schemas.defaults(schema))
            except Refusal as inner:
                raise ValueError(inner.reason) from inner
        else:
            results = self._evaluate(node, opset, inputs, is_known=bool(schema))
        if any(node.output[len(results) :]):
            raise ValueError(f"relayq gives only its first {len(results)} results")
        return [x.named(name) if isinstance(x, Tensor) and x not in inputs else x for x in results]

    def _convert(
        self, node: NodeProto, name: str, opset: int, inputs: Sequence[Value], defaults: Mapping[str, AttributeProto]
    ) -> Sequence[Value]:
        attrs = {attribute.name: self._attribute(attribute) for attribute in node.attribute}
        scope = replace(self, place=(*self.place, *node.output))
        call = OnnxCall(node.op_type, name, opset, inputs, attrs, node.output, scope)
        convert = CONVERTERS[domain_of(node), node.op_type]
        results = convert(call)
        for key in attrs.keys() - call.read - _WITHOUT_EFFECT:
            if key not in defaults or attrs[key] != self._attribute(defaults[key]):
                raise ValueError(f"relayq lacks {key}={attrs[key]!r}")
        for position, operand in enumerate(inputs):
            if operand is not None and position not in call.read:
                raise ValueError(f"relayq can't take its operand {position}, {node.input[position]!r}")
        return carry_rounding(call, convert, results if isinstance(results, tuple) else (results,))

    def _call(
        self,
        function: FunctionProto,
        node: NodeProto,
        name: str,
        inputs: Sequence[Value],
        defaults: Mapping[str, AttributeProto],
    ) -> list[Value]:
        if self.depth == _DEEPEST_CALL:
            raise ValueError("it calls itself")
        given = {**dict.fromkeys(function.input), **dict(zip(function.input, inputs, strict=False))}
        inner = replace(
            self,
            opsets={**self.opsets, **_opsets(function.opset_import)},
            values=collections.ChainMap(dict(given)),
            arguments={**defaults, **{attribute.name: attribute for attribute in node.attribute}},
            prefix=f"{name or node.op_type}/",
            depth=self.depth + 1,
            place=(*self.place, *node.output),
        )
        return inner._run(
            function.node, [x if used else "" for x, used in zip(function.output, node.output, strict=False)]
        )

    def _evaluate(self, node: NodeProto, opset: int, inputs: Sequence[Value], is_known: bool) -> list[Value]:
        constants = [x for x in inputs if x is None or (isinstance(x, Tensor) and x.is_const)]
        # ONNX's reference would look for external data in the working folder.
        can_evaluate = is_known and len(constants) == len(inputs) and not files.has_external_data(node)
        results = schemas.evaluate(node, opset, constants) if can_evaluate else None
        if results is not None and all(x.dtype.kind in "biuf" for x in results):
            return [Tensor(ops.const(x, "float32" if x.dtype == "float16" else None)) for x in results]
        if not domain_of(node) and opset > onnx.defs.onnx_opset_version():
            raise ValueError(f"onnx {onnx.__version__} doesn't know that opset. Upgrade it, or export an earlier one")
        raise ValueError("relayq lacks this op. Export the model without it")
