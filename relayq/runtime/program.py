"""What the compiler hands the runtime: one TVM runtime module, and the memory that it needs."""

from __future__ import annotations

from dataclasses import dataclass

from ..compat import Library
from ..ir import Array, Node

ENTRY = "run"


@dataclass(frozen=True)
class StepInfo:
    name: str
    op: str
    dtype: str  # of the weights that it multiplies, or else of its result
    macs: int


@dataclass(frozen=True)
class Program:
    """`module["run"](*inputs, *outputs, constants, arena, first, last)` runs steps `first` to `last - 1`."""

    module: Library
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    constants: Array
    arena_size: int
    steps: tuple[StepInfo, ...]
    sections: tuple[tuple[int, int], ...]  # the offset and size of each large tensor in `constants`
    library: bytes = b""  # the shared library that `module` was loaded from, if it was
