"""Finds the branch of an `if` that each node lies in, and orders nodes for a writer that nests branches."""

from __future__ import annotations

import collections
import heapq
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from .graph import Graph
from .node import OUTSIDE, Branch, Node

T = TypeVar("T", bound=Hashable)


def branches_of(graph: Graph) -> dict[Node, Branch]:
    """For each node, the innermost branch that holds all its uses."""
    found = dict.fromkeys(graph.outputs, OUTSIDE)
    for node in reversed(graph.nodes):
        own = found.setdefault(node, OUTSIDE)
        for position, source in enumerate(node.inputs):
            use = own | inner if (inner := node.branch_of_operand(position)) else own
            found[source] = found[source] & use if source in found else use
    return found


def _unconditional(
    nodes: Sequence[T], results: Iterable[T], operands: Callable[[T], Sequence[T]], is_if: Callable[[T], bool]
) -> set[T]:
    found = dict.fromkeys(results, frozenset[tuple[T, int]]())
    for node in reversed(nodes):
        for position, source in enumerate(sources := operands(node)):
            use = found[node] | {(sources[0], position)} if position and is_if(node) else found[node]
            found[source] = found[source] & use if source in found else use
    return {node for node in nodes if not found[node]}


def in_scope(
    nodes: Sequence[T], results: Iterable[T], operands: Callable[[T], Sequence[T]], is_if: Callable[[T], bool]
) -> list[list[T]]:
    """Order those of the sorted `nodes` that `results` need whichever way their `if`s go.

    Each is alone in its list, except that the `if`s of one condition are together, so that a branch is written once.
    """
    if not any(map(is_if, nodes)):
        return [[node] for node in nodes]
    own, numbers = _unconditional(nodes, results, operands, is_if), {node: n for n, node in enumerate(nodes)}
    needs, users = dict[T, set[T]](), collections.defaultdict[T, list[T]](list)
    for node in nodes:
        needs[node] = set[T]().union(*({x} if x in own else needs[x] for x in operands(node) if x in numbers))
        for source in needs[node] if node in own else ():
            users[source].append(node)
    unwritten = collections.Counter(operands(node)[0] for node in own if is_if(node))
    ready, choices, order = sorted(numbers[x] for x in own if not needs[x]), dict[T, list[T]](), list[list[T]]()
    while ready or choices:
        if not ready:
            # A group is split only if one of its members needs another.
            whole = (condition for condition, members in choices.items() if len(members) == unwritten[condition])
            group = choices.pop(condition := next(whole, next(iter(choices))))
            unwritten[condition] -= len(group)
        elif is_if(node := nodes[heapq.heappop(ready)]):
            choices.setdefault(operands(node)[0], []).append(node)
            continue
        else:
            group = [node]
        order.append(group)
        for node in group:
            for user in users[node]:
                needs[user].remove(node)
                if not needs[user]:
                    heapq.heappush(ready, numbers[user])
    return order
