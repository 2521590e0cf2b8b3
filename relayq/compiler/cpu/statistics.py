"""These kernels observe a float32 tensor for calibration, at any size. NumPy would take several passes over it."""

from __future__ import annotations

from ...compat import Library, PrimFunc, Target, tir
from ...compat.tir import Buffer, Expr
from .accumulators import new_accumulators
from .machine import Machine
from .writer import at_most

# The caller lays out its arrays in multiples of these, whatever the CPU's vectors are.
COLUMNS, PANEL = 16, 32
# So many rows stay in the cache while their columns pass, and their squares add up well in float32.
_ROWS_IN_A_BLOCK = 256
_RANGES_TAKES, _MOMENTS_TAKES = ("float32", "float64"), ("float32", "float32", "float32", "float64")


def _parts(total: Expr, size: int) -> Expr:
    return tir.tir.truncdiv(total + (size - 1), size)


def _updated(totals: list[Expr], low: Expr, high: Expr, squares: Expr) -> list[Expr]:
    return [tir.tir.Min(totals[0], low), tir.tir.Max(totals[1], high), totals[2] + squares]


def _ranges(b: tir.Builder) -> None:
    """Update `results`: each channel's least value, greatest value and sum of squares.

    It takes the `size` elements of `data` as rows of `width`, which is a multiple of `channels` and of `COLUMNS`.
    """
    data, results = map(b.pointer_argument, _RANGES_TAKES)
    size, channels, width = map(b.scalar_argument, ("size", "channels", "width"))
    rows, lanes = b.hidden(tir.tir.truncdiv(size, width)), b.local("float32", 3 * COLUMNS)

    def add(position: Expr, values: list[Expr]) -> None:
        channel = b.hidden(tir.tir.truncmod(position, channels))
        places = [channel + n * channels for n in range(3)]
        totals = _updated([tir.load(results, x) for x in places], *(tir.cast(x, "float64") for x in values))
        for place, total in zip(places, totals, strict=True):
            b.store(results, place, total)

    with b.loop(_parts(rows, _ROWS_IN_A_BLOCK)) as block, b.loop(tir.tir.truncdiv(width, COLUMNS)) as column:
        first, totals = b.hidden(block * _ROWS_IN_A_BLOCK), new_accumulators(b, "float32", COLUMNS, 3)
        with b.loop(at_most(rows - first, _ROWS_IN_A_BLOCK)) as row:
            x = b.let(tir.load(data, (first + row) * width + column * COLUMNS, COLUMNS))
            for n, total in enumerate(_updated([tir.load(totals, n) for n in range(3)], x, x, x * x)):
                b.store(totals, n, total, 1)
        for n in range(3):
            b.store(lanes, n * COLUMNS, tir.load(totals, n))
        with b.loop(COLUMNS) as lane:
            add(column * COLUMNS + lane, [tir.load(lanes, n * COLUMNS + lane) for n in range(3)])
    with b.loop(size - rows * width) as rest:
        x = b.let(tir.load(data, rows * width + rest))
        add(rest, [x, x, x * x])


def _moments(b: tir.Builder, machine: Machine) -> None:
    """Add vectors to `sums`, and their outer products to `products`.

    `data` is (block, row, element). Products above the diagonal's squares of `PANEL` are left out. Those three arrays
    have `PANEL` spare elements, and `panels` has room for one block, with its rows padded to a multiple of that.
    """
    data, panels, products, sums = map(b.pointer_argument, _MOMENTS_TAKES)
    blocks, rows, size = map(b.scalar_argument, ("blocks", "rows", "size"))
    width, height = 2 * machine.lanes_for("float32"), machine.registers // 4
    numbers = tir.shuffle([tir.constant(n, "int32") for n in range(width)], range(width))

    def add(target: Buffer, place: Expr, value: Expr) -> None:
        """Lanes past the end of a row are zero, and so leave the next row as it is."""
        b.store(target, place, tir.load(target, place, tir.lanes_of(value)) + value)

    with b.loop(blocks) as block:
        with b.loop(count := b.hidden(_parts(size, width))) as panel:
            total, left = new_accumulators(b, "float32", width), tir.cast(size - panel * width, "int32")
            with b.loop(rows) as row:
                x = tir.load(data, (block * rows + row) * size + panel * width, width)
                x = b.let(tir.tir.Select(numbers < tir.splat(left, width), x, tir.like(0, x)))
                b.store(panels, (panel * rows + row) * width, x)
                b.store(total, 0, tir.load(total, 0) + x, 1)
            add(sums, block * size + panel * width, tir.cast(tir.load(total, 0), "float64"))
        with b.loop(count) as panel:
            top = b.hidden(tir.tir.truncdiv(panel * width, PANEL) * PANEL)
            with b.loop(_parts(size - top, height)) as group:
                first, accumulators = b.hidden(top + group * height), new_accumulators(b, "float32", width, height)
                start = b.hidden(tir.tir.truncdiv(first, width) * rows * width + tir.tir.truncmod(first, width))
                with b.loop(rows) as row, b.loop(height, "unrolled") as n:
                    factor = tir.splat(tir.load(panels, start + row * width + n), width)
                    term = factor * tir.load(panels, (panel * rows + row) * width, width)
                    b.store(accumulators, n, term + tir.load(accumulators, n), 1)
                with b.loop(height, "unrolled") as n, b.when(first + n < size):
                    add(products, (block * size + first + n) * size + panel * width, tir.load(accumulators, n))


def _entry(kernel: str, dtypes: tuple[str, ...]) -> PrimFunc:
    """Return a function that calls `kernel` on flat arrays of `dtypes`, and on three sizes."""
    b, names = tir.Builder(), (f"array{n}" for n in range(len(dtypes)))
    arrays = [
        b.tensor_argument(name, [tir.tir.Var(f"{name}_size", "int64")], dtype, is_aligned=False)
        for name, dtype in zip(names, dtypes, strict=True)
    ]
    b.call_kernel(kernel, [*(tir.address(x, 0) for x in arrays), *(b.scalar_argument(f"size{n}") for n in range(3))])
    return b.entry()


def compile_statistics(machine: Machine, target: Target) -> Library:
    """Return a module whose functions "ranges" and "moments" take the arguments of `_ranges` and `_moments`."""
    _ranges(ranges := tir.Builder())
    _moments(moments := tir.Builder(), machine)
    kernels = {"relayq_ranges": ranges.kernel(), "relayq_moments": moments.kernel()}
    entries = {"ranges": _entry("relayq_ranges", _RANGES_TAKES), "moments": _entry("relayq_moments", _MOMENTS_TAKES)}
    return tir.compile_functions(entries, kernels, {}, target)
