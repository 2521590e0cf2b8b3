"""Writes the entry function, which makes a plan's kernel calls."""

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


def describe(call: placement.KernelCall) -> StepInfo:
    match call:
        case placement.Compute(kernel) if kernel.anchor and isinstance(kernel.anchor, ops.Layer):
            macs = dims.product(kernel.anchor.shape) * kernel.anchor.depth
            return StepInfo(kernel.name, kernel.anchor.op, kernel.anchor.inputs[1].dtype, macs)
        case placement.Compute(kernel) if isinstance(kernel.anchor, Attention):
            return StepInfo(kernel.name, kernel.anchor.op, kernel.anchor.inputs[0].dtype, kernel.anchor.macs)
        case placement.Compute(kernel) if isinstance(kernel.anchor, GroupedDense):
            return StepInfo(kernel.name, kernel.anchor.op, "int8", kernel.anchor.macs)
        case placement.Loop(body, _, count, is_tiled):
            inner = list(map(describe, body))
            first = next((info for info in inner if info.macs), inner[0])
            return StepInfo(
                first.name, "tiled" if is_tiled else "loop", first.dtype, count * sum(info.macs for info in inner)
            )
        case placement.RowGroup(kernels):
            return StepInfo(next(filter(None, (x.name for x in kernels)), ""), "rows", kernels[-1].result.dtype, 0)
        case placement.Compute(kernel):
            return StepInfo(kernel.name, kernel.anchor.op if kernel.anchor else "elementwise", kernel.result.dtype, 0)
        case placement.CallPrimFunc(node, tensors):
            return StepInfo(node.name, node.label, tensors[-1].dtype, 0)
        case placement.Copy(_, target):
            return StepInfo("", "copy", target.dtype, 0)
    return StepInfo("", "pad", call.targets[0].dtype, 0)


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
    """Holds the views and sizes that a kernel call takes, and a function that writes the call, given their values."""

    arguments: Sequence[View | Dim]
    write: Callable[[tir.Builder, list[tir.Expr]], None]


def tvm_call_site(call: placement.CallPrimFunc, invoke: Callable[[tir.Builder, list[tir.Expr]], None]) -> CallSite:
    """Return the call site of a kernel of TVM's. `invoke` writes the call, given its tensors."""

    def write(b: tir.Builder, values: list[tir.Expr]) -> None:
        with b.when(call.has_work(values)):
            invoke(b, call.tensors_at(values))

    return CallSite(call.arguments, write)


class _Sizes:
    """Evaluates the dynamic dimensions in one entry function. Its inputs' shapes give the symbols."""

    def __init__(self, b: tir.Builder) -> None:
        self.b, self._known = b, dict[Dim, tir.Expr]()

    def declared(self, dim: Dim) -> tir.Expr | int:
        """Return an extent for an argument's shape. One that isn't a symbol is not checked."""
        if isinstance(dim, Symbol):
            return self._known.setdefault(dim, arith.variable("dynamic"))
        return dim if isinstance(dim, int) else arith.variable("derived")

    @contextlib.contextmanager
    def iterations(self, loop: placement.Loop, is_parallel: bool) -> Iterator[tir.Expr]:
        """Open a loop over the running thread's iterations, and yield the first of them."""
        b, outside, count = self.b, dict(self._known), self(loop.count)
        partition = b.each_thread(count) if is_parallel else contextlib.nullcontext((0, count))
        with partition as (start, end), b.loop(end - start) as iteration:
            self._known[loop.iteration] = b.hidden(start + iteration)
            yield start
        self._known = outside

    def __call__(self, dim: Dim) -> tir.Expr | int:
        if isinstance(dim, dims.Binary) and dim not in self._known:
            self._known[dim] = self.b.hidden(operation(dim.op, self(dim.left), self(dim.right)))
        return dim if isinstance(dim, int) else self._known[dim]


