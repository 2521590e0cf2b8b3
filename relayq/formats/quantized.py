"""Reads a float module, or a quantized one of any version."""

from __future__ import annotations

from collections.abc import Sequence

from ..compat import Module
from ..dialects import dialect
from ..ir import Graph, quantized
from ..ir.passes import simplify
from ..ir.quantization import QuantType
from . import metadata
from .legacy import lowered_ops, whole_ops


def _input_types(graph: Graph) -> dict[str, Sequence[QuantType]]:
    mod = graph.origin.module if graph.origin else None
    records = metadata.read(mod) if mod is not None and metadata.is_quantized(mod) else ()
    return {record.name: record.inputs for record in records}


def for_compiler(graph: Graph) -> Graph:
    """Returns a graph that was read from a module, with its quantized ops lowered."""
    return quantized.lower(lowered_ops.recover(graph))


def read_lowered(mod: Module, params: object = None) -> Graph:
    """Returns the entry point as the compiler takes it, with the scales that its checks of inputs need."""
    graph = dialect.read(mod, params)
    return quantized.lower(lowered_ops.recover(graph, _input_types(graph)))


def with_whole_ops(graph: Graph) -> Graph:
    """Returns a graph that was read from a module, in which even the ops that the module doesn't name are whole."""
    input_types = _input_types(graph)
    return whole_ops.with_whole_ops(simplify.absorb_reshapes(lowered_ops.recover(graph, input_types)), input_types)
