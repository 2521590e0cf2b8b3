"""The annotate stage: gives each edge a kind, and finds the tensors that are rounded to 8 bits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ..config import QConfig, for_layer, input_options, is_integer_only
from ..ir import Graph, Node
from ..ir.branches import branches_of
from ..rules.registry import ANNOTATE, Annotation, Kind
from . import verify
from .partition import computes_floats


@dataclass(frozen=True)
class Annotations:
    of_op: Mapping[Node, Annotation]
    readers: Mapping[Node, list[Node]]  # of each tensor that is rounded, the ops that take it as an INPUT
    shared: frozenset[Node]  # the rounded tensors whose other readers take the rounded values too
    results: frozenset[Node]  # those that `store_lowbit_output` rounds


def _kinds_taken(user: Node, tensor: Node, of_op: Mapping[Node, Annotation]) -> set[Kind]:
    if user not in of_op:
        return {Kind.FLOAT}
    return {kind for source, kind in zip(user.inputs, of_op[user].inputs, strict=True) if source is tensor}


def annotate(graph: Graph, reasons: Mapping[Node, str], config: QConfig) -> Annotations:
    of_op = {}
    for node in graph.nodes:
        if computes_floats(node) and node not in reasons:
            of_op[node] = ANNOTATE[node.op_name](node, for_layer(config, node.name))
            verify.annotation(node, of_op[node])

    branches = branches_of(graph)

    def rounds_as_usual(user: Node, tensor: Node) -> bool:
        has_usual_options = input_options(for_layer(config, user.name)) == input_options(config)
        return has_usual_options and branches[user] == branches[tensor]

    readers: dict[Node, list[Node]] = {}
    shared: set[Node] = set()
    results: set[Node] = set()
    # Tensors that reach no output and no float op except through a rounding to 8 bits, so one more does little harm.
    tolerant: set[Node] = set()
    for tensor in reversed([node for node in graph.nodes if node.is_float]):
        taken = {user: _kinds_taken(user, tensor, of_op) for user in graph.users[tensor]}
        if tensor not in graph.outputs and all(
            (kinds == {Kind.INPUT} or (Kind.FLOAT not in kinds and user in tolerant)) and rounds_as_usual(user, tensor)
            for user, kinds in taken.items()
        ):
            tolerant.add(tensor)
        is_wide = tensor in of_op and of_op[tensor].output is Kind.ACTIVATION
        enters_integers = (
            not tensor.is_const and not is_wide and any(Kind.ACTIVATION in kinds for kinds in taken.values())
        )
        leaves_integers = is_wide and (tensor in graph.outputs or any(Kind.FLOAT in kinds for kinds in taken.values()))
        if leaves_integers and config.store_lowbit_output:
            results.add(tensor)
        must_share = (enters_integers and is_integer_only(config)) or tensor in results
        narrow_readers = [user for user, kinds in taken.items() if Kind.INPUT in kinds]
        if narrow_readers or must_share:
            readers[tensor] = narrow_readers
            if must_share or (is_wide and tensor in tolerant):
                shared.add(tensor)
    return Annotations(of_op, dict(reversed(readers.items())), frozenset(shared), frozenset(results))
