"""Defines the variables of a program whose shapes or branches depend on data. They are int64s at its arena's start.

The caller sets them before a run. The program stops when a check fails, or when it finds that the arena is too small;
the caller then gives it a larger one, and starts again.
"""

from __future__ import annotations

from ..ir import Symbol

OUTCOME, LEFT, RIGHT, USED, CAPACITY, RUN_NUMBER = FIXED = tuple(
    Symbol(f"relayq.{name}") for name in ("outcome", "left", "right", "used", "capacity", "run_number")
)
# An outcome above 0 is the number of a requirement, counted from 1, whose two sides are in LEFT and RIGHT.
DONE, NEEDS_MEMORY, TOO_LARGE = 0, -1, -2
