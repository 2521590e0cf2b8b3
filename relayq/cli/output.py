"""Progress goes to standard error, and results to standard output."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TypeVar

from ..aliases import Json
from ..errors import require
from ..tables import json_text

T = TypeVar("T")


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def progress(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    return require("tqdm").tqdm(
        items, description, total, unit=" samples", mininterval=0.1 if sys.stderr.isatty() else 5
    )


def show(as_json: bool, fields: Json, text: str) -> None:
    print(json_text(fields) if as_json else text, flush=True)
