"""Defines the result of a match that fails."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Mismatch:
    """Says why a pattern or a route doesn't apply. It is returned, not raised, and the caller tries something else.

    The reason is a noun phrase that can follow "The model has", such as "a loop within a loop".
    """

    reason: str
