"""Writes the function that runs a plan's steps."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...compat import Library, PrimFunc, arith, structural_equal, structural_hash, tir
from ...ir import Dim, Node, Symbol, dims, ops
from ...ir.passes.groups import GroupedDense
from ...runtime.memory import aligned_size
from ...runtime.probes import LayerData, ProbeProgram
from ...runtime.program import PackedWeights, Program, StepInfo
from ..fusion import Kernel
from ..passes.attention import Attention
from ..schedule import memory, placement
from ..views import Storage, View
from .loops import operation

_LARGE_TENSOR = 256  # bytes
Listener = Callable[[str, PrimFunc], None]


def describe(step: placement.KernelCall) -> StepInfo:
    match step:
        case placement.Compute(kernel) if kernel.anchor and isinstance(kernel.anchor, ops.Layer):
            macs = dims.product(kernel.anchor.shape) * kernel.anchor.depth
            return StepInfo(kernel.name, kernel.anchor.op, kernel.anchor.inputs[1].dtype, macs)
        case placement.Compute(kernel) if isinstance(kernel.anchor, Attention):
            return StepInfo(kernel.name, kernel.anchor.op, kernel.anchor.inputs[0].dtype, kernel.anchor.macs)
        case placement.Compute(kernel) if isinstance(kernel.anchor, GroupedDense):
            return StepInfo(kernel.name, kernel.anchor.op, "int8", kernel.anchor.macs)
        case placement.Loop(steps, _, count, is_tiled):
            inner = list(map(describe, steps))
            first = next((info for info in inner if info.macs), inner[0])
            return StepInfo(
                first.name, "bands" if is_tiled else "loop", first.dtype, count * sum(info.macs for info in inner)
            )
        case placement.RowGroup(kernels):
            return StepInfo(next(filter(None, (x.name for x in kernels)), ""), "rows", kernels[-1].result.dtype, 0)
        case placement.Compute(kernel):
            return StepInfo(kernel.name, kernel.anchor.op if kernel.anchor else "elementwise", kernel.result.dtype, 0)
        case placement.CallPrimFunc(node, tensors):
            return StepInfo(node.name, "tvm", tensors[-1].dtype, 0)
        case placement.Copy(_, target):
            return StepInfo("", "copy", target.dtype, 0)
    return StepInfo("", "pad", step.targets[0].dtype, 0)


class Functions:
    """Names functions. Layers of one shape share their code, which is quicker to compile and to fetch."""

    def __init__(self, prefix: str, on_new: Listener | None = None) -> None:
        self.prefix, self._on_new = prefix, on_new
        self.by_name: dict[str, PrimFunc] = {}
        self._by_hash: dict[int, list[str]] = {}

    def add(self, function: PrimFunc) -> str:
        names = self._by_hash.setdefault(structural_hash(function), [])
        for name in names:
            if structural_equal(self.by_name[name], function):
                return name
        names.append(f"{self.prefix}{len(self.by_name)}")
        self.by_name[names[-1]] = function
        if self._on_new:
            self._on_new(names[-1], function)
        return names[-1]


@dataclass(frozen=True)
class CallSite:
    """One step: the views and sizes that it takes, and a function that writes it, given a pointer or value for each."""

    arguments: Sequence[View | Dim]
    write: Callable[[tir.Builder, list[tir.Expr]], None]


def tvm_call_site(step: placement.CallPrimFunc, call: Callable[[tir.Builder, list[tir.Expr]], None]) -> CallSite:
    """`call` writes it, given the step's tensors."""

    def write(b: tir.Builder, values: list[tir.Expr]) -> None:
        with b.when(step.has_work(values)):
            call(b, step.tensors_at(values))

    return CallSite(step.arguments, write)


class _Sizes:
    """The open dimensions of one entry function. Its inputs' shapes give the symbols."""

    def __init__(self, b: tir.Builder) -> None:
        self.b, self._known = b, dict[Dim, tir.Expr]()

    def declared(self, dim: Dim) -> tir.Expr | int:
        """For the shape of an argument. One that isn't a symbol is taken on trust."""
        if isinstance(dim, Symbol):
            return self._known.setdefault(dim, arith.variable("open"))
        return dim if isinstance(dim, int) else arith.variable("derived")

    @contextlib.contextmanager
    def turns(self, loop: placement.Loop, is_shared: bool) -> Iterator[tir.Expr]:
        """Gives the first that the running thread takes."""
        b, outside, count = self.b, dict(self._known), self(loop.count)
        share = b.each_thread(count) if is_shared else contextlib.nullcontext((0, count))
        with share as (start, end), b.loop(end - start) as turn:
            self._known[loop.turn] = b.hidden(start + turn)
            yield start
        self._known = outside

    def __call__(self, dim: Dim) -> tir.Expr | int:
        if isinstance(dim, dims.Binary) and dim not in self._known:
            self._known[dim] = self.b.hidden(operation(dim.op, self(dim.left), self(dim.right)))
        return dim if isinstance(dim, int) else self._known[dim]


