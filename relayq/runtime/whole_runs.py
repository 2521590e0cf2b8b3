"""Makes all the steps of a program. One whose shapes depend on data may need a larger arena, and then starts again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from .. import compat
from ..compat import Tensor
from ..errors import QuantizationError
from ..ir import Array
from .program import Program
from .sizing import RunSizes
from .variables import (
    CAPACITY,
    DONE,
    FIRST_SETTING,
    FIXED,
    LEFT,
    NEEDS_MEMORY,
    OUTCOME,
    RIGHT,
    RUN_NUMBER,
    TOO_LARGE,
    USED,
)

# A function that makes a range of steps, and the arena that it uses.
Call: TypeAlias = tuple[Callable[[int, int], None], Tensor]
_OUTCOME, _LEFT, _RIGHT, _USED, _CAPACITY, _RUN = map(FIXED.index, (OUTCOME, LEFT, RIGHT, USED, CAPACITY, RUN_NUMBER))
# With room to spare, few of the longer requests that follow have to start again.
_GROWTH = 1.5


def variables_in(program: Program, arena: Tensor) -> Array:
    """Return a program's variables. Those on another device are copied."""
    size = 8 * len(program.variables)
    return (arena[:size] if isinstance(arena, np.ndarray) else compat.front_of(arena, (size,)).numpy()).view("int64")


def _start_variables(program: Program, arena: Tensor, run_number: int, settings: Sequence[int]) -> None:
    is_here = isinstance(arena, np.ndarray)
    values = variables_in(program, arena) if is_here else np.empty(len(program.variables), "int64")
    values[:] = 0
    values[_CAPACITY], values[_RUN] = arena.shape[0], run_number
    values[FIRST_SETTING : FIRST_SETTING + len(settings)] = settings
    if not is_here:
        compat.front_of(arena, (values.nbytes,)).copyfrom(values.view("uint8"))


def is_running(values: Array) -> bool:
    return bool(values[_OUTCOME] == DONE)


def _failure(program: Program, values: list[int]) -> Exception:
    if values[_OUTCOME] == TOO_LARGE:
        return QuantizationError("From this request's data, the model computes a shape too large for any memory.")
    need = program.later_requirements[values[_OUTCOME] - 1].need(values[_LEFT], values[_RIGHT])
    return QuantizationError(f"The model can't take this request: with its data, {need}. Check the input.")


def run_whole(
    program: Program,
    sizes: RunSizes,
    prepared: Callable[[RunSizes], Call],
    grow_arena: Callable[[int], None],
    run_number: int,
    settings: Sequence[int] = (),
) -> RunSizes:
    """Run, and return the sizes that it came to. `prepared` finds memory for some sizes, and keeps what still fits."""
    steps = len(program.steps)
    if not program.variables:
        prepared(sizes)[0](0, steps)
        return sizes
    while True:
        call, arena = prepared(sizes)
        _start_variables(program, arena, run_number, settings)
        call(0, steps - bool(program.delivered))
        if (values := variables_in(program, arena).tolist())[_OUTCOME] != NEEDS_MEMORY:
            break
        del call, arena
        grow_arena(int(_GROWTH * values[_USED]))
    if values[_OUTCOME] != DONE:
        raise _failure(program, values)
    sizes = program.sizes_for.after(sizes, values)
    if program.delivered:
        prepared(sizes)[0](steps - 1, steps)
    return sizes
