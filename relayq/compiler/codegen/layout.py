"""Lays out a program's memory: its constants, its variables, and the tensors in its arena."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence

from ...ir import Dim, Symbol, dims
from ...ir.shapes.requirements import Requirement
from ...runtime import variables
from ...runtime.memory import ALIGNMENT, aligned_size
from ..schedule import memory
from ..schedule.calls import Assign, Call, Define, KernelCall, Loop, Plan, nested
from ..views import Storage, View


def _views(call: Call, arguments: Mapping[int, Sequence[View | Dim]]) -> list[Storage]:
    own = call.values.values() if isinstance(call, Define) else arguments.get(id(call), ())
    return [x.storage for x in own if isinstance(x, View)]


def _growing(length: Dim) -> list[Symbol]:
    """Return the symbols that a length grows with. A past's may be that of a mask, less that of the new tokens."""
    return [
        x for x in dims.symbols(length) if dims.estimate(dims.substitute(length, {x: 2}), 1) > dims.estimate(length, 1)
    ]


class Layout:
    """A tensor whose size depends on data is allocated by the `Define` of the last symbol in that size."""

    def __init__(
        self, plan: Plan, steps: Sequence[Call], arguments: Mapping[int, Sequence[View | Dim]], parallel_tiles: bool
    ) -> None:
        """`arguments` are those of each kernel call, by its `id`."""
        self.definitions, self._arguments, every = plan.definitions, arguments, list(nested(steps))
        self._defines = [call for call in every if isinstance(call, Define)]
        self._defined = {x: number for number, call in enumerate(self._defines) for x in call.values}
        uses = [[x for call in nested([step]) for x in _views(call, arguments)] for step in steps]
        self.constants, self.constant_offsets = memory.pack_constants(storage for used in uses for storage in used)
        borrowed = dict.fromkeys(storage for used in uses for storage in used if storage.is_borrowed)
        self.borrowed = {storage: number for number, storage in enumerate(borrowed, len(plan.outputs))}
        self.in_tiles: dict[Storage, tuple[Storage, Dim, Dim]] = {}
        self._place_tiles(steps, uses, parallel_tiles)

        # A tensor's offset, and what each `Define` allocates and checks.
        self.offsets: dict[Storage, Dim] = {x: x.place for used in uses for x in used if x.place}
        self.allocations = collections.defaultdict[Define, dict[Symbol, Dim]](dict)
        self.checks = collections.defaultdict[Define | None, list[Requirement]](list)
        self._place_by_data(memory.lives_of(uses))
        for x in plan.requirements:
            self.checks[self._last_define(x.left, x.right)].append(x)

        own = [x for call in every if isinstance(call, Assign | Define) for x in call.values]
        own += (x for slots in self.allocations.values() for x in slots)
        counts_runs = any(variables.RUN_NUMBER in x for x in arguments.values())
        has_settings = plan.caches or variables.LAST_ONLY in self.definitions.symbols(*self.definitions)
        symbols = dict.fromkeys([*variables.FIXED, *plan.caches, *own] if own or counts_runs or has_settings else ())
        self.settings = [variables.LAST_ONLY, *plan.caches] if symbols else []
        self.variables = {symbol: number for number, symbol in enumerate(symbols)}
        # What grows with a KV cache goes last, so that no other tensor moves from one token to the next.
        growing = {x for own in plan.caches.values() for x in _growing(plan.inputs[own.input].shape[own.axis])}
        size, offsets = memory.plan_arena(
            [[x for x in used if x not in self.offsets] for used in uses],
            lambda x: bool(growing and growing & self.definitions.symbols(x.size)),
        )
        if front := aligned_size(8 * len(self.variables)):
            size, offsets = _sum(front, size), {x: _sum(front, offset) for x, offset in offsets.items()}
        # This is what it needs before anything is measured.
        self.size = self.definitions.expanded(_sum(ALIGNMENT, size) if front else size)
        self.offsets |= offsets

    def _last_define(self, *given: Dim) -> Define | None:
        numbers = (self._defined.get(x, -1) for x in self.definitions.symbols(*given)) if self._defines else ()
        return None if (number := max(numbers, default=-1)) < 0 else self._defines[number]

    def _place_tiles(self, steps: Sequence[Call], uses: list[list[Storage]], are_parallel: bool) -> None:
        """What lives for one iteration of a tiled loop has a block for each iteration at which a thread may start."""
        counts = collections.Counter(storage for used in uses for storage in set(used))
        for number, step in enumerate(steps):
            for loop in (x for x in nested([step]) if isinstance(x, Loop) and x.is_tiled):
                touched = (_views(call, self._arguments) for call in loop.calls if isinstance(call, KernelCall))
                stride, offsets = memory.plan_arena([[x for x in used if counts[x] == 1] for used in touched])
                block = Storage((stride := aligned_size(dims.estimate(stride))) * (loop.count if are_parallel else 1))
                self.in_tiles |= {storage: (block, stride, offset) for storage, offset in offsets.items()}
                uses[number] = [block, *(storage for storage in uses[number] if storage not in offsets)]

    def _place_by_data(self, lives: memory.Lives) -> None:
        by_define = collections.defaultdict[Define, dict[Storage, tuple[int, int]]](dict)
        for storage, life in lives.items():
            if define := self._last_define(storage.size):
                by_define[define][storage] = life
        for define, own in by_define.items():
            for size, slot in memory.dynamic_slots(own):
                self.allocations[define][offset := Symbol()] = size
                self.offsets.update(dict.fromkeys(slot, offset))


def _sum(a: int, b: Dim) -> Dim:
    return a + b if isinstance(b, int) else dims.Binary("+", a, b)
