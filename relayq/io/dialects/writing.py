"""What both writers share."""

from __future__ import annotations

from typing import Any

from ...ir import Graph, Node, traits


def has_integer_layers(graph: Graph) -> bool:
    """Such a function gets a mark, by which TVM's own build knows to use relayq's kernels."""
    return any(node.op in traits.LAYERS and not node.is_float for node in graph.nodes)


def window_arguments(node: Node) -> dict[str, Any]:
    """The keyword arguments of a convolution or pool that both dialects spell alike."""
    arguments = {key: node.attrs[key] for key in ("pool_size", "strides", "padding", "dilation") if key in node.attrs}
    return {**arguments, "count_include_pad": True} if node.op in traits.AVG_POOLS else arguments


def slice_bounds(node: Node) -> list[list[int]]:
    """The axes, begins, ends and strides of a strided_slice."""
    rows = [
        # A negative end counts from the back, so "past the front" is spelled as one before the first element.
        (axis, part.start, part[-1] + 1 if part.step > 0 else part[-1] - 1 - node.inputs[0].dims[axis], part.step)
        for axis, part in enumerate(node.attrs["ranges"])
        if part is not None
    ]
    return [list(column) for column in zip(*rows, strict=True)]
