import numpy as np
import onnx
import pytest

import relayq
from relayq.api.quantize import read_float
from relayq.dialects import dialect
from relayq.ir import ops
from relayq.ir.dims import Symbol
from relayq.quantizer.calibration.fingerprint import Fingerprint
from tests import nets
from tests.paths import FIXTURES

pytestmark = pytest.mark.relax_is_enough


@pytest.fixture(scope="module")
def shards(mod):
    data = nets.samples(mod, 16)
    return [relayq.calibrate(mod, None, shard) for shard in (data[:5], data[5:])]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"calibrate_mode": "mse"}, {"integer_only": True}], ids=str)
def test_saved_shards_stand_for_their_dataset(mod, shards, options, tmp_path):
    data = nets.samples(mod, 16)
    for name, shard in zip("ab", shards, strict=True):
        shard.save(tmp_path / name)
    merged = relayq.Statistics.load(tmp_path / "b").merge(relayq.Statistics.load(tmp_path / "a"))
    assert merged.samples == 16
    with relayq.qconfig(**options):
        reused = relayq.quantize(mod, None, merged)
    assert nets.worst_db(nets.in_numpy(nets.quantized(mod, **options)), nets.in_numpy(reused), data) > 60


def test_another_models_file_is_refused_by_name(shards, tmp_path):
    shards[0].save(tmp_path / "first.stats")
    other, loaded = nets.classifier(seed=1), relayq.Statistics.load(tmp_path / "first.stats")
    with pytest.raises(relayq.QuantizationError, match=r"first\.stats are of another model"):
        relayq.quantize(other, None, loaded)
    with pytest.raises(relayq.QuantizationError, match=r"first\.stats are of another model"):
        relayq.calibrate(other, None, nets.samples(other)).merge(loaded)


def two_layers(middle=nets.relu, end=lambda x: x, batch=2, factor=1.0):
    net = nets.Net()
    hidden = middle(net.dense(net.input(batch, 8), name="first"))
    weights = ops.const(net.weights(4, 16).value * np.float32(factor))
    return net.module(end(ops.dense(hidden, weights).named("second")))


def statistics_of(mod, **sampling):
    return relayq.calibrate(mod, None, nets.samples(mod, 2, **sampling))


def assert_refused(statistics, other, culprit):
    with pytest.raises(relayq.QuantizationError, match=f"statistics are of another model.*{culprit}"):
        relayq.quantize(other, None, statistics)


@pytest.fixture(scope="module")
def of_two_layers():
    return statistics_of(two_layers())


SAME_WEIGHTS = {
    "another op": lambda x: ops.make("sigmoid", x),
    "another scalar": lambda x: ops.multiply(nets.relu(x), 1.02),
    "another sign": lambda x: ops.make("negative", nets.relu(x)),
    "a bound that small inputs miss": lambda x: ops.clip(x, 0, 50),
    "another order of channels": lambda x: ops.slice_axis(nets.relu(x), 1, range(15, -1, -1)),
    "an op that TVM runs": lambda x: dialect.call(dialect.ops.atan, [x]),
}


@pytest.mark.parametrize("name", SAME_WEIGHTS)
def test_the_same_weights_with_other_ops_are_refused(of_two_layers, name):
    assert_refused(of_two_layers, two_layers(SAME_WEIGHTS[name]), "the input of 'second'")


def test_other_ops_after_the_last_layer_and_in_a_shard_are_refused(of_two_layers):
    other = two_layers(end=nets.relu)
    assert_refused(of_two_layers, other, "output 0")
    with pytest.raises(relayq.QuantizationError, match="another model"):
        of_two_layers.merge(statistics_of(other))


def test_another_spelling_is_accepted_though_its_weights_hash_differently(of_two_layers):
    respelled = two_layers(lambda x: ops.binary(ops.Maximum, x, 0), lambda x: ops.divide(x, 3), factor=3)
    assert of_two_layers._model not in read_float(respelled, None)[1]
    assert nets.db(respelled, relayq.quantize(respelled, None, of_two_layers)) > 10


def test_other_shapes_of_the_same_model_are_accepted(of_two_layers):
    assert not nets.float_layers(relayq.quantize(two_layers(batch=5), None, of_two_layers))
    open_batch = two_layers(batch=Symbol("n"))
    merged = statistics_of(open_batch, symbol=3).merge(of_two_layers)
    assert not nets.float_layers(relayq.quantize(open_batch, None, merged))
    for batch in (2, 3):
        assert_refused(merged, two_layers(SAME_WEIGHTS["another op"], batch=batch), "'second'")


