"""Readies a float graph: checks it, folds what is constant, and gives every op a name of its own."""

from __future__ import annotations

import itertools
from collections import Counter

import numpy as np

from ..compiler.jit import Probe
from ..dialects.canonical import DialectCall, canonicalize
from ..dialects.reading import packed
from ..errors import QuantizationError
from ..ir import Graph, Node, ops, traits
from ..ir.ops import is_layer
from ..ir.passes import layout, simplify
from ..ir.passes.manager import Pass, run_passes
from ..ir.types import BYTE_DTYPES
from . import float16

# Opaque nodes that are not plain functions of their inputs.
_EXPRESSIONS = {"call", "function", "globalvar", "let", "refcreate", "refread", "refwrite"}
_NOT_FOLDED = traits.EXTERNAL_CALLS | traits.RANDOM | traits.QUANTIZED | _EXPRESSIONS


def refuse_quantized(graph: Graph) -> None:
    for node in graph.nodes:
        multiplies_bytes = is_layer(node) and any(x.is_tensor and x.dtype in BYTE_DTYPES for x in node.inputs)
        if multiplies_bytes or isinstance(node, ops.QuantizedOp) or node.op_name in traits.QUANTIZED:
            raise QuantizationError(
                f"The module is already quantized: it has {node.op_name} on 8-bit data. "
                "Pass it to `relayq.build` as it is, or quantize the float model."
            )


def _fold_opaque_constants(graph: Graph) -> Graph:
    """Canonical ops fold as they are read. Weights that pass through other ops need TVM to run those."""
    constant: set[Node] = set()
    for node in graph.nodes:
        is_pure = not (
            isinstance(node, ops.Opaque) and (node.is_impure or node.is_symbolic or node.op_name in _NOT_FOLDED)
        )
        if node.is_const or (
            not isinstance(node, ops.Var | ops.RunNumber)
            and is_pure
            and node.is_static
            and constant.issuperset(node.inputs)
        ):
            constant.add(node)
    results = [
        node
        for node in graph.nodes
        if node in constant and node.is_tensor and not node.is_const and not constant.issuperset(graph.users[node])
    ]
    if not results:
        return graph
    values = dict(zip(results, Probe(Graph((), (), (), graph.origin), results).run([]), strict=True))
    return graph.rewrite(lambda node, new: ops.const(values[node]) if node in values else ops.rebuild(node, new))


def _use_trained_statistics(graph: Graph) -> Graph:
    """Relax's `from_fx` leaves batch norms in training mode, for DecomposeOpsForInference to change, as this does.

    A norm that is meant to use its batch's statistics has placeholders for trained ones, or reads its updates of them.
    """

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        if not (isinstance(new, ops.Opaque) and new.op_name == "nn.batch_norm" and new.arguments.get("training")):
            return new
        mean, variance = inputs[3:]
        is_trained = mean.is_const and variance.is_const and (mean.value.any() or (variance.value != 1).any())
        if not is_trained or any(not isinstance(x, ops.TupleGetItem) or x.index for x in graph.users[node]):
            return new
        result = canonicalize(
            DialectCall(new.op_name, inputs, {**new.arguments, "training": False}, new.type, new.name)
        )
        return new if result is None else packed(result)

    return graph.rewrite(visit)


def name_nodes(graph: Graph) -> Graph:
    """Layers choose first. One that has no name takes that of its weights, or else its op and number."""
    names: dict[Node, str] = {}
    taken, counts = {node.name for node in graph.inputs}, Counter[str]()
    for node in sorted(graph.nodes, key=lambda node: not is_layer(node)):
        if not node.is_leaf:
            op = node.op_name.rpartition(".")[2]
            weights = node.inputs[1].name if isinstance(node, ops.Layer) and node.inputs[1].is_const else ""
            base = node.name or weights.removesuffix("weight").rstrip("._/") or f"{op}_{counts[op]}"
            choices = itertools.chain([base], (f"{base}#{number}" for number in itertools.count(2)))
            names[node] = next(name for name in choices if name not in taken)
            taken.add(names[node])
            counts[op] += 1
    return graph.rewrite(lambda node, inputs: ops.rebuild(node, inputs).named(names[node]))


def _refuse_broken_weights(graph: Graph) -> Graph:
    for node in name_nodes(graph).nodes:
        if not is_layer(node) and not isinstance(
            node, ops.Add | ops.Subtract | ops.Multiply | ops.Normalization | ops.Take
        ):
            continue
        # Adding minus infinity is how a mask works.
        mask = -np.inf if isinstance(node, ops.Add) else np.inf if isinstance(node, ops.Subtract) else 0
        for constant in (x for x in node.inputs if x.is_const and x.is_float):
            if not (np.isfinite(constant.value) | (constant.value == mask)).all():
                reader = node.name or node.op_name
                raise QuantizationError(
                    f"The weights {constant.name and repr(constant.name) + ' '}of {reader} hold NaN or infinity, "
                    "so the float model is broken. Check its training or export."
                )
    return graph


PASSES = [
    Pass("fold_opaque_constants", _fold_opaque_constants),
    Pass("use_trained_statistics", _use_trained_statistics),
    Pass("to_float32", float16.to_float32),
    Pass("absorb_reshapes", simplify.absorb_reshapes),
    Pass("sink_transposes", layout.sink_transposes),
    Pass("refuse_broken_weights", _refuse_broken_weights),
    Pass("fold_scales", simplify.fold_scales),
    Pass("merge_duplicates", simplify.merge_duplicates),
    Pass("share_weights", simplify.share_weights),
    Pass("name_nodes", name_nodes),
]


def prepare(graph: Graph) -> Graph:
    return run_passes("prepare", PASSES, graph)
