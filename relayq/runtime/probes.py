"""Runs the programs that measure a model on this machine: they give many tensors, and can stop at each layer."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from .. import compat
from ..compat import Tensor
from ..ir import Array, Dim, Shape
from ..ir.shapes.formulas import Formulas
from .executables import Memory, OnThisCpu
from .program import Program
from .sizing import RunSizes, bind, shapes_of
from .whole_runs import Call, is_running, run_whole, variables_in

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
    is_taken: Dim = 1  # 0 in a branch that isn't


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
        *views, base = map(compat.host_view, (*inputs, arena))
        return [*views, compat.tensor(distances), self._constants, base]

    def _edited(
        self, memory: Memory, edits: Mapping[str, Edit], call: Callable[[int, int], None], first: int, last: int
    ) -> None:
        layers = self.program.layers
        symbols = bind(self.program.inputs, shapes_of(memory.inputs))
        for name in sorted((x for x in edits if first <= layers[x].step < last), key=lambda x: layers[x].step):
            data = layers[name]
            call(first, first := data.step)
            values = variables_in(self.program, memory.arena)
            symbols.update(zip(self.program.variables, values.tolist(), strict=True))
            is_taken, offset, *sizes = Formulas([data.is_taken, data.byte_offset, *data.shape, *data.strides])(symbols)
            if is_taken and (not values.size or is_running(values)):
                block = memory.arena if data.tensor is None else [*memory.inputs, *memory.outputs][data.tensor]
                strides = [stride * np.dtype(data.dtype).itemsize for stride in sizes[len(data.shape) :]]
                with edits[name](np.ndarray(sizes[: len(data.shape)], data.dtype, block, offset, strides)):
                    call(first, first := first + 1)
        call(first, last)

    def run_edited(self, inputs: Sequence[Tensor], edits: Mapping[str, Edit]) -> list[Array]:
        """Run as `run_in_place` does, with the data of some layers, by name, changed for those layers alone."""

        def prepared(sizes: RunSizes) -> Call:
            # An edit may have changed an input before the arena turned out to be too small.
            call, arena = self._fitted(workspace, self._filled(workspace, inputs) if sizes is first else sizes)
            return functools.partial(self._edited, memory, edits, call), arena

        first, memory = self.program.sizes_for(shapes_of(inputs)), (workspace := self._workspace).memory
        self._adaptive.run_part(functools.partial(run_whole, self.program, first, prepared, memory.grow_arena, 0))
        return memory.outputs
