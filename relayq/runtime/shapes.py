"""Compiles a graph for each set of input shapes that it meets."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..backends.program import Program
from ..dialects import dialect
from ..errors import QuantizationError, Unsupported
from ..graph import Array, Graph, Node
from .devices import Device, device_for, missing_here
from .executables import Executable
from .lookups import Lookups
from .remote import Remote, session_for
from .threads import start_pool

_SHAPES_KEPT = 16
Shapes = tuple[tuple[int, ...], ...]


class Build:
    """A graph whose input shapes are fixed. It has a program, or else the cause of having none."""

    def __init__(self, graph: Graph, device: Device, program: Program | None = None) -> None:
        self.graph, self.device, self.program, self.cause = graph, device, program, ""
        self.lookups = Lookups(graph)
        self._remotes: weakref.WeakKeyDictionary[Any, Remote] = weakref.WeakKeyDictionary()
        try:
            self.program = program or device.compile(graph)
        except Unsupported as cause:
            self.cause = str(cause)

    @functools.cached_property
    def local(self) -> Executable:
        if missing := missing_here(self.device.needs):
            raise QuantizationError(
                f"This machine lacks what the model was built for: {missing}. Build it for this machine, "
                "save it for another, or run it there with `remote=`."
            )
        return self.device.start(self.program) if self.program else self.device.interpret(self.graph)

    def compiled(self, wanted: str) -> Program:
        if self.program is None:
            raise QuantizationError(
                f"The model can't {wanted}: it has {self.cause}, so it runs on TVM's virtual machine."
            )
        return self.program

    def executable(self, remote: Any) -> Executable:
        """A session keeps its copy of the program for as long as the caller keeps the session."""
        if remote is None:
            return self.local
        program, session = self.compiled("run remotely"), session_for(remote)
        if session not in self._remotes:
            self._remotes[session] = Remote(program, self.device, session)
        return self._remotes[session]


class PerShape:
    def __init__(self, graph: Graph, device: Device, program: Program | None = None) -> None:
        self.graph, self.device = graph, device
        self.fixed = Build(graph, device, program) if all(x.is_static for x in graph.inputs) else None
        self._builds: dict[Shapes, Build] = {}
        self._lock = threading.Lock()

    def build_for(self, inputs: Sequence[Any]) -> Build:
        if self.fixed:
            return self.fixed
        shapes = tuple(tuple(array.shape) for array in inputs)
        with self._lock:
            # Most recently used last.
            known = self._builds.pop(shapes, None)
            self._builds[shapes] = known or Build(self._specialized(shapes), self.device)
            if len(self._builds) > _SHAPES_KEPT:
                del self._builds[next(iter(self._builds))]
            return self._builds[shapes]

    def _specialized(self, shapes: Shapes) -> Graph:
        start_pool(self.device.threads)  # folding constants may run code
        by_name = {variable.name: shape for variable, shape in zip(self.graph.inputs, shapes, strict=True)}
        return dialect.read(dialect.specialize(dialect.write(self.graph), by_name))

    def run(self, inputs: Sequence[Any]) -> list[Array]:
        return self.build_for(inputs).local.run(inputs) if self.graph.outputs else []


def probe(graph: Graph, tensors: Sequence[Node], threads: int | None = None) -> PerShape:
    """Computes `tensors`, which are nodes over `graph`'s inputs, on this machine."""
    tapped = replace(graph, outputs=tuple(tensors), structure=tuple(range(len(tensors))))
    return PerShape(tapped, device_for("llvm", threads))
