"""On Relay, an operator is a call of relayq's own op, whose attributes carry its TIR into TVM's library."""

from __future__ import annotations

from collections.abc import Sequence

from ....ir import Node, ops
from ..operators import Lowering, Operator
from . import op


class DialectLowering(Lowering):
    def call(self, operator: Operator, operands: Sequence[Node]) -> Node:
        write = op.writer(operator, operands)
        return ops.Opaque(tuple(operands), callee="call", write=write, declared=operator.type)
