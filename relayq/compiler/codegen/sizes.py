"""Writes the code that evaluates dynamic dimensions in an entry function, and that keeps a program's variables."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from ...compat import arith, gpu, tir
from ...ir import Dim, Symbol, dims
from ...ir.shapes.definitions import Definitions
from ...runtime.variables import DONE, OUTCOME, TOO_LARGE
from .loops import operation

# No sum of a few dozen sizes below this overflows.
_LARGEST_PRODUCT = 2.0**56


class Sizes:
    """The inputs' shapes give some symbols, and the others are variables or abbreviations."""

    def __init__(self, b: tir.Builder, definitions: Definitions, variables: Mapping[Symbol, int]) -> None:
        self.b, self._definitions, self._slots = b, definitions, variables
        self._known, self._may_overflow = dict[Dim, tir.Expr](), False
        self._is_variable: dict[Dim, bool] = {}
        self.variables = b.local("int64", len(variables)) if variables else None

    def declared(self, dim: Dim) -> tir.Expr | int:
        """Return an extent for an argument's shape. One that isn't an input's symbol is not checked."""
        if isinstance(dim, Symbol) and dim not in self._slots and dim not in self._definitions:
            return self._known.setdefault(dim, arith.variable("dynamic"))
        return dim if isinstance(dim, int) else arith.variable("derived")

    def read(self, address: tir.Expr, variables: Sequence[Symbol], on_gpu: bool) -> None:
        """Set consecutive variables to the int64s at an address in the program's memory."""
        self._copy("To", address, self._slots[variables[0]], len(variables), on_gpu)

    def write_all(self, address: tir.Expr, on_gpu: bool) -> None:
        self._copy("From", address, 0, len(self._slots), on_gpu)

    def _copy(self, direction: str, address: tir.Expr, first: int, count: int, on_gpu: bool) -> None:
        if on_gpu:
            own, size = tir.address(self.variables, first), tir.bytes_of(count, "int64")
            return gpu.copy(self.b, direction, (address, [count], "int64"), own, size)
        # TVM tells LLVM that no two buffers overlap, so the variables must not be reached through a second one.
        ends = [(self.b.array_at(address, "int64"), 0), (self.variables, first)]
        (source, start), (target, place) = ends if direction == "To" else ends[::-1]
        with self.b.loop(count) as number:
            self.b.store(target, place + number, tir.load(source, start + number))

    def set(self, variable: Symbol, value: tir.Expr | int) -> None:
        self.b.store(self.variables, self._slots[variable], tir.as_index(value))

    def current(self, variable: Symbol) -> tir.Expr:
        return tir.load(self.variables, self._slots[variable])

    @property
    def is_running(self) -> tir.Expr | bool:
        """Return whether nothing has failed so far."""
        return tir.tir.EQ(self.current(OUTCOME), tir.index(DONE)) if self._slots else True

    def _parts(self, dim: Dim) -> tuple[Dim, ...]:
        if isinstance(dim, dims.Binary):
            return dim.left, dim.right
        return (self._definitions[dim],) if isinstance(dim, Symbol) and dim in self._definitions else ()

    def _varies(self, dim: Dim) -> bool:
        if dim not in self._is_variable:
            self._is_variable[dim] = dim in self._slots or any(map(self._varies, self._parts(dim)))
        return self._is_variable[dim]

    def prepare(self, dim: Dim) -> None:
        """Evaluate the parts of `dim` that are the same throughout a run, so that all later code can use them."""
        if dim in self._known or isinstance(dim, int):
            return
        for part in (parts := self._parts(dim)):
            self.prepare(part)
        if parts and not self._varies(dim) and all(isinstance(x, int) or x in self._known for x in parts):
            self(dim)

    @contextlib.contextmanager
    def scope(self, may_overflow: bool = False) -> Iterator[None]:
        """Forget what is evaluated in the block. With `may_overflow`, a product that is too large stops the run."""
        known, before, self._may_overflow = self._known, self._may_overflow, may_overflow
        self._known = {dim: value for dim, value in known.items() if not (self._slots and self._varies(dim))}
        yield
        self._known, self._may_overflow = known, before

    def fix(self, setting: Symbol) -> None:
        """Read a variable that keeps its value throughout a run."""
        self._is_variable[setting], self._known[setting] = False, self.b.hidden(self.current(setting))

    def bind(self, symbol: Symbol, value: tir.Expr) -> None:
        self._known[symbol] = value

    def _evaluated(self, dim: Dim) -> tir.Expr | int:
        if not isinstance(dim, dims.Binary):
            assert isinstance(dim, Symbol)
            return self.current(dim) if dim in self._slots else self(self._definitions[dim])
        left, right = self(dim.left), self(dim.right)
        if self._may_overflow and dim.op == "*":
            size = tir.tir.abs(tir.cast(tir.as_index(left), "float32") * tir.cast(tir.as_index(right), "float32"))
            with self.b.when(size > tir.constant(_LARGEST_PRODUCT, "float32")):
                self.set(OUTCOME, TOO_LARGE)
        return operation(dim.op, left, right)

    def __call__(self, dim: Dim) -> tir.Expr | int:
        if not isinstance(dim, int) and dim not in self._known:
            self._known[dim] = self.b.hidden(self._evaluated(dim))
        return dim if isinstance(dim, int) else self._known[dim]
