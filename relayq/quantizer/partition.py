"""The partition stage: decides which ops stay float, and records why."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Sequence

from ..config import QConfig
from ..errors import QuantizationError, suggestion
from ..ir import Graph, Node, traits
from ..rules.registry import ANNOTATE, PARTITION, REALIZE

SKIPPED = "skipped by "
# Relay's and Relax's names for what the graph reads as each canonical op.
_SPELLINGS = {
    "nn.dense": ("nn.matmul", "matmul"),
    "nn.batch_matmul": ("matmul",),
    "add": ("nn.bias_add", "nn.batch_norm"),
    "multiply": ("nn.batch_norm",),
    "mean": ("nn.global_avg_pool2d", "nn.adaptive_avg_pool2d"),
    "max": ("nn.global_max_pool2d", "nn.adaptive_max_pool2d"),
    "reshape": ("nn.batch_flatten", "squeeze", "expand_dims", "flatten"),
    "strided_slice": ("split", "slice_like"),
    "take": ("nn.upsampling", "image.resize2d"),
    "transpose": ("permute_dims",),
    "concatenate": ("concat",),
}


def _spellings(node: Node) -> set[str]:
    names = {node.op_name + "_transpose" * node.attrs.get("transposed", False), *_SPELLINGS.get(node.op, ())}
    return {spelling for name in names for spelling in (name, name.removeprefix("nn."), f"relax.{name}")}


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def check_skips(graphs: Sequence[Graph], config: QConfig) -> None:
    """A name that matches nothing is a typo, and would leave a layer quantized that the user meant to keep."""
    nodes = [node for graph in graphs for node in graph.nodes if node.op not in ("var", "const")]
    names = [node.name for node in nodes]
    for pattern in config.skip_layers:
        if not any(_matches(name, [pattern]) for name in names):
            raise QuantizationError(
                f"skip_layers has {pattern!r}, which matches no layer.{suggestion(pattern, names)} "
                "`relayq.report` lists their names."
            )
    stand_ins = [Node(op, (), {"transposed": flag}, None) for op in ANNOTATE for flag in (False, op in traits.CONVS)]
    known = {spelling for node in (*nodes, *stand_ins) for spelling in _spellings(node)}
    for op in config.skip_ops:
        if op not in known:
            raise QuantizationError(
                f"skip_ops has {op!r}, which is not an op that relayq knows.{suggestion(op, known)}"
            )


def _option_that_skips(node: Node, conv_number: int | None, config: QConfig) -> str | None:
    spellings = _spellings(node)
    applies = {
        "skip_layers": _matches(node.name, config.skip_layers),
        "skip_ops": not spellings.isdisjoint(config.skip_ops),
        "skip_conv_layers": conv_number in config.skip_conv_layers,
        "skip_k_conv": conv_number is not None and conv_number < config.skip_k_conv,
        "skip_dense_layer": config.skip_dense_layer and node.op == "nn.dense",
        "debug_enabled_ops": config.debug_enabled_ops is not None and spellings.isdisjoint(config.debug_enabled_ops),
    }
    return next((option for option, skips in applies.items() if skips), None)


def _reason(node: Node, config: QConfig) -> str | None:
    op = node.op_name
    if node.op == "opaque" and op in traits.CANONICAL:
        return f"relayq has no rule for this form of {op}"
    if op not in ANNOTATE or op not in REALIZE:
        half = "annotate" if op in REALIZE else "realize" if op in ANNOTATE else ""
        return f"{op} has no {half and half + ' '}rule"
    tensors = [node, *(source for source in node.inputs if source.is_float)]
    if not node.is_tensor or any(x.dtype != "float32" or not x.size for x in tensors):
        return "only float32 tensors with elements are quantized"
    return PARTITION[op](node, config) if op in PARTITION else None


def computes_floats(node: Node) -> bool:
    is_op = node.op not in ("var", "const", "tuple_getitem")
    return is_op and (node.is_float or (not node.is_tensor and any(source.is_float for source in node.inputs)))


def partition(graph: Graph, config: QConfig) -> dict[Node, str]:
    """The reason for each float op that stays so. Every other op that `computes_floats` is quantized."""
    convs = [node for node in graph.nodes if node.op in traits.CONVS and not node.attrs.get("transposed")]
    numbers = {node: number for number, node in enumerate(convs)}
    reasons = {}
    for node in filter(computes_floats, graph.nodes):
        option = _option_that_skips(node, numbers.get(node), config)
        if reason := (SKIPPED + option if option else _reason(node, config)):
            reasons[node] = reason
    return reasons
