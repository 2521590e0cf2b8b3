"""The rounding that a QDQ model asks for, with its own scale and zero point."""

from __future__ import annotations

import numpy as np

from ..config import QConfig
from ..ir import Node, ops
from ..ir.quantization import QuantType
from ..numerics.requantize import quantize
from ..numerics.values import Wide
from .registry import Annotation, Kind, Operand, register_annotate, register_realize


@register_annotate(ops.FakeQuantize.names())
def annotate(node: Node, config: QConfig) -> Annotation:
    return Annotation([Kind.ACTIVATION], Kind.ACTIVATION)


@register_realize(ops.FakeQuantize.names())
def realize(node: ops.FakeQuantize, operands: list[Operand], config: QConfig) -> Wide:
    [x] = operands
    if x.stored and (x.stored.grid.scale, x.stored.grid.zero_point) == (node.scale, node.zero_point):
        return x
    return Wide.of_narrow(quantize(x, QuantType.of(np.asarray(node.scale), node.zero_point), config))
