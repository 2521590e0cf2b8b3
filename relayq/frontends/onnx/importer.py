"""Reads an ONNX model into the graph, and writes the installed TVM's dialect from there."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from onnx import ModelProto, ValueInfoProto

from ...aliases import Json
from ...compat import Module
from ...dialects import dialect
from ...dialects.tensor import of
from ...errors import QuantizationError, suggestion
from ...formats import onnx_metadata, output_names
from ...ir import Dim, Graph, Node, Symbol, ops
from ...ir.shapes import sizes
from . import advice, files
from .converters.quantized import STATIC_OPS
from .expansion import all_nodes, domain_of
from .reader import Reader, Refusal, in_order, names_read
from .registry import QuantizationInfo, Value

Shapes = Mapping[str, Sequence[int]]


def _with_defaults(model: ModelProto) -> list[str]:
    """Return the inputs that have an initializer. Some exporters list every weight so."""
    constants = {x.name for x in (*model.graph.initializer, *(x.values for x in model.graph.sparse_initializer))}
    return [port.name for port in model.graph.input if port.name in constants]


def _inputs(model: ModelProto, named: Collection[str]) -> dict[str, ValueInfoProto]:
    """Return the model's inputs. One with a default is a constant instead, unless it is `named`."""
    constants = set(_with_defaults(model)).difference(named)
    return {port.name: port for port in model.graph.input if port.name not in constants}


def dynamic_dimensions(model: ModelProto, named: Collection[str]) -> dict[str, list[int | None]]:
    """Return each input's shape, with None for a dynamic dimension. Some exporters write 0 or -1 for one."""
    shapes = {name: port.type.tensor_type.shape.dim for name, port in _inputs(model, named).items()}
    return {name: [dim.dim_value if dim.dim_value > 0 else None for dim in dims] for name, dims in shapes.items()}


def _properties(model: ModelProto) -> Json:
    """Return the model's descriptive fields, which serving code reads, as for a detector's class names."""
    fields = {name: getattr(model, name) for name in ("doc_string", "domain", "model_version")}
    fields["metadata_props"] = [{"key": x.key, "value": x.value} for x in model.metadata_props]
    return {name: value for name, value in fields.items() if value}


def _outer_dtype(port: ValueInfoProto) -> str:
    """NumPy has no bfloat16."""
    kind = files.type_name(port.type.tensor_type.elem_type)
    return kind if kind == "float16" else files.HELD_AS[kind]


def _shape(port: ValueInfoProto, given: Sequence[int] | None, suffix: str) -> tuple[Dim, ...]:
    declared = port.type.tensor_type
    if given is not None:
        if declared.HasField("shape") and len(declared.shape.dim) != len(given):
            raise ValueError(f"it has {len(declared.shape.dim)} dimensions, but its shape was given as {tuple(given)}")
        return tuple(map(int, given))
    if not declared.HasField("shape"):
        raise ValueError("the file states no shape for it. Give one in `shape`")

    def symbol(name: str) -> Symbol:
        # Relay can't check that dimensions of one name are equal, so there nothing may rely on that.
        return Symbol(name + suffix) if name not in ("", "?") and dialect.has_symbolic_shapes else Symbol()

    return tuple(dim.dim_value if dim.dim_value > 0 else symbol(dim.dim_param) for dim in declared.shape.dim)


def _variable(port: ValueInfoProto, shapes: Shapes, is_conditional: bool) -> Node:
    """Only a branch may read the input. Its dimensions' names may hold only there, as a merged decoder's do."""
    suffix = f" of {port.name}" * is_conditional
    try:
        if not port.type.HasField("tensor_type"):
            raise ValueError("it is not a tensor. Export the model with tensors for inputs")
        return ops.var(port.name, _shape(port, shapes.get(port.name), suffix), _outer_dtype(port))
    except ValueError as error:
        raise QuantizationError(f"Input {port.name!r} can't be read: {error}.") from None


def _outputs(port: ValueInfoProto, value: Value) -> list[Node]:
    if value is None:
        raise ValueError(f"its output {port.name!r} holds nothing")
    if isinstance(value, list):
        return [x.node for x in value]
    is_float16 = value.is_float and port.type.tensor_type.elem_type and _outer_dtype(port) == "float16"
    return [ops.cast(value.node, "float16") if is_float16 else value.node]


