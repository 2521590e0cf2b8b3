"""Holds a compiled graph, ready to run here or on another machine."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from ..compat import Tensor
from ..data.arrays import on_host
from ..errors import QuantizationError
from ..ir import Graph
from ..ir.checks.codes import Check, raise_for
from .device import Device
from .executables import Executable
from .host import missing_here
from .program import Program
from .remote import Remote, session_for


@dataclass(frozen=True)
class Fallback:
    """Stands in for a program, and runs the graph on TVM's virtual machine."""

    cause: str
    is_slow: bool  # whether a layer is left without relayq's kernels
    start: Callable[[], Executable]
    checks: tuple[Check, ...]  # as a program's


class Build:
    def __init__(self, graph: Graph | Callable[[], Graph], device: Device, code: Program | Fallback) -> None:
        """`graph` may be a function that reads it, since running needs no graph."""
        self._graph, self.device, self._code = graph, device, code
        self.program = code if isinstance(code, Program) else None
        self.cause = code.cause if isinstance(code, Fallback) else ""
        self.is_slow = isinstance(code, Fallback) and code.is_slow
        self._remotes: weakref.WeakKeyDictionary[object, Remote] = weakref.WeakKeyDictionary()

    @functools.cached_property
    def graph(self) -> Graph:
        return self._graph() if callable(self._graph) else self._graph

    @functools.cached_property
    def local(self) -> Executable:
        if missing := missing_here(self.device.needs):
            raise QuantizationError(
                f"This machine lacks what the model was built for: {missing}. Build it for this machine, "
                "save it for another, or run it there with `remote=`."
            )
        return self.device.start(self._code) if isinstance(self._code, Program) else self._code.start()

    def results(self, outputs: list[Tensor], may_refuse: bool = True) -> list[Tensor]:
        """Return an executable's `outputs` without the status. Raise if that says that they are wrong."""
        if not self._code.checks:
            return outputs
        if may_refuse:
            raise_for(on_host(outputs[-1]), self._code.checks)
        return outputs[:-1]

    def compiled(self, wanted: str) -> Program:
        if self.program is None:
            raise QuantizationError(
                f"The model can't {wanted}: it has {self.cause}, so it runs on TVM's virtual machine."
            )
        return self.program

    def executable(self, remote: object) -> Executable:
        """A session keeps its copy of the program for as long as the caller keeps the session."""
        if remote is None:
            return self.local
        program, session = self.compiled("run remotely"), session_for(remote)
        if session not in self._remotes:
            self._remotes[session] = Remote(program, self.device, session)
        return self._remotes[session]
