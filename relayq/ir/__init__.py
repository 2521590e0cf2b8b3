"""Defines one typed graph for both dialects, so that every rule, pass and kernel is written once."""

from . import quantized
from .dims import Dim, Shape, Symbol
from .graph import Graph
from .mismatch import Mismatch
from .node import Node
from .types import Array, TensorType, TupleType

__all__ = ["Array", "Dim", "Graph", "Mismatch", "Node", "Shape", "Symbol", "TensorType", "TupleType", "quantized"]
