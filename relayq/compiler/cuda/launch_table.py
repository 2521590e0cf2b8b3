"""Writes a function that lists a run's launches and makes none. With it, one CUDA graph serves every length."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from ...compat import PrimFunc, tir
from ...ir import Dim, Symbol, dims
from ...runtime.variables import RUN_NUMBER
from ..codegen.entry import Entry
from ..codegen.sizes import Sizes
from ..schedule.calls import Call, CallPrimFunc, Guarded, KernelCall, nested
from ..views import View

if TYPE_CHECKING:
    from .compiler import Launch

_ROWS_IN_A_FUNCTION = 32  # LLVM's time grows with the square of a function's length.


def _follows_from_shapes(entry: Entry) -> bool:
    calls = list(nested(entry.steps[1:]))
    only_launches = all(isinstance(x, KernelCall | Guarded) and not isinstance(x, CallPrimFunc) for x in calls)
    return only_launches and not any(RUN_NUMBER in site.arguments for site in entry.sites.values())


class _Table:
    def __init__(self, entry: Entry, launches: Mapping[KernelCall, Sequence[Launch]]) -> None:
        self.entry, self.launches = entry, launches
        self.addresses = [Symbol() for _ in (*entry.inputs, *entry.outputs, "constants", "arena")]

    def _value(self, x: View | Dim) -> Dim:
        if not isinstance(x, View):
            return x
        layout, storage, (*tensors, constants, arena) = self.entry.layout, x.storage, self.addresses
        if storage.argument is not None:
            start: Dim = tensors[storage.argument]
        elif storage.constant is not None:
            start = dims.Binary("+", constants, layout.constant_offsets[storage])
        else:
            start = dims.Binary("+", arena, layout.offsets[storage])
        return start if x.byte_offset == 0 else dims.Binary("+", start, x.byte_offset)

    def _rows(self, calls: Sequence[Call], when: Dim = 1) -> Iterator[list[Dim]]:
        for call in calls:
            if isinstance(call, Guarded):
                yield from self._rows(call.calls, dims.Binary("*", when, dims.one_if_less(0, call.when)))
            elif isinstance(call, KernelCall):
                for launch in self.launches[call]:
                    blocks = launch.blocks if when == 1 else dims.Binary("*", when, launch.blocks)
                    yield [blocks, *map(self._value, launch.arguments)]

    def function(self) -> PrimFunc:
        entry, b, rows = self.entry, tir.Builder(), list(self._rows(self.entry.steps))
        sizes, width = Sizes(b, entry.plan.definitions, {}), max(map(len, rows))
        given, table = (_array_argument(b, name) for name in ("given", "table"))
        known = [*self.addresses, *entry.layout.settings, *(dim for x in entry.inputs for dim in x.shape)]
        places = {x: n for n, x in enumerate(known) if isinstance(x, Symbol)}
        for symbol, place in places.items():
            sizes.bind(symbol, b.let(tir.load(given, place)))
        with b.when(b.scalar_argument("room") >= tir.index(len(rows) * width)):
            for first in range(0, len(rows), _ROWS_IN_A_FUNCTION):
                values = [list(map(sizes, row)) for row in rows[first : first + _ROWS_IN_A_FUNCTION]]
                # As in the entry function, the last can't be outlined.
                with b.outlined() if first + len(values) < len(rows) else contextlib.nullcontext():
                    for number, row in enumerate(values, first):
                        for place, value in enumerate(row, number * width):
                            b.store(table, place, tir.as_index(value))
        for place, extent in enumerate((len(rows), width)):
            b.store(given, place, tir.index(extent))
        return b.entry()


def _array_argument(b: tir.Builder, name: str) -> tir.Buffer:
    """It comes as an address, since an entry function's tensors must be on the GPU."""
    b.store(slot := b.local("int64", 1), 0, b.scalar_argument(name))
    return b.array_at(b.load_pointer(slot), "int64")


def write(entry: Entry, launches: Mapping[KernelCall, Sequence[Launch]]) -> PrimFunc | None:
    """Returns the function that `LAUNCH_TABLE` describes, if the program has a KV cache and never needs the host."""
    return _Table(entry, launches).function() if entry.layout.settings and _follows_from_shapes(entry) else None
