"""A grouped layer's weights lie in panels of a few vectors of outputs, each of which is read front to back."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from .....ir import Array, ops
from .....ir.dims import ceil_div
from .....ir.passes.groups import GroupedDense
from .....ir.weight_types import WeightType, weight_type
from .....runtime.program import Packing
from ...isa import GroupKernel
from ...machine import Machine

VECTORS = 2  # A panel has so many.
DOT = 4  # A lane takes a dot product of this length.
PAIR = 2  # A micro-kernel takes so many dot products together.


@dataclass(frozen=True)
class Form:
    """A tile's code depends on nothing but this."""

    micro: GroupKernel
    weight_type: WeightType
    group: int
    scale_dtype: str  # "uint16" holds the high half of a float32. It is empty for weights with no scales.
    has_zero_points: bool

    @staticmethod
    def of(node: GroupedDense, machine: Machine) -> Form:
        dtype = ""
        if node.scales:
            dtype = "float32" if (np.ascontiguousarray(node.scales.value).view("uint32") & 0xFFFF).any() else "uint16"
        group = node.weights.dims[1]
        # A block of packed weights must lie within one group of a panel.
        packed_as = weight_type(node.bits, longest_block=group // DOT * VECTORS)
        micro = machine.micro_kernel(GroupKernel, "int8", f"int{packed_as.bits}")
        return Form(micro, packed_as, group, dtype, node.zero_points is not None)

    @property
    def width(self) -> int:
        return VECTORS * self.micro.lanes

    @property
    def word_bytes(self) -> int:
        """A word of the weight type is one vector register."""
        return DOT * self.micro.lanes

    @property
    def pairs(self) -> int:
        """One k-iteration has so many pairs of dot products, so that it reads whole blocks of packed weights."""
        return ceil_div(self.weight_type.block_weights, PAIR * VECTORS)

    @property
    def bias(self) -> int:
        """This is added to each weight."""
        return self.weight_type.offset if self.weight_type.is_sub_byte else self.micro.int8_bias

    def in_panels(self, table: Array) -> Array:
        """Reorder (..., output) as (panel, ..., output). The last panel moves back to fit, or else ends in zeros."""
        *outer, outputs = table.shape
        zeros = np.zeros((*outer, max(self.width - outputs, 0)), table.dtype)
        parts = table[..., : (outputs - 1) // self.width * self.width], table[..., -self.width :], zeros
        return np.moveaxis(np.concatenate(parts, -1).reshape(*outer, -1, self.width), -2, 0)

    def arranged(self, weights: Array) -> Array:
        """Order the weights for packing, as (panel, pair, vector, dot product of the pair, lane, element)."""
        panels = self.in_panels(weights.reshape(-1, weights.shape[-1]))
        return panels.reshape(len(panels), -1, PAIR, DOT, VECTORS, self.micro.lanes).transpose(0, 1, 4, 2, 5, 3)


@dataclass(frozen=True)
class Panels:
    node: GroupedDense
    form: Form

    @property
    def count(self) -> int:
        return ceil_div(self.node.weights.dims[2], self.form.width)

    @functools.cached_property
    def weights(self) -> Array:
        return self.packing.packed()

    @property
    def packing(self) -> Packing:
        form, table, (count, size, _) = self.form, self.node.table, self.node.weights.dims

        def from_rows(rows: Array) -> Array:
            return form.arranged(np.pad(rows.T, [(0, count * size - rows.shape[1]), (0, 0)]))

        packing = functools.partial(Packing, bias=form.bias, weight_type=form.weight_type, word_bytes=form.word_bytes)
        return packing(self.node.weights, form.arranged, twin=packing(table, from_rows) if table else None)

    @property
    def scales(self) -> Array:
        """They are (panel, group, output), like the zero points."""
        assert self.node.scales
        scales = np.ascontiguousarray(self.form.in_panels(self.node.scales.value))
        return (scales.view("uint32") >> 16).astype("uint16") if self.form.scale_dtype == "uint16" else scales

    @property
    def scale_packing(self) -> Packing:
        assert self.node.scales
        form, table = self.form, self.node.scale_table
        packing = functools.partial(Packing, keeps_high_half=form.scale_dtype == "uint16")
        twin = packing(table, lambda rows: form.in_panels(rows.T)) if table else None
        return packing(self.node.scales, form.in_panels, twin=twin)

    @property
    def zero_point_packing(self) -> Packing:
        assert self.node.zero_points
        source, offset = ops.const(self.node.zero_points.value, "int8"), self.form.weight_type.offset
        return Packing(source, self.form.in_panels, bias=offset, weight_type=weight_type(8))

    @property
    def zero_points(self) -> Array:
        """They have the weight type's offset added, which makes them unsigned."""
        assert self.node.zero_points
        unsigned = self.node.zero_points.value.astype("int32") + self.form.weight_type.offset
        return np.ascontiguousarray(self.form.in_panels(unsigned), "uint8")
