"""Defines what the compiler hands the runtime: one TVM runtime module, and the memory that it needs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..compat import Library
from ..ir import Array, Dim, Node, Symbol
from ..ir.checks.codes import Check
from ..ir.shapes.requirements import Requirement
from ..ir.types import symbols_of
from ..ir.weight_types import WeightType
from .sizing import Sizer
from .variables import LAST_ONLY

ENTRY = "run"
# A decoder for a GPU also has `launch_table(given, table, room)`, which takes the addresses of two arrays of int64s.
# `given` has the addresses of the entry's tensors, then the settings, then the inputs' dimensions, and gets the table's
# shape. If that fits in `room`, each launch gets a row: its blocks, or at most 0 if it isn't made, and its arguments.
LAUNCH_TABLE = "launch_table"


@dataclass(frozen=True)
class StepInfo:
    name: str
    op: str
    dtype: str  # of the weights that it multiplies, or else of its result
    macs: Dim


@dataclass(frozen=True)
class CacheInfo:
    """Names an output that is an input with more appended along `axis`."""

    output: int
    input: int
    axis: int


@dataclass(frozen=True)
class Packing:
    """Says how a kernel's constant follows from a layer's weights, so that a file needn't hold both."""

    source: Node
    # Moves, repeats and pads with zeros the elements of any array of that shape.
    arrange: Callable[[Array], Array]
    matrix: Array | None = None  # that then multiplies the second axis
    # Each weight then has `bias` added. With a `weight_type`, they are then packed in words of `word_bytes`.
    bias: int = 0
    weight_type: WeightType | None = None
    word_bytes: int = 1
    keeps_high_half: bool = False  # whether a float32 loses its low 16 bits, which are zero
    twin: Packing | None = None  # of other weights that give the same constant

    def packed(self) -> Array:
        """Returns the bytes of the constant, for a packing that has a `weight_type`."""
        assert self.weight_type
        biased = self.arrange(self.source.value).ravel().view("uint8") + np.uint8(self.bias)
        return self.weight_type.pack(biased, self.word_bytes)


@dataclass(frozen=True)
class PackedWeights:
    offset: int
    size: int
    packing: Packing | None
    is_derived: bool  # from a smaller form, as a file is loaded. These come last among the constants.


@dataclass(frozen=True)
class Program:
    """Holds code whose `run(*inputs, *outputs, constants, arena, first, last)` makes a range of kernel calls."""

    module: Library
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    constants: Array
    arena_size: Dim
    steps: tuple[StepInfo, ...]
    sections: tuple[tuple[int, int], ...]  # the offset and size of each large tensor in `constants`
    requirements: tuple[Requirement, ...]  # of the inputs' dynamic dimensions. The code checks none.
    checks: tuple[Check, ...]  # of the data. If there are any, the last output is their status.
    library: bytes = b""  # the shared library that `module` was loaded from, if it was
    weights: tuple[PackedWeights, ...] | None = None  # None if it comes from a file
    variables: tuple[Symbol, ...] = ()  # which `variables.py` describes
    later_requirements: tuple[Requirement, ...] = ()  # that its code checks
    caches: tuple[CacheInfo, ...] = ()  # that can grow in place
    unaligned_inputs: tuple[int, ...] = ()  # the numbers of those that its code reads at any address

    @property
    def results(self) -> tuple[Node, ...]:
        """Return the outputs that are the model's own."""
        return self.outputs[:-1] if self.checks else self.outputs

    @functools.cached_property
    def sizes_for(self) -> Sizer:
        macs = (x.macs for x in self.steps)
        return Sizer(self.inputs, self.outputs, self.requirements, self.arena_size, macs, self.variables)

    @functools.cached_property
    def delivered(self) -> list[int]:
        """Return the numbers of the outputs whose shapes depend on data. The last step fills those, and no other."""
        own = set(self.variables) - {LAST_ONLY}
        return [number for number, x in enumerate(self.outputs) if not own.isdisjoint(symbols_of(x.type))]
