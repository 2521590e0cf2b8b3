"""Defines aliases for types that can't be stated more exactly. Those of TVM's objects are in `compat`."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Json: TypeAlias = Any
# An object or a module of a library that states no types, such as MXNet, or whatever tensor a caller has.
Untyped: TypeAlias = Any
