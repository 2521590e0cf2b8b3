"""Holds the state of one CUDA kernel while it is written. A thread works on a short run of neighbouring elements."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ...compat import gpu, tir
from ...compat.tir import Buffer, Expr
from ...ir import Dim, Node, dims, ops
from ...ir.dims import ceil_div, is_multiple
from ..codegen.expressions import COMBINE, as_bool, clamp, evaluate, from_bool, rounding_of
from ..codegen.loops import IndexSpace, KernelWriter, ViewKey, stored_dtype
from ..fusion import Kernel
from ..schedule.dispatch import AnchorKernels
from ..views import View
from . import intrinsics
from .machine import Gpu

THREADS, WARP = 256, 32
VECTOR_BYTES = 16
COUNTERS = 1024
USUAL_SIZE = 64  # that the cost models assume for a dynamic dimension
# This gives an element of a thread's run, by its position in the run.
Run = Callable[[Expr], Expr]

# These round as IEEE 754 says even under fast math, and nvcc never fuses them into a multiply-add.
_EXACT = {"multiply": "__fmul_rn", "divide": "__fdiv_rn", "sqrt": "__fsqrt_rn"}
_LIBRARY = {"exp": "exp", "log": "log", "sin": "sin", "cos": "cos", "erf": "erf", "tanh": "tanh", "power": "pow"}


def _lower_for_cuda(b: gpu.KernelBuilder, node: Node, args: list[Expr]) -> Expr | None:
    """Returns None for an elementwise op that is lowered as on any other device."""
    if node.dtype == "float32" and node.op in _EXACT:
        return tir.tir.call_pure_extern("float32", _EXACT[node.op], *args)
    if node.op not in _LIBRARY:
        return None
    if node.dtype == "float32":
        return intrinsics.libdevice(b, f"{_LIBRARY[node.op]}f", *args)
    return tir.tir.call_pure_extern(node.dtype, _LIBRARY[node.op], *args)


def _last_clip(kernel: Kernel) -> ops.Clip | None:
    """If the kernel ends by clipping floats to levels from 0 to 255, and truncating them to bytes, returns the clip."""
    rounding = rounding_of(kernel.result)
    if not (rounding and rounding.offset == {"uint8": 0, "int8": 128}.get(kernel.result.dtype)):
        return None
    # Each of these has one operand that is no constant, so the ops between them are inlined too.
    return rounding.clip if rounding.clip in kernel.inlined else None


def widest_access(dtype: str, *multiples: Dim) -> int:
    """Returns the most elements that one aligned instruction moves, if they start at any sum of `multiples`."""
    has_vectors = dtype in ("int8", "uint8", "int16", "int32", "float32")
    return math.gcd(VECTOR_BYTES // np.dtype(dtype).itemsize, *map(dims.known_factor, multiples)) if has_vectors else 1


def aligned(position: Expr, width: int) -> Expr:
    """Returns `position` in a form that shows TVM that it is a multiple of `width`."""
    return position if width == 1 or isinstance(position, int) else (position >> (width.bit_length() - 1)) * width


def float32(value: float) -> Expr:
    return tir.constant(value, "float32")


def int32(value: Expr | int) -> Expr:
    return tir.constant(value, "int32") if isinstance(value, int) else value


def all_of(conditions: Sequence[Expr]) -> Expr | bool:
    return functools.reduce(tir.tir.And, conditions) if conditions else True


def at_most(position: Expr | int, limit: Expr | int) -> Expr:
    if isinstance(position, int) and isinstance(limit, int):
        return min(position, limit)
    return tir.tir.Min(int32(position), int32(limit))


def run_length(extent: Dim, longest: int) -> int:
    """Returns the longest run that is known to divide both `extent` and `longest`."""
    return math.gcd(dims.known_factor(extent), longest)


class Writer(KernelWriter):
    """Writes one kernel, and keeps the `blocks` and `threads` of its launch."""

    b: gpu.KernelBuilder

    def __init__(self, device: Gpu, views: Mapping[Node, View], counters: View) -> None:
        """`counters` are `COUNTERS` zeros, which a kernel may count with if it leaves them so."""
        super().__init__(gpu.KernelBuilder(), views)
        self.device, self.counters = device, counters
        self.blocks: Dim = 0
        self.threads = THREADS
        self.runs_if: Dim = 1
        self.alternatives: list[Writer] = []

    def by_size(self, size: Dim, limits: Sequence[int]) -> list[tuple[Writer, int]]:
        """Returns a writer for each number of `limits`, which rise, that `size` may exceed. The host launches one."""
        fewest = sum(dims.known_factor(size) > limit for limit in limits)
        if isinstance(size, int) or fewest == len(limits):
            return [(self, fewest)]
        exceeds = [1, *(dims.one_if_less(limit, size) for limit in limits[fewest:]), 0]
        self.alternatives += [Writer(self.device, self.views, self.counters) for _ in limits[fewest:]]
        for number, writer in enumerate(writers := [self, *self.alternatives]):
            writer.runs_if = dims.Binary("-", exceeds[number], exceeds[number + 1])
        return [(writer, number) for number, writer in enumerate(writers, fewest)]

    def either(self, condition: Dim) -> list[tuple[Writer, bool]]:
        """Returns a writer for each value, 1 or 0, that `condition` may have. The host launches the right one."""
        if isinstance(condition, int):
            return [(self, bool(condition))]
        self.alternatives.append(other := Writer(self.device, self.views, self.counters))
        self.runs_if, other.runs_if = dims.Binary("-", 1, condition), condition
        return [(self, False), (other, True)]

    def divided(self, op: str, position: Expr, extent: Expr | int) -> Expr:
        """No position is negative, and dividing without a sign takes fewer instructions."""
        return intrinsics.unsigned(self.b, op, int32(position), int32(extent))

    def combiner(self, op: str, dtype: str) -> Callable[[Expr, Expr], Expr]:
        """Returns the function that takes one step of that reduction."""
        is_native = op != "sum" and dtype == "float32" and self.device.has_nan_extremes
        return functools.partial(intrinsics.extreme, self.b, op) if is_native else COMBINE[op]

    def fill(self, registers: Buffer, count: int, value: Expr) -> None:
        with self.b.loop(count, "unrolled") as slot:
            self.b.store(registers, slot, value)

    def filled(self, dtype: str, count: int, value: float = 0) -> Buffer:
        """Returns `count` new registers, each of which holds `value`."""
        self.fill(registers := self.b.local(dtype, count), count, tir.constant(value, dtype))
        return registers

    @contextlib.contextmanager
    def grid(self, extents: Sequence[Dim]) -> Iterator[list[Expr]]:
        """Yields a point of `extents` for each thread, in blocks that follow those of any earlier grid."""
        b, count = self.b, dims.product(extents)
        position = b.let((b.block - self.size(self.blocks)) * THREADS + b.thread)
        self.blocks += ceil_div(count, THREADS)
        with b.when(tir.tir.And(position >= 0, position < self.size(count))):
            yield self.unravel(position, extents)

    def below(self, position: Expr, limit: Dim, step: int) -> contextlib.AbstractContextManager[None]:
        """Opens a bounds check, if one is needed for positions that come `step` at a time."""
        return contextlib.nullcontext() if is_multiple(limit, step) else self.b.when(position < self.size(limit))

    def copy(self, target: Buffer, to: Expr, source: Buffer, start: Expr, count: int, width: int) -> None:
        """Copies `count` elements, in aligned vectors of `width`."""
        with self.b.loop(count // width, "unrolled") as piece:
            value = tir.load(source, aligned(start + piece * width, width), width)
            self.b.store(target, aligned(to + piece * width, width), value)


ANCHORED = AnchorKernels[Writer]()


class Space(IndexSpace):
    """Loads and stores runs. A run has `count` elements along the last axis, and starts at a multiple of that."""

    writer: Writer

    def _width(self, key: ViewKey, count: int, shifts: Sequence[Dim] = ()) -> int:
        view, (*outer, last) = self.views[key], self.strides[key]
        return widest_access(stored_dtype(view.dtype), count, view.offset, *outer, *shifts) if last == 1 else 1

    def _fetch(self, key: ViewKey, at: Sequence[Expr], count: int, shift: Expr, shifts: Sequence[Dim]) -> Run:
        """Returns the run as it is stored."""
        b, step = self.writer.b, self.writer.size(self.strides[key][-1])
        source, start = self.buffer(key), b.let(self.offset(key, at) + shift)
        if (width := self._width(key, count, shifts)) > 1:
            self.writer.copy(registers := self._registers(key, count), 0, source, start, count, width)
            source, start = registers, 0
        return lambda lane: tir.load(source, start + lane * step)

    def _put(self, key: ViewKey, at: Sequence[Expr], count: int, registers: Buffer) -> None:
        b, target, width = self.writer.b, self.buffer(key), self._width(key, count)
        start = b.let(self.offset(key, at))
        if width > 1:
            self.writer.copy(target, start, registers, 0, count, width)
            return
        with b.loop(count, "unrolled") as lane:
            b.store(target, start + lane * self.writer.size(self.strides[key][-1]), tir.load(registers, lane))

    def _registers(self, key: ViewKey, count: int) -> Buffer:
        return self.writer.b.local(stored_dtype(self.views[key].dtype), count)

    def load(self, key: ViewKey, at: Sequence[Expr], count: int, shift: Expr = 0, shifts: Sequence[Dim] = ()) -> Run:
        """Loads the run at `at`, moved by `shift`, which must be a sum of multiples of `shifts`."""
        stored = self._fetch(key, at, count, shift, shifts)
        return (lambda lane: as_bool(stored(lane))) if self.views[key].dtype == "bool" else stored

    def store(self, key: ViewKey, at: Sequence[Expr], count: int, run: Run) -> None:
        b, is_bool, registers = self.writer.b, self.views[key].dtype == "bool", self._registers(key, count)
        with b.loop(count, "unrolled") as lane:
            b.store(registers, lane, from_bool(run(lane), stored_dtype("bool")) if is_bool else run(lane))
        self._put(key, at, count, registers)

    def evaluate(self, kernel: Kernel, root: Node, at: Sequence[Expr], count: int, *anchors: Run) -> Run:
        """Returns the elementwise expression of `root`, given the values of the kernel's anchors."""
        runs = {node: self.load(node, at, count) for node in kernel.operands(root)}
        runs.update(zip(kernel.anchors, anchors, strict=False))
        lower = functools.partial(_lower_for_cuda, self.writer.b)
        return lambda lane: evaluate(self.writer.b, kernel, root, lambda node: runs[node](lane), lower)

    def finish(self, kernel: Kernel, at: Sequence[Expr], count: int, *anchors: Run) -> None:
        """Runs the kernel's epilogue, and stores its result."""
        b, result = self.writer.b, kernel.result
        if count % 4 or not self.writer.device.packs_bytes or not (clip := _last_clip(kernel)):
            self.store(result, at, count, self.evaluate(kernel, result, at, count, *anchors))
            return
        run, floats = self.evaluate(kernel, clip.inputs[0], at, count, *anchors), b.local("float32", count)
        with b.loop(count, "unrolled") as lane:
            # Packing saturates, so only narrower bounds take instructions.
            is_whole = (clip.a_min, clip.a_max) == (0, 255)
            b.store(floats, lane, run(lane) if is_whole else clamp(run(lane), clip.a_min, clip.a_max, keeps_nan=False))
        registers = self._registers(result, count)
        with b.loop(count // 4, "unrolled") as word:
            values = [tir.load(floats, 4 * word + n) for n in range(4)]
            intrinsics.pack_bytes(b, tir.address(registers, 4 * word), values, is_signed=result.dtype == "int8")
        self._put(result, at, count, registers)

    @contextlib.contextmanager
    def runs(self, longest: int = 4) -> Iterator[tuple[list[Expr], int]]:
        """Gives each run of the whole space to a thread, and yields its start and its length."""
        count = run_length(self.extents[-1], longest)
        with self.writer.grid([*self.extents[:-1], self.extents[-1] // count]) as (*at, run):
            yield [*at, run * count], count
