"""Registers the converters of ONNX's ops, and defines what each is given."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from onnx import GraphProto

from ...aliases import Untyped
from ...dialects.tensor import Tensor
from ...ir import Array, Dim
from .expansion import Unrolling

MICROSOFT = "com.microsoft"
# A sequence is a list, and an optional that holds nothing is None.
Value: TypeAlias = Tensor | list[Tensor] | None
_REQUIRED = object()


class Runs(enum.Enum):
    """Says what an op runs on, once its model is quantized."""

    INT8 = "int8"
    FLOAT = "float, on relayq's kernels"
    HOST = "float or integers, on relayq's kernels for the CPU, whatever the device"
    TVM = "TVM's kernels"


@dataclass
class QuantizationInfo:
    """Records how a model that is already quantized was quantized."""

    is_static: bool  # whether it has ops that quantize with constant scales
    has_quantized_activations: bool = False  # whether an activation is dequantized with such a scale
    has_integer_layers: bool = False
    has_grouped_layers: bool = False
    weight_scales: list[Array] = field(default_factory=list)


class Scope(Protocol):
    quantized: QuantizationInfo
    unrolling: Unrolling
    fixed_dims: dict[Dim, int]  # the dynamic dimensions that an op allows only one size
    place: tuple[str, ...]  # the outputs of the node, after those of the nodes whose bodies it is in
    iterations: tuple[Tensor, ...]  # the number of the iteration of each loop that it is in

    def run_subgraph(
        self, graph: GraphProto, inputs: Sequence[Value], prefix: str = "", iteration: Tensor | None = None
    ) -> list[Value]:
        """`prefix` goes before the names of its nodes. A loop gives the number of its `iteration`."""


@dataclass
class OnnxCall:
    """Gives a converter one node. The reader refuses it if its converter leaves an operand or an attribute unread."""

    op: str
    name: str
    opset: int
    inputs: Sequence[Value]
    attrs: Mapping[str, Untyped]
    outputs: Sequence[str]
    scope: Scope
    read: set[int | str] = field(default_factory=set)

    def value(self, position: int) -> Value:
        self.read.add(position)
        return self.inputs[position] if position < len(self.inputs) else None

    def values(self, start: int = 0) -> list[Value]:
        return [self.value(position) for position in range(start, len(self.inputs))]

    def optional(self, position: int) -> Tensor | None:
        if isinstance(value := self.value(position), list):
            raise TypeError(f"operand {position} is a sequence")
        return value

    def __getitem__(self, position: int) -> Tensor:
        if (value := self.optional(position)) is None:
            raise ValueError(f"operand {position} is missing")
        return value

    def tensors(self, start: int = 0) -> list[Tensor]:
        return [self[position] for position in range(start, len(self.inputs))]

    def get(self, name: str, default: object = _REQUIRED) -> Untyped:
        self.read.add(name)
        if (value := self.attrs.get(name, default)) is _REQUIRED:
            raise ValueError(f"the attribute {name} is missing")
        return value

    def choice(self, name: str, *choices: object) -> Untyped:
        """Return an attribute that must be one of `choices`, the first of which is its default."""
        if (value := self.get(name, choices[0])) not in choices:
            raise ValueError(f"relayq lacks {name}={value!r}")
        return value

    def integers(self, name: str, position: int) -> list[int] | None:
        """Return an attribute that later opsets made an operand."""
        operand = self.optional(position)
        return self.get(name, None) if operand is None else operand.value.reshape(-1).tolist()

    def wants(self, position: int) -> bool:
        return position < len(self.outputs) and bool(self.outputs[position])

    def unrolled_iterations(self, count: int) -> Iterator[int]:
        """Yield the numbers of this loop's iterations. They end before `count` if it must stay a loop."""
        return self.scope.unrolling.iterations((self.op, *self.outputs), count)

    def part(self, name: str) -> str:
        """Return a name for one of several layers."""
        return self.name and f"{self.name}/{name}"


Converter: TypeAlias = Callable[[OnnxCall], Value | tuple[Value, ...]]
CONVERTERS: dict[tuple[str, str], Converter] = {}  # by domain and op
RUNS: dict[tuple[str, str], Runs] = {}


def converts(names: str, runs: Runs = Runs.FLOAT, domain: str = "") -> Callable[[Converter], Converter]:
    def register(convert: Converter) -> Converter:
        for name in names.split():
            CONVERTERS[domain, name], RUNS[domain, name] = convert, runs
        return convert

    return register
