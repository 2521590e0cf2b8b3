"""Defines the variables of a program that has a KV cache, or depends on data for its shapes or branches.

They are int64s at the arena's start, which the caller sets before a run. The program stops when a check fails, or when
the arena is too small; the caller then gives it a larger one, and starts again.
"""

from __future__ import annotations

from ..ir import Symbol

OUTCOME, LEFT, RIGHT, USED, CAPACITY, RUN_NUMBER, LAST_ONLY = FIXED = tuple(
    Symbol(f"relayq.{name}") for name in ("outcome", "left", "right", "used", "capacity", "run_number", "last_only")
)
# LAST_ONLY is the first of the settings, which no step changes. The capacity of each KV cache follows it.
FIRST_SETTING = FIXED.index(LAST_ONLY)
# An outcome above 0 is the number of a requirement, counted from 1, whose two sides are in LEFT and RIGHT.
DONE, NEEDS_MEMORY, TOO_LARGE = 0, -1, -2
