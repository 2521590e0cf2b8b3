"""Spares Python's collector needless passes. Beside a large framework, one full pass takes a third of a second."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

# Few of a compiler's objects outlive so many others, and so few count towards a full pass.
_YOUNG_OBJECTS = 20_000


@contextlib.contextmanager
def fewer_collections() -> Iterator[None]:
    young, *older = gc.get_threshold()
    if not 0 < young < _YOUNG_OBJECTS:
        yield
        return
    gc.set_threshold(_YOUNG_OBJECTS, *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """This is for an import, which makes only lasting objects."""
    if not gc.isenabled() or gc.get_freeze_count():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        # This moves them to the oldest generation, with no pass over them.
        gc.freeze()
        gc.unfreeze()
        gc.enable()
