"""Registers the converters of a dialect's opaque ops, and defines what each is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..compat import TvmObject
from ..ir import Node, Shape, TupleType, ops
from . import resizing
from .tensor import Tensor


@dataclass(frozen=True)
class OpaqueCall:
    node: ops.Opaque
    args: list[Tensor]
    attrs: Mapping[str, TvmObject]  # with dimensions in the new graph's symbols
    converted: Mapping[Node, Node]  # what each earlier op of the old graph has become

    @property
    def shape(self) -> Shape:
        """Return the shape that the call is given, as an attribute or as its last operand."""
        return self.attrs.get("shape") or resizing.lengths(self.args[-1].astype("int64"))

    @property
    def name(self) -> str:
        return self.node.name or self.node.op_name

    @property
    def results(self) -> list[Node]:
        """Return the old results, to ask about their types."""
        if not isinstance(self.node.type, TupleType):
            return [self.node]
        return [ops.get_item(self.node, index) for index in range(len(self.node.type.fields))]


# It returns None for a form that must stay opaque.
Converter = Callable[[OpaqueCall], Tensor | list[Tensor] | None]
CONVERTERS: dict[str, Converter] = {}


def converts(names: str) -> Callable[[Converter], Converter]:
    return lambda convert: CONVERTERS.update(dict.fromkeys(names.split(), convert)) or convert
