"""The realize stage: runs each op's rule, on operands that one routine here converts to the kinds it takes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from ..config import QConfig, for_layer, input_options, is_integer_only
from ..ir import Graph, Node, intervals, ops
from ..ir.graph import topological
from ..ir.quantization import QuantType, Storage
from ..numerics import requantize
from ..numerics.values import Narrow, Value, Wide
from ..rules import embeddings, movement
from ..rules.registry import REALIZE, Kind, Operand
from . import tied_tables, verify
from .annotate import Annotations
from .calibration.calibrator import Calibrator, Rounding, input_storage
from .calibration.weights import round_tensor

# A longer sum is computed, or else each op of a chain would carry the terms of all before it.
_MOST_TERMS = 16


def _dynamic_type(x: Node, axes: Sequence[int], config: QConfig, is_signed: bool = True) -> QuantType:
    storage, blocks = input_storage(config), tuple(None if axis in axes else 1 for axis in range(x.rank))
    return QuantType(storage, blocks, None, None if is_signed else storage.low)


def _slice_axes(reader: Node, position: int) -> tuple[int, ...]:
    """The axes over which an operand needs a single scale, because `reader` sums along them or may mix them."""
    rank = reader.inputs[position].rank
    if isinstance(reader, ops.Dense | ops.BatchMatmul):
        return (rank - 2 if isinstance(reader, ops.BatchMatmul) and position else rank - 1,)
    is_depthwise = isinstance(reader, ops.Conv) and reader.groups == reader.inputs[0].shape[1] == reader.shape[1]
    return tuple(range(2 if is_depthwise else min(1, rank - 1), rank))


class Realizer:
    def __init__(self, graph: Graph, annotations: Annotations, calibrator: Calibrator, config: QConfig) -> None:
        self.graph, self.annotations, self.calibrator, self.config = graph, annotations, calibrator, config
        self.values: dict[Node, Value] = {}
        self.operands: dict[Node, list[Operand]] = {}  # what each quantized op was given
        self.kept: set[Node] = set()  # the new nodes that are the float model's own
        self._verified: set[Node] = set()
        self._floats: dict[Node, Node] = {}
        self._unrounded: dict[Node, Wide] = {}  # of the tensors whose rounding all their readers share
        self._rounded: dict[Hashable, Narrow] = {}
        self._heads = {
            lookup: head
            for lookup, head in tied_tables.tied_layers(graph).items()
            if lookup in annotations.of_op and head in annotations.of_op and calibrator.rotates(head)
        }

    def run(self) -> dict[Node, str]:
        """Realizes every op. It stops at one that must stay float after all, and returns that with the reason."""
        self.calibrator.work_ahead(self.annotations.readers)
        for node in self.graph.nodes:
            if node not in self.annotations.of_op:
                self.values[node] = kept = ops.rebuild(node, list(map(self.as_float, node.inputs)))
                self.kept.add(kept)
            if reason := self._realize(node):
                return {next(x for x in (node, *self.graph.users[node]) if x in self.annotations.of_op): reason}
        return {}

    def result(self, graph: Graph) -> Graph:
        return graph.with_outputs(map(self.as_float, graph.outputs))

    def _realize(self, node: Node) -> str | None:
        if node in self._heads:
            self.values[node] = Wide.of(self._from_its_head(node, self._heads[node]))
        elif annotation := self.annotations.of_op.get(node):
            self.operands[node] = operands = []
            for position, kind in enumerate(annotation.inputs):
                operands.append(self._operand(node, position, kind))
            self.values[node] = REALIZE[node.op_name](node, list(operands), for_layer(self.config, node.name))
            verify.result(node, self.values[node], annotation.output)
            if reason := self._overflow(node):
                return reason
        value = self.values[node]
        if node in self.annotations.shared and (rounded := self._statically(node, self._usual_rounding(node))):
            self._unrounded[node], self.values[node] = self._as_wide(node), rounded
        elif node in self.annotations.results:
            self.values[node] = self._dynamic_result(node)
        elif (
            isinstance(value, Wide)
            and not value.stored
            and (len(value.terms) > _MOST_TERMS or self._would_be_recomputed(node))
        ):
            self.values[node] = requantize.materialize(value, self.config)
        return None if self.values[node] is value else self._overflow(node)

    def _from_its_head(self, lookup: Node, head: ops.Dense) -> Node:
        smoothing = self.calibrator.smoothing_of(head, self.annotations.readers[head.inputs[0]])
        scale = np.ones(()) if smoothing is None else smoothing
        weights = self.calibrator.weights(head, scale).data
        return tied_tables.looked_up(lookup, self.as_float(lookup.inputs[1]), weights, scale)

    def _dynamic_result(self, node: Node) -> Narrow:
        readers = self.annotations.readers[node]
        axes = _slice_axes(readers[0], readers[0].inputs.index(node)) if readers else range(node.rank > 1, node.rank)
        x = requantize.to_float(self._as_wide(node))
        return requantize.quantize_dynamically(x, _dynamic_type(x, axes, self.config))

    def _would_be_recomputed(self, node: Node) -> bool:
        """Readers that round it fold their scale in, and so compute it again anyway."""
        rounding = self.annotations.readers.get(node, ())
        return not self.graph.has_one_use(node) and len(self.graph.users[node]) > len(rounding)

    def _overflow(self, node: Node) -> str | None:
        roots = [term.data for term in self._as_wide(node).terms]
        written = topological(roots, stop=lambda new: new in self.kept or new in self._verified)
        self._verified.update(written)
        return verify.overflow(node, written)

    def _operand(self, node: Node, position: int, kind: Kind) -> Operand:
        source, config = node.inputs[position], for_layer(self.config, node.name)
        if kind is Kind.FLOAT:
            return self.as_float(source)
        if kind is Kind.ACTIVATION:
            if source.is_const and is_integer_only(self.config):
                return Wide.of_narrow(round_tensor(source, config))
            return self._as_wide(source)
        if kind is Kind.WEIGHT and position == 1 and isinstance(node, ops.Layer):
            return self.calibrator.weights(node, self.operands[node][0].grid.static_scale)
        if source.is_const:
            return round_tensor(source, config)
        is_static = not self.calibrator.group_of(node)
        static = self._statically(source, self.calibrator.rounding_of(node)) if is_static else None
        return static or self._dynamically(source, _slice_axes(node, position), node)

    def as_float(self, tensor: Node) -> Node:
        value = self.values[tensor]
        if not isinstance(value, Node) and tensor not in self._floats:
            self._floats[tensor] = requantize.to_float(self._as_wide(tensor))
        return value if isinstance(value, Node) else self._floats[tensor]

    def _as_wide(self, tensor: Node) -> Wide:
        value = self.values[tensor]
        return (
            Wide.of(value) if isinstance(value, Node) else Wide.of_narrow(value) if isinstance(value, Narrow) else value
        )

    def _to_round(self, tensor: Node, is_usual: bool) -> Wide:
        """A layer with input options of its own, or in a branch, must not inherit the usual rounding."""
        return self._unrounded[tensor] if tensor in self._unrounded and not is_usual else self._as_wide(tensor)

    def _usual_rounding(self, tensor: Node) -> Rounding:
        """That of a reader in the tensor's own branch, with no options of its own."""
        return input_options(self.config), self.calibrator.sites.branches[tensor]

    def _readers(self, tensor: Node, rounding: Rounding) -> list[Node]:
        return [x for x in self.annotations.readers[tensor] if self.calibrator.rounding_of(x) == rounding]

    def _statically(self, tensor: Node, rounding: Rounding) -> Narrow | None:
        if (tensor, rounding) not in self._rounded:
            readers = self._readers(tensor, rounding)
            stored, is_usual = self._as_wide(tensor).stored, rounding == self._usual_rounding(tensor)
            # A branch gains nothing from a type of its own, where the values are quantized and no finer ones are kept.
            is_inherited = is_usual or (rounding[0] == input_options(self.config) and tensor not in self._unrounded)
            if stored and is_inherited and all(self._can_read(reader, tensor, stored.grid) for reader in readers):
                return stored
            out_type = self.calibrator.static_type(tensor, readers)
            if out_type is None:
                return None
            verify.quant_type(tensor, out_type)
            self._rounded[tensor, rounding] = self._round(tensor, out_type, is_usual)
        return self._rounded[tensor, rounding]

    @staticmethod
    def _can_read(reader: Node, tensor: Node, out_type: QuantType) -> bool:
        axis = reader.channel_axis if isinstance(reader, ops.Layer) and reader.has_matrices else None
        return out_type.varies_only_along(axis, tensor.rank)

    def _round(self, tensor: Node, out_type: QuantType, is_usual: bool) -> Narrow:
        """Before the ops that only move it, where it can: they then move a quarter of the bytes."""
        if (
            isinstance(tensor, ops.Movement)
            and self._is_better_rounded_first(tensor)
            and (types := movement.types_of_inputs(tensor, out_type))
        ):
            data = [self._round(source, part, is_usual).data for source, part in zip(tensor.moved, types, strict=True)]
            others = list(map(self.as_float, tensor.inputs[len(data) :]))
            return Narrow(movement.move(tensor, data, others, out_type.static_zero_point), out_type)
        return requantize.quantize(self._to_round(tensor, is_usual), out_type, self.config)

    def _is_better_rounded_first(self, tensor: ops.Movement) -> bool:
        if tensor not in self.annotations.of_op or REALIZE[tensor.op] is not movement.realize:
            return False
        source, *others = tensor.moved
        if embeddings.is_lookup(tensor):
            return False
        return bool(others) or self.graph.has_one_use(source) or tensor.size > source.size

    def _dynamically(self, tensor: Node, axes: tuple[int, ...], reader: Node) -> Narrow:
        config, rounding = for_layer(self.config, reader.name), self.calibrator.rounding_of(reader)
        group, rotates = self.calibrator.group_of(reader), self.calibrator.rotates(reader)
        if (key := (tensor, axes, rounding, group, rotates)) not in self._rounded:
            x, smoothing = self.as_float(tensor), self.calibrator.smoothing(tensor, self._readers(tensor, rounding))
            if group:
                out_type = QuantType(
                    Storage("int8", config.nbit_input), (*[1] * (x.rank - 1), group), None, 0, None, rotates
                )
                if smoothing is None and not isinstance(x.shape[-1], int):
                    # Relay may have lost the length of a row, which the smoothing scales then tell.
                    smoothing = np.ones(reader.inputs[1].dims[1])
            else:
                out_type = _dynamic_type(x, axes, config, is_signed=intervals.interval(tensor)[0] < 0)
            self._rounded[key] = requantize.quantize_dynamically(x, replace(out_type, smoothing=smoothing))
        return self._rounded[key]
