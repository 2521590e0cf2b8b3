"""What each op does in each stage, and the means to add a rule for an op of your own.

A rule has three parts, each a function that is registered under Relay's name for the op, on either TVM:

- partition `(node, config)` returns the reason why this node must stay float, or None. It is optional.
- annotate `(node, config)` returns an `Annotation`: the kind of each operand that the rule takes, and of its result.
- realize `(node, operands, config)` gets the operands in those kinds, and returns the result.

docs/rules.md has examples.
"""

from ..ir import Node
from ..ir.ops import rebuild
from ..numerics.values import Narrow, Wide
from . import arithmetic, layers, movement, nonlinear, pooling, qdq  # noqa: F401  They register the built-in rules.
from .registry import Annotation, Kind, register_annotate, register_partition, register_realize

__all__ = [
    "Annotation",
    "Kind",
    "Narrow",
    "Node",
    "Wide",
    "rebuild",
    "register_annotate",
    "register_partition",
    "register_realize",
]
