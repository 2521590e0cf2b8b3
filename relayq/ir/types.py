"""The types of a graph's values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from ..aliases import Array
from .dims import Shape, Symbol, symbols
from .quantization import QuantType

__all__ = ["BYTE_DTYPES", "Array", "TensorType", "TupleType", "Type", "is_static", "symbols_of"]

BYTE_DTYPES = frozenset({"int8", "uint8"})


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: str  # of the stored elements
    quantization: QuantType | None = None

    def __str__(self) -> str:
        plain = f"{self.dtype}[{', '.join(map(str, self.shape))}]"
        return f"{plain}{{{self.quantization}}}" if self.quantization else plain


@dataclass(frozen=True)
class TupleType:
    fields: tuple[Type, ...]

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.fields))})"


# None stands for what the graph doesn't model: shapes as values, closures, tensors of unknown rank.
Type: TypeAlias = TensorType | TupleType | None


def is_static(type_: Type) -> bool:
    if isinstance(type_, TupleType):
        return all(map(is_static, type_.fields))
    return type_ is not None and all(isinstance(dim, int) for dim in type_.shape)


def symbols_of(type_: Type) -> set[Symbol]:
    """What isn't modelled has a new one."""
    if isinstance(type_, TupleType):
        return set().union(*map(symbols_of, type_.fields))
    return {Symbol()} if type_ is None else {symbol for dim in type_.shape for symbol in symbols(dim)}
