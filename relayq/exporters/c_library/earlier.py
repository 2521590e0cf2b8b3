"""Tells the files of an earlier export, which a new one replaces, from the user's own."""

from __future__ import annotations

import re

from .files import FUNCTIONS, template

# The lines of a header that differ from one model to the next.
_OF_THE_MODEL = re.compile(r'// (Input|Output) \d+: ".*", \w+ \[.*\]|enum \{ \w+_INPUTS = \d+, \w+_OUTPUTS = \d+ \};')


def _lines(text: str) -> set[str]:
    """Return the lines without their ends and trailing commas, which a checkout or a longer enum may change."""
    return {line.rstrip(",") for line in text.splitlines() if not _OF_THE_MODEL.fullmatch(line)}


def is_as_exported(file: str, content: bytes, name: str) -> bool:
    """Return whether replacing it loses nothing that the user wrote."""
    if file.endswith(".so"):
        return all(f"{name}_{function}\0".encode() in content for function in FUNCTIONS)
    text = content.decode(errors="replace")
    if file.endswith(".h"):
        return _lines(text) <= _lines(template("model.h", name))
    # It may be the example of another model in the same folder.
    included = re.search(r'#include "(\w+)\.h"', text)
    lines = template(file, included[1] if included else name).splitlines()
    return text.splitlines() in (lines, [line for line in lines if "depends_on_data" not in line])
