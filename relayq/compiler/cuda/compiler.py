"""Writes a static graph's CUDA kernels, and the host's calls that launch them."""

from __future__ import annotations

from ...compat import gpu
from ...compat.code import Code
from ...errors import QuantizationError
from ...ir import Graph
from ..entry import Call, Entry, Functions
from ..passes import Needs, plan_for
from ..placement import CallPrimFunc, Step
from ..steps import KernelSet
from . import depthwise, elementwise, gemm, reduction  # noqa: F401  They register their kernels.
from .machine import Gpu, require_compiler
from .warps import WARP_CHANNELS, Dp4a
from .writer import ANCHORED, Writer

_KERNELS = KernelSet(ANCHORED, elementwise.write_elementwise, elementwise.write_copy, elementwise.write_fill)
_MOST_BYTES = 2**31 - 1  # kernels index with 32 bits


def write_graph(graph: Graph, device: Gpu, prefix: str) -> tuple[Entry, Code]:
    require_compiler()
    plan = plan_for(graph, Needs(device.host, WARP_CHANNELS, "int8", ANCHORED.has, Dp4a.depth))
    if (largest := max((view.storage.size for view in plan.views.values()), default=0)) > _MOST_BYTES:
        raise QuantizationError(
            f"A tensor of {largest / 2**30:.1f} GiB is over CUDA's limit of 2. Use a smaller batch."
        )
    kernels, unlowered = Functions(f"{prefix}_kernel"), Functions(f"{prefix}_op")
    definitions: set[str] = set()

    def call(step: Step) -> Call:
        if isinstance(step, CallPrimFunc):
            name, inputs = unlowered.add(step.node.function), len(step.node.inputs)
            return Call(step.tensors, lambda b, pointers: gpu.call_on_host(b, name, step.tensors_at(pointers), inputs))
        _KERNELS.write(writer := Writer(device, plan.views), step)
        definitions.add(writer.b.definitions)
        name = kernels.add(writer.b.device_kernel(writer.blocks, writer.threads))
        return Call(writer.arguments, lambda b, pointers: gpu.launch(b, name, pointers, writer.blocks, writer.threads))

    entry = Entry(plan, list(map(call, plan.steps)))
    return entry, Code(kernels.by_name, unlowered.by_name, device.host, device.target, "".join(sorted(definitions)))
