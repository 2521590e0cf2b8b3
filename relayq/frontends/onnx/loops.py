"""Builds loops. A short one of known length is unrolled, so that its layers are calibrated and fused as usual."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from ...dialects.tensor import Tensor, concatenate, full, of, stack, tensor
from ...ir import Dim, Node, Symbol, dims, ops
from ...ir.graph import topological
from ...ir.ops import MAX_UNROLLED
from ...ir.shapes import sizes
from .registry import OnnxCall

Tensors: TypeAlias = Sequence[Tensor]
# From an iteration's number, state and name: whether to go on, the new state, and what to stack.
Iteration: TypeAlias = Callable[[Tensor, Tensors, str], tuple[Tensor, Tensors, Tensors]]


def _variable(shape: Sequence[Dim], dtype: str) -> Tensor:
    return of(ops.var("", tuple(shape), dtype))


def _converted(iteration: Iteration, number: Tensor, initial: Tensors) -> tuple[Tensors, Tensor, Tensors, Tensors]:
    """Return the state's variables and the body's results. An axis that the body changes becomes dynamic."""
    changing: set[tuple[int, int]] = set()
    while True:
        shapes = [
            [Symbol() if (n, axis) in changing else dim for axis, dim in enumerate(x.shape)]
            for n, x in enumerate(initial)
        ]
        state = [_variable(shape, x.dtype) for shape, x in zip(shapes, initial, strict=True)]
        again, new, items = iteration(number, state, "turn")
        if any((a.rank, a.dtype) != (b.rank, b.dtype) for a, b in zip(state, new, strict=True)):
            raise ValueError("an iteration changes the rank or the type of its state")
        pairs = enumerate(zip(state, new, strict=True))
        changed = {(n, axis) for n, (a, b) in pairs for axis in range(a.rank) if a.shape[axis] != b.shape[axis]}
        if changed <= changing:
            return state, again, new, items
        changing |= changed


def _captured(state: Sequence[Node], results: Sequence[Node], outer: dict[Symbol, tuple[Node, int]]) -> list[Node]:
    """Return what the body takes from outside: values that it never changes, and tensors that define its symbols."""
    inside = set(state)
    for node in topological(results):
        if not inside.isdisjoint(node.inputs):
            inside.add(node)
    body = [*state, *(node for node in topological(results) if node in inside)]
    values = [x for x in (*(x for node in body for x in node.inputs), *results) if x not in inside and not x.is_const]
    symbols = (symbol for x in (*body, *values) if x.is_tensor for dim in x.shape for symbol in dims.symbols(dim))
    stated = {dim for x in (*state, *values) for dim in x.shape}
    return list(dict.fromkeys([*values, *(outer[x][0] for x in symbols if x in outer and x not in stated)]))


def at_run_time(
    goes_on: Tensor, initial: Tensors, iteration: Iteration, count: Dim | None = None
) -> tuple[Tensors, Tensors]:
    """Build a loop, and return its last state and stacked items. `count` is its length, if that is known."""
    outer, flag, number = dict(sizes.known().measured), _variable((), "bool"), _variable((), "int64")
    state, again, new, items = _converted(iteration, number, initial)

    def is_outer(dim: Dim) -> bool:
        return all(symbol in outer for symbol in dims.symbols(dim))

    # An item's length that only the body knows is carried out as more state.
    inner = list(dict.fromkeys(dim for x in items for dim in x.shape if not is_outer(dim)))
    # Each stack is flat, and starts with a zero, since TVM's executors don't all take an empty tensor.
    stacks = [_variable([Symbol()], x.dtype) for x in items]
    grown = [concatenate([flat, x.reshape(x.size)], 0) for flat, x in zip(stacks, items, strict=True)]
    starts = [
        goes_on.reshape(),
        tensor(0),
        *initial,
        *(full([1], 0, x.dtype) for x in items),
        *(tensor(0) for _ in inner),
    ]
    variables = tuple(x.node for x in (flag, number, *state, *stacks, *(_variable((), "int64") for _ in inner)))
    results = tuple(x.node for x in (again.reshape(), number + 1, *new, *grown, *map(tensor, inner)))
    operands = (*(x.node for x in starts), *_captured(variables, results, outer))
    shapes = tuple(tuple(dim if is_outer(dim) else Symbol() for dim in x.shape) for x in variables)
    loop = ops.Loop(operands, state=variables, results=results, out_shapes=shapes)
    _, iterations, *last = (of(ops.get_item(loop, index)) for index in range(len(variables)))
    lengths = {dim: x.length() for dim, x in zip(inner, last[len(state) + len(items) :], strict=True)}

    def unflattened(flat: Tensor, item: Tensor) -> Tensor:
        shape = (iterations.length() if count is None else count, *(lengths.get(dim, dim) for dim in item.shape))
        return flat.slice(0, 1, dims.product(shape)).reshape(*shape)

    return last[: len(state)], list(map(unflattened, last[len(state) :], items))


def scan(
    call: OnnxCall, count: Dim, state: Tensors, step: Callable[[Tensor, Tensors, str], tuple[Tensors, Tensors]]
) -> tuple[Tensors, Tensors]:
    """Build a loop of exactly `count` iterations of `step`, unrolled if they are few."""
    if isinstance(count, int) and 0 < count <= MAX_UNROLLED:
        latest, collected = state, []
        for number in call.unrolled_iterations(count):
            latest, items = step(tensor(number), latest, str(number))
            collected.append(items)
        if len(collected) == count:
            return latest, [stack(column, 0) for column in zip(*collected, strict=True)]
    return at_run_time(tensor(count) > 0, state, lambda n, *rest: (n + 1 < count, *step(n, *rest)), count)
