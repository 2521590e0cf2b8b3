"""Each of the CUDA kernels for layers in groups, which the number of rows chooses."""

import numpy as np
import pytest

from relayq.ir import Symbol, ops
from relayq.ir.quantization import QuantType, Storage
from relayq.ir.quantized import GroupedMatmul
from tests import nets
from tests.gpu.cases import GROUPED, OTHER_GROUPED, Grouped, feed_in_groups, in_groups


def check(mod, model, counts):
    for count in counts:
        feed = feed_in_groups(mod, count)
        for expected, actual in zip(nets.in_numpy(mod)(feed), model.run(feed), strict=True):
            assert expected.shape == actual.shape
            assert not count or nets.sqnr(expected, actual) > 125


@pytest.mark.parametrize(
    "layers", [pytest.param(GROUPED, id="some"), pytest.param(OTHER_GROUPED, id="others", marks=pytest.mark.slow)]
)
def test_any_number_of_rows(cuda, layers):
    model = nets.built(mod := in_groups(Symbol("rows"), layers), cuda)
    check(mod, model, [0, 1, 2, 4, 5, 17, 70, 200])


@pytest.mark.parametrize("cuda", [80], indirect=True)
@pytest.mark.parametrize(("rows", "has_mma", "has_copies"), [(1, 0, 0), (3, 0, 0), (9, 1, 0), (640, 1, 1)])
def test_fixed_rows_have_one_kernel(cuda, rows, has_mma, has_copies):
    model = nets.built(mod := in_groups(rows, [Grouped(3, 32, 64, 1100)]), cuda)
    names = ["= __dp4a(", "  relayq_mma(", "  relayq_copy_async<16>("]
    assert [name in model.source() for name in names] == [not has_mma, has_mma, has_copies]
    check(mod, model, [rows])


@pytest.mark.parametrize("zero_point", [0, 127])
def test_the_largest_sums_are_exact(cuda, zero_point):
    net, weights = nets.Net(), ops.const(np.full((1, 256, 4), -128), "int8")
    data, scales = ops.clip(net.input(5, 1, 256, dtype="int8"), -127, 127), net.input(5, 1, 1)
    kind = QuantType.of(np.ones(()), np.full((1, 1, 4), zero_point, "int8") if zero_point else 0, Storage("int8", 8))
    model = nets.built(net.module(GroupedMatmul((data, scales, weights), weight_type=kind)), cuda)
    levels = np.array([127, -127, 0, 1, -1], "int8")
    [result] = model.run({"x": np.repeat(levels, 256).reshape(5, 1, 256), "y": np.ones((5, 1, 1))})
    assert result[:, 3].tolist() == [256 * (-128 - zero_point) * level for level in levels.tolist()]


@pytest.mark.parametrize("cuda", [80], indirect=True)
def test_a_rotation_is_no_matrix_product(cuda):
    net = nets.Net()
    qmod = nets.quantized(net.module(net.dense(net.input(6, 200), 24)), False, nbit_weight=4, rotate_groups=True)
    model = nets.built(qmod, cuda)
    assert [step.op for step in model._whole.program.steps if step.macs] == ["grouped_dense"]
    assert nets.worst_db(nets.in_numpy(qmod), model.run, nets.samples(qmod, 1)) > 60
