"""Lays out the two blocks of memory that a compiled model needs: its constants, and an arena."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..ir import Array
from ..runtime.memory import SLACK, aligned_size, aligned_zeros
from .views import Storage


def pack_constants(storages: Iterable[Storage]) -> tuple[Array, dict[Storage, int]]:
    """One block of bytes, in the order of first use, and the offset of each constant in it."""
    offsets, size = {}, 0
    for storage in dict.fromkeys(storages):
        if storage.constant is not None:
            offsets[storage], size = size, size + aligned_size(storage.size)
    block = aligned_zeros(size + SLACK)
    for storage, offset in offsets.items():
        assert storage.constant is not None
        block[offset : offset + storage.size].view(storage.constant.dtype)[:] = storage.constant.reshape(-1)
    return block, offsets


def plan_arena(uses: Sequence[Sequence[Storage]]) -> tuple[int, dict[Storage, int]]:
    """The arena's size and each tensor's offset, given what each step touches.

    The largest tensors go first, each as low as it fits, so that the same few cache lines serve again and again.
    """
    lives: dict[Storage, tuple[int, int]] = {}
    for step, storages in enumerate(uses):
        for storage in storages:
            if storage.constant is None and storage.argument is None:
                lives[storage] = (lives.get(storage, (step,))[0], step)
    offsets: dict[Storage, int] = {}
    for storage in sorted(lives, key=lambda storage: -storage.size):
        first, last = lives[storage]
        offset = 0
        rivals = [other for other in offsets if lives[other][0] <= last and first <= lives[other][1]]
        for other in sorted(rivals, key=offsets.__getitem__):
            if offset + storage.size <= offsets[other]:
                break
            offset = max(offset, aligned_size(offsets[other] + other.size))
        offsets[storage] = offset
    return max((offset + storage.size for storage, offset in offsets.items()), default=0) + SLACK, offsets