class Entry:
    """Lays out memory for a plan's steps, and writes the function that runs them.

    A plan may be that of one sample in `batch`. Then `workers` threads share the samples, each with its own arena.
    Or, with `parallel_tiles`, threads share the turns of each loop over bands.
    """

    def __init__(
        self,
        plan: placement.Plan,
        call_of: Callable[[placement.KernelCall], CallSite],
        batch: int = 1,
        workers: int = 1,
        parallel_tiles: bool = False,
    ) -> None:
        self.plan, self.batch, self.workers = plan, batch, workers
        # One for a step, and for a loop one for each of its own.
        self.calls = [list(map(call_of, x.calls if isinstance(x, placement.Loop) else [x])) for x in plan.calls]
        touched = [[[x.storage for x in call.arguments if isinstance(x, View)] for call in step] for step in self.calls]
        uses = [[storage for used in step for storage in used] for step in touched]
        self.constants, self._constant_offsets = memory.pack_constants(storage for used in uses for storage in used)
        borrowed = dict.fromkeys(storage for used in uses for storage in used if storage.is_borrowed)
        self._borrowed = {storage: number for number, storage in enumerate(borrowed, len(plan.outputs))}
        self._shares_bands, self._in_bands = parallel_tiles, dict[Storage, tuple[Storage, Dim, Dim]]()
        counts = collections.Counter(storage for used in uses for storage in set(used))
        for number, step in enumerate(plan.calls):
            if isinstance(step, placement.Loop) and step.is_tiled:
                # What lives for one turn has a block for each turn at which a thread may start.
                share, offsets = memory.plan_arena([[x for x in used if counts[x] == 1] for used in touched[number]])
                block = Storage((share := aligned_size(dims.estimate(share))) * (step.count if parallel_tiles else 1))
                self._in_bands |= {storage: (block, share, offset) for storage, offset in offsets.items()}
                uses[number] = [block, *(storage for storage in uses[number] if storage not in offsets)]
        size, self._arena_offsets = memory.plan_arena(uses)
        self._arena_share = aligned_size(size) if isinstance(size, int) else 0
        self.arena_size = workers * self._arena_share or size

    def _whole(self, x: Node) -> Node:
        return ops.var(x.name, (*(self.batch * dim for dim in x.shape[:1]), *x.shape[1:]), x.dtype)

    def _tensors(
        self, declare: Callable[..., tir.Buffer], sizes: _Sizes, nodes: Sequence[Node], side: str
    ) -> list[tir.Buffer]:
        whole = enumerate(map(self._whole, nodes))
        return [declare(f"{side}{n}", list(map(sizes.declared, x.shape)), x.dtype) for n, x in whole]

    def _calls(
        self,
        sizes: _Sizes,
        tensors: Sequence[tir.Buffer],
        constants: tir.Buffer,
        arena: tir.Buffer,
        distances: tir.Buffer = None,
    ) -> Iterator[Callable[[], None]]:
        """Opens the loops over samples, and gives a function that writes each step.

        The outputs that `tensors` lacks, and then any borrowed weights, lie at `distances` from the arena.
        """
        b, signature = sizes.b, (*self.plan.inputs, *self.plan.outputs)

        def distant(number: int, offset: tir.Expr) -> tir.Expr:
            return tir.address(arena, tir.reinterpret(tir.load(distances, 8 * number, 8), "int64") + offset)

        def value(argument: View | Dim, worker: tir.Expr, sample: tir.Expr, first_turn: tir.Expr = 0) -> tir.Expr:
            if not isinstance(argument, View):
                return sizes(argument)
            storage, offset = argument.storage, sizes(argument.byte_offset)
            if storage.argument is not None:
                x = signature[storage.argument]
                offset = sample * (x.size * np.dtype(x.dtype).itemsize) + offset
                if (number := storage.argument - len(tensors)) < 0:
                    return tir.address(tensors[storage.argument], offset)
                return distant(number, offset)
            if storage.is_borrowed:
                return distant(self._borrowed[storage], offset)
            if storage.constant is not None:
                return tir.address(constants, self._constant_offsets[storage] + offset)
            if storage in self._in_bands:
                storage, share, own = self._in_bands[storage]
                offset += first_turn * share + own
            return tir.address(arena, worker * self._arena_share + (sizes(self._arena_offsets[storage]) + offset))

        def repeat(loop: placement.Loop, calls: Sequence[CallSite], worker: tir.Expr, sample: tir.Expr) -> None:
            with sizes.turns(loop, loop.is_tiled and self._shares_bands) as first:
                for call in calls:
                    call.write(b, [value(x, worker, sample, first) for x in call.arguments])

        with b.loop(self.workers, "parallel") as worker:
            start, end = (b.let((worker + n) * self.batch // self.workers) for n in (0, 1))
            with b.loop(end - start) as turn:
                for step, calls in zip(self.plan.calls, self.calls, strict=True):
                    if isinstance(step, placement.Loop):
                        yield functools.partial(repeat, step, calls, worker, start + turn)
                    else:
                        yield functools.partial(
                            calls[0].write, b, [value(x, worker, start + turn) for x in calls[0].arguments]
                        )

    def function(self, is_probe: bool = False) -> PrimFunc:
        """The function of a `Program`, or of a `ProbeProgram`."""
        sizes, outputs = _Sizes(b := tir.Builder()), self.plan.outputs
        tensors = self._tensors(b.tensor_argument, sizes, (*self.plan.declared, *(() if is_probe else outputs)), "t")
        distances = b.tensor_argument("distances", [len(outputs) + len(self._borrowed)], "int64") if is_probe else None
        constants = b.tensor_argument("constants", self.constants.shape, "uint8")
        arena = b.tensor_argument("arena", [sizes.declared(self.arena_size)], "uint8")
        first, last = b.scalar_argument("first"), b.scalar_argument("last")
        for number, write in enumerate(self._calls(sizes, tensors, constants, arena, distances)):
            with b.when(tir.tir.And(first <= tir.index(number), tir.index(number) < last)):
                write()
        return b.entry()

    def _check(self, sizes: _Sizes) -> None:
        for wanted in self.plan.requirements:
            left, right = (tir.as_index(sizes(x)) for x in (wanted.left, wanted.right))
            relation = "be at most" if wanted.is_order else "equal"
            message = f"The inputs' shapes don't fit: at {wanted.node!r}, {wanted.left} must {relation} {wanted.right}."
            sizes.b.require(left <= right if wanted.is_order else tir.tir.EQ(left, right), message)

    def as_operator(self, on_gpu: bool) -> PrimFunc:
        """A function that TVM's executors can call: `(*inputs, constants, *outputs, arena)`.

        A fixed arena passes for one more result, so that the executor plans its memory. An open one comes from TVM's
        pool.
        """
        sizes = _Sizes(b := tir.Builder())
        declare = b.tensor_argument
        inputs = self._tensors(declare, sizes, self.plan.declared, "input")
        constants = declare("constants", self.constants.shape, "uint8")
        outputs = self._tensors(declare, sizes, self.plan.outputs, "output")
        self._check(sizes)
        with contextlib.ExitStack() as stack:
            if isinstance(self.arena_size, int):
                arena = declare("arena", [self.arena_size], "uint8")
            elif on_gpu:
                arena = b.on_device("uint8", sizes(self.arena_size))
            else:
                arena = stack.enter_context(b.workspace("uint8", sizes(self.arena_size)))
            for write in self._calls(sizes, [*inputs, *outputs], constants, arena):
                write()
        return b.entry()

    def program(self, module: Library, library: bytes = b"") -> Program:
        """`module` offers its `function`."""
        inputs, outputs = (tuple(map(self._whole, side)) for side in (self.plan.declared, self.plan.outputs))
        steps = tuple(replace(info, macs=self.batch * info.macs) for info in map(describe, self.plan.calls))
        sizes = ((offset, dims.estimate(x.size)) for x, offset in self._constant_offsets.items())
        sections = tuple((offset, size) for offset, size in sizes if size >= _LARGE_TENSOR)
        weights = tuple(
            PackedWeights(offset, dims.estimate(x.size), x.packing, x.is_derived)
            for x, offset in self._constant_offsets.items()
            if x.packing or x.is_derived
        )
        needs, arena, checks = self.plan.requirements, self.arena_size, self.plan.checks
        return Program(module, inputs, outputs, self.constants, arena, steps, sections, needs, checks, library, weights)

    def _layer_data(self, number: int, kernel: Kernel, layer: Node) -> LayerData:
        data = self.plan.views[layer.inputs[0]]
        offset = dims.Binary("+", self._arena_offsets.get(data.storage, 0), data.byte_offset)
        is_residual = any(self.plan.views[x].storage is data.storage for x in kernel.operands(kernel.result))
        return LayerData(number, data.storage.argument, offset, data.dtype, data.shape, data.strides, is_residual)

    def probe_program(self, module: Library) -> ProbeProgram:
        """It can't stop at a layer in a loop, be that one over samples."""
        steps = enumerate(self.plan.calls if self.batch == 1 else ())
        kernels = ((number, step.kernel) for number, step in steps if isinstance(step, placement.Compute))
        layers = {
            layer.name: self._layer_data(number, kernel, layer)
            for number, kernel in kernels
            if isinstance(layer := kernel.anchor, ops.Layer) and not layer.inputs[0].is_const
        }
        borrowed = [x.constant for x in self._borrowed if x.constant is not None]
        return ProbeProgram(**vars(self.program(module)), layers=layers, borrowed=borrowed)
