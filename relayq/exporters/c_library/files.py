"""Makes the header, the library and the example."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...compat import HAS_RELAY, libraries
from ...compat.code import Code
from ...compiler.backend import Backend
from ...compiler.codegen.entry import Entry
from ...compiler.codegen.linking import Parts
from ...dialects.dynamic_ops import with_shape_ops
from ...errors import QuantizationError
from ...ir import Graph, Mismatch, Node
from ...ir.checks.status import with_status
from ...runtime.device import Device
from ...runtime.host import SYSTEM
from ...runtime.program import ENTRY
from ...runtime.standalone import POOL_OPTIONS, POOL_SOURCE, entry_symbol, needs_tvm
from .tables import literal, write_tables

FUNCTIONS = ("create", "destroy", "input", "output", "resize", "run", "error")
_SESSION_FUNCTIONS = ("keep", "last_token", "trim", "select", "copy")


def template(file: str, name: str) -> str:
    """Return a template with `name` for "model" in every identifier and file name."""
    text = Path(__file__).with_name(file).read_text()
    return re.sub(r"\b(model|MODEL)(?=_|\.h)|(?<=-l)model", lambda x: name.upper() if x[1] == "MODEL" else name, text)


def _header(name: str, inputs: Sequence[Node], outputs: Sequence[Node]) -> str:
    def line(role: str, number: int, x: Node) -> str:
        return f"// {role} {number}: {literal(x.name)}, {x.dtype} {[d if isinstance(d, int) else -1 for d in x.shape]}"

    lines = [line(role, *x) for role, side in (("Input", inputs), ("Output", outputs)) for x in enumerate(side)]
    text = template("model.h", name).replace("= INPUT_COUNT", f"= {len(inputs)}")
    return text.replace("= OUTPUT_COUNT", f"= {len(outputs)}").replace("// TENSORS", "\n".join(lines))


def _compiler(device: Device) -> libraries.Linker:
    if device.kind != "cpu" or f"{SYSTEM}linux" not in device.needs:
        raise QuantizationError('A C library is for a CPU under Linux. Give such a target, such as "llvm".')
    if not (compiler := device.linker()):
        platform = device.foreign_triple() or "this machine"
        raise QuantizationError(f"A C library needs a C compiler for {platform}. Install one, or set CC to it.")
    return replace(compiler, libc_files=compiler.libc_files or libraries.MUSL_FILES)


def _written(graph: Graph, backend: Backend) -> tuple[Entry, Code]:
    converted = with_shape_ops(graph)
    written = converted if isinstance(converted, Mismatch) else backend.write(with_status(converted))
    if isinstance(written, Mismatch):
        raise QuantizationError(
            f"A C library can't hold this model: it has {written.reason}, and so needs TVM as it runs. "
            "Cut that part off, and do it in your own code."
        )
    return written


def _refuse_tvms_runtime(objects: Sequence[Path]) -> None:
    if needs_tvm(content := objects[0].read_bytes()):
        called = ", ".join(sorted({x.decode() for x in re.findall(rb"tvm\.contrib\.\w+\.(\w+)", content)}))
        raise QuantizationError(
            f"A C library can't hold this model: it calls TVM's runtime for {called or 'an op'}. "
            "Cut that part off, and do it in your own code."
        )


def library_files(graph: Graph, output_names: Sequence[str], backend: Backend, name: str) -> dict[str, bytes]:
    """Return the contents of the library's files, by name. CFLAGS goes to the C compiler."""
    compiler, (entry, code) = _compiler(backend.device), _written(graph, backend)
    program = entry.program(None)
    outputs = [x.named(own) for x, own in zip(program.results, output_names, strict=True)]
    header, most_axes = _header(name, program.inputs, outputs), max(1, *(x.rank for x in (*program.inputs, *outputs)))
    public = " ".join(f"{name}_{function};" for function in (*FUNCTIONS, *_SESSION_FUNCTIONS))
    sources = {
        "api.h": header,
        "library.c": template("library.c", name),
        "session.h": template("session.h", name),
        "tables.h": write_tables(program, outputs, backend.device.needs),
        # With nothing else in sight, any number of models can be linked into one program.
        "exports": f"{{ global: {public} local: *; }};",
    }
    options = [
        *(f"-I{POOL_SOURCE.parent}", f"-DENTRY={entry_symbol(HAS_RELAY)}", f"-DMAX_AXES={most_axes}", *POOL_OPTIONS),
        *(f"-Wl,--version-script=exports,-soname,lib{name}.so", *shlex.split(os.environ.get("CFLAGS", ""))),
    ]
    with Parts(code.host) as parts, parts.object_files(code, {ENTRY: entry.function()}) as objects:
        _refuse_tvms_runtime(objects)
        folder = objects[0].parent
        (folder / "constants.bin").write_bytes(program.constants.data)
        for file, text in sources.items():
            (folder / file).write_text(text)
        library = libraries.link([folder / "library.c", POOL_SOURCE, *objects], compiler, folder, options)
    return {f"{name}.h": header.encode(), f"lib{name}.so": library, "example.c": template("example.c", name).encode()}
