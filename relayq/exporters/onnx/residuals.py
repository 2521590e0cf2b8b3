"""Tells the residual inputs of a sum from its main branch, and finds their ranges."""

from __future__ import annotations

import numpy as np

from ...ir import Array, Graph, Node
from ...ir.intervals import interval
from ...ir.quantized import QuantizedLayer, Requantize
from ...ir.types import BYTE_DTYPES
from . import qdq


def depths(graph: Graph) -> dict[Node, int]:
    """Counts the layers on the longest path to each node. A shortcut has fewer than the branch that it skips."""
    found: dict[Node, int] = {}
    for node in graph.nodes:
        found[node] = isinstance(node, QuantizedLayer) + max((found[x] for x in node.inputs), default=0)
    return found


def range_from_readers(graph: Graph, node: Node) -> tuple[Array, Array] | None:
    """Returns the ends of a float tensor's calibrated range, if an op rounds all of it to 8 bits for a layer."""
    for reader in graph.users.get(node, ()):
        if not (isinstance(reader, Requantize) and reader.dtype in BYTE_DTYPES and len(reader.inputs) == 1):
            continue
        [scale] = reader.scales
        # What a clip discards may lie far beyond the type's range.
        reached = [end * scale + reader.bias for end in interval(node)] if scale.all() else None
        if reached and (np.minimum(*reached) >= reader.low).all() and (np.maximum(*reached) <= reader.high).all():
            low, high = ((end - reader.bias) / scale for end in qdq.ends(reader.out_type))
            return low, high
    return None
