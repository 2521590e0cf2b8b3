"""Layers whose data gets a range at run time, for each token or sample."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir import Node, ops
from ...ir.intervals import interval
from .assembly import Value, call, floats
from .grids import Grid
from .layers import Product

_SMALLEST_PEAK = 1e-30
_HIGHEST_LEVEL = 255


@dataclass(frozen=True)
class RunTimeLayer:
    layer: ops.Layer
    data: Node  # before it is rounded to 8 bits


def _unshaped(x: Node) -> Node:
    """Relay's dense layers take matrices."""
    while isinstance(x, ops.Reshape | ops.DynamicReshape):
        x = x.inputs[0]
    return x


def to_be_rounded(stored: Node, scale: Node) -> Node | None:
    """The floats that were rounded to `stored`, in steps of `scale`, for a runtime to round to 8 bits.

    If `stored` has fewer bits, they come rounded to those.
    """
    match stored:
        case ops.Quantize(
            inputs=[ops.Clip(inputs=[ops.Add(inputs=[ops.Multiply(inputs=[x, ops.Divide() as step]), offset])]) as clip]
        ) if step.inputs[1] is scale:
            if clip.a_max == _HIGHEST_LEVEL:
                return x
            # The offset is the level of zero, and a half.
            return ops.multiply(ops.subtract(ops.make("floor", clip), ops.add(offset, -0.5)), scale)
    return None


def recognize(node: Node) -> RunTimeLayer | None:
    """If it is a layer's sums, less the zero point's part, times the scale that its data was rounded with."""
    match node:
        case ops.Multiply(inputs=[ops.Cast(inputs=[sums]), scale]) if not scale.is_const:
            layer = _unshaped(sums.inputs[0] if isinstance(sums, ops.Subtract) else sums)
        case _:
            return None
    if not (isinstance(layer, ops.Layer) and layer.multiplies_bytes):
        return None
    stored = _unshaped(layer.inputs[0])
    if not (x := to_be_rounded(stored.inputs[0] if isinstance(stored, ops.Pad) else stored, scale)):
        return None
    x = ops.pad(x, stored.pad_width) if isinstance(stored, ops.Pad) else x
    whole = layer.with_inputs([ops.cast(x, stored.dtype), layer.inputs[1]]) if x.rank == node.rank else None
    return RunTimeLayer(whole, x) if isinstance(whole, ops.Layer) else None


def rounded(x: Node) -> tuple[Value, Value]:
    """Each token's peak, and the tokens divided by that, on one grid.

    No runtime's integer product takes a zero point for each row, so signed tokens get a symmetric range.
    """
    is_signed = interval(x)[0] < 0
    depth = [call("Neg", call("ReduceMin", x, axes=[-1]))] * is_signed
    peak = call("Max", call("ReduceMax", x, axes=[-1]), floats(_SMALLEST_PEAK), *depth)
    grid = Grid(1 / 127, 128, "uint8") if is_signed else Grid(1 / 255, 0, "uint8")
    return peak, grid.rounded(call("Mul", x, call("Reciprocal", peak)))


def write(product: Product, peak: Value, tokens: Value) -> Value:
    """A dense layer. ONNX Runtime and OpenVINO both fuse this form, and only the first has a fast MatMulInteger."""
    return product.biased(call("Mul", product.unbiased(tokens), peak))
