"""The passes that every device runs, in their order."""

from __future__ import annotations

from typing import Any

from ..ir import Graph, layout, simplify
from . import decompose, placement
from .signedness import set_signedness


def plan_for(graph: Graph, host: Any, lanes: int, data_dtype: str, channel_multiple: int = 1) -> placement.Plan:
    """For kernels that compute `lanes` output channels together, from 8-bit data of `data_dtype`.

    Raises Unsupported, naming the cause, for a graph that only TVM's virtual machine can run.
    """
    decompose.require_static(graph)
    graph = simplify.fold_scales(simplify.absorb_reshapes(decompose.lower_opaque(graph, host)))
    graph = set_signedness(decompose.merge_small_groups(decompose.decompose(graph), lanes), data_dtype)
    graph = decompose.pad_channels(graph, channel_multiple)
    graph = decompose.split_long_reductions(layout.sink_transposes(graph, channels_last=True))
    return placement.plan(decompose.nest_concatenations(simplify.merge_duplicates(graph)))
