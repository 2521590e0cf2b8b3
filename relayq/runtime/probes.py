"""Runs the programs that measure a model on this machine: they give many tensors, and can stop at each layer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from .. import compat
from ..compat import Tensor
from ..ir import Array, Dim, Shape
from ..ir.shapes.formulas import Formulas
from .executables import OnThisCpu
from .program import Program
from .sizing import bind, shapes_of

# Changes a layer's data, which has its channels last, until it is left.
Edit = Callable[[Array], contextlib.AbstractContextManager[None]]


@dataclass(frozen=True)
class LayerData:
    """Says where a layer finds its data."""

    step: int
    tensor: int | None  # the number of the input or output that holds it; None for the arena
    byte_offset: Dim
    dtype: str
    shape: Shape
    strides: Shape  # in elements
    is_residual: bool  # whether the ops that are fused into the layer may read it too


@dataclass(frozen=True)
class ProbeProgram(Program):
    """Takes, in place of the outputs, a vector of their distances from the arena, and then the `borrowed` weights'.

    LLVM's time grows with the square of a function's arguments.
    """

    layers: Mapping[str, LayerData] = field(default_factory=dict)
    borrowed: Sequence[Array] = ()


class ProbeOnThisCpu(OnThisCpu):
    program: ProbeProgram

    def _arguments(self, inputs: Sequence[Array], outputs: Sequence[Array], arena: Array) -> list[Tensor]:
        distances = np.array([x.ctypes.data - arena.ctypes.data for x in (*outputs, *self.program.borrowed)], "int64")
        *views, constants, base = map(compat.tensor_view, (*inputs, self.program.constants, arena))
        return [*views, compat.tensor(distances), constants, base]

    def run_edited(self, inputs: Sequence[Tensor], edits: Mapping[str, Edit]) -> list[Array]:
        """Run as `run_in_place` does, with the data of some layers, by name, changed for those layers alone."""
        memory, done = self._filled(inputs), 0
        symbols = bind(self.program.inputs, shapes_of(inputs))
        for name in sorted(edits, key=lambda name: self.program.layers[name].step):
            data = self.program.layers[name]
            block = memory.arena if data.tensor is None else [*memory.inputs, *memory.outputs][data.tensor]
            offset, *sizes = Formulas([data.byte_offset, *data.shape, *data.strides])(symbols)
            strides = [stride * np.dtype(data.dtype).itemsize for stride in sizes[len(data.shape) :]]
            self._adaptive.run_part(self._steps(done, data.step))
            with edits[name](np.ndarray(sizes[: len(data.shape)], data.dtype, block, offset, strides)):
                self._adaptive.run_part(self._steps(data.step, done := data.step + 1))
        self._adaptive.run_part(self._steps(done, len(self.program.steps)))
        return memory.outputs
