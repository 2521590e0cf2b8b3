"""How a grouped layer's weights lie in memory: in panels of a few vectors of outputs, each front to back."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from .....ir import Array, nibbles
from .....ir.dims import ceil_div
from .....ir.passes.groups import GroupedDense
from .....runtime.program import Packing
from ...isa import MicroKernel

VECTORS = 2  # in a panel
QUAD = 4  # the weights in a lane


@dataclass(frozen=True)
class Form:
    """All that a tile's code depends on."""

    micro: MicroKernel
    bits: int  # 4 or 8
    group: int
    scale_dtype: str  # "uint16" holds the high half of a float32; empty for weights with no scales
    has_zero_points: bool

    @staticmethod
    def of(node: GroupedDense, micro: MicroKernel) -> Form:
        dtype = ""
        if node.scales:
            dtype = "float32" if (np.ascontiguousarray(node.scales.value).view("uint32") & 0xFFFF).any() else "uint16"
        return Form(micro, node.bits, node.weights.dims[1], dtype, node.zero_points is not None)

    @property
    def width(self) -> int:
        return VECTORS * self.micro.lanes

    @property
    def bias(self) -> int:
        """What is added to each weight."""
        return 8 if self.bits == 4 else self.micro.quad_bias

    def in_panels(self, table: Array) -> Array:
        """(..., output) as (panel, ..., output), with zeros after the last."""
        padded = np.pad(table, [*[(0, 0)] * (table.ndim - 1), (0, -table.shape[-1] % self.width)])
        return np.moveaxis(padded.reshape(*table.shape[:-1], ceil_div(table.shape[-1], self.width), -1), -2, 0)

    def arranged(self, weights: Array) -> Array:
        """(panel, pair of quads, output, element, quad) for 4 bits, whose last axis is then one byte.

        For 8 bits it is (panel, quad, output, element).
        """
        panels = self.in_panels(weights.reshape(-1, weights.shape[-1]))
        if self.bits == 4:
            return panels.reshape(len(panels), -1, 2, QUAD, self.width).transpose(0, 1, 4, 3, 2)
        return panels.reshape(len(panels), -1, QUAD, self.width).swapaxes(2, 3)


@dataclass(frozen=True)
class Panels:
    node: GroupedDense
    form: Form

    @functools.cached_property
    def weights(self) -> Array:
        stored = np.ascontiguousarray(self.form.arranged(self.node.weights.value)).view("uint8") + np.uint8(
            self.form.bias
        )
        return nibbles.pack(stored) if self.form.bits == 4 else stored

    @property
    def packing(self) -> Packing:
        form, table, (count, size, _) = self.form, self.node.table, self.node.weights.dims

        def from_rows(rows: Array) -> Array:
            return form.arranged(np.pad(rows.T, [(0, count * size - rows.shape[1]), (0, 0)]))

        twin = Packing(table, from_rows, bits=form.bits, bias=form.bias) if table else None
        return Packing(self.node.weights, form.arranged, bits=form.bits, bias=form.bias, twin=twin)

    @property
    def scales(self) -> Array:
        """(panel, group, output), like the zero points."""
        assert self.node.scales
        scales = np.ascontiguousarray(self.form.in_panels(self.node.scales.value))
        return (scales.view("uint32") >> 16).astype("uint16") if self.form.scale_dtype == "uint16" else scales

    @property
    def zero_points(self) -> Array:
        assert self.node.zero_points
        return np.ascontiguousarray(self.form.in_panels(self.node.zero_points.value + self.form.bias), "uint8")
