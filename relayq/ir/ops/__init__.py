"""Defines the ops, each one record under Relay's name, and functions that make them.

The functions fold constants, and drop ops that do nothing.
"""

from collections.abc import Sequence

from ..node import ATTRIBUTE_NAMES, OPS, Composite, Constant, Node, Op, QuantizedOp, Var, const, var
from .control import *
from .dynamic import *
from .elementwise import *
from .host import *
from .layers import *
from .movement import *
from .normalization import *
from .quantize import *
from .reductions import *
from .windows import *


def make(op: str, *inputs: Node, name: str = "", **attrs: object) -> Node:
    """Make an op by its name, as from a file or a framework. `attrs` have the keys of `Node.attrs`."""
    fields = {attribute: field for field, attribute in ATTRIBUTE_NAMES.items()}
    return OPS[op](inputs, name=name, **{fields.get(key, key): value for key, value in attrs.items()}).folded()


def rebuild(node: Node, inputs: Sequence[Node]) -> Node:
    """Return `node` on other inputs.

    An opaque node keeps its shape, and follows a change of its first input's dtype.
    """
    return node.with_inputs(inputs)
