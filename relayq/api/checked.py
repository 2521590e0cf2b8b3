"""Keeps the program on which `quantize` checked a module, so that `build` needn't compile the same one again."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

from ..compat import Function, Module, structural_hash
from ..compiler.backend import Backend, backend_for
from ..compiler.jit import Runner
from ..formats.quantized import read_lowered
from ..ir import Graph
from ..ir.checks.status import with_status
from ..runtime.program import Program


@dataclass(frozen=True)
class _Checked:
    # A module can be changed in place, and so can its constants.
    functions: list[Function]
    content: int
    backend: Backend
    graph: Graph
    program: Program


# Only the latest, since a program is as large as its module.
_latest: dict[int, _Checked] = {}


def runner_for(mod: Module) -> Runner:
    """Compile `mod` as `build` does by default. The program is kept until `mod` is built or freed."""
    _latest.clear()
    # A graph holds the module that it was read from.
    graph, backend = read_lowered(mod.clone()), backend_for("llvm")
    runner = Runner(with_status(graph), backend)
    if program := runner.build.program:
        weakref.finalize(mod, _latest.pop, id(mod), None)
        _latest[id(mod)] = _Checked(list(mod.functions.values()), structural_hash(mod), backend, graph, program)
    return runner


def take(mod: Module, backend: Backend) -> tuple[Graph, Program] | None:
    """Return the graph and the program that `backend` would make of `mod`, if `quantize` has compiled those."""
    known = _latest.pop(id(mod), None)
    if not (known and backend.writes_like(known.backend, known.graph)):
        return None
    is_same = all(any(map(function.same_as, known.functions)) for function in mod.functions.values())
    return (known.graph, known.program) if is_same and structural_hash(mod) == known.content else None
