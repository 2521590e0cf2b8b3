"""Finds the layers whose inputs will leave the calibrated ranges, in ways that no dataset's samples can show.

They start as dynamic ones. The planner makes others dynamic, where it measures that this pays.
"""

from __future__ import annotations

from ...ir import Graph, Node, ops

# Below this many multiply-adds, finding the ranges at run time takes next to no time.
_FEW_MACS = 50_000_000


def _fixed_dims(x: Node) -> tuple[int | None, ...]:
    return tuple(dim if isinstance(dim, int) else None for dim in x.shape)


def _is_small_and_recurrent(graph: Graph) -> bool:
    """Return whether it is small, and either takes a state that it returned or repeats a dense layer."""
    layers = [x for x in graph.nodes if isinstance(x, ops.Layer)]
    inputs, outputs = ([x for x in side if x.is_float and x.rank > 1] for side in (graph.inputs, graph.outputs))
    has_state = min(len(inputs), len(outputs)) > 1 and any(
        _fixed_dims(x) == _fixed_dims(y) for x in inputs[1:] for y in outputs[1:]
    )
    repeats = any(isinstance(x, ops.Dense) and x.has_matrices and len(graph.users[x.inputs[1]]) > 2 for x in layers)
    return (has_state or repeats) and sum(x.macs for x in layers) < _FEW_MACS


def dynamic_layers(graph: Graph) -> dict[Node, str]:
    """Return those layers, each with the reason for the report."""
    layers = [x for x in graph.nodes if isinstance(x, ops.Layer)]
    # A stream's loudness, and so its state, drifts far from what was calibrated.
    if _is_small_and_recurrent(graph):
        return dict.fromkeys(layers, "it is dynamic, as the model is small and recurrent")
    # A few tokens of a transformer are far larger than the rest.
    has_attention = any(isinstance(x, ops.BatchMatmul) and not x.inputs[1].is_const for x in layers)
    by_token = (x for x in layers if not isinstance(x, ops.Conv) and (x.rank > 2 or has_attention))
    # A pooled image, as in squeeze-and-excitation, shows too little of its range, and costs nothing to measure.
    pooled = (x for x in layers if isinstance(x, ops.Conv) and all(size == 1 for size in x.inputs[0].shape[2:]))
    return {
        **dict.fromkeys(by_token, "it is dynamic, as its input's rows are tokens"),
        **dict.fromkeys(pooled, "it is dynamic, as its input is a pooled image"),
    }
