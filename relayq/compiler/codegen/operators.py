"""Writes the functions through which TVM's executors call a program."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from ...compat import PrimFunc, tir
from ...ir import Node, ops
from ...ir.shapes.definitions import Definitions
from ...runtime.variables import CAPACITY, DONE, NEEDS_MEMORY, OUTCOME, TOO_LARGE, USED
from ..views import View
from .control import holds
from .entry import Entry
from .sizes import Sizes

# An operator remembers no size from call to call, and memory that is never touched costs a CPU nothing.
_SPARE_BYTES, _SPARE_ON_GPU = 1 << 28, 1 << 24


def delivered(entry: Entry) -> list[int]:
    """Return the numbers of the outputs whose shapes depend on data."""
    arguments = (copy.target.storage.argument or 0 for copy in entry.plan.deliveries)
    return [argument - len(entry.inputs) for argument in arguments]


def has_fixed_arena(entry: Entry) -> bool:
    return isinstance(entry.arena_size, int) and not entry.layout.variables


def results_of(entry: Entry) -> list[Node]:
    """Return what `operator` fills: the outputs, and a fixed arena, so that the executor plans its memory.

    An output whose shape depends on data stays in the arena. It gives the arena's address, its offset, and its shape.
    """
    kept = delivered(entry)
    outputs = (ops.var("", (2 + x.rank,), "int64") if n in kept else x for n, x in enumerate(entry.outputs))
    return [*outputs, *[ops.var("", (entry.arena_size,), "uint8")] * has_fixed_arena(entry)]


def _check_inputs(entry: Entry, sizes: Sizes) -> None:
    for wanted in entry.requirements:
        left, right = (tir.as_index(sizes(x)) for x in (wanted.left, wanted.right))
        relation = {"at most": "be at most", "equal": "equal", "broadcasts to": "be 1 or"}[wanted.relation]
        message = f"The inputs' shapes don't fit: at {wanted.node!r}, {wanted.left} must {relation} {wanted.right}."
        sizes.b.require(holds(wanted, left, right), message)


def _check_outcome(entry: Entry, sizes: Sizes) -> None:
    messages = {
        n: f"The data gives shapes that don't fit at {x.node!r}." for n, x in enumerate(entry.later_requirements, 1)
    }
    for outcome, message in {TOO_LARGE: "The data gives a shape that is too large.", **messages}.items():
        sizes.b.require(tir.tir.NE(sizes(OUTCOME), tir.index(outcome)), message)


@contextlib.contextmanager
def _pooled(entry: Entry, b: tir.Builder, size: tir.Expr) -> Iterator[tir.Buffer]:
    with contextlib.nullcontext(b.on_device("uint8", size)) if entry.on_gpu else b.workspace("uint8", size) as arena:
        yield arena


def _describe_outputs(entry: Entry, sizes: Sizes, outputs: Sequence[tir.Buffer], arena: tir.Expr) -> None:
    for number, copy in zip(delivered(entry), entry.plan.deliveries, strict=True):
        sizes.b.store_pointer(array := sizes.b.array_at(tir.address(outputs[number], 0), "int64"), arena)
        for position, dim in enumerate((entry.layout.offsets[copy.source.storage], *copy.source.shape), 1):
            sizes.b.store(array, position, tir.as_index(sizes(dim)))


def _run_until_it_fits(entry: Entry, sizes: Sizes, tensors: Sequence[tir.Buffer], constants: tir.Buffer) -> None:
    b, spare = sizes.b, _SPARE_ON_GPU if entry.on_gpu else _SPARE_BYTES
    steps = len(entry.steps) - bool(entry.plan.deliveries)
    sizes.set(OUTCOME, NEEDS_MEMORY)
    sizes.set(USED, sizes(entry.arena_size))
    with b.while_loop(tir.tir.EQ(sizes.current(OUTCOME), tir.index(NEEDS_MEMORY))), sizes.scope():
        capacity = b.hidden(2 * sizes.current(USED) + spare)
        with b.loop(len(entry.layout.variables)) as slot:
            b.store(sizes.variables, slot, tir.index(0))
        sizes.set(CAPACITY, capacity)
        if not entry.plan.deliveries:
            with _pooled(entry, b, capacity) as arena:
                for write in entry.writers(sizes, tensors, constants, arena):
                    write()
            return
        address = b.allocate(tir.bytes_of(capacity, "uint8"))
        for number, write in enumerate(entry.writers(sizes, tensors, constants, b.array_at(address, "uint8"))):
            if number < steps:
                write()
        with b.when(sizes.is_running), sizes.scope():
            _describe_outputs(entry, sizes, tensors[len(entry.inputs) :], address)
        with b.when(tir.tir.NE(sizes.current(OUTCOME), tir.index(DONE))):
            b.free(address)


def operator(entry: Entry) -> PrimFunc:
    """Return a function of `(*inputs, constants, *results)`. An arena that isn't fixed comes from TVM's pool."""
    b = (sizes := entry.sizes()).b
    inputs = entry.tensors(sizes, entry.inputs, "input")
    constants = b.tensor_argument("constants", entry.constants.shape, "uint8")
    results = entry.tensors(sizes, results_of(entry), "output")
    tensors = [*inputs, *results[: len(entry.outputs)]]
    _check_inputs(entry, sizes)
    if entry.layout.variables:
        _run_until_it_fits(entry, sizes, tensors, constants)
        _check_outcome(entry, sizes)
        return b.entry()
    fixed = contextlib.nullcontext(results[-1])
    with fixed if has_fixed_arena(entry) else _pooled(entry, b, sizes(entry.arena_size)) as arena:
        for write in entry.writers(sizes, tensors, constants, arena):
            write()
    return b.entry()


def delivery(operands: Sequence[Node], outputs: Sequence[Node]) -> PrimFunc:
    """Return a function that copies the outputs that `operator` left in its arena, and then frees that.

    The first operands are what `operator` gave for each of them. The others only have their dynamic dimensions.
    """
    b = (sizes := Sizes(tir.Builder(), Definitions(), {})).b
    places = [b.array_at(tir.address(x, 0), "int64") for x in Entry.tensors(sizes, operands, "input")[: len(outputs)]]
    arena = b.array_at(address := b.load_pointer(places[0]), "uint8")
    for x, place, target in zip(outputs, places, Entry.tensors(sizes, outputs, "output"), strict=True):
        offset = b.hidden(tir.load(place, 1))
        with b.loop(sizes(View.whole(x).storage.size)) as position:
            b.store(target, position, tir.load(arena, offset + position))
    b.free(address)
    return b.entry()
