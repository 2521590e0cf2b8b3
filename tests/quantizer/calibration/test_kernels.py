"""Calibration's compiled loops give what NumPy would, at sizes on both sides of each vector and block."""

import numpy as np
import pytest

from relayq.compiler.backend import Cpu, Probing
from relayq.compiler.cpu import calibration
from relayq.quantizer.calibration import compensation, kernels
from relayq.quantizer.calibration.compensation import WeightRounder
from relayq.quantizer.calibration.measuring import MomentsObserver, ranges_of
from relayq.runtime.host import missing_here
from relayq.runtime.workers import Workers


@pytest.fixture(scope="module", params=["llvm", "llvm -mcpu=x86-64"], autouse=True)
def vector_width(request):
    backend = Probing(1) if request.param == "llvm" else Cpu(request.param, 1)
    assert not missing_here(backend.device.needs)
    functions = calibration.compile_kernels(backend.machine, backend.target)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "compiled", lambda: functions)
        yield


def moments_of(vectors):
    observer = MomentsObserver(Workers(1))
    for part in np.array_split(vectors, 3):
        observer.observe(part)
    return observer.result()


@pytest.mark.parametrize("shape", [(1, 1), (15, 1), (4099, 1), (1371, 3), (257, 16), (7, 24), (515, 67)])
def test_ranges(shape):
    rows = np.random.default_rng(0).normal(np.linspace(-4, 4, shape[1]), 1, shape).astype("float32")
    rows.flags.writeable = False
    ranges = ranges_of(rows, 1)
    np.testing.assert_array_equal(ranges.low, [0 * rows[0], rows.min(0, initial=0)])
    np.testing.assert_array_equal(ranges.high, [0 * rows[0], rows.max(0, initial=0)])
    np.testing.assert_allclose(ranges.squares, np.square(rows, dtype="float64").sum(0), 1e-5)
    assert ranges.rows.tolist() == [0, shape[0]]


@pytest.mark.parametrize("row", [0, 20, 34])
def test_ranges_show_what_is_not_finite_in_its_own_channel(row):
    rows = np.ones((35, 5), "float32")
    rows[row, :4] = np.nan, np.inf, -np.inf, 3e38
    ranges = ranges_of(rows, 0)
    np.testing.assert_array_equal(ranges.low[0], [np.nan, 0, -np.inf, 0, 0])
    np.testing.assert_array_equal(ranges.high[0], np.float32([np.nan, np.inf, 1, 3e38, 1]))


@pytest.mark.parametrize("shape", [(1, 1, 1), (50, 7, 9), (61, 3, 25), (20, 1, 32), (90, 2, 33), (600, 1, 100)])
def test_moments(shape):
    vectors = np.random.default_rng(0).integers(-9, 10, shape).astype("float32")
    moments = moments_of(vectors)
    np.testing.assert_array_equal(moments.products, np.einsum("rbi,rbj->bij", vectors, vectors))
    np.testing.assert_array_equal(moments.sums, vectors.sum(0))
    assert moments.rows == shape[0]


@pytest.mark.parametrize("shape", [(5, 9, 1), (1, 70, 7), (2, 64, 32), (1, 130, 45)])
@pytest.mark.parametrize("has_own_scales", [False, True])
def test_compensated_rounding_is_that_of_one_element_at_a_time(shape, has_own_scales):
    rng, (blocks, size, _) = np.random.default_rng(0), shape
    moments = moments_of((rng.normal(size=(300, blocks, size)) + rng.normal(size=(300, blocks, 1))).astype("float32"))
    weights, factors = rng.normal(0, 4, shape).astype("float32"), np.ones((blocks, size))
    scales = np.float32(rng.choice([0.5, 1, -2], shape) if has_own_scales else 1)
    rounder = WeightRounder(np.array(scales), np.array(-7, "float32"), np.array(7, "float32"))
    order, covariance = compensation._covariance(moments, factors, is_centered=True)
    expected, scales = np.empty_like(weights), np.broadcast_to(scales, shape)
    for block in range(blocks):
        upper = np.linalg.cholesky(covariance[block].astype("float64")).T
        errors = np.zeros(shape[1:])
        for k in reversed(range(size)):
            own = block, order[block, k]
            wanted = weights[own] + upper[k] / upper[k, k] @ errors
            expected[own] = np.rint(wanted / scales[own]).clip(-7, 7) * scales[own]
            errors[k] = weights[own] - expected[own]
    found = compensation.compensated(weights, rounder, moments, factors, is_centered=True)
    # A near tie may fall the other way in float32, and change the rest of its output.
    assert (found != expected).any(1).mean() < 0.05
    assert (found != rounder.rounded(weights)).any()
