"""Writes a static graph's kernels for a CPU."""

from __future__ import annotations

from dataclasses import replace

from ...compat.code import Code
from ...ir import Graph, ops
from ..batch_split import one_sample
from ..entry import Call, Entry, Functions
from ..loops import ceil_div
from ..passes import Needs, plan_for
from ..placement import CallPrimFunc, Step
from ..steps import KernelSet
from . import depthwise, elementwise, gemm, reduction  # noqa: F401  They register their kernels.
from .machine import Machine
from .writer import ANCHORED, Writer

_KERNELS = KernelSet(ANCHORED, elementwise.write_elementwise, elementwise.write_copy, elementwise.write_fill)

# With fewer in one sample, fetching the weights once for the whole batch matters more than the activations do.
_USES_PER_WEIGHT = 100
_EVEN_LOAD = 0.85
# For any number of threads: the smallest batch that keeps enough of them busy, and the most that get an arena.
_ELASTIC_BATCH, _ELASTIC_WORKERS = 8, 16


def _sample_for_each_thread(graph: Graph, machine: Machine) -> tuple[Graph, int] | None:
    """The graph of one sample, and their number. A thread that takes whole samples keeps them in its cache."""
    if not (graph.inputs and all(node.is_tensor and node.is_static for node in graph.nodes)):
        return None
    batch = (*graph.inputs[0].dims, 1)[0]
    layers = [node for node in graph.nodes if isinstance(node, ops.Layer) and node.inputs[1].is_const]
    smallest = _ELASTIC_BATCH if machine.is_elastic else 2
    if batch < max(smallest, _EVEN_LOAD * machine.threads * ceil_div(batch, machine.threads)):
        return None
    if sum(layer.macs for layer in layers) <= _USES_PER_WEIGHT * batch * sum(layer.inputs[1].size for layer in layers):
        return None
    return (sample, batch) if (sample := one_sample(graph, batch)) else None


def write_graph(graph: Graph, machine: Machine, prefix: str) -> tuple[Entry, Code]:
    batch = workers = 1
    if split := _sample_for_each_thread(graph, machine):
        graph, batch = split
        workers = min(batch, max(machine.threads, _ELASTIC_WORKERS)) if machine.is_elastic else machine.threads
        machine = replace(machine, threads=1, is_elastic=False)
    plan = plan_for(graph, Needs(machine.target, machine.lanes, machine.integer.data_dtype, ANCHORED.has))
    kernels, unlowered = Functions(f"{prefix}_kernel"), Functions(f"{prefix}_op")

    def call(step: Step) -> Call:
        if isinstance(step, CallPrimFunc):
            name = unlowered.add(step.node.function)
            return Call(step.tensors, lambda b, pointers: b.call_with_tensors(name, step.tensors_at(pointers)))
        _KERNELS.write(writer := Writer(machine, plan.views), step)
        name = kernels.add(writer.b.kernel())
        return Call(writer.arguments, lambda b, pointers: b.call_kernel(name, pointers))

    entry = Entry(plan, list(map(call, plan.steps)), batch, workers)
    return entry, Code(kernels.by_name, unlowered.by_name, machine.target)
