"""Brings a lane's weights into registers one k-iteration ahead, unpacks them, and scales each group's sums."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from .....compat import tir
from .....compat.tir import Buffer, Expr
from .....ir.dims import ceil_div
from .....ir.weight_types import Field
from ... import intrinsics
from ...writer import WARP, Writer, float32, int32
from .panels import PANEL, PARTS, QUAD, Panels

# Converting an integer takes a slow unit. One below 2^22 that is added to the bits of this float is added to its value.
_CARRIER, _MOST_CARRIED = 1.5 * 2**23, 2**22
_CARRIER_BITS = int(np.float32(_CARRIER).view("int32"))


def _in_each_byte(value: int) -> Expr:
    return int32(int.from_bytes(bytes([value] * 4), "little", signed=True))


def load_vector(writer: Writer, registers: Buffer, first: Expr, source: Buffer, number: Expr, width: int) -> None:
    """Loads the vector of that number. Unlike `Writer.copy`, this lets nvcc fold constants into the address."""
    writer.b.store(registers, int32(first) * width, tir.load(source, int32(number) * width, width))


class LaneWeights:
    """An unpacked weight fills the high bits of a signed byte, so no sum needs an offset. `result` scales back."""

    def __init__(self, writer: Writer, panels: Panels, panel: Expr, lane: Expr) -> None:
        self.writer, self.b, self.panels, self._panel, self._lane = writer, writer.b, panels, panel, lane
        b, count, self._spare_bits = writer.b, panels.iteration_groups * QUAD, 8 - panels.weight_type.bits
        self._packed = b.local("int32", panels.lane_words)
        self._packed_scales, self._packed_zeros = b.local("int32", count), b.local("int32", count // QUAD)
        self._dots, self._scales = b.local("int32", panels.lane_dots), b.local("float32", count)
        self._zeros = b.local("int32", count)
        self._is_carried = panels.group_size * 127 * (255 if panels.zero_points else 128) < _MOST_CARRIED
        scales = panels.node.scales.value if panels.node.scales else np.ones(1, "float32")
        with np.errstate(over="ignore"):
            self._carrier_scales_exactly = np.array_equal(scales * _CARRIER, scales.astype("float64") * _CARRIER)

    def _load(self, iteration: Expr) -> None:
        writer, b, panels, width = self.writer, self.b, self.panels, self.panels.load_words
        place = b.let(int32(self._panel * panels.iterations + iteration))
        loads = panels.lane_words // width
        with b.loop(loads, "unrolled") as load:
            vector = (place * loads + load) * WARP + self._lane
            load_vector(writer, self._packed, load, writer.buffer(panels.weights, "int32"), vector, width)
        for view, registers in ((panels.scales, self._packed_scales), (panels.zero_points, self._packed_zeros)):
            if view:
                with b.loop(panels.iteration_groups, "unrolled") as group:
                    quad = (place * panels.iteration_groups + group) * (PANEL // QUAD) + self._lane // PARTS
                    load_vector(
                        writer, registers, group, writer.buffer(view, "int32"), quad, np.dtype(view.dtype).itemsize
                    )

    def _unpacked(self, words: Sequence[Expr], fields: Sequence[Field]) -> Expr:
        if not self._spare_bits:
            return words[0]

        def moved(field: Field) -> Expr:
            word, places = words[field.word], field.position + self._spare_bits - field.start
            shifted = word if not places else word << places if places > 0 else word >> -places
            return shifted & _in_each_byte(field.mask << self._spare_bits)

        # Flipping the highest bit takes the packer's offset away.
        return functools.reduce(operator.or_, map(moved, fields)) ^ _in_each_byte(0x80)

    def _scale(self, group: Expr, channel: int) -> Expr:
        assert self.panels.scales
        if self.panels.scales.dtype == "float32":
            return tir.reinterpret(tir.load(self._packed_scales, group * QUAD + channel), "float32")
        pair = tir.load(self._packed_scales, group * (QUAD // 2) + channel // 2)
        return tir.reinterpret(self.b.let(pair & -(1 << 16) if channel % 2 else pair << 16), "float32")

    def _unpack(self) -> None:
        b, panels, kind, width = self.b, self.panels, self.panels.weight_type, self.panels.load_words
        with self.writer.loops([panels.lane_blocks // width, width], "unrolled") as (slab, n):
            words = [tir.load(self._packed, (slab * kind.block_words + x) * width + n) for x in range(kind.block_words)]
            for weight, fields in enumerate(kind.fields):
                b.store(self._dots, (slab * width + n) * kind.block_weights + weight, self._unpacked(words, fields))
        with b.loop(panels.iteration_groups, "unrolled") as group:
            for channel in range(QUAD):
                if panels.scales:
                    b.store(self._scales, group * QUAD + channel, self._scale(group, channel))
                if panels.zero_points:
                    zero = tir.load(self._packed_zeros, group) << 8 * (3 - channel) >> 24
                    b.store(self._zeros, group * QUAD + channel, zero * -(1 << self._spare_bits))

    def iterations(self, first: Expr, stride: int, most_unrolled: int = 1) -> Iterator[Expr]:
        """Opens a loop over the k-iterations from `first`, which is below `stride`, and yields the one in registers."""
        b, count, turns = self.b, self.panels.iterations, ceil_div(self.panels.iterations, stride)
        with b.when(stride <= count or first < count):
            self._load(first)
        with b.loop(turns, "unrolled" if turns <= most_unrolled else "serial") as turn:
            iteration = b.let(int32(first + turn * stride))
            with self.writer.below(iteration, count, stride):
                self._unpack()
                if stride < count:
                    with b.when(iteration < count - stride):
                        self._load(iteration + stride)
                yield iteration

    def dot(self, chunk: Expr, word: Expr, channel: Expr) -> Expr:
        return tir.load(self._dots, (chunk * self.panels.chunk_words + word) * QUAD + channel)

    def first_sum(self, group: Expr, channel: Expr, data_sum: Expr | None) -> Expr:
        """Returns what a group's accumulator starts as. Only weights with zero points need the sum of their data."""
        start = int32(_CARRIER_BITS if self._is_carried else 0)
        return start if data_sum is None else start + tir.load(self._zeros, group * QUAD + channel) * data_sum

    def add(self, totals: Buffer, slot: Expr, accumulator: Expr, group: Expr, channel: Expr, data_scale: Expr) -> None:
        """Adds a group's accumulator to one of `totals`."""
        b, scale = self.b, tir.load(self._scales, group * QUAD + channel) if self.panels.scales else float32(1)
        if not self._is_carried:
            scaled = tir.cast(accumulator, "float32") * scale
        elif self._carrier_scales_exactly:
            scaled = intrinsics.fma(b, tir.reinterpret(accumulator, "float32"), scale, scale * float32(-_CARRIER))
        else:
            scaled = (tir.reinterpret(accumulator, "float32") - float32(_CARRIER)) * scale
        b.store(totals, slot, intrinsics.fma(b, scaled, data_scale, tir.load(totals, slot)))

    def result(self, total: Expr) -> Expr:
        return total * float32(2.0**-self._spare_bits) if self._spare_bits else total
