"""Decides which tensors reach memory. Each that does is the result of one kernel."""

from __future__ import annotations

from dataclasses import dataclass

from ..ir import Graph, Node, Shape, ops
from ..ir.graph import topological
from ..ir.types import BYTE_DTYPES

_CHEAP = (ops.Cast, ops.Add, ops.Subtract, ops.Multiply)
_LONGEST_REPEATED_CHAIN = 5
# LLVM's time grows faster than a loop's body, and a layer repeats its epilogue for each vector of a tile.
MAX_INLINED = 64


def is_anchor(node: Node) -> bool:
    """Return whether a kernel is built around this op. The elementwise ops after it are its epilogue."""
    return isinstance(node, ops.Op) and not isinstance(node, ops.Elementwise | ops.View | ops.Pad | ops.Concatenate)


@dataclass(frozen=True)
class Kernel:
    result: Node
    anchor: Node | None
    inlined: frozenset[Node]  # the elementwise ops that it computes on the way, `result` among them
    partner: Node | None = None  # a second layer that it computes, whose result only its epilogue reads

    @property
    def anchors(self) -> list[Node]:
        return [node for node in (self.anchor, self.partner) if node]

    def operands(self, root: Node) -> list[Node]:
        """Return the stored tensors that the elementwise expression of `root` reads."""
        members = topological([root], stop=lambda node: node not in self.inlined)
        reached = [source for member in members for source in member.inputs] or [root]
        return [node for node in dict.fromkeys(reached) if node not in self.inlined and node not in self.anchors]

    @property
    def reads(self) -> list[Node]:
        sources = (source for anchor in self.anchors for source in anchor.inputs)
        return [node for root in (self.result, *sources) for node in self.operands(root)]

    @property
    def name(self) -> str:
        named = (node.name for node in (self.anchor, self.result, *topological(self.inlined, self._outside)) if node)
        return next(filter(None, named), "")

    def _outside(self, node: Node) -> bool:
        return node not in self.inlined


def _is_cheaper_to_repeat(node: Node) -> bool:
    """Return whether `node` is a few ops from an 8-bit tensor, which is a quarter of its size to read."""
    for _ in range(_LONGEST_REPEATED_CHAIN):
        sources = [source for source in node.inputs if not source.is_const]
        if node.dtype in BYTE_DTYPES or len(sources) != 1 or not isinstance(node, _CHEAP):
            return False
        node = sources[0]
        if node.dtype in BYTE_DTYPES:
            return True
    return False


def fuse(graph: Graph) -> dict[Node, Kernel]:
    """Return the kernel of each computed tensor that is stored."""
    # A host is where an expression is evaluated: in a kernel's epilogue, or in the loop of a reduction.
    hosts: dict[Node, set[Node]] = {}
    anchors: dict[Node, Node] = {}
    members: dict[Node, set[Node]] = {}
    roots: list[Node] = []

    def space(host: Node) -> Shape:
        return (host.inputs[0] if isinstance(host, ops.Reduction) else host).shape

    for node in reversed(graph.nodes):
        if not isinstance(node, ops.Elementwise) and not is_anchor(node):
            continue
        users = graph.users[node]
        can_inline = node not in graph.outputs and all(user in hosts for user in users)
        wanted_by = set().union(*(hosts[user] for user in users)) if can_inline else set()
        if any(space(host) != node.shape for host in wanted_by):
            wanted_by = set()
        if isinstance(node, ops.Elementwise):
            is_full = any(len(members.get(host, ())) >= MAX_INLINED for host in wanted_by)
            if is_full or (len(wanted_by) != 1 and not (wanted_by and _is_cheaper_to_repeat(node))):
                wanted_by = {node}
                roots.append(node)
            hosts[node] = wanted_by
            for host in wanted_by:
                members.setdefault(host, set()).add(node)
            continue
        host = wanted_by.pop() if len(wanted_by) == 1 else node
        if host in anchors or not isinstance(host, ops.Elementwise):
            host = node
            roots.append(node)
        anchors[host] = node
        if isinstance(node, ops.Reduction):
            hosts[node] = {node}

    return {
        root: Kernel(
            root, anchors.get(root), frozenset(members.get(root, set()) | members.get(anchors.get(root, root), set()))
        )
        for root in roots
    }