class Entry:
    """Lays out memory for a plan, and writes the entry function that makes its kernel calls.

    A plan may be that of one sample in `batch`. Then `workers` threads share the samples, each with its own arena.
    Or, with `parallel_tiles`, threads share the tiles of each depth-first loop.
    """

    def __init__(
        self,
        plan: placement.Plan,
        site_of: Callable[[placement.KernelCall], CallSite],
        batch: int = 1,
        workers: int = 1,
        parallel_tiles: bool = False,
    ) -> None:
        self.plan, self.batch, self.workers = plan, batch, workers
        # A kernel call has one site, and a loop has one for each call in it.
        self.sites = [list(map(site_of, x.calls if isinstance(x, placement.Loop) else [x])) for x in plan.calls]
        touched = [[[x.storage for x in site.arguments if isinstance(x, View)] for site in own] for own in self.sites]
        uses = [[storage for used in own for storage in used] for own in touched]
        self.constants, self._constant_offsets = memory.pack_constants(storage for used in uses for storage in used)
        borrowed = dict.fromkeys(storage for used in uses for storage in used if storage.is_borrowed)
        self._borrowed = {storage: number for number, storage in enumerate(borrowed, len(plan.outputs))}
        self._parallel_tiles, self._in_tiles = parallel_tiles, dict[Storage, tuple[Storage, Dim, Dim]]()
        counts = collections.Counter(storage for used in uses for storage in set(used))
        for number, call in enumerate(plan.calls):
            if isinstance(call, placement.Loop) and call.is_tiled:
                # What lives for one iteration has a block for each iteration at which a thread may start.
                stride, offsets = memory.plan_arena([[x for x in used if counts[x] == 1] for used in touched[number]])
                block = Storage((stride := aligned_size(dims.estimate(stride))) * (call.count if parallel_tiles else 1))
                self._in_tiles |= {storage: (block, stride, offset) for storage, offset in offsets.items()}
                uses[number] = [block, *(storage for storage in uses[number] if storage not in offsets)]
        size, self._arena_offsets = memory.plan_arena(uses)
        self._arena_stride = aligned_size(size) if isinstance(size, int) else 0
        self.arena_size = workers * self._arena_stride or size

    def _whole(self, x: Node) -> Node:
        return ops.var(x.name, (*(self.batch * dim for dim in x.shape[:1]), *x.shape[1:]), x.dtype)

    def _tensors(
        self, declare: Callable[..., tir.Buffer], sizes: _Sizes, nodes: Sequence[Node], side: str
    ) -> list[tir.Buffer]:
        whole = enumerate(map(self._whole, nodes))
        return [declare(f"{side}{n}", list(map(sizes.declared, x.shape)), x.dtype) for n, x in whole]

    def _writers(
        self,
        sizes: _Sizes,
        tensors: Sequence[tir.Buffer],
        constants: tir.Buffer,
        arena: tir.Buffer,
        distances: tir.Buffer = None,
    ) -> Iterator[Callable[[], None]]:
        """Open the loops over samples, and yield a function that writes each kernel call.

        The outputs that `tensors` lacks, and then any borrowed weights, lie at `distances` from the arena.
        """
        b, signature = sizes.b, (*self.plan.inputs, *self.plan.outputs)

        def distant(number: int, offset: tir.Expr) -> tir.Expr:
            return tir.address(arena, tir.reinterpret(tir.load(distances, 8 * number, 8), "int64") + offset)

        def value(argument: View | Dim, worker: tir.Expr, sample: tir.Expr, first_iteration: tir.Expr = 0) -> tir.Expr:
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
            if storage in self._in_tiles:
                storage, stride, own = self._in_tiles[storage]
                offset += first_iteration * stride + own
            return tir.address(arena, worker * self._arena_stride + (sizes(self._arena_offsets[storage]) + offset))

        def repeat(loop: placement.Loop, sites: Sequence[CallSite], worker: tir.Expr, sample: tir.Expr) -> None:
            with sizes.iterations(loop, loop.is_tiled and self._parallel_tiles) as first:
                for site in sites:
                    site.write(b, [value(x, worker, sample, first) for x in site.arguments])

        with b.loop(self.workers, "parallel") as worker:
            start, end = (b.let((worker + n) * self.batch // self.workers) for n in (0, 1))
            with b.loop(end - start) as iteration:
                for call, sites in zip(self.plan.calls, self.sites, strict=True):
                    if isinstance(call, placement.Loop):
                        yield functools.partial(repeat, call, sites, worker, start + iteration)
                    else:
                        yield functools.partial(
                            sites[0].write, b, [value(x, worker, start + iteration) for x in sites[0].arguments]
                        )

    def function(self, is_probe: bool = False) -> PrimFunc:
        """Return the function of a `Program`, or of a `ProbeProgram`."""
        sizes, outputs = _Sizes(b := tir.Builder()), self.plan.outputs
        tensors = self._tensors(b.tensor_argument, sizes, (*self.plan.declared, *(() if is_probe else outputs)), "t")
        distances = b.tensor_argument("distances", [len(outputs) + len(self._borrowed)], "int64") if is_probe else None
        constants = b.tensor_argument("constants", self.constants.shape, "uint8")
        arena = b.tensor_argument("arena", [sizes.declared(self.arena_size)], "uint8")
        first, last = b.scalar_argument("first"), b.scalar_argument("last")
        for number, write in enumerate(self._writers(sizes, tensors, constants, arena, distances)):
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
        """Return a function that TVM's executors can call: `(*inputs, constants, *outputs, arena)`.

        A fixed arena passes for one more result, so that the executor plans its memory. A dynamic one comes from TVM's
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
            for write in self._writers(sizes, [*inputs, *outputs], constants, arena):
                write()
        return b.entry()

    def program(self, module: Library, library: bytes = b"") -> Program:
        """Return the program whose entry function `module` offers."""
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
        """Return a program that can stop at each layer, except in a loop, be that one over samples."""
        steps = enumerate(self.plan.calls if self.batch == 1 else ())
        kernels = ((number, call.kernel) for number, call in steps if isinstance(call, placement.Compute))
        layers = {
            layer.name: self._layer_data(number, kernel, layer)
            for number, kernel in kernels
            if isinstance(layer := kernel.anchor, ops.Layer) and not layer.inputs[0].is_const
        }
        borrowed = [x.constant for x in self._borrowed if x.constant is not None]
        return ProbeProgram(**vars(self.program(module)), layers=layers, borrowed=borrowed)
