"""Each host op on arrays that take its kernel through all of its paths."""

import numpy as np

from relayq.compat import HAS_RELAY
from relayq.ir import Graph, Symbol, ops

RNG = np.random.default_rng(0)


def normal(*shape, dtype="float32"):
    return RNG.normal(size=shape).astype(dtype)


def integers(high, *shape, dtype="int64"):
    return RNG.integers(-high, high, shape).astype(dtype)


def boxes(*shape):
    """On a coarse grid, so that some overlaps equal the threshold. Some are inside out, and some have no area."""
    return RNG.integers(0, 12, (*shape, 4)).astype("float32")


def scores(*shape):
    return RNG.permutation(np.prod(shape)).reshape(shape).astype("float32") / np.float32(np.prod(shape))


def regions(count, images=2):
    corners = RNG.uniform(-6, 20, (count, 2))
    sizes = RNG.uniform(0.2, 14, (count, 2))
    return np.concatenate([RNG.integers(0, images, (count, 1)), corners, corners + sizes], 1).astype("float32")


def _top_k(x, count, axis=1, largest=True):
    return ops.TopK, [x], {"axis": axis, "largest": largest, "count": count}


def _scatter(reduction, width, dtype="float32"):
    operands = [integers(9, 7, width, dtype=dtype), integers(9, 12), integers(4, 12, width, dtype=dtype)]
    return ops.Scatter, operands, {"reduction": reduction}


def _nms(*operands, overlap=0.5, least=0.25, limit=None):
    return ops.NonMaxSuppression, operands, {"overlap": overlap, "least": least, "limit": limit}


def _roi(op, **attrs):
    return op, [normal(2, 11, 9, 10), regions(13)], {"pooled_size": (2, 3), "spatial_scale": 0.5, **attrs}


CASES = {
    "the best few": _top_k(normal(3, 2000), 5),
    "the best many, rising": _top_k(np.sort(normal(2, 3000)), 300),
    "short rows with ties": _top_k(integers(3, 200, 30, dtype="int32"), None, largest=False),
    "a long row with ties": _top_k(integers(300, 1, 5000), 70),
    "a middle axis": _top_k(normal(2, 90, 3, dtype="float64"), None, largest=False),
    "wide integers": _top_k(integers(2**62, 500), None, axis=0),
    "sums of rows": (ops.CumSum, [normal(70, 90)], {"axis": 1}),
    "sums of columns": (ops.CumSum, [integers(9, 2, 5, 19)], {"axis": 1}),
    "products": (ops.CumProd, [normal(6, 4)], {"axis": 0}),
    "scattered rows": _scatter("update", 9),
    "scattered sums": _scatter("add", 1, "int64"),
    "scattered products": _scatter("mul", 3),
    "scattered maxima": _scatter("max", 3, "int32"),
    "scattered minima": _scatter("min", 1),
    "classes": _nms(boxes(2, 300), scores(2, 3, 300)),
    "a limit that many candidates precede": _nms(boxes(1, 900), scores(1, 2, 900), overlap=0.0, least=0.0, limit=20),
    "groups": _nms(boxes(2, 150), scores(2, 1, 150), integers(2, 2, 150, dtype="float32") + 2, limit=60),
    "a sample in each pixel": _roi(ops.RoiAlign, sample_ratio=0, mode="avg", may_be_thin=False),
    "the largest sample": _roi(ops.RoiAlign, sample_ratio=2, mode="max", may_be_thin=False),
    "pooled regions": _roi(ops.RoiPool),
}
# The axes of each operand that are dynamic. Those with one letter are equal, which Relay can't state.
_AXES = {
    ops.Scatter: ("mr", "k", "kr"),
    ops.NonMaxSuppression: ("bn", "bcn", "bn"),
    ops.RoiAlign: ("nchw", "r"),
    ops.RoiPool: ("nchw", "r"),
}


def graph_and_feed(cases, is_dynamic=False):
    """One graph for all the cases, since each build takes time."""
    inputs, outputs, feed = [], [], {}
    for number, (op, arrays, attrs) in enumerate(cases):
        operands = []
        for position, (array, letters) in enumerate(zip(arrays, _AXES.get(op, ["abc"]), strict=False)):
            symbols = [
                Symbol(f"{letter}{number}" + f"_{position}" * HAS_RELAY)
                for letter in letters[: array.ndim] * is_dynamic
            ]
            operands.append(
                ops.var(f"x{number}_{position}", (*symbols, *array.shape[len(symbols) :]), str(array.dtype))
            )
            feed[operands[-1].name] = array
        inputs += operands
        outputs.append(op(tuple(operands), **attrs))
    return Graph.of(inputs, outputs), feed


def assert_alike(names, expected, actual):
    for name, wanted, given in zip(names, expected, actual, strict=True):
        assert (wanted.shape, wanted.dtype) == (given.shape, given.dtype), name
        tolerance = 1e-4 * (wanted.dtype.kind == "f")
        np.testing.assert_allclose(given, wanted, tolerance, tolerance, err_msg=name)
