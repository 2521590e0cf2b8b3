"""Imports MXNet and Gluon models. apache-tvm has no importer for them, so this one serves both dialects."""

from __future__ import annotations

import ast
import contextlib
import ctypes
import importlib.util
import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ...aliases import Json, Untyped
from ...compat import HAS_RELAY, Module
from ...data.arrays import to_numpy
from ...dialects import dialect
from ...errors import QuantizationError, suggestion
from ...formats import output_names
from ...ir import Array, Graph, Node, ops
from . import boxes  # noqa: F401  It registers its converters.
from .converters import CONVERTERS, MXNetCall


def _load_apart_from_tvm() -> None:
    """TVM 0.19 exports C++ symbols that MXNet would take for its own, and then fail to read any symbol file."""
    spec = importlib.util.find_spec("mxnet")
    if spec and spec.origin and hasattr(os, "RTLD_DEEPBIND"):
        with contextlib.suppress(OSError):  # a build that lies elsewhere is left to the import
            ctypes.CDLL(str(Path(spec.origin).with_name("libmxnet.so")), os.RTLD_DEEPBIND)


def import_mxnet() -> Untyped:
    if HAS_RELAY and "mxnet" not in sys.modules:
        _load_apart_from_tvm()
    if "bool" not in vars(np):
        np.bool = bool  # type: ignore[misc,assignment,unused-ignore]  # MXNet 1.9 imports this alias, which NumPy 1.24 dropped
    try:
        import mxnet
    except (ImportError, AttributeError) as error:
        raise ImportError(f'Reading MXNet needs `pip install mxnet==1.9.1 gluoncv "numpy<2"` ({error}).') from None
    return mxnet


def _trace(block: Untyped, shape: Mapping[str, Sequence[int]], dtype: str) -> tuple[Untyped, dict[str, Untyped]]:
    mx = import_mxnet()
    parameters = block.collect_params()
    try:
        values = {name: parameter.data() for name, parameter in parameters.items()}
    except mx.gluon.parameter.DeferredInitializationError:
        # Gluon shapes its parameters when it first runs.
        block(*(mx.nd.zeros(tuple(dims), dtype=dtype) for dims in shape.values()))
        values = {name: parameter.data() for name, parameter in parameters.items()}
    except RuntimeError:
        raise QuantizationError("The block has no weights. Call its `load_parameters` or `initialize` first.") from None
    results = block(*(mx.sym.var(name, dtype=dtype) for name in shape))
    return (mx.sym.Group(list(results)) if isinstance(results, tuple | list) else results), values


def _literal(text: str) -> object:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text.lower().lstrip("+-") in ("inf", "infinity", "nan"):
        return float(text)
    try:
        return ast.literal_eval(re.sub(r"(?<=\d)L\b", "", text.strip()))  # Python 2 wrote "(3L, 3L)"
    except (ValueError, SyntaxError):
        return text


def _output_shapes(
    symbol: Untyped, known: Mapping[str, Node], heads: Sequence[Json]
) -> dict[int, dict[int, tuple[int, ...]]]:
    """Return the shape of each result of each node, by MXNet's own inference."""
    try:
        _, shapes, _ = symbol.infer_shape_partial(**{name: node.dims for name, node in known.items()})
    except import_mxnet().MXNetError as error:
        raise QuantizationError(
            f"The input shapes don't fit the model: {str(error).strip().splitlines()[-1]}"
        ) from None
    by_node: dict[int, dict[int, tuple[int, ...]]] = defaultdict(dict)
    for (number, index, *_), dims in zip(heads, shapes, strict=True):
        by_node[number][index] = dims
    return by_node


def _check_inputs(nodes: Sequence[Json], shape: Mapping[str, object], values: Mapping[str, object]) -> None:
    free = [node["name"] for node in nodes if node["op"] == "null" and node["name"] not in values]
    for name in shape:
        if name not in free:
            raise QuantizationError(f"The model has no input {name!r}.{suggestion(name, free)}")
    if missing := [name for name in free if name not in shape and not name.endswith("label")]:
        raise QuantizationError(
            f"{missing[0]!r} is in neither `shape` nor `arg_params` and `aux_params`. Add it to one."
        )
    if unknown := sorted({node["op"] for node in nodes} - {"null", *CONVERTERS}):
        raise QuantizationError(f"from_mxnet can't convert {', '.join(unknown)}. Export the model to ONNX instead.")


