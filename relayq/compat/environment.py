"""Sets environment variables briefly, so that child processes don't inherit them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def briefly(name: str, value: str) -> Iterator[None]:
    """Sets a variable for the block, unless the user has set it."""
    is_users = name in os.environ
    os.environ.setdefault(name, value)
    try:
        yield
    finally:
        if not is_users:
            os.environ.pop(name, None)
