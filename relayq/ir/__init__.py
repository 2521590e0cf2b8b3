"""One small typed graph between the dialects, so that every rule and algorithm is written once."""

from .core import Array, Dim, Foreign, Graph, Node, Shape, Symbol, TensorType, TupleType

__all__ = ["Array", "Dim", "Foreign", "Graph", "Node", "Shape", "Symbol", "TensorType", "TupleType"]