def _is_statically_quantized(model: ModelProto) -> bool:
    nodes = all_nodes([*model.graph.node, *(node for function in model.functions for node in function.node)])
    return any(node.op_type in STATIC_OPS for node in nodes)


def _cut_at(model: ModelProto, names: Sequence[str]) -> list[ValueInfoProto]:
    graph = model.graph
    if isinstance(names, str) or not names or len(set(names)) < len(names):
        raise QuantizationError(f"`outputs` must be a list of distinct tensors' names, but it is {names!r}.")
    known = [
        *(x.name for x in (*graph.input, *graph.initializer)),
        *(x for node in graph.node for x in node.output if x),
    ]
    for name in (name for name in names if name not in known):
        given = [repr(x) for node in graph.node if name and node.name == name for x in node.output if x]
        hint = f" That is a node, which gives {', '.join(given)}." if given else suggestion(name, known)
        raise QuantizationError(f"The model's main graph has no tensor {name!r}.{hint}")
    declared = {port.name: port for port in (*graph.value_info, *graph.input, *graph.output)}
    return [declared[name] if name in declared else ValueInfoProto(name=name) for name in names]


def _results(model: ModelProto, reader: Reader, inputs: Sequence[Node], names: Sequence[str]) -> list[Value]:
    try:
        with sizes.tracking():
            given = {x.name: of(x).astype("float32" if x.dtype == "float16" else x.dtype) for x in inputs}
            return reader.run_graph(model.graph, given, outputs=names)
    except Refusal as refusal:
        raise QuantizationError(f"{refusal}{advice.shapes_to_give(refusal, inputs)}") from refusal.__cause__


def _read(model: ModelProto, reader: Reader, shapes: Shapes, cuts: Sequence[str] | None) -> Module:
    ports, wanted = _inputs(model, shapes), model.graph.output if cuts is None else _cut_at(model, cuts)
    for name in shapes.keys() - ports.keys():
        raise QuantizationError(f"The model has no input {name!r}. Its inputs are: {', '.join(ports)}.")
    names = [port.name for port in wanted]
    needed = [model.graph.node[position] for position in in_order(model.graph.node, names)]
    read = {*names, *(name for node in needed for name in names_read(node))}
    has_branches = any(node.op_type == "If" for node in needed)
    conditional = read.difference(*(node.input for node in needed)) if has_branches else set()
    kept = (port for name, port in ports.items() if cuts is None or name in read)
    inputs = [_variable(port, shapes, port.name in conditional) for port in kept]
    results = _results(model, reader, inputs, names)
    if any(dim in reader.fixed_dims for x in inputs for dim in x.shape):
        # onnxruntime-genai's builder leaves the head size of the KV cache symbolic.
        inputs = [ops.var(x.name, tuple(reader.fixed_dims.get(dim, dim) for dim in x.shape), x.dtype) for x in inputs]
        results = _results(model, reader, inputs, names)
    outputs = [(port.name, x) for port, value in zip(wanted, results, strict=True) for x in _outputs(port, value)]
    try:
        mod = dialect.write(Graph.of(inputs, [x for _, x in outputs]))
    except advice.TVMS_ERRORS as error:
        firsts = _results(model, reader, inputs, [next(filter(None, node.output)) for node in needed])
        if not (refused := advice.first_that_tvm_refuses(inputs, needed, firsts)):
            raise
        node, reason = refused
        raise Refusal(node, reader.opsets.get(domain_of(node)), f"TVM refuses its operands: {reason}") from error
    mod = output_names.attach(mod, [name for name, _ in outputs])
    return onnx_metadata.attach(mod, [name for name in _with_defaults(model) if name not in ports], _properties(model))


def import_onnx(source: object, shapes: Shapes, outputs: Sequence[str] | None) -> tuple[Module, QuantizationInfo]:
    model, path = files.load_onnx(source)
    quantized = QuantizationInfo(_is_statically_quantized(model))
    try:
        return _read(model, Reader.of(model, path, quantized), shapes, outputs), quantized
    except QuantizationError:
        raise
    except advice.TVMS_ERRORS as error:
        cause = advice.last_line(error)
        raise QuantizationError(f"The model is not valid: {cause}. Check it with `onnx.checker`.") from error
