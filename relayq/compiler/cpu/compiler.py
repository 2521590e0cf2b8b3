"""This plans a graph for a CPU, and writes its kernels."""

from __future__ import annotations

import functools
from dataclasses import replace

from ...compat.code import Code
from ...ir import Graph, Mismatch, dims, ops
from ...ir.dims import ceil_div
from ...ir.passes.manager import Pass
from ..codegen.control import CallSite, tvm_call_site
from ..codegen.entry import Entry, Functions, Listener
from ..passes.batch_split import one_sample
from ..passes.depth_first.choice import Cores
from ..pipeline import Needs, plan_for
from ..schedule.calls import CallPrimFunc, Compute, Copy, Fill, KernelCall, Loop, RowGroup, nested
from ..schedule.dispatch import KernelSet
from ..schedule.row_groups import group_rows, row_space
from ..schedule.sharing import calls_by_storage
from . import attention, depthwise, elementwise, hadamard, reduction  # noqa: F401  They register their kernels.
from .launch import call_site_of
from .machine import Machine
from .matmul import dispatch  # noqa: F401  It registers its kernels.
from .matmul.groups.tables import share_tables
from .rows import write_row_group
from .writer import ANCHORED, FirstWeights, Writer

_KERNELS = KernelSet(ANCHORED, elementwise.write_elementwise, elementwise.write_copy, elementwise.write_fill)

# With fewer in one sample, fetching the weights once for the whole batch matters more than the activations do.
_USES_PER_WEIGHT = 100
_SMALL = 1 << 16  # elements
_EVEN_LOAD = 0.85
# For any number of threads, a batch this large keeps enough of them busy, and at most so many get an arena.
_ELASTIC_BATCH, _ELASTIC_WORKERS = 8, 16


def _sample_for_each_thread(graph: Graph, machine: Machine) -> tuple[Graph, int] | None:
    """Return the graph of one sample, and their number. A thread that takes whole samples keeps them in its cache."""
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


def tuning_for(graph: Graph, machine: Machine) -> tuple[int, bool]:
    """Return its threads, and whether it is elastic, as far as that changes the code of `graph`."""
    is_one_fixed_sample = all(x.is_static for x in graph.nodes) and all(x.shape[:1] == (1,) for x in graph.inputs[:1])
    return machine.threads, machine.is_elastic and not (is_one_fixed_sample and machine.threads > 1)


def _has_generic_kernel(call: KernelCall) -> bool:
    """Tell whether it loses little speed if its code doesn't know its sizes."""
    if not isinstance(call, Compute):
        return isinstance(call, Copy)
    anchor = call.kernel.anchor
    if isinstance(anchor, ops.Layer) and anchor.has_matrices:
        return {x.dtype for x in (anchor, *anchor.inputs)} == {"float32"}
    return anchor is None or isinstance(anchor, ops.Reduction | ops.Pool)


def _is_small(call: KernelCall) -> bool:
    """Tell whether it is too short to gain from code of its own, which takes LLVM a hundredth of a second."""
    if not isinstance(call, Compute) or isinstance(call.kernel.anchor, ops.Layer | ops.Pool):
        return False
    return isinstance(size := dims.product(row_space(call.kernel)), int) and size <= _SMALL


def write_graph(
    graph: Graph, machine: Machine, prefix: str, on_kernel: Listener | None = None, serves_sessions: bool = True
) -> tuple[Entry, Code] | Mismatch:
    batch = workers = 1
    if split := _sample_for_each_thread(graph, machine):
        graph, batch = split
        workers = min(batch, max(machine.threads, _ELASTIC_WORKERS)) if machine.is_elastic else machine.threads
        machine = replace(machine, threads=1, is_elastic=False)
    # A probe stops between layers.
    cores = None if machine.compiles_quickly else Cores(machine.threads, machine.cache_bytes)
    tables = Pass("share_tables", functools.partial(share_tables, machine=machine))
    needs = Needs(machine.target, machine.lanes, machine.isa.byte_dtype, ANCHORED.has, cores=cores, own_passes=[tables])
    is_probe = machine.compiles_quickly
    needs = replace(needs, borrows_weights=is_probe, serves_sessions=serves_sessions and not is_probe)
    if isinstance(planned := plan_for(graph, needs), Mismatch):
        return planned
    plan = group_rows(planned)
    private = {storage for storage, calls in calls_by_storage(plan).items() if len(calls) == 1}
    in_tiles = {id(inner) for x in nested(plan.calls) if isinstance(x, Loop) and x.is_tiled for inner in x.calls}
    alone = replace(machine, threads=1, is_elastic=False)
    kernels, unlowered = Functions(f"{prefix}_kernel", on_kernel), Functions(f"{prefix}_op")
    next_weights: FirstWeights | None = None

    def call_site(call: KernelCall) -> CallSite:
        nonlocal next_weights
        if isinstance(call, CallPrimFunc):
            name = unlowered.add(call.node.function)
            return tvm_call_site(call, lambda b, tensors: b.call_with_tensors(name, tensors))
        takes_sizes = isinstance(call, Fill) or ((is_probe or _is_small(call)) and _has_generic_kernel(call))
        writer = Writer(alone if id(call) in in_tiles else machine, plan.views, kernels.add, takes_sizes)
        writer.next_weights = None if is_probe else next_weights
        if isinstance(call, RowGroup):
            write_row_group(writer, _KERNELS, call, private)
        else:
            _KERNELS.write(writer, call)
        next_weights = writer.first_weights or next_weights
        return call_site_of(writer)

    # They are written from the last, so that each layer knows the next one's weights.
    sites = {id(call): call_site(call) for call in reversed(plan.kernel_calls)}
    entry = Entry(plan, lambda call: sites[id(call)], batch, workers, parallel_tiles=machine != alone)
    return entry, Code(kernels.by_name, unlowered.by_name, machine.target)
