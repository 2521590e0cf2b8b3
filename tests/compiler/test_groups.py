"""Dense layers in groups: their accuracy, their size, and their kernels."""

import numpy as np
import pytest

import relayq
from relayq import compat
from relayq.formats import metadata
from relayq.ir import Symbol, ops
from relayq.ir.quantization import QuantType, Storage
from relayq.ir.quantized import QuantizedMatmul
from relayq.ir.weight_types import WEIGHT_TYPES
from tests import nets
from tests.kernel_cases import IntegerNet, case
from tests.nets import Net
from tests.onnx_models import in_onnxruntime

FOUR_BITS = {"nbit_weight": 4, "weight_group_size": 32}
WIDTHS = [kind.bits for kind in WEIGHT_TYPES]


def layer(weights, *rows):
    net = Net()
    return net.module(ops.dense(net.input(*rows, weights.shape[1]), ops.const(weights, "float32")).named("layer"))


def steps(model):
    return [step.op for step in model._whole.program.steps if step.macs]


def uneven(outputs=48, length=256):
    """Each run of 32 has a size of its own."""
    rng = np.random.default_rng(0)
    return rng.standard_normal((outputs, length)) * np.exp(rng.normal(0, 1.5, (outputs, length // 32))).repeat(32, 1)


@pytest.mark.parametrize(("bits", "size", "gain"), [(4, 32, 4), (4, 64, 3), (4, 128, 2), (8, 32, 1.5)])
def test_groups_beat_a_scale_for_each_channel(bits, size, gain):
    mod = layer(uneven(), 1, 64)
    grouped, plain = (nets.quantized(mod, False, nbit_weight=bits, **x) for x in ({"weight_group_size": size}, {}))
    assert nets.db(mod, grouped) > nets.db(mod, plain) + gain


def test_with_no_dataset_it_beats_plain_rounding():
    weights = np.random.default_rng(0).standard_normal((48, 8, 32))
    low, step = weights.min(2, keepdims=True), np.ptp(weights, axis=2, keepdims=True) / 15
    plain = np.clip(np.rint(weights / step) - np.rint(low / step), 0, 15) * step + np.rint(low / step) * step
    mod = layer(weights.reshape(48, -1), 256)
    assert nets.db(mod, nets.quantized(mod, False, **FOUR_BITS)) > nets.sqnr(weights, plain) + 0.3


def test_a_dataset_cancels_errors_on_correlated_inputs():
    net = Net()
    mod = net.module(net.dense(ops.take(net.input(64, 16), np.arange(128) % 16, 1), 32))
    assert nets.db(mod, nets.quantized(mod, **FOUR_BITS)) > nets.db(mod, nets.quantized(mod, False, **FOUR_BITS)) + 8


def test_an_outlier_harms_only_its_own_group():
    net, sizes = Net(), np.array([100] + [1] * 1023, "float32")
    weights = ops.const(net.weights(32, 1024).value * (sizes == 1))
    mod = net.module(ops.dense(ops.multiply(net.input(1, 64, 1024), sizes), weights))
    assert nets.db(mod, nets.quantized(mod, False, input_group_size=32)) > nets.db(mod, nets.quantized(mod, False)) + 6


def test_weights_that_lie_on_such_grids_keep_their_values(calibrated):
    """As ONNX Runtime's MatMulNBits has them."""
    rng = np.random.default_rng(0)
    levels = rng.integers(0, 16, (40, 4, 32)) - rng.integers(0, 16, (40, 4, 1))
    levels[0, 0], levels[0, 1] = 0, rng.choice([0, 3, 5, 7], 32)
    mod = layer(weights := (levels * rng.random((40, 4, 1), "float32")).reshape(40, 128), 128)
    [found] = nets.built(nets.quantized(mod, calibrated, **FOUR_BITS)).run(np.eye(128))
    np.testing.assert_allclose(found.T, weights, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("options", [FOUR_BITS, {"nbit_weight": 3, "weight_group_size": 16}, {"input_group_size": 64}])
def test_tvm_alone_computes_the_same(options):
    mod = layer(uneven()[:37, :200], Symbol("batch"), Symbol("length"))
    qmod = compat.load_json(compat.tvm.ir.save_json(nets.quantized(mod, **options)))
    assert steps(model := nets.built(qmod, threads=2)) == ["grouped_dense"]
    feeds = [nets.samples(mod, 1, symbol=size)[0] for size in (1, 3, 40)]
    assert all(nets.worst_db(nets.in_tvm(qmod), model.run, [feed]) > 110 for feed in feeds)
    assert model.run(np.zeros((2, 0, 200)))[0].shape == (2, 0, 37)


@pytest.mark.parametrize("bits", [3, 6])
def test_groups_that_are_shorter_than_a_packed_block(bits):
    qmod = nets.quantized(mod := layer(uneven()[:, :12], 3), False, nbit_weight=bits, weight_group_size=16)
    assert steps(model := nets.built(qmod)) == ["grouped_dense"]
    assert nets.worst_db(nets.in_numpy(qmod), model.run, nets.samples(mod, 1)) > 110


def test_the_kernel_case_runs_that_kernel():
    assert steps(nets.built(case("dense in groups")[0])) == ["grouped_dense"] * 4
    assert steps(nets.built(case("weight widths")[0])) == ["grouped_dense"] * 6


@pytest.mark.slow
@pytest.mark.parametrize("bits", WIDTHS)
def test_weights_take_their_own_width(bits, tmp_path):
    """A group of 32 also has a scale of 16 bits, and may have a zero point of 8."""
    weights = np.random.default_rng(0).standard_normal((1024, 1024))
    model = nets.built(nets.quantized(mod := layer(weights, 3), False, nbit_weight=bits, weight_group_size=32))
    model.save(path := tmp_path / "model.rq")
    assert 8 * model._whole.program.constants.size / weights.size < bits + 0.8
    assert 8 * path.stat().st_size / weights.size < bits + 2
    [feed] = nets.samples(mod, 1)
    nets.assert_same(model.run(feed), relayq.load(path, rebuild_for="llvm", threads=1).run(feed))


@pytest.mark.slow
@pytest.mark.parametrize("bits", WIDTHS)
def test_a_tied_table_is_read_from_the_packed_weights(bits, tmp_path):
    net = IntegerNet()
    table = net.weights(1030, 88).value >> (8 - bits)
    ids, data = net.input(2, 515, dtype="int64"), net.input(1, 96, dtype="int8")
    weight_type, input_type = (
        QuantType.of(np.ones(()), 0, Storage("int8", bits)),
        QuantType(Storage(), (1, 16), None, 0),
    )
    weights = ops.const(np.pad(table.T, [(0, 8), (0, 0)]).reshape(6, 16, -1), quantization=weight_type)
    head = QuantizedMatmul((ops.cast(data, "float32"), weights), input_type=input_type, accumulator="int32")
    model = nets.built(net.module(ops.take(ops.const(table), ids, 0), head))
    assert 8 * model._whole.program.constants.size / weights.size < bits + 2
    model.save(path := tmp_path / "model.rq")
    for each in (model, relayq.load(path, "llvm")):
        rows, _ = each.run((np.arange(1030).reshape(2, -1), np.ones((1, 96), "int8")))
        np.testing.assert_array_equal(rows.reshape(table.shape), table)


@pytest.mark.slow
@pytest.mark.parametrize("options", [FOUR_BITS, {"input_group_size": 64}, {"nbit_weight": 6, "weight_group_size": 32}])
def test_onnx_gets_matmul_n_bits(options):
    mod = layer(uneven()[:37, :200], Symbol("batch"), 5)
    model = relayq.to_onnx(qmod := nets.quantized(mod, **options))
    assert [node.op_type for node in model.graph.node if "MatMul" in node.op_type] == ["MatMulNBits"]
    assert nets.worst_db(nets.built(qmod).run, in_onnxruntime(model), feeds := nets.samples(mod, 2)) > 60
    assert nets.worst_db(nets.built(qmod).run, in_onnxruntime(relayq.to_onnx(qmod, symmetric=True)), feeds) > 60
    assert nets.worst_db(nets.built(qmod).run, nets.built(relayq.from_onnx(model)[0]).run, feeds) > 38


def test_the_report_and_the_simulation():
    mod = layer(uneven()[:, :200], 2, 9)
    db = nets.db(mod, qmod := nets.quantized(mod, **FOUR_BITS))
    found = relayq.report(qmod, mod, None, nets.samples(mod, 4, 2))["layer"]
    assert (found.own_db, found.accumulated_db) == pytest.approx((db, db), abs=0.01)
    assert nets.db(mod, nets.quantized(mod, do_simulation=True, **FOUR_BITS)) == pytest.approx(db, abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"weight_group_size": 48}, "it takes 16, 32, 64"), ({**FOUR_BITS, "integer_only": True}, "drop integer_only")],
)
def test_options_that_cannot_be(options, message):
    with pytest.raises(relayq.QuantizationError, match=message):
        relayq.qconfig(**options)


@pytest.mark.parametrize(("outputs", "is_language_model"), [(2, False), (128, False), (300, True)])
def test_only_a_last_layer_of_the_vocabularys_shape_makes_a_language_model(outputs, is_language_model):
    """As in BERT-Tiny, the table of positions has the shape of the feed-forward block's first weights."""
    net = nets.Net()
    x = ops.add(*(ops.take(net.const(rows, 32), net.input(1, 6, dtype="int64"), 0) for rows in (300, 128)))
    x = ops.matmul(ops.softmax(ops.matmul(x, ops.swap_last_axes(x)), -1), x)
    mod = net.module(net.dense(net.dense(nets.relu(net.dense(x, 128)), 32), outputs))
    records = metadata.read(nets.quantized(mod, calibrated=False))
    assert {bool(x.group_size) for record in records for x in record.inputs} == {is_language_model}
