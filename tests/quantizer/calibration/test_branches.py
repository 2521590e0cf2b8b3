"""Each branch of an `if` is calibrated on the samples that take it."""

import numpy as np
import pytest

import relayq
from relayq.ir import ops
from tests import nets

pytestmark = pytest.mark.relax_is_enough

SIZES = {"large": 1000, "medium": 1, "small": 0.001}


def exceeds(x, bound):
    return ops.binary(ops.Greater, ops.reduce(ops.Max, x, range(x.rank), keepdims=False), bound)


@pytest.fixture(scope="module")
def nested():
    """Three branches read one tensor, each at a size of its own."""
    net = nets.Net()
    x = net.input(4, 32)

    def branch(name):
        first = ops.dense(x, ops.multiply(net.weights(16, 32), 1 / SIZES[name])).named(name)
        return net.dense(nets.relu(first), name=f"{name}.second")

    inner = ops.If.of(exceeds(x, 0.01), branch("medium"), branch("small"))
    return net.module(ops.If.of(exceeds(x, 10), branch("large"), inner))


def samples(name, count=6, seed=0):
    return [{"x": x} for x in np.float32(np.random.default_rng(seed).uniform(-1, 1, (count, 4, 32)) * SIZES[name])]


def assert_right_in_every_branch(mod, qmod):
    expected, model = nets.in_numpy(mod), nets.built(qmod)
    for name in SIZES:
        assert nets.worst_db(expected, model.run, samples(name, 4, seed=1)) > 28, name


def scales(qmod):
    """Of the first layers whose ranges are not left to run time."""
    return {layer.name: layer.scale for layer in relayq.report(qmod).layers if layer.name in SIZES and layer.scale}


def test_nested_branches_each_get_their_own_range(nested):
    qmod = relayq.quantize(nested, None, [x for name in SIZES for x in samples(name)])
    assert scales(qmod) == pytest.approx({name: 2 * size / 255 for name, size in SIZES.items()}, rel=0.02)
    assert_right_in_every_branch(nested, qmod)


def test_shards_that_took_different_branches_merge(nested, tmp_path):
    relayq.calibrate(nested, None, samples("large")).save(tmp_path / "large")
    statistics = relayq.Statistics.load(tmp_path / "large").merge(relayq.calibrate(nested, None, samples("small")))
    qmod = relayq.quantize(nested, None, statistics)
    assert scales(qmod) == pytest.approx({"large": 2000 / 255, "small": 0.002 / 255}, rel=0.02)
    assert_right_in_every_branch(nested, qmod)


def test_branches_that_few_samples_or_none_took_get_run_time_ranges(nested):
    qmod = relayq.quantize(nested, None, samples("large") + samples("medium", 1))
    assert list(scales(qmod)) == ["large"]
    assert_right_in_every_branch(nested, qmod)


def test_the_report_measures_a_layer_on_the_samples_that_reach_it(nested):
    data = samples("large") + samples("small")
    report = relayq.report(relayq.quantize(nested, None, data), nested, None, data)
    assert (report["small"].clipped_share, report["medium"].own_db) == (0, None)
    assert min(report["small"].own_db, report["small.second"].accumulated_db, report.output_db) > 30


def test_integers_alone_need_samples_for_every_branch(nested):
    with relayq.qconfig(integer_only=True), pytest.raises(relayq.QuantizationError, match="no sample took the branch"):
        relayq.quantize(nested, None, samples("large"))


def test_a_branch_is_not_run_on_ids_that_only_the_other_takes():
    net = nets.Net()
    ids = net.input(4, dtype="int64")
    long, short = (net.dense(ops.take(net.const(rows, 32), ids, 0), name=f"of {rows}") for rows in (50, 8))
    mod, rng = net.module(ops.If.of(exceeds(ids, 7), long, short)), np.random.default_rng(0)
    data = [{"x": rng.integers(low, high, 4)} for low, high in [(8, 50), (0, 8)] * 4]
    qmod = relayq.quantize(mod, None, data)
    assert all(relayq.report(qmod)[f"of {rows}"].scale for rows in (50, 8))
    assert nets.worst_db(relayq.build(mod).run, relayq.build(qmod).run, data) > 30


def test_a_learned_condition_stays_float_and_the_branch_that_is_not_taken_is_not_compared():
    net = nets.Net()
    x = net.input(4, 32)
    gate = exceeds(ops.dense(x, net.weights(8, 32)).named("gate"), 10)
    mod = net.module(ops.If.of(gate, net.dense(x, name="large"), net.dense(x, name="medium")))
    data = [x for pair in zip(samples("large"), samples("medium"), strict=True) for x in pair]
    with relayq.qconfig(min_sqnr=30):
        assert nets.float_layers(relayq.quantize(mod, None, data)) == ["gate"]
