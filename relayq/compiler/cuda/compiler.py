"""Writes a graph's CUDA kernels, and the host's calls that launch them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...compat import gpu, tir
from ...compat.code import Code
from ...errors import QuantizationError
from ...ir import Dim, Graph, Mismatch, dims, ops
from ...ir.passes.manager import Pass
from ...ir.shapes.requirements import Requirement
from ...runtime.program import LAUNCH_TABLE
from ..codegen.control import CallSite, tvm_call_site
from ..codegen.entry import Entry, Functions
from ..pipeline import Needs, plan_for
from ..schedule.calls import CallPrimFunc, Compute, Fill, KernelCall, Plan, RowGroup
from ..schedule.dispatch import KernelSet
from ..schedule.row_groups import group_rows
from ..schedule.sharing import calls_by_storage
from ..views import View
from . import attention, depthwise, elementwise, hadamard, launch_table, reduction, rows  # noqa: F401  They add kernels.
from .machine import Gpu, require_compiler
from .matmul import gemm  # noqa: F401  It adds kernels.
from .matmul.groups import dispatch  # noqa: F401  It adds kernels.
from .matmul.groups.panels import pad_groups
from .matmul.shortcuts import join_shortcuts
from .matmul.warps import WARP_CHANNELS, Dp4a
from .writer import ANCHORED, COUNTERS, Writer

_KERNELS = KernelSet(ANCHORED, elementwise.write_elementwise, elementwise.write_copy, elementwise.write_fill)
_MOST_BYTES = 2**31 - 1  # Kernels index with 32 bits.
_LONGEST_ROW = 1 << 14  # Beyond this, one block would take too long over a row's elementwise ops.


@dataclass(frozen=True)
class Launch:
    """One launch of a kernel, which the host leaves out if it has no blocks."""

    name: str
    arguments: Sequence[View | Dim]
    blocks: Dim
    threads: int
    shared_bytes: int  # of dynamic shared memory


def _within_limits(plan: Plan) -> Plan:
    """Refuses a static tensor that is too large to index, and adds a requirement for each dynamic one."""
    sizes = dict.fromkeys(view.storage.size for view in plan.views.values())
    if (largest := max((size for size in sizes if isinstance(size, int)), default=0)) > _MOST_BYTES:
        raise QuantizationError(
            f"A tensor of {largest / 2**30:.1f} GiB is over CUDA's limit of 2. Use a smaller batch."
        )
    limits = (
        Requirement(x, "at most", _MOST_BYTES, "CUDA's limit on a tensor's bytes")
        for x in sizes
        if not isinstance(x, int)
    )
    return replace(plan, requirements=(*plan.requirements, *limits))


def plan_on(graph: Graph, device: Gpu, serves_sessions: bool = False) -> Plan | Mismatch:
    needs = Needs(device.host, WARP_CHANNELS, "int8", ANCHORED.has, Dp4a.depth, tests_borders=True)
    needs = replace(needs, own_passes=[Pass("pad_groups", pad_groups)], joins_siblings=True)
    return plan_for(graph, replace(needs, serves_sessions=serves_sessions))


class Kernels:
    """Writes a plan's kernels, and keeps the `launches` of each of its calls that runs on the GPU."""

    def __init__(self, plan: Plan, device: Gpu, prefix: str) -> None:
        self.plan, self.device = _within_limits(join_shortcuts(group_rows(plan, _LONGEST_ROW))), device
        self._functions, self._definitions = Functions(f"{prefix}_kernel"), set[str]()
        self._calls_by_storage = calls_by_storage(self.plan)
        self._counters = View.whole(ops.var("", (COUNTERS,), "int32"))
        on_gpu: list[KernelCall] = [call for call in self.plan.kernel_calls if not isinstance(call, CallPrimFunc)]
        self.launches = {call: self._write(call) for call in on_gpu}
        if any(self._counters in launch.arguments for launches in self.launches.values() for launch in launches):
            self._clear_counters_first()

    def _clear_counters_first(self) -> None:
        """Zeroes the split-K counters. If the first kernel is elementwise, a few more of its blocks do that."""
        first = self.plan.calls[0]
        if not (isinstance(first, Compute) and not first.kernel.anchor):
            self.plan = replace(self.plan, calls=[first := Fill(0, (self._counters,)), *self.plan.calls])
        elementwise.write_fill(writer := self.writer(), 0, [self._counters])
        if isinstance(first, Compute):
            elementwise.write_elementwise(writer, first.kernel)
        self.launches[first] = [self.add(writer)]

    def writer(self) -> Writer:
        return Writer(self.device, self.plan.views, self._counters)

    def add(self, writer: Writer) -> Launch:
        self._definitions |= writer.b.definitions
        blocks = writer.blocks if writer.runs_if == 1 else dims.Binary("*", writer.blocks, writer.runs_if)
        function = writer.b.device_kernel(blocks if isinstance(blocks, int) else _MOST_BYTES, writer.threads)
        return Launch(
            self._functions.add(function), writer.arguments, blocks, writer.threads, writer.b.dynamic_shared_bytes
        )

    def _write(self, call: KernelCall) -> list[Launch]:
        writer = self.writer()
        if isinstance(call, RowGroup):
            results = (x.result for x in call.kernels)
            private = {x for x in results if self._calls_by_storage[self.plan.views[x].storage] == {call}}
            rows.write_rows(writer, call.kernels, private)
        else:
            _KERNELS.write(writer, call)
        return list(map(self.add, (writer, *writer.alternatives)))

    def code(self, unlowered: Functions | None = None) -> Code:
        on_host, definitions = unlowered.by_name if unlowered else {}, "".join(sorted(self._definitions))
        return Code(self._functions.by_name, on_host, self.device.host, self.device.target, definitions)


def _launching(launches: Sequence[Launch]) -> CallSite:
    def write(b: tir.Builder, values: list[tir.Expr]) -> None:
        left = iter(values)
        for launch in launches:
            gpu.launch(
                b, launch.name, [next(left) for _ in launch.arguments], next(left), launch.threads, launch.shared_bytes
            )

    return CallSite([x for launch in launches for x in (*launch.arguments, launch.blocks)], write)


def write_graph(graph: Graph, device: Gpu, prefix: str, serves_sessions: bool) -> tuple[Entry, Code] | Mismatch:
    require_compiler()
    if isinstance(plan := plan_on(graph, device, serves_sessions), Mismatch):
        return plan
    kernels, unlowered = Kernels(plan, device, prefix), Functions(f"{prefix}_op")

    def call_site(call: KernelCall) -> CallSite:
        if not isinstance(call, CallPrimFunc):
            return _launching(kernels.launches[call])
        name, inputs = unlowered.add(call.node.function), len(call.node.inputs)
        return tvm_call_site(call, lambda b, tensors: gpu.call_on_host(b, name, tensors, inputs))

    entry = Entry(kernels.plan, call_site, on_gpu=True)
    table = launch_table.write(entry, kernels.launches) if serves_sessions else None
    return entry, replace(kernels.code(unlowered), entries={LAUNCH_TABLE: table} if table else {})
