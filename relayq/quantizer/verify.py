"""The checks between stages. They hold for built-in rules by construction, and catch faults in new ones."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ..errors import VerificationError
from ..ir import Node, intervals, ops
from ..ir.dims import broadcast
from ..ir.graph import topological
from ..ir.quantization import QuantType
from ..numerics.values import Narrow, Wide
from ..rules.registry import Annotation, Kind

_CLASS_OF = {Kind.INPUT: Narrow, Kind.ACTIVATION: Wide, Kind.FLOAT: Node}


def _fault(stage: str, node: Node, problem: str) -> VerificationError:
    return VerificationError(f"The {stage} rule of {node.op_name}, at {node.name!r}, {problem}.")


def annotation(node: Node, given: object) -> None:
    if not isinstance(given, Annotation) or not all(isinstance(kind, Kind) for kind in (*given.inputs, given.output)):
        raise _fault("annotate", node, f"must return an Annotation of Kinds, but returned {given!r}")
    if len(given.inputs) != len(node.inputs):
        raise _fault("annotate", node, f"gave {len(given.inputs)} kinds for {len(node.inputs)} operands")
    if given.output is Kind.WEIGHT:
        raise _fault("annotate", node, "calls its result a WEIGHT, which only a constant can be")
    for position, (source, kind) in enumerate(zip(node.inputs, given.inputs, strict=True)):
        if kind is not Kind.FLOAT and not (source.is_float and (source.is_const or kind is not Kind.WEIGHT)):
            needed = "a float constant" if kind is Kind.WEIGHT else "float"
            raise _fault("annotate", node, f"takes operand {position} as {kind.name}, but it is not {needed}")


def quant_type(tensor: Node, chosen: QuantType) -> None:
    scale = chosen.static_scale
    if not (np.isfinite(scale) & (scale > 0)).all():
        raise VerificationError(f"The scale of {tensor.name!r} is zero or not finite.")


def result(node: Node, value: object, kind: Kind) -> None:
    if not isinstance(value, _CLASS_OF[kind]):
        wanted = _CLASS_OF[kind].__name__
        raise _fault(
            "realize", node, f"is annotated {kind.name}, so must return a {wanted}, not {type(value).__name__}"
        )
    wide = Wide.of_narrow(value) if isinstance(value, Narrow) else Wide.of(value) if isinstance(value, Node) else value
    assert isinstance(wide, Wide)
    parts = [wide.offset.shape, *(shape for term in wide.terms for shape in (term.data.shape, term.scale.shape))]
    shape = broadcast(*parts)
    known = [(a, b) for a, b in zip(shape, node.shape, strict=False) if isinstance(a, int) and isinstance(b, int)]
    if len(shape) != node.rank or any(a != b for a, b in known):
        raise _fault("realize", node, f"returned shape {shape} in place of {node.shape}")


def overflow(node: Node, written: Iterable[Node]) -> str | None:
    """Returns why `node` must stay float, where the numbers in what its rule wrote are at fault, and not the rule."""
    for op in written:
        for new in topological([op.definition], op.inputs.__contains__) if isinstance(op, ops.QuantizedOp) else [op]:
            if new.is_const and new.is_float and not np.isfinite(new.value).all():
                return "its scales overflow float32"
            if new.is_tensor and intervals.overflows(new):
                if isinstance(new, ops.Cast):
                    raise _fault("realize", node, f"narrows {new.inputs[0].dtype} to {new.dtype} without a requantize")
                return f"its {new.dtype} arithmetic could overflow"
    return None