@pytest.mark.parametrize("name", SAME_WEIGHTS)
def test_other_ops_are_refused_at_another_batch_size(of_two_layers, name):
    for batch in (1, 3):
        assert_refused(
            of_two_layers, two_layers(SAME_WEIGHTS[name], batch=batch), "other values for the input of 'second'"
        )


def test_a_model_that_mixes_its_first_axis_is_accepted_at_another_length():
    def mixed(x):
        return ops.softmax(x, 0)

    assert not nets.float_layers(relayq.quantize(two_layers(mixed, batch=5), None, statistics_of(two_layers(mixed))))


def test_other_ops_are_refused_at_another_image_size(tmp_path):
    def convolutions(size, middle):
        net = nets.Net()
        return net.module(net.conv(middle(net.conv(net.input(1, 3, size, size))), name="second"))

    statistics_of(convolutions(8, nets.relu)).save(tmp_path / "small.stats")
    statistics = relayq.Statistics.load(tmp_path / "small.stats")
    assert not nets.float_layers(relayq.quantize(convolutions(12, nets.relu), None, statistics))
    with pytest.raises(relayq.QuantizationError, match=r"has 'multiply 1\.02' before the input of 'second'"):
        relayq.quantize(convolutions(12, SAME_WEIGHTS["another scalar"]), None, statistics)


def test_chunks_give_the_same_verdicts(of_two_layers):
    with relayq.qconfig(calibrate_chunk_by=2):
        assert not nets.float_layers(relayq.quantize(two_layers(), None, of_two_layers))
        assert_refused(of_two_layers, two_layers(end=nets.relu), "output 0")


def test_token_ids_are_probed():
    def embedded(scale):
        net = nets.Net()
        x = ops.take(net.const(50, 8), net.input(1, 6, dtype="int64"), 0)
        weights = ops.make("nn.softmax", ops.multiply(ops.matmul(x, ops.swap_last_axes(x)), scale), axis=2)
        return net.module(net.dense(ops.matmul(weights, x), name="last"))

    statistics = statistics_of(embedded(0.1))
    assert nets.layer_dtypes(relayq.quantize(embedded(0.1), None, statistics))["last"] == "int8"
    assert_refused(statistics, embedded(0.2), "'last'")


ERRATIC = {
    "NaN": lambda x: ops.make("log", ops.subtract(ops.make("abs", x), 1000)),
    "rounding noise": lambda x: ops.multiply(ops.subtract(ops.divide(ops.multiply(x, 1.7), 1.7), x), 1e7),
    "sorting": lambda x: dialect.call(lambda x: dialect.ops.sort(x, axis=1), [x]),
}


@pytest.mark.parametrize("name", ERRATIC)
def test_tensors_that_other_machines_would_not_repeat_are_left_to_the_hash(name):
    statistics = statistics_of(mod := two_layers(ERRATIC[name]))
    [behaviour] = statistics._behaviours
    assert all(behaviour.summaries["the input of 'first'"])
    assert not any(behaviour.summaries["the input of 'second'"])
    with relayq.qconfig(**nets.NO_FLOOR):
        assert not nets.float_layers(relayq.quantize(mod, None, statistics))
    assert_refused(statistics, two_layers(ERRATIC[name], factor=2), "weights or input names")


def test_a_plain_dataset_runs_no_probe(monkeypatch):
    monkeypatch.delattr(Fingerprint, "repeated_on")
    assert not nets.float_layers(nets.quantized(two_layers()))


@pytest.mark.parametrize("versions", [(1, 2), (1, 3), (3, 2), (3, 4)], ids=str)
def test_stored_files_of_all_versions_merge_and_later_ones_know_their_ops(versions):
    old, new = (relayq.Statistics.load(FIXTURES / f"statistics_v{version}.stats") for version in versions)
    model = onnx.load(FIXTURES / "float.onnx")
    mod, params = relayq.from_onnx(model)
    [behaviour] = new._behaviours
    assert list(behaviour.agreement(behaviour.repeated_on(read_float(mod, params)[0])).values()) == [True] * 3
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Abs"
    for merged in (old.merge(new), new.merge(old)):
        assert merged.samples == 16
        assert not nets.float_layers(relayq.quantize(mod, params, merged))
        with pytest.raises(relayq.QuantizationError, match="other values for the input of 'head'"):
            relayq.quantize(*relayq.from_onnx(model), merged)
