"""Implements `export`, which writes a model as a C library."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from ..compat import Target
from ..compiler.backend import backend_for
from ..errors import QuantizationError
from ..exporters.c_library.earlier import is_as_exported
from ..exporters.c_library.files import library_files
from ..files import PathLike, replacing
from ..formats import model_file, output_names
from .model import Model


def _users_own(place: Path, name: str) -> list[str]:
    """Return the user's own files that an export must keep. Raise if it would have to replace one."""
    present = (file for file in (f"{name}.h", f"lib{name}.so", "example.c") if (place / file).is_file())
    own = [file for file in present if not is_as_exported(file, (place / file).read_bytes(), name)]
    if needed := [file for file in own if file != "example.c"]:
        raise QuantizationError(
            f"{place / needed[0]} was edited, or is not from an export, and would be lost. "
            "Move it away, or give another folder or name."
        )
    return own


def export(model: Model | PathLike, folder: PathLike, name: str = "model", target: Target = None) -> list[Path]:
    """Write a Model, or a saved one, as a C library: `NAME.h`, `libNAME.so` and `example.c`. Returns their paths.

    The library needs no Python, TVM or LLVM. Its functions start with `name`. It is for the model's own target,
    unless `target` gives another. It replaces only what an export wrote: an `example.c` of the user's stays, and a
    header or a library of theirs is an error.
    """
    if not isinstance(model, Model | str | os.PathLike):
        raise TypeError(f"export takes a Model or a saved one's path, not {type(model).__name__}. Use `relayq.build`.")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise QuantizationError(
            f"The name {name!r} can't start a C function's. Use letters, digits and _, as in net_2."
        )
    if (place := Path(folder)).exists() and not place.is_dir():
        raise QuantizationError(f"Can't write a C library into {folder}: it is a file. Give a folder.")
    kept = _users_own(place, name)
    saved = model._saved() if isinstance(model, Model) else model_file.load_graph(model)
    graph, device = saved.read_graph(), saved.device
    backend = backend_for(device.options if target is None else target, device.fixed_threads, "relayq.export")
    files = library_files(graph, output_names.from_notes(saved.notes, len(graph.outputs)), backend, name)
    files = {file: content for file, content in files.items() if file not in kept}
    place.mkdir(parents=True, exist_ok=True)
    # None replaces an older one until all are written.
    with contextlib.ExitStack() as stack:
        for file, content in files.items():
            (stream := stack.enter_context(replacing(place / file, is_executable=file.endswith(".so")))).write(content)
            stream.flush()
    return [place / file for file in files]
