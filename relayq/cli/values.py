"""Reads a flag's value as people type it, or paste it from Python."""

from __future__ import annotations

import ast
import contextlib
import math
import os
import re
import unicodedata
from argparse import ArgumentTypeError
from collections.abc import Collection, Sequence

_AROUND = r"""[\s()\[\]{}'"\u2018-\u201d]"""
_CONSTRUCTOR = r"^\s*[\w.]*[A-Za-z]\((?=[\[(])"  # as in "torch.Size([1, 3])"
_PART_OF_A_LIST = r"[-+.\d\s()\[\],;x\u00d7\u2212]([-+.\d\s()\[\],;x\u00d7\u2212]|(?<=\d)e)*"


def _items(text: str, separators: str = "") -> list[str]:
    plain = re.sub(_CONSTRUCTOR, "", unicodedata.normalize("NFKC", text).replace("\u2212", "-"))
    return [item for item in re.split(rf"{_AROUND}|[,;{separators}]", plain) if item]


def number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(value := float(text)):
            return value
    raise ArgumentTypeError(f"{text!r} is not a number, such as 0.5")


def points(text: str) -> float:
    """Parse percentage points, with or without the percent sign."""
    if (value := number(text.strip().removesuffix("%"))) < 0:
        raise ArgumentTypeError(f"{text!r} is not a number of percentage points, such as 0.5")
    return value


def numbers(text: str) -> list[float]:
    return list(map(number, _items(text)))


def integers(text: str) -> list[int]:
    try:
        return list(map(int, _items(text)))
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a list of whole numbers, such as 0,1") from None


def names(text: str) -> list[str]:
    """A name may hold spaces, and a pattern brackets, so only commas and Python's own lists are special."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        if isinstance(listed := ast.literal_eval(text.strip()), list | tuple) and all(type(x) is str for x in listed):
            return list(listed)
    return [part.strip() for part in text.split(",") if part.strip()]


def count(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _dimensions(text: str) -> list[int]:
    return list(map(count, _items(text, "xX*\u00d7") or [text]))


def size(text: str) -> list[int]:
    if len(sides := _dimensions(text)) > 2:
        raise ArgumentTypeError(f"{text!r} is not one side, or HEIGHTxWIDTH")
    return (sides * 2)[:2]


def shape(text: str) -> tuple[str, list[int]]:
    """Parse NAME=DIMS, where the name is optional and may hold a colon, as in "input:0=1,3"."""
    name, _, dimensions = text.rpartition("=" if "=" in text else ":")
    is_scalar = name and not _items(dimensions)
    return name.strip(" {'\""), [] if is_scalar else _dimensions(dimensions)


def rejoined(words: Sequence[str], flags: Collection[str]) -> list[str]:
    """Makes one word of each of `flags` and its list, which the shell splits at spaces.

    That also keeps argparse from taking "-1,0,1" for a flag.
    """
    joined: list[str] = []
    for word in words:
        flag, has_value, _ = joined[-1].partition("=") if joined else ("", "", "")
        if flag in flags and not has_value and not word.startswith("--"):
            joined[-1] += f"={word}"
        elif flag in flags and re.fullmatch(_PART_OF_A_LIST, word) and not os.path.exists(word):
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined


def layer_options(text: str) -> tuple[str, dict[str, object]]:
    """A layer's own name may hold a colon, and no option does."""
    pattern, _, listed = text.rpartition(":")
    pairs = [item.partition("=") for item in _items(re.sub(rf"{_AROUND}*={_AROUND}*", "=", listed))]
    if not (pattern.strip() and pairs and all(has_value for _, has_value, _ in pairs)):
        raise ArgumentTypeError(f"{text!r} is not a layer and its options, such as conv1:nbit_weight=4,equalize=false")
    return pattern.strip(), {name.lstrip("-").replace("-", "_"): _literal(value) for name, _, value in pairs}


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text.capitalize())
    except (ValueError, SyntaxError):
        return text
