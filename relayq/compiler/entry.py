"""Writes the function that runs a plan's steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..compat import PrimFunc, structural_equal, structural_hash, tir
from ..compat.code import Code
from ..ir import Node, ops
from ..runtime.memory import aligned_size
from ..runtime.program import ENTRY, Program, StepInfo
from . import memory, placement
from .views import View

_LARGE_TENSOR = 4096  # bytes


def _describe(step: placement.Step) -> StepInfo:
    match step:
        case placement.Compute(kernel) if kernel.anchor and isinstance(kernel.anchor, ops.Layer):
            return StepInfo(kernel.name, kernel.anchor.op, kernel.anchor.inputs[1].dtype, kernel.anchor.macs)
        case placement.Compute(kernel):
            return StepInfo(kernel.name, kernel.anchor.op if kernel.anchor else "elementwise", kernel.result.dtype, 0)
        case placement.CallPrimFunc(node, tensors):
            return StepInfo(node.name, "tvm", tensors[-1].dtype, 0)
        case placement.Copy(_, target):
            return StepInfo("", "copy", target.dtype, 0)
    return StepInfo("", "pad", step.targets[0].dtype, 0)


class Functions:
    """Names functions. Layers of one shape share their code, which is quicker to compile and to fetch."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.by_name: dict[str, PrimFunc] = {}
        self._by_hash: dict[int, list[str]] = {}

    def add(self, function: PrimFunc) -> str:
        names = self._by_hash.setdefault(structural_hash(function), [])
        for name in names:
            if structural_equal(self.by_name[name], function):
                return name
        names.append(f"{self.prefix}{len(self.by_name)}")
        self.by_name[names[-1]] = function
        return names[-1]


@dataclass(frozen=True)
class Call:
    """One step: the views that it touches, and a function that writes it, given a pointer to each."""

    arguments: Sequence[View]
    write: Callable[[tir.Builder, list[tir.Expr]], None]


class Entry:
    """Lays out memory for a plan's steps, and writes the function that runs them.

    A plan may be that of one sample in `batch`. Then `workers` threads share the samples, each with its own arena.
    """

    def __init__(self, plan: placement.Plan, calls: Sequence[Call], batch: int = 1, workers: int = 1) -> None:
        self.plan, self.calls, self.batch, self.workers = plan, calls, batch, workers
        uses = [[view.storage for view in call.arguments] for call in calls]
        self.constants, self._constant_offsets = memory.pack_constants(storage for used in uses for storage in used)
        size, self._arena_offsets = memory.plan_arena(uses)
        self._arena_share = aligned_size(size)
        self.arena_size = workers * self._arena_share

    def _whole(self, x: Node) -> Node:
        return ops.var(x.name, (*(self.batch * dim for dim in x.dims[:1]), *x.dims[1:]), x.dtype)

    def _tensors(self, declare: Callable[..., tir.Buffer], side: str, nodes: Sequence[Node]) -> list[tir.Buffer]:
        return [declare(f"{side}{n}", x.dims, x.dtype) for n, x in enumerate(map(self._whole, nodes))]

    def _calls(
        self, b: tir.Builder, tensors: Sequence[tir.Buffer], constants: tir.Buffer, arena: tir.Buffer
    ) -> Iterator[Callable[[], None]]:
        """Opens the loops over samples, and gives a function that writes each step."""
        signature = (*self.plan.inputs, *self.plan.outputs)

        def pointer(view: View, worker: tir.Expr, sample: tir.Expr) -> tir.Expr:
            storage, offset = view.storage, view.byte_offset
            if storage.argument is not None:
                x = signature[storage.argument]
                return tir.address(tensors[storage.argument], sample * (x.size * np.dtype(x.dtype).itemsize) + offset)
            if storage.constant is not None:
                return tir.address(constants, self._constant_offsets[storage] + offset)
            return tir.address(arena, worker * self._arena_share + (self._arena_offsets[storage] + offset))

        with b.loop(self.workers, "parallel") as worker:
            start, end = (b.let((worker + n) * self.batch // self.workers) for n in (0, 1))
            with b.loop(end - start) as turn:
                for call in self.calls:
                    pointers = [pointer(view, worker, start + turn) for view in call.arguments]
                    yield functools.partial(call.write, b, pointers)

    def function(self) -> PrimFunc:
        """The function of a `Program`."""
        b = tir.Builder()
        tensors = self._tensors(b.tensor_argument, "t", (*self.plan.inputs, *self.plan.outputs))
        constants = b.tensor_argument("constants", self.constants.shape, "uint8")
        arena = b.tensor_argument("arena", [self.arena_size], "uint8")
        first, last = b.scalar_argument("first"), b.scalar_argument("last")
        for number, write in enumerate(self._calls(b, tensors, constants, arena)):
            with b.when(tir.tir.And(first <= tir.index(number), tir.index(number) < last)):
                write()
        return b.entry()

    def as_operator(self, on_gpu: bool) -> PrimFunc:
        """A function that TVM's executors can call: `(*inputs, constants, *outputs, arena)`.

        The arena passes for one more result, so that the executor plans its memory.
        """
        b = tir.Builder()
        # A GPU's code learns from its checked tensors which device to run on.
        declare = b.tensor_argument if on_gpu else b.planned_argument
        inputs = self._tensors(declare, "input", self.plan.inputs)
        constants = declare("constants", self.constants.shape, "uint8")
        outputs = self._tensors(declare, "output", self.plan.outputs)
        arena = declare("arena", [self.arena_size], "uint8")
        for write in self._calls(b, [*inputs, *outputs], constants, arena):
            write()
        return b.entry()

    def program(self, code: Code) -> Program:
        inputs, outputs = (tuple(map(self._whole, side)) for side in (self.plan.inputs, self.plan.outputs))
        steps = tuple(replace(info, macs=self.batch * info.macs) for info in map(_describe, self.plan.steps))
        sections = tuple((offset, x.size) for x, offset in self._constant_offsets.items() if x.size >= _LARGE_TENSOR)
        module = code.compile({ENTRY: self.function()})
        return Program(module, inputs, outputs, self.constants, self.arena_size, steps, sections)
