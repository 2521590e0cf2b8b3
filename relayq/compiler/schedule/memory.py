"""Lays out the two blocks of memory that a compiled model needs: its constants, and an arena."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

from ...ir import Array, Dim, dims
from ...runtime.memory import ALIGNMENT, SLACK, aligned_bytes, aligned_size, release_free_memory
from ..views import Storage

_RELEASED_AT_ONCE = 32 << 20


def pack_constants(storages: Iterable[Storage]) -> tuple[Array, dict[Storage, int]]:
    """Return one block of bytes, in the order of first use, and the offset of each constant in it.

    Those that a file leaves out come last.
    """
    offsets, size = {}, 0
    for storage in sorted(dict.fromkeys(storages), key=lambda storage: storage.is_derived):
        if storage.constant is not None and not storage.is_borrowed:
            offsets[storage], size = size, size + aligned_size(storage.constant.nbytes)
    (block := aligned_bytes(size + SLACK))[size:] = 0
    for storage, offset in offsets.items():
        assert storage.constant is not None
        used = storage.constant.nbytes
        block[offset + used : offset + aligned_size(used)] = 0
        (own := block[offset : offset + used].view(storage.constant.dtype))[:] = storage.constant.reshape(-1)
        # Each is freed as the block fills.
        storage.constant = own
        if offset // _RELEASED_AT_ONCE < (offset + used) // _RELEASED_AT_ONCE:
            release_free_memory()
    return block, offsets


Lives = Mapping[Storage, tuple[int, int]]  # the first and the last call that touches each


def _overlap(a: tuple[int, int], b: tuple[int, int]) -> bool:
    return a[0] <= b[1] and b[0] <= a[1]


def _pack_fixed(sizes: Mapping[Storage, int], lives: Lives) -> tuple[int, dict[Storage, int]]:
    """Place the largest tensors first, each as low as it fits, so that the same few cache lines are reused."""
    offsets: dict[Storage, int] = {}
    for storage in sorted(sizes, key=lambda storage: -sizes[storage]):
        offset, rivals = 0, [other for other in offsets if _overlap(lives[other], lives[storage])]
        for other in sorted(rivals, key=offsets.__getitem__):
            if offset + sizes[storage] <= offsets[other]:
                break
            offset = max(offset, aligned_size(offsets[other] + sizes[other]))
        offsets[storage] = offset
    return max((offset + sizes[storage] for storage, offset in offsets.items()), default=0), offsets


def _slots(storages: Iterable[Storage], lives: Lives) -> list[list[Storage]]:
    """No gap is sure to fit a tensor of dynamic size, so those that are never alive together share a slot."""
    slots: list[list[Storage]] = []
    for storage in sorted(storages, key=lambda storage: -dims.estimate(storage.size)):
        free = (slot for slot in slots if not any(_overlap(lives[other], lives[storage]) for other in slot))
        if (slot := next(free, None)) is None:
            slots.append(slot := [])
        slot.append(storage)
    return slots


def _slot_size(slot: Iterable[Storage]) -> Dim:
    """Return the size of a slot's largest tensor. It is only ever evaluated, so it is left unsimplified."""
    # Of several multiples of one expression, only the largest counts.
    sizes = sorted((x.size for x in slot), key=dims.known_factor)
    by_unit = {dims.quotient(size, dims.known_factor(size)): size for size in sizes}
    # In a branch that isn't taken, a size may be negative.
    return aligned_dim(dims.chained("max", [0, *by_unit.values()]))


def aligned_dim(size: Dim) -> Dim:
    return dims.Binary("*", dims.Binary("//", dims.Binary("+", size, ALIGNMENT - 1), ALIGNMENT), ALIGNMENT)


def lives_of(uses: Sequence[Sequence[Storage]]) -> Lives:
    """Return the life of each tensor that needs a place in the arena, given what each call touches."""
    lives: dict[Storage, tuple[int, int]] = {}
    for call, storages in enumerate(uses):
        for storage in storages:
            if storage.constant is None and storage.argument is None and storage.place is None:
                lives[storage] = (lives.get(storage, (call,))[0], call)
    return lives


def dynamic_slots(lives: Lives) -> list[tuple[Dim, list[Storage]]]:
    """Return the size and the tensors of each slot."""
    return [(_slot_size(slot), slot) for slot in _slots(lives, lives)]


def plan_arena(
    uses: Sequence[Sequence[Storage]], goes_last: Callable[[Storage], bool] = lambda storage: False
) -> tuple[Dim, dict[Storage, Dim]]:
    """Return the arena's size and each tensor's offset, given what each kernel call touches."""
    lives = lives_of(uses)
    fixed_size, fixed = _pack_fixed({x: x.size for x in lives if isinstance(x.size, int)}, lives)
    offsets: dict[Storage, Dim] = dict(fixed)
    end: Dim = aligned_size(fixed_size)
    parts = (
        {x: life for x, life in lives.items() if x not in fixed and goes_last(x) == last} for last in (False, True)
    )
    for size, slot in itertools.chain(*map(dynamic_slots, parts)):
        offsets.update(dict.fromkeys(slot, end))
        end = dims.Binary("+", end, size)
    return fixed_size + SLACK if isinstance(end, int) else dims.Binary("+", end, SLACK), offsets