def _convert(call: MXNetCall) -> list[Node]:
    # MXNet takes a size of 0 for an unknown one, so it can return an empty slice but not compute with it.
    if any(0 in x.dims for x in call.args) or (0 in call.shape and call.op not in ("slice", "crop")):
        raise QuantizationError(f"{call.op}, at {call.name!r}, reads or gives an empty tensor. Check its shapes.")
    converted = CONVERTERS[call.op](call)
    fields = converted if isinstance(converted, list) else [converted]
    if call.shape and fields[0].dims != call.shape:
        raise QuantizationError(
            f"from_mxnet can't convert {call.op} with {dict(call.attrs)}, at {call.name!r}: "
            f"its result would be {fields[0].dims}, and MXNet's is {call.shape}."
        )
    return [x if x.name or x.is_const else x.named(call.name) for x in fields]


def _selected(entries: Sequence[Json], nodes: Sequence[Json], results: Sequence[Sequence[Node]]) -> list[Node]:
    """Return the values that some of a symbol's `[node, index]` entries stand for. A loss's label has none."""
    for number, index, *_ in entries:
        if index >= len(results[number]) > 0:
            raise QuantizationError(
                f"from_mxnet converts only the first result of {nodes[number]['op']}, but the model uses another of "
                f"{nodes[number]['name']!r}. Drop its output_mean_var."
            )
    return [results[number][index] for number, index, *_ in entries if results[number]]


def from_mxnet(
    block: Untyped,
    shape: Mapping[str, Sequence[int]],
    dtype: str = "float32",
    arg_params: Mapping[str, object] | None = None,
    aux_params: Mapping[str, object] | None = None,
) -> tuple[Module, dict[str, Array]]:
    """Import a Gluon HybridBlock, or a symbol with its parameters, as `(mod, params)` in the installed TVM's dialect.

    `shape` has the shape of each input, by name. The weights are bound in `mod`, so `params` is empty.
    """
    mx = import_mxnet()
    if not isinstance(shape, Mapping):
        raise TypeError(f'`shape` must be a dict such as {{"data": (1, 3, 224, 224)}}, but it is {shape!r}.')
    if isinstance(block, mx.gluon.HybridBlock):
        symbol, values = _trace(block, shape, dtype)
    elif isinstance(block, mx.sym.Symbol):
        symbol, values = block, {**(arg_params or {}), **(aux_params or {})}
    else:
        raise TypeError(f"Expected a Gluon HybridBlock or an MXNet symbol, but got {type(block).__name__}.")
    everything = mx.sym.Group([symbol, symbol.get_internals()])
    description = json.loads(everything.tojson(remove_amp_cast=False))
    nodes, heads = description["nodes"], description["heads"]
    _check_inputs(nodes, shape, values)
    used = {node["name"] for node in nodes}
    leaves: dict[str, Node] = {
        name: ops.const(to_numpy(value, name), name=name) for name, value in values.items() if name in used
    }
    inputs = [ops.var(name, tuple(map(int, dims)), dtype) for name, dims in shape.items()]
    leaves.update({variable.name: variable for variable in inputs})

    results: list[list[Node]] = []
    shapes = _output_shapes(everything, leaves, heads)
    for position, node in enumerate(nodes):
        if node["op"] == "null":
            results.append([leaves[node["name"]]] if node["name"] in leaves else [])
            continue
        args = _selected(node["inputs"], nodes, results)
        attrs = {key: _literal(text) for key, text in node.get("attrs", {}).items()}
        results.append(_convert(MXNetCall(node["op"], node["name"], args, attrs, shapes[position])))
    outputs = _selected(heads[: len(symbol.list_outputs())], nodes, results)
    return output_names.attach(dialect.write(Graph.of(inputs, outputs)), symbol.list_outputs()), {}
