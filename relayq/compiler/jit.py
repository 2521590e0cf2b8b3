"""Compiles a graph into one build, which serves every shape of its inputs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from ..compat import Tensor
from ..dialects import dialect
from ..dialects.dynamic_ops import with_shape_ops
from ..errors import QuantizationError
from ..ir import Array, Graph, Mismatch, Node, ops, quantized
from ..ir.checks.status import with_status, without_status
from ..runtime.build import Build, Fallback
from ..runtime.executables import Compiled, Interpreted
from ..runtime.threads import start_pool
from .backend import Backend, Probing
from .lowering.installed import lowering_for
from .lowering.modules import with_graphs
from .lowering.regions import layers_left
from .passes.checks import for_virtual_machine
from .passes.empty import pad_reductions


def interpret(graph: Graph, backend: Backend) -> Interpreted:
    """Compile for TVM's virtual machine, which calls relayq's kernels for every part that has them."""
    start_pool(threads := backend.device.threads)
    lowering = lowering_for(backend)
    mod = dialect.write(lowering.with_operators(pad_reductions(graph)))
    others = [name for name in dialect.function_names(mod) if name != dialect.entry_point(mod)]
    graphs = (quantized.lower(dialect.read(mod, None, name)) for name in others if dialect.is_plain_function(mod[name]))
    mod = with_graphs(mod, [lowering.with_operators(x) for x in graphs if any(map(ops.is_layer, x.nodes))], lowering)
    try:
        return Interpreted(dialect.virtual_machine(mod, backend.target), threads)
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1]
        raise QuantizationError(f"The model needs TVM's virtual machine, which can't compile it: {cause}") from error


def compile_build(graph: Graph, backend: Backend) -> Build:
    """Compile a graph to a program if possible, and else for TVM's virtual machine."""
    converted = with_shape_ops(graph)
    program = converted if isinstance(converted, Mismatch) else backend.compile(converted)
    if not isinstance(program, Mismatch):
        return Build(cast(Graph, converted), backend.device, program)
    backend.require_virtual_machine(program)
    checked, checks = for_virtual_machine(graph)
    start = functools.partial(interpret, checked, backend)
    return Build(graph, backend.device, Fallback(program.reason, bool(layers_left(graph)), start, checks))


class Runner:
    """Runs a graph on this machine, with the same random numbers each time. With `may_refuse`, it heeds its status."""

    def __init__(self, graph: Graph, backend: Backend, may_refuse: bool = False) -> None:
        self._has_outputs, self._may_refuse = bool(without_status(graph).outputs), may_refuse
        self.build = compile_build(quantized.lower(graph), backend)

    def run(self, inputs: Sequence[Tensor]) -> list[Array]:
        return self._run(inputs, is_in_place=False)

    def run_in_place(self, inputs: Sequence[Tensor]) -> list[Array]:
        """Run the graph. This thread's next run may overwrite the results."""
        return self._run(inputs, is_in_place=True)

    def _run(self, inputs: Sequence[Tensor], is_in_place: bool) -> list[Array]:
        if not self._has_outputs:
            return []
        if isinstance(executable := self.build.local, Compiled):
            executable.run_numbers = itertools.repeat(0)
        outputs = (executable.run_in_place if is_in_place else executable.run)(inputs)
        return self.build.results(outputs, self._may_refuse)


class Probe(Runner):
    """Computes `tensors`, which are nodes over `graph`'s inputs. With `may_refuse`, it refuses a bad index."""

    def __init__(
        self, graph: Graph, tensors: Sequence[Node], threads: int | None = None, may_refuse: bool = False
    ) -> None:
        taps = replace(graph, outputs=tuple(tensors), structure=tuple(range(len(tensors))))
        super().__init__(with_status(taps) if may_refuse else taps, Probing(threads), may_refuse)
