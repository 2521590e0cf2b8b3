"""Avoids storing padding: what nothing reads, and that of kernels that test where each tap falls."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields

from ...ir import Array, Graph, Node, dims, ops


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Bordered(ops.Window):
    """Pads a window op with `fill`, such as the zero point of quantized data."""

    fill: float

    def windows(self, data: Array, fill: float = 0) -> Array:
        return super().windows(data, self.fill)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Conv(ops.Conv, Bordered):
    pass


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _MaxPool(ops.MaxPool, Bordered):
    pass


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _AvgPool(ops.AvgPool, Bordered):
    pass


_BORDERED: dict[type, type[Bordered]] = {ops.Conv: _Conv, ops.MaxPool: _MaxPool, ops.AvgPool: _AvgPool}


class SpareChannels(ops.Pad):
    """Adds channels that only meet weights of zero, and so need no value."""

    own_names = ("spare_channels",)


def _unpadded(node: ops.StridedSlice) -> Node | None:
    """Return the first part of the slice's operand, if that has all that it keeps."""
    whole = node.inputs[0]
    is_padded_after = isinstance(whole, ops.Pad) and not any(before for before, _ in whole.pad_width)
    if not (is_padded_after or isinstance(whole, ops.Concatenate)):
        return None
    for part, length, padded in zip(node.ranges, whole.inputs[0].shape, whole.shape, strict=True):
        span = ops.Span(0, padded) if part is None else ops.Span.of(part)
        if length != padded and not (span.step == 1 and dims.is_less(length, span.start + span.length) is False):
            return None
    return whole.inputs[0]


def skip_unread_padding(graph: Graph) -> Graph:
    """Slice a tensor before it is padded. TVM's NMS pads its result to the number of candidates."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        if isinstance(new, ops.StridedSlice) and (source := _unpadded(new)):
            return ops.strided_slice(source, new.ranges)
        return new

    return graph.rewrite(visit)


def absorb_padding(graph: Graph) -> Graph:
    """Fold explicit padding into the channels-first convolutions and pools that read it."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        new = ops.rebuild(node, inputs)
        if type(new) not in _BORDERED or not isinstance(pad := inputs[0], ops.Pad):
            return new
        batch, channels, *spatial = pad.pad_width
        # A product fills its last k-iteration with the border too, where a weight of zero must cancel it.
        if any(batch + channels) or (isinstance(new, ops.Conv) and not math.isfinite(pad.pad_value)):
            return new
        own = {x.name: getattr(new, x.name) for x in fields(new) if x.init}
        own["inputs"], own["fill"] = (*pad.inputs, *inputs[1:]), pad.pad_value
        own["padding"] = tuple(widths[end] for end in (0, 1) for widths in spatial)
        return _BORDERED[type(new)](**own)

    return graph.rewrite(visit)
