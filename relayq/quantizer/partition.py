"""The partition stage: decides which ops stay float, and records why."""

from __future__ import annotations

from collections.abc import Sequence

from ..config import QConfig, for_layer, is_integer_only, matches
from ..errors import QuantizationError, suggestion
from ..ir import Graph, Node, ops
from ..rules import embeddings
from ..rules.registry import ANNOTATE, PARTITION, REALIZE
from .decisions import REASON, deciding_ops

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


def op_as_users_know_it(node: Node) -> str:
    return node.op_name + "_transpose" * (isinstance(node, ops.Conv) and node.transposed)


def _spellings(op: str, may_be_read_from_others: bool = True) -> set[str]:
    names = {op, *_SPELLINGS.get(op, ())} if may_be_read_from_others else {op}
    return {spelling for name in names for spelling in (name, name.removeprefix("nn."), f"relax.{name}")}


def _check_layer_options(nodes: Sequence[Node], config: QConfig) -> None:
    for pattern, options in config.layer_options:
        matched, own = [node for node in nodes if matches(node.name, [pattern])], dict(options)
        groups = [name for name in ("weight_group_size", "input_group_size") if own.get(name)]
        if groups and not any(isinstance(node, ops.Dense) for node in matched):
            raise QuantizationError(
                f"layer_options gives {pattern!r} a {groups[0]}, which only dense layers take. Drop it."
            )
        if own and all(map(embeddings.is_lookup, matched)):
            raise QuantizationError(
                f"layer_options has {pattern!r}, but an embedding table takes no options: it has 8 bits and a scale "
                "for each row. skip_layers keeps it float."
            )


def check_names(graphs: Sequence[Graph], config: QConfig) -> None:
    """A name that matches nothing is a typo, and would leave a layer otherwise than the user meant."""
    nodes = [node for graph in graphs for node in graph.nodes if not node.is_leaf]
    names = [node.name for node in nodes]
    given = [("skip_layers", x) for x in config.skip_layers] + [("layer_options", x) for x, _ in config.layer_options]
    for option, pattern in given:
        if not any(matches(name, [pattern]) for name in names):
            raise QuantizationError(
                f"{option} has {pattern!r}, which matches no layer.{suggestion(pattern, names)} "
                "`relayq.report` lists their names."
            )
    _check_layer_options(nodes, config)
    known_ops = {*map(op_as_users_know_it, nodes), *ANNOTATE, *(f"{conv}_transpose" for conv in ops.Conv.names())}
    known = {spelling for op in known_ops for spelling in _spellings(op)}
    for op in config.skip_ops:
        if op not in known:
            raise QuantizationError(
                f"skip_ops has {op!r}, which is not an op that relayq knows.{suggestion(op, known)}"
            )


def _option_that_skips(node: Node, conv_number: int | None, config: QConfig) -> str | None:
    spellings = _spellings(op_as_users_know_it(node), not isinstance(node, ops.Opaque))
    applies = {
        "skip_layers": matches(node.name, config.skip_layers),
        "skip_ops": not spellings.isdisjoint(config.skip_ops),
        "skip_conv_layers": conv_number in config.skip_conv_layers,
        "skip_k_conv": conv_number is not None and conv_number < config.skip_k_conv,
        "skip_dense_layer": config.skip_dense_layer and isinstance(node, ops.Dense),
        "debug_enabled_ops": config.debug_enabled_ops is not None and spellings.isdisjoint(config.debug_enabled_ops),
    }
    return next((option for option, skips in applies.items() if skips), None)


def _reason(node: Node, config: QConfig) -> str | None:
    op = node.op_name
    if isinstance(node, ops.Opaque) and op in ops.OPS.keys() - ops.If.names():
        return f"relayq has no rule for this form of {op}"
    if op not in ANNOTATE or op not in REALIZE:
        half = "annotate" if op in REALIZE else "realize" if op in ANNOTATE else ""
        return f"{op} has no {half and half + ' '}rule"
    tensors = [node, *(source for source in node.inputs if source.is_float)]
    if not node.is_tensor or any(x.dtype != "float32" or not x.size for x in tensors):
        return "only float32 tensors with elements are quantized"
    return PARTITION[op](node, config) if op in PARTITION else None


def computes_floats(node: Node) -> bool:
    is_op = not isinstance(node, ops.Var | ops.Constant | ops.TupleGetItem)
    return is_op and (node.is_float or (not node.is_tensor and any(source.is_float for source in node.inputs)))


def partition(graph: Graph, config: QConfig, reason_for_all: str = "") -> dict[Node, str]:
    """The reason for each float op that stays so. Every other op that `computes_floats` is quantized."""
    convs = [node for node in graph.nodes if isinstance(node, ops.Conv) and not node.transposed]
    numbers: dict[Node, int] = {node: number for number, node in enumerate(convs)}
    reasons, deciding = {}, set() if is_integer_only(config) else deciding_ops(graph)
    for node in filter(computes_floats, graph.nodes):
        option = _option_that_skips(node, numbers.get(node), config)
        if reason := (SKIPPED + option if option else _reason(node, for_layer(config, node.name))):
            reasons[node] = reason
        elif (reason_for_all or node in deciding) and not matches(node.name, [x for x, _ in config.layer_options]):
            reasons[node] = reason_for_all or REASON
    return reasons
