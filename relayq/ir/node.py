"""What every node has, and the base of the ops. Each op is one subclass of `Op`, in `ir.ops`."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import ClassVar, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from .dims import Dim, Shape
from .quantization import QuantType
from .types import Array, TensorType, Type, is_static

Interval: TypeAlias = tuple[float, float]
# The value that each enclosing condition must have. The compiler turns conditions from nodes into dimensions.
Branch: TypeAlias = "frozenset[tuple[Node | Dim, bool]]"
OUTSIDE: Branch = frozenset()
N = TypeVar("N", bound="Node")
# As `attrs` and stored graphs spell the fields whose names a node's own properties take.
ATTRIBUTE_NAMES = {"out_dtype": "dtype", "out_shape": "shape"}


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One operation, whose type is inferred as it is made. Nodes are immutable, and equal only to themselves."""

    inputs: tuple[Node, ...]
    _: KW_ONLY
    name: str = ""
    type: Type = field(init=False)

    own_names: ClassVar[tuple[str, ...]] = ()
    is_a_layer: ClassVar[bool] = False

    def __init_subclass__(cls, op: str | Iterable[str] = ()) -> None:
        cls.own_names = (op,) if isinstance(op, str) else tuple(op) or cls.own_names

    def __post_init__(self) -> None:
        object.__setattr__(self, "type", self.infer_type())

    def __repr__(self) -> str:
        return f"<{self.op_name} {self.name!r}: {self.type}>"

    def infer_type(self) -> Type:
        raise NotImplementedError

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        if all(new is old for new, old in zip(inputs, self.inputs, strict=True)):
            return self
        node = replace(self, inputs=tuple(inputs))
        if not node.is_static and all(new.type == old.type for new, old in zip(inputs, self.inputs, strict=True)):
            # Inference may make up new symbols, and other nodes name the old ones.
            object.__setattr__(node, "type", self.type)
        return node.folded()

    def folded(self) -> Node:
        """A constant in its place, if it is one."""
        return self

    def branch_of_operand(self, position: int) -> Branch:
        """The conditions under which it needs that operand."""
        return OUTSIDE

    def named(self: N, name: str) -> N:
        object.__setattr__(twin := copy.copy(self), "name", name)
        return twin

    @property
    def op(self) -> str:
        return self.own_names[0]

    @property
    def op_name(self) -> str:
        """Relay's name for the op, for opaque nodes too."""
        return self.op

    @property
    def attrs(self) -> Mapping[str, object]:
        """The op's own fields, for code that takes any op. Flags that are off by default, and off, are left out."""
        own = dataclasses.fields(self)[len(dataclasses.fields(Node)) :]
        given = [x.name for x in own if x.default is not False or getattr(self, x.name)]
        return {ATTRIBUTE_NAMES.get(name, name): getattr(self, name) for name in given}

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.type, TensorType)

    @property
    def is_float(self) -> bool:
        return self.is_tensor and "float" in self.dtype

    @property
    def is_const(self) -> bool:
        return isinstance(self, Constant)

    @property
    def is_leaf(self) -> bool:
        return isinstance(self, Var | Constant)

    @property
    def is_static(self) -> bool:
        return is_static(self.type)

    @property
    def is_empty(self) -> bool:
        return self.is_tensor and 0 in self.shape and self.is_static

    @property
    def shape(self) -> Shape:
        return cast(TensorType, self.type).shape

    @property
    def dims(self) -> tuple[int, ...]:
        """The shape, for code that handles static shapes only."""
        return cast(tuple[int, ...], self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements, with 1 for each symbolic dimension."""
        return math.prod(dim for dim in self.shape if isinstance(dim, int))

    @property
    def dtype(self) -> str:
        return cast(TensorType, self.type).dtype

    @property
    def quantization(self) -> QuantType | None:
        return self.type.quantization if isinstance(self.type, TensorType) else None

    @property
    def value(self) -> Array:
        """Of a constant."""
        return cast(Constant, self).fetch()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Var(Node, op="var"):
    declared: Type
    dialect_type: object = None  # as the function that it was read from has it

    def infer_type(self) -> Type:
        return self.declared


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Constant(Node, op="const"):
    declared: TensorType
    fetch: Callable[[], Array]  # a saved model's weights are read only if it is rebuilt
    on_demand: bool = False  # whether each fetch reads it anew, so that it takes no memory in between

    def infer_type(self) -> Type:
        return self.declared

    @property
    def attrs(self) -> Mapping[str, object]:
        return {"value": self.value}

    def quantized(self, quantization: QuantType | None) -> Constant:
        return replace(self, declared=replace(self.declared, quantization=quantization))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Joined(Constant):
    """A concatenation of constants that remembers them, so that a saved model can find each in a kernel's weights."""

    parts: tuple[Node, ...]
    axis: int

    @staticmethod
    def of(parts: Sequence[Node], axis: int) -> Joined:
        def fetch() -> Array:
            return np.concatenate([x.value for x in parts], axis)

        shape = list(parts[0].dims)
        shape[axis] = sum(x.dims[axis] for x in parts)
        return Joined((), declared=TensorType(tuple(shape), parts[0].dtype), fetch=fetch, parts=tuple(parts), axis=axis)

    def around(self, number: int, part: Array) -> Array:
        """Returns an array of the whole's shape, with `part` in the place of that number and zeros elsewhere."""
        pieces = [part if n == number else np.zeros(x.dims, part.dtype) for n, x in enumerate(self.parts)]
        return np.concatenate(pieces, self.axis)


def var(name: str, shape: Shape, dtype: str = "float32") -> Node:
    return Var((), declared=TensorType(tuple(shape), dtype), name=name)


def const(
    value: ArrayLike, dtype: str | None = None, name: str = "", quantization: QuantType | None = None
) -> Constant:
    array = np.asarray(value, dtype)
    declared = TensorType(array.shape, str(array.dtype), quantization)
    return Constant((), declared=declared, fetch=functools.partial(np.asarray, array), name=name)


OPS: dict[str, type[Op]] = {}  # by Relay's name


class Op(Node):
    """An op that relayq knows: its attributes are its fields, and its traits its base classes.

    It must supply `infer_type` and `reference`. The defaults of the other methods are safe for any op.
    """

    def __init_subclass__(cls, op: str | Iterable[str] = ()) -> None:
        super().__init_subclass__(op)
        OPS.update(dict.fromkeys(cls.own_names if op else (), cls))

    @classmethod
    def names(cls) -> frozenset[str]:
        """Of every op of this kind."""
        return frozenset(name for name, kind in OPS.items() if issubclass(kind, cls))

    @classmethod
    def attribute_names(cls) -> list[str]:
        """Those with no default."""
        own = dataclasses.fields(cls)[len(dataclasses.fields(Node)) :]
        return [x.name for x in own if x.default is dataclasses.MISSING]

    @classmethod
    def accepts(cls, inputs: Sequence[Node], attrs: Mapping[str, object]) -> bool:
        """Return whether this record covers a dialect's call. One that it doesn't cover stays opaque."""
        return True

    @classmethod
    def of(cls, *inputs: Node) -> Node:
        """For an op with no attributes."""
        return cls(inputs).folded()

    def reference(self, args: Sequence[Array]) -> ArrayLike:
        """The result, in NumPy. Integer kernels match this bit for bit.

        Each float op rounds to its own dtype, so nothing is fused into a multiply-add.
        """
        raise NotImplementedError

    def evaluate(self, args: Sequence[Array]) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(self.reference(args)).astype(self.dtype, copy=False)

    def folded(self) -> Node:
        if self.is_empty:
            return const(np.empty(self.dims, self.dtype))
        if not (self.is_static and all(source.is_const or source.is_empty for source in self.inputs)):
            return self
        args = [x.value if x.is_const else np.empty(x.dims, x.dtype) for x in self.inputs]
        # The name of a weight outlives its reshapes, because it may be all that names its layer.
        return const(self.evaluate(args), None, self.inputs[0].name, self.quantization)

    def bounds(self, args: Sequence[Interval]) -> Interval | None:
        """Of the exact result, given those of the operands. None allows whatever the dtype holds."""
        return None

    def permuted(self, inputs: Sequence[Node], order: Sequence[int]) -> Node | None:
        """The same op on data whose axis `i` is the old axis `order[i]`. None if it needs the old order."""
        return None

    @property
    def keeps_samples_apart(self) -> bool:
        """Whether each block along the first axis depends on that block of the first operand alone."""
        return False


class Composite(Op):
    """An op that simpler ones can spell, for a dialect that lacks it or a device with no kernel for it."""

    def decomposed(self) -> Node:
        raise NotImplementedError


class QuantizedOp(Composite):
    """A composite that a module holds whole, under its name. Its decomposition defines it."""

    @functools.cached_property
    def definition(self) -> Node:
        """Its decomposition, for code that only examines that."""
        return self.decomposed()

    def reference(self, args: Sequence[Array]) -> Array:
        constants = (const(arg, quantization=x.quantization) for arg, x in zip(args, self.inputs, strict=True))
        return replace(self, inputs=tuple(constants)).decomposed().value


def interval_product(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def interval_union(parts: Sequence[Interval]) -> Interval:
    return min(low for low, _ in parts), max(high for _, high in parts)
