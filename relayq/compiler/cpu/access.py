"""These functions load and store vectors whose lanes lie at any fixed offsets."""

from __future__ import annotations

from collections.abc import Sequence

from ...compat import tir
from ...compat.tir import Buffer, Builder, Expr


def _runs(offsets: Sequence[int]) -> list[range]:
    runs: list[range] = []
    for offset in offsets:
        if runs and runs[-1].stop == offset:
            runs[-1] = range(runs[-1].start, offset + 1)
        else:
            runs.append(range(offset, offset + 1))
    return runs


def load(buffer: Buffer, base: Expr, offsets: Sequence[int]) -> Expr:
    distinct = sorted(set(offsets))
    if len(distinct) == 1:
        return tir.splat(tir.load(buffer, base + distinct[0]), len(offsets))
    span = range(distinct[0], distinct[-1] + 1)
    runs = [span] if len(span) <= 4 * len(distinct) else _runs(distinct)
    places = {offset: place for place, offset in enumerate(offset for run in runs for offset in run)}
    loaded = [tir.load(buffer, base + run.start, len(run)) for run in runs]
    return tir.shuffle(loaded, [places[offset] for offset in offsets])


def store(b: Builder, buffer: Buffer, base: Expr, offsets: Sequence[int], value: Expr, lanes: Sequence[int]) -> None:
    """Store lane `lanes[n]` of `value` at `offsets[n]`."""
    lane = 0
    for run in _runs(offsets):
        b.store(buffer, base + run.start, tir.shuffle([value], lanes[lane : lane + len(run)]))
        lane += len(run)


def power_of_two_pieces(count: int, widest: int) -> list[range]:
    """Split `count` lanes into vectors that LLVM needn't scalarize."""
    pieces: list[range] = []
    while (done := pieces[-1].stop if pieces else 0) < count:
        pieces.append(range(done, done + floor_power_of_two(min(count - done, widest))))
    return pieces


def floor_power_of_two(count: int) -> int:
    return 1 << (count.bit_length() - 1)
