"""Makes names unique."""

from __future__ import annotations

from collections.abc import Iterable


class Names:
    """Hands out names, and adds a number to one that was given before."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._counts = dict.fromkeys(taken, 1)

    def new(self, base: str) -> str:
        name = base
        while name in self._counts:
            self._counts[base] += 1
            name = f"{base}#{self._counts[base]}"
        self._counts[name] = 1
        return name
