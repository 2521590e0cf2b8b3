"""Compiles a graph once or, if its dynamic dimensions don't allow that, once for each set of input shapes."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..compat import Tensor
from ..dialects import dialect
from ..dialects.dynamic_ops import with_shape_ops
from ..dialects.specialize import specialize
from ..errors import QuantizationError
from ..ir import Array, Graph, Mismatch, Node, ops, quantized
from ..ir.checks.status import with_status, without_status
from ..runtime.build import Build, Fallback
from ..runtime.executables import Interpreted
from ..runtime.sizing import Shapes, shapes_of
from ..runtime.threads import start_pool
from .backend import Backend, Probing
from .lowering.installed import lowering_for
from .lowering.modules import with_graphs
from .lowering.regions import layers_left
from .passes.checks import for_virtual_machine
from .passes.empty import pad_reductions
from .schedule.kv_cache import with_kv_caches

_SHAPES_KEPT = 16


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
    """Compile a graph whose inputs are static: to a program if possible, and else for TVM's virtual machine."""
    if not isinstance(program := backend.compile(graph), Mismatch):
        return Build(graph, backend.device, program)
    backend.require_virtual_machine(program)
    checked, checks = for_virtual_machine(graph)
    start = functools.partial(interpret, checked, backend)
    return Build(graph, backend.device, Fallback(program.reason, bool(layers_left(graph)), start, checks))


def compile_once(graph: Graph, backend: Backend) -> Build | Mismatch:
    """Compile one build for all input shapes. A mismatch says why each shape needs its own."""
    if all(x.is_static for x in graph.inputs):
        return compile_build(graph, backend)
    if isinstance(converted := with_shape_ops(graph), Mismatch):
        return converted
    program = backend.compile(converted)
    return program if isinstance(program, Mismatch) else Build(converted, backend.device, program)


def compile_in_place(whole: Build, caches: Mapping[int, tuple[int, int]], backend: Backend) -> Build | Mismatch:
    """Compile the same model again, with KV caches that grow in place."""
    if isinstance(program := backend.compile(graph := with_kv_caches(with_status(whole.graph), caches)), Mismatch):
        return program
    if whole.program and np.array_equal(program.constants, whole.program.constants):
        program = replace(program, constants=whole.program.constants)
    return Build(graph, backend.device, replace(program, weights=None))


class PerShape:
    def __init__(self, graph: Graph, backend: Backend) -> None:
        self.graph, self.backend = graph, backend
        self._builds: dict[Shapes, Build] = {}
        self._lock = threading.Lock()

    def build_for(self, shapes: Shapes) -> Build:
        with self._lock:
            # Most recently used last.
            known = self._builds.pop(shapes, None)
            self._builds[shapes] = known or compile_build(self._specialized(shapes), self.backend)
            if len(self._builds) > _SHAPES_KEPT:
                del self._builds[next(iter(self._builds))]
            return self._builds[shapes]

    def _specialized(self, shapes: Shapes) -> Graph:
        start_pool(self.backend.device.threads)  # folding constants may run code
        by_name = {variable.name: shape for variable, shape in zip(self.graph.inputs, shapes, strict=True)}
        return specialize(self.graph, by_name)


class Runner:
    """Runs a graph on this machine, whatever its shapes. With `may_refuse`, it heeds the graph's status."""

    def __init__(self, graph: Graph, backend: Backend, may_refuse: bool = False) -> None:
        graph = quantized.lower(graph)
        self._per_shape, self._may_refuse = PerShape(graph, backend), may_refuse
        self.whole = compile_once(graph, backend)

    def build_for(self, inputs: Sequence[Tensor]) -> Build:
        if isinstance(self.whole, Build) and not self.whole.mismatch(shapes_of(inputs)):
            return self.whole
        return self._per_shape.build_for(shapes_of(inputs))

    def run(self, inputs: Sequence[Tensor]) -> list[Array]:
        return self._run(inputs, is_in_place=False)

    def run_in_place(self, inputs: Sequence[Tensor]) -> list[Array]:
        """Run the graph. This thread's next run may overwrite the results."""
        return self._run(inputs, is_in_place=True)

    def _run(self, inputs: Sequence[Tensor], is_in_place: bool) -> list[Array]:
        if not without_status(self._per_shape.graph).outputs:
            return []
        executable = (build := self.build_for(inputs)).local
        return build.results((executable.run_in_place if is_in_place else executable.run)(inputs), self._may_refuse)


class Probe(Runner):
    """Computes `tensors`, which are nodes over `graph`'s inputs. With `may_refuse`, it refuses a bad index."""

    def __init__(
        self, graph: Graph, tensors: Sequence[Node], threads: int | None = None, may_refuse: bool = False
    ) -> None:
        taps = replace(graph, outputs=tuple(tensors), structure=tuple(range(len(tensors))))
        super().__init__(with_status(taps) if may_refuse else taps, Probing(threads), may_refuse)
