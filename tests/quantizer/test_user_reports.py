"""What users reported of relay.quantize, one test for each kind of fault."""

import itertools

import numpy as np
import pytest

import relayq
from relayq.compat import tvm
from relayq.dialects import dialect
from relayq.ir import composites, ops
from tests import nets
from tests.nets import Net, relu

KINDS = {
    "input": lambda net, x: x,
    "activation": lambda net, x: net.conv(x, 8),
    "clipped": lambda net, x: relu(net.conv(x, 8)),
    "float": lambda net, x: ops.make("exp", ops.multiply(x, 0.2)),
    "constant": lambda net, x: net.const(8, 1, 1),
    "scalar": lambda net, x: ops.const(-1.5, "float32"),
}


def assert_holds(mod, calibrated, floor=30):
    qmod = nets.quantized(mod, calibrated)
    assert not nets.float_layers(qmod)
    assert nets.worst_db(nets.in_numpy(mod), nets.in_numpy(qmod), nets.samples(mod, 4)) > floor


@pytest.mark.slow
@pytest.mark.parametrize("op", ["multiply", "add", "subtract"])
def test_a_binary_op_takes_any_kinds_in_any_order(op, calibrated):
    net = Net()
    x = net.input(1, 8, 6, 6)
    lefts, rights = ([make(net, x) for make in KINDS.values()] for _ in range(2))
    results = [ops.make(op, *pair) for pair in itertools.product(lefts, rights)]
    assert_holds(net.module(*(net.conv(result, 4, 1) for result in results if not result.is_const)), calibrated, 28)


def test_concatenate_takes_mixed_fields_of_unequal_ranges(calibrated):
    net = Net()
    x = net.input(1, 8, 6, 6)
    fields = [ops.multiply(net.conv(x, 8), 100), *(KINDS[kind](net, x) for kind in ("input", "clipped", "float"))]
    joined = ops.concatenate([*fields, net.const(1, 2, 6, 6)], 1)
    assert_holds(
        net.module(net.conv(joined), *(ops.slice_axis(joined, 1, range(k, k + 8)) for k in (8, 16))), calibrated
    )


@pytest.mark.parametrize("part", [range(1, 5), range(0, 6, 2), range(5, -1, -1), range(4, 0, -3)], ids=str)
def test_strided_slice(part, calibrated):
    net = Net()
    sliced = ops.strided_slice(relu(net.conv(net.input(1, 8, 6, 6), 6)), [None, part, None, part])
    assert_holds(net.module(net.conv(sliced)), calibrated)


def test_a_residual_sum_is_never_narrowed_without_a_requantize(calibrated):
    net = Net()
    x = relu(net.conv(net.input(1, 8, 6, 6)))
    for _ in range(6):
        x = relu(ops.add(ops.add(x, x), net.conv(x)))
    assert_holds(net.module(net.conv(composites.pool("max", x, (2, 2)))), calibrated, 28)


def test_outliers_from_batch_norm_spoil_no_other_channel():
    net = Net()
    gains = np.geomspace(0.01, 30, 16).reshape(-1, 1, 1)
    spread = relu(ops.multiply(net.conv(net.input(1, 8, 8, 8)), gains))
    mod = net.module(net.conv(relu(ops.multiply(net.conv(spread, groups=16), 1 / gains)), size=1))
    assert_holds(mod, True, 32)
    plain = {"weight_scale": "power2", "equalize": False, "weight_rounding": "nearest", "min_sqnr": -100}
    assert nets.db(mod, nets.quantized(mod, **plain)) < 25


def test_no_casts_or_unscheduled_kernels_stand_between_layers():
    net = Net()
    x = relu(net.conv(net.input(1, 16, 8, 8), size=1))
    mod = net.module(net.conv(relu(ops.add(net.norm(net.conv(x, size=1)), x)), size=1))
    steps = relayq.build(nets.quantized(mod)).profile(runs=1).steps
    assert [(step.op, step.dtype) for step in steps[1:4]] == [("nn.conv2d", "int8")] * 3
    assert len(steps) == 6  # with the input's rounding and its check, and the output's change of layout


def test_no_target_or_pass_context_matters(mod, qmod):
    assert tvm.target.Target.current(allow_none=True) is None
    with tvm.target.Target({"kind": "llvm", "mtriple": "aarch64-linux-gnu"}), tvm.transform.PassContext(opt_level=0):
        again = nets.quantized(mod)
    assert relayq.compat.structural_equal(again["main"], qmod["main"])
    assert isinstance(again["main"], dialect.function_class)
