"""Shows a progress bar for work that turns out to be long."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")
_PATIENCE_SECONDS = 3


def with_progress(items: Iterable[T], description: str, unit: str) -> Iterable[T]:
    """Wrap `items` in a progress bar, which shows only in a terminal, and only where tqdm is installed."""
    if not importlib.util.find_spec("tqdm"):
        return items
    from tqdm import tqdm

    return tqdm(items, description, unit=f" {unit}", leave=False, disable=None, delay=_PATIENCE_SECONDS)
