"""Groups that are rotated by a Hadamard matrix."""

import numpy as np
import pytest

import relayq
from relayq import compat
from relayq.dialects import dialect
from relayq.ir import Symbol, ops
from relayq.ir.quantized import Hadamard
from relayq.quantizer.calibration import geometry
from relayq.quantizer.calibration.observers import Moments
from relayq.quantizer.calibration.rotation import rotated_moments, rotated_weights
from tests import decoders, nets
from tests.onnx_models import in_onnxruntime


def test_the_kernel_multiplies_by_sylvesters_matrix():
    net, sizes = nets.Net(), (8, 16, 64, 256)
    factors = [net.const(2, size) for size in sizes]
    mod = net.module(*(Hadamard((net.input(3, *x.dims), x)) for x in factors))
    model, [feed] = nets.built(mod), nets.samples(mod, 1)
    assert [step.op for step in model._whole.program.steps] == ["relayq.hadamard"] * len(sizes)
    for size, x, factor, found in zip(sizes, feed.values(), factors, model.run(feed), strict=True):
        matrix = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
        assert nets.sqnr(x * factor.value @ matrix, found) > 120


def test_it_spreads_outliers_that_smoothing_cannot_know():
    net = nets.Net()
    x = net.input(64, 256)
    mod = net.module(net.dense(ops.multiply(ops.multiply(x, x), ops.multiply(x, ops.multiply(x, x))), 32))
    plain, rotated = (nets.quantized(mod, False, weight_group_size=64, rotate_groups=x) for x in (False, True))
    assert nets.db(mod, rotated) > nets.db(mod, plain) + 2


def test_a_mean_stays_spread_out():
    rotated = rotated_weights(np.ones((1, 64), "float32"), np.ones(64), 64)
    assert np.ptp(np.abs(rotated)) == 0


def test_moments_whose_blocks_end_within_a_group(monkeypatch):
    monkeypatch.setattr(geometry, "_LONGEST_BLOCK", 40)
    rng, size = np.random.default_rng(0), 16
    # Each row lies in one block, so that no correlation is lost.
    rows = rng.standard_normal((90, 100)) * (np.arange(100) // 34 == np.arange(90)[:, None] % 3)
    smoothing = rng.uniform(0.5, 2, 100)

    def moments(x):
        blocks = geometry.to_blocks(x[:, None])
        return Moments(blocks.sum(0), np.einsum("rbi,rbj->bij", blocks, blocks), np.array(len(x)))

    found = rotated_moments(moments(rows), smoothing, size)
    expected = moments(rotated_weights(rows, size / smoothing, size))
    assert min(nets.sqnr(expected.sums, found.sums), nets.sqnr(expected.products, found.products)) > 100


@pytest.mark.slow
def test_every_route_computes_the_same():
    net = nets.Net()
    x = net.input(Symbol("batch"), 5, 200)
    mod = net.module(net.dense(ops.multiply(x, np.geomspace(0.1, 10, 200)), 37, "layer"))
    qmod = compat.load_json(compat.tvm.ir.save_json(nets.quantized(mod, nbit_weight=6, rotate_groups=True)))
    model, feeds = nets.built(qmod), nets.samples(mod, 2)
    assert (db := nets.worst_db(nets.in_numpy(mod), model.run, feeds)) > 29
    exports = (in_onnxruntime(relayq.to_onnx(qmod, symmetric)) for symmetric in (False, True))
    simulated = nets.built(nets.quantized(mod, nbit_weight=6, rotate_groups=True, do_simulation=True)).run
    assert all(nets.worst_db(model.run, run, feeds) > 55 for run in (nets.in_tvm(qmod), simulated, *exports))
    assert relayq.report(qmod, mod, None, feeds)["layer"].own_db == pytest.approx(db, abs=1)


@pytest.mark.slow
def test_a_table_that_is_read_from_its_rotated_head_is_exported():
    qmod, [text] = relayq.quantize(decoders.decoder()), decoders.texts(1, 8)
    assert nets.sqnr(nets.built(qmod).run(text)[0], in_onnxruntime(relayq.to_onnx(qmod))(text)[0]) > 35


@pytest.mark.slow
@pytest.mark.parametrize(("has_an_op_of_tvms", "rotates"), [(False, False), (True, True)])
def test_a_file_holds_scales_and_zero_points_once(has_an_op_of_tvms, rotates, tmp_path):
    net = nets.Net()
    x = net.dense(net.input(2, 1024), 2048, "layer")
    mod = net.module(dialect.call(dialect.ops.atan, [x]) if has_an_op_of_tvms else x)
    qmod = nets.quantized(mod, False, nbit_weight=4, weight_group_size=16, rotate_groups=rotates)
    (model := relayq.build(qmod)).save(path := tmp_path / "model.rq")
    assert path.stat().st_size < model._whole.program.constants.size + 50_000
    [feed] = nets.samples(mod, 1)
    nets.assert_same(model.run(feed), relayq.load(path, rebuild_for="llvm", threads=1).run(feed))
