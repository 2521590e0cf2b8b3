"""Writes the entry function, which makes a plan's kernel calls."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...compat import Library, PrimFunc, structural_equal, structural_hash, tir
from ...ir import Dim, Node, dims, ops
from ...runtime.memory import SLACK, aligned_size
from ...runtime.probes import LayerData, ProbeProgram
from ...runtime.program import PackedWeights, Program
from ...runtime.variables import USED
from ..fusion import Kernel
from ..schedule.calls import Assign, Call, CallPrimFunc, Compute, Guarded, KernelCall, Plan
from ..schedule.memory import aligned_dim
from ..views import View
from .control import CallSite, CallWriter
from .layout import Layout
from .sizes import Sizes
from .steps import describe

_LARGE_TENSOR = 256  # bytes
# LLVM's time grows with the square of a function's length.
_STEPS_IN_A_FUNCTION = 32
Listener = Callable[[str, PrimFunc], None]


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


class Entry:
    """Writes the entry function that makes a plan's calls, which are its steps.

    A plan may be that of one sample in `batch`. Then `workers` threads share the samples, each with its own arena.
    Or, with `parallel_tiles`, threads share the tiles of each depth-first loop.
    """

    def __init__(
        self,
        plan: Plan,
        site_of: Callable[[KernelCall], CallSite],
        batch: int = 1,
        workers: int = 1,
        parallel_tiles: bool = False,
        on_gpu: bool = False,
    ) -> None:
        self.plan, self.batch, self.workers, self.on_gpu = plan, batch, workers, on_gpu
        self._parallel_tiles, self.sites = parallel_tiles, {id(call): site_of(call) for call in plan.kernel_calls}
        self.steps: list[Call] = [*plan.calls, *[Guarded(plan.deliveries, 1)] * bool(plan.deliveries)]
        arguments = {key: site.arguments for key, site in self.sites.items()}
        self.layout = layout = Layout(plan, self.steps, arguments, parallel_tiles)
        if layout.variables:
            self.steps.insert(0, Assign({USED: aligned_dim(dims.Binary("-", layout.size, SLACK))}))
        self.constants, self.requirements = layout.constants, layout.checks[None]
        self.later_requirements = [x for define, checks in layout.checks.items() if define for x in checks]
        self._arena_stride = aligned_size(layout.size) if isinstance(layout.size, int) else 0
        self.arena_size = workers * self._arena_stride or layout.size
        self.inputs, self.outputs = (tuple(map(self._whole, side)) for side in (plan.declared, plan.outputs))
        # TVM's kernels and a GPU's count on aligned tensors.
        aligned = {
            x.storage.argument for call in plan.kernel_calls if isinstance(call, CallPrimFunc) for x in call.tensors
        }
        self._unaligned = () if on_gpu else tuple(n for n in range(len(self.inputs)) if n not in aligned)

    def _whole(self, x: Node) -> Node:
        shape = (*(self.batch * dim for dim in x.shape[:1]), *x.shape[1:])
        return ops.var(x.name, tuple(map(self.plan.definitions.expanded, shape)), x.dtype)

    def sizes(self) -> Sizes:
        """Start a function."""
        return Sizes(tir.Builder(), self.plan.definitions, self.layout.variables)

    @staticmethod
    def tensors(sizes: Sizes, nodes: Sequence[Node], side: str, unaligned: Sequence[int] = ()) -> list[tir.Buffer]:
        """Declare an argument for each node."""
        shapes = (list(map(sizes.declared, x.shape)) for x in nodes)
        return [
            sizes.b.tensor_argument(f"{side}{n}", next(shapes), x.dtype, is_aligned=n not in unaligned)
            for n, x in enumerate(nodes)
        ]

    def writers(
        self,
        sizes: Sizes,
        tensors: Sequence[tir.Buffer],
        constants: tir.Buffer,
        arena: tir.Buffer,
        distances: tir.Buffer = None,
    ) -> Iterator[Callable[[], None]]:
        """Open the loops over samples, and yield a function that writes each step.

        The outputs that `tensors` lacks, and then any borrowed weights, lie at `distances` from the arena.
        """
        b, signature, layout = sizes.b, (*self.plan.inputs, *self.plan.outputs), self.layout

        def distant(number: int, offset: tir.Expr) -> tir.Expr:
            return tir.address(arena, tir.reinterpret(tir.load(distances, 8 * number, 8), "int64") + offset)

        def address(worker: tir.Expr, sample: tir.Expr, view: View, first_tile: tir.Expr) -> tir.Expr:
            storage, offset = view.storage, sizes(view.byte_offset)
            if storage.argument is not None:
                x = signature[storage.argument]
                offset = sample * (x.size * np.dtype(x.dtype).itemsize) + offset
                if (number := storage.argument - len(tensors)) < 0:
                    return tir.address(tensors[storage.argument], offset)
                return distant(number, offset)
            if storage.is_borrowed:
                return distant(layout.borrowed[storage], offset)
            if storage.constant is not None:
                return tir.address(constants, layout.constant_offsets[storage] + offset)
            if storage in layout.in_tiles:
                storage, stride, own = layout.in_tiles[storage]
                offset += first_tile * stride + own
            return tir.address(arena, worker * self._arena_stride + (sizes(layout.offsets[storage]) + offset))

        with b.loop(self.workers, "parallel") as worker:
            start, end = (b.let((worker + n) * self.batch // self.workers) for n in (0, 1))
            with b.loop(end - start) as iteration:
                place = functools.partial(address, worker, start + iteration)
                options = self.later_requirements, self.on_gpu, self._parallel_tiles
                writer = CallWriter(sizes, layout, self.sites, place, *options)
                for first in range(0, len(self.steps), _STEPS_IN_A_FUNCTION):
                    for step in (steps := self.steps[first : first + _STEPS_IN_A_FUNCTION]):
                        writer.prepare(step)
                    # If the last were outlined too, TVM would give the return its debug location, which LLVM refuses.
                    with b.outlined() if first + len(steps) < len(self.steps) else contextlib.nullcontext():
                        yield from (functools.partial(writer.write, step) for step in steps)

    @contextlib.contextmanager
    def _variables_from(self, sizes: Sizes, arena: tir.Buffer) -> Iterator[None]:
        """They last from call to call, so that a caller can make any range of steps."""
        if not self.layout.variables:
            yield
            return
        sizes.read(tir.address(arena, 0), list(self.layout.variables), self.on_gpu)
        for setting in self.layout.settings:
            sizes.fix(setting)
        yield
        sizes.write_all(tir.address(arena, 0), self.on_gpu)

    def function(self, is_probe: bool = False) -> PrimFunc:
        """Return the function of a `Program`, or of a `ProbeProgram`."""
        b, distant = (sizes := self.sizes()).b, len(self.outputs) + len(self.layout.borrowed)
        tensors = self.tensors(sizes, (*self.inputs, *(() if is_probe else self.outputs)), "t", self._unaligned)
        distances = b.tensor_argument("distances", [distant], "int64") if is_probe else None
        constants = b.tensor_argument("constants", self.constants.shape, "uint8")
        arena = b.tensor_argument(
            "arena", [sizes.declared(USED if self.layout.variables else self.arena_size)], "uint8"
        )
        first, last = b.scalar_argument("first"), b.scalar_argument("last")
        with self._variables_from(sizes, arena):
            for number, write in enumerate(self.writers(sizes, tensors, constants, arena, distances)):
                with b.when(tir.tir.And(first <= tir.index(number), tir.index(number) < last)):
                    write()
        return b.entry()

    def program(self, module: Library, library: bytes = b"") -> Program:
        """Return the program whose entry function `module` offers."""
        offsets, expanded = self.layout.constant_offsets, self.plan.definitions.expanded
        infos = map(describe, self.steps)
        steps = tuple(replace(x, macs=expanded(x.macs if self.batch == 1 else self.batch * x.macs)) for x in infos)
        sizes = ((offset, dims.estimate(x.size)) for x, offset in offsets.items())
        sections = tuple((offset, size) for offset, size in sizes if size >= _LARGE_TENSOR)
        weights = tuple(
            PackedWeights(offset, dims.estimate(x.size), x.packing, x.is_derived)
            for x, offset in offsets.items()
            if x.packing or x.is_derived
        )
        needs = tuple(replace(x, left=expanded(x.left), right=expanded(x.right)) for x in self.requirements)
        caches = tuple(self.plan.caches.values())
        # The code evaluates their sides.
        later = tuple(replace(x, left=0, right=0) for x in self.later_requirements)
        parts = self.inputs, self.outputs, self.constants, self.arena_size, steps, sections, needs, self.plan.checks
        return Program(module, *parts, library, weights, tuple(self.layout.variables), later, caches, self._unaligned)

    def _layer_data(self, number: int, kernel: Kernel, layer: Node, when: Dim) -> LayerData:
        data, expanded = self.plan.views[layer.inputs[0]], self.plan.definitions.expanded
        offset = expanded(dims.Binary("+", self.layout.offsets.get(data.storage, 0), data.byte_offset))
        is_residual = any(self.plan.views[x].storage is data.storage for x in kernel.operands(kernel.result))
        shape, strides = (tuple(map(expanded, x)) for x in (data.shape, data.strides))
        return LayerData(number, data.storage.argument, offset, data.dtype, shape, strides, is_residual, expanded(when))

    def probe_program(self, module: Library) -> ProbeProgram:
        """Return a program that can stop at each layer, except in a loop, be that one over samples."""
        layers = {}
        for number, step in enumerate(self.steps if self.batch == 1 else ()):
            call, when = (step.calls[0], step.when) if isinstance(step, Guarded) else (step, 1)
            layer = call.kernel.anchor if isinstance(call, Compute) else None
            if isinstance(call, Compute) and isinstance(layer, ops.Layer) and not layer.inputs[0].is_const:
                layers[layer.name] = self._layer_data(number, call.kernel, layer, when)
        borrowed = [x.constant for x in self.layout.borrowed if x.constant is not None]
        return ProbeProgram(**vars(self.program(module)), layers=layers, borrowed=borrowed)
