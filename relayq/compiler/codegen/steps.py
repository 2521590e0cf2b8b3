"""Describes a program's steps, for a profile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...ir import Dim, dims, ops
from ...ir.passes.groups import GroupedDense
from ...runtime.program import StepInfo
from ..passes.attention import Attention
from ..schedule import calls


def _of_several(parts: Sequence[calls.Call], times: Dim) -> StepInfo:
    inner = list(map(describe, parts))
    first = next((x for x in inner if x.macs), next((x for x in inner if x.op in ("loop", "tiled")), inner[0]))
    total = sum(info.macs for info in inner)
    return replace(first, macs=total if times == 1 or total == 0 else dims.Binary("*", times, total))


def describe(call: calls.Call) -> StepInfo:
    match call:
        case calls.Compute(kernel) if kernel.anchor and isinstance(kernel.anchor, ops.Layer):
            macs = dims.product(kernel.anchor.shape) * sum(x.depth for x in kernel.anchors if isinstance(x, ops.Layer))
            return StepInfo(kernel.name, kernel.anchor.op, kernel.anchor.inputs[1].dtype, macs)
        case calls.Compute(kernel) if isinstance(kernel.anchor, Attention):
            return StepInfo(kernel.name, kernel.anchor.op, kernel.anchor.inputs[0].dtype, kernel.anchor.macs)
        case calls.Compute(kernel) if isinstance(kernel.anchor, GroupedDense):
            return StepInfo(kernel.name, kernel.anchor.op, "int8", kernel.anchor.macs)
        case calls.Loop(body, _, count, is_tiled):
            info = _of_several(body, 1)
            return replace(info, op="tiled" if is_tiled else "loop", macs=count * info.macs)
        case calls.Guarded(body, when):
            return _of_several(body, when)
        case calls.Define() | calls.Assign():
            return StepInfo("", "shape", "int64", 0)
        case calls.RowGroup(kernels):
            return StepInfo(next(filter(None, (x.name for x in kernels)), ""), "rows", kernels[-1].result.dtype, 0)
        case calls.Compute(kernel):
            return StepInfo(kernel.name, kernel.anchor.op if kernel.anchor else "elementwise", kernel.result.dtype, 0)
        case calls.CallPrimFunc(node, tensors):
            return StepInfo(node.name, node.label, tensors[-1].dtype, 0)
        case calls.Copy(_, target):
            return StepInfo("", "copy", target.dtype, 0)
    return StepInfo("", "pad", call.targets[0].dtype, 0)
