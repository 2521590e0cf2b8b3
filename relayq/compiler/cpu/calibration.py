"""These are the inner loops of calibration, for any size. NumPy would take several passes, or a call for each row."""

from __future__ import annotations

from collections.abc import Sequence

from ...compat import PrimFunc, Target, TvmObject, tir
from ...compat.tir import Buffer, Expr
from .accumulators import new_accumulators
from .machine import Machine
from .writer import at_most

# The caller lays out its arrays in multiples of these, whatever the CPU's vectors are.
COLUMNS, PANEL = 16, 32
# So many rows stay in the cache while their columns pass, and their squares add up well in float32.
_ROWS_IN_A_BLOCK = 256
_ARRAYS = {"ranges": ["float32", "float64"], "moments": [*["float32"] * 3, "float64"], "errors": ["float32"] * 7}


def _parts(total: Expr, size: int) -> Expr:
    return tir.tir.truncdiv(total + (size - 1), size)


def _updated(totals: list[Expr], low: Expr, high: Expr, squares: Expr) -> list[Expr]:
    return [tir.tir.Min(totals[0], low), tir.tir.Max(totals[1], high), totals[2] + squares]


def _ranges(b: tir.Builder) -> None:
    """Update `results`: each channel's least value, greatest value and sum of squares.

    It takes the `size` elements of `data` as rows of `width`, which is a multiple of `channels` and of `COLUMNS`.
    """
    data, results = map(b.pointer_argument, _ARRAYS["ranges"])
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
    data, panels, products, sums = map(b.pointer_argument, _ARRAYS["moments"])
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


def _errors(b: tir.Builder, machine: Machine) -> None:
    """Round the `rows` of `wanted` in turn, each with `feedback` from the `errors` of those before it.

    `feedback` is (block, row, row), and the others (block, row, output). A row is rounded to a multiple of `scales`,
    from `lowest` to `highest` times that, and its error is what that lacks of `exact`.
    """
    wanted, feedback, exact, scales, lowest, highest, errors = map(b.pointer_argument, _ARRAYS["errors"])
    blocks, rows, outputs = map(b.scalar_argument, ("blocks", "rows", "outputs"))
    vector = 2 * machine.lanes_for("float32")
    for width, is_chosen in ((vector, outputs >= vector), (1, outputs < vector)):
        with b.when(is_chosen), b.loop(blocks) as block, b.loop(_parts(outputs, width)) as part, b.loop(rows) as row:
            first = b.hidden(block * rows * outputs + at_most(part * width, outputs - width))
            total, place = new_accumulators(b, "float32", width), b.hidden(first + row * outputs)
            with b.loop(row) as earlier:
                factor = tir.splat(tir.load(feedback, (block * rows + row) * rows + earlier), width)
                b.store(total, 0, factor * tir.load(errors, first + earlier * outputs, width) + tir.load(total, 0), 1)
            value, scale, low, high = (b.let(tir.load(x, place, width)) for x in (wanted, scales, lowest, highest))
            level = tir.tir.Min(tir.tir.Max(tir.tir.nearbyint((value + tir.load(total, 0)) / scale), low), high)
            b.store(errors, place, tir.load(exact, place, width) - level * scale)


def _entry(kernel: str, dtypes: Sequence[str]) -> PrimFunc:
    """Return a function that calls `kernel` on flat arrays of `dtypes`, and on three sizes."""
    b = tir.Builder()
    arrays = [
        b.tensor_argument(f"array{n}", [tir.tir.Var(f"length{n}", "int64")], dtype, is_aligned=False)
        for n, dtype in enumerate(dtypes)
    ]
    b.call_kernel(kernel, [*(tir.address(x, 0) for x in arrays), *(b.scalar_argument(f"size{n}") for n in range(3))])
    return b.entry()


def compile_kernels(machine: Machine, target: Target) -> dict[str, TvmObject]:
    """Return the functions "ranges", "moments" and "errors", which take what the functions above describe."""
    _ranges(ranges := tir.Builder())
    _moments(moments := tir.Builder(), machine)
    _errors(errors := tir.Builder(), machine)
    kernels = {f"relayq_{name}": b.kernel() for name, b in zip(_ARRAYS, (ranges, moments, errors), strict=True)}
    entries = {name: _entry(f"relayq_{name}", dtypes) for name, dtypes in _ARRAYS.items()}
    module = tir.compile_functions(entries, kernels, {}, target)
    return {name: module[name] for name in entries}
