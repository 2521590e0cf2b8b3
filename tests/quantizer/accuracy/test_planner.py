"""By default no model is ruined: each layer gets the precision that the floor needs, and no more."""

import importlib

import numpy as np
import onnxruntime
import pytest

import relayq
from relayq.ir import ops
from relayq.quantizer.calibration.observers import Alternatives, Sensitivity
from tests import nets

pytestmark = pytest.mark.relax_is_enough


def wider(qmod):
    """Returns the dtype of each layer that is not int8."""
    return {name: dtype for name, dtype in nets.layer_dtypes(qmod).items() if dtype != "int8"}


def with_a_spectrum():
    """The logarithm of a power magnifies the error of the layer before it, from its input and its weights alike."""
    net = nets.Net()
    bands = net.dense(net.input(16, 32), 32, "bands")
    levels = ops.Log.of(ops.add(ops.multiply(bands, bands), 1e-9))
    return net.module(net.dense(nets.relu(net.dense(ops.add(levels, 1.3), 32, "hidden")), 8, "last"))


def with_an_offset():
    """An offset takes up the whole range of one layer's input, and its weights, which 8 bits hold, cancel that."""
    net = nets.Net()
    x = net.input(16, 32)
    for _ in range(9):
        x = ops.add(x, ops.multiply(net.dense(x, 32), 0.1))
    differences = ops.const(np.eye(32) - np.roll(np.eye(32), 1, 0), "float32")
    return net.module(ops.dense(ops.add(x, 100), differences).named("differences"))


def with_uneven_rows():
    """Its rows differ in size, and the output has each at the same size, so one range ruins the small ones."""
    net = nets.Net()
    x = net.input(64, 256)
    y = ops.dense(ops.multiply(x, np.geomspace(1, 20, 64)[:, None]), net.weights(256, 256)).named("uneven")
    return net.module(ops.multiply(y, np.geomspace(1, 1 / 20, 64)[:, None]))


def with_a_rare_outlier():
    """One value in a million is far out. A scale for each sample would serve too, but takes time."""
    net = nets.Net()
    mod = net.module(net.conv(net.input(1, 16, 192, 192), 32, size=1, name="wide"))
    dataset = nets.samples(mod, 32)
    dataset[20]["x"][0, :, 0, :2] = -30, 30
    return mod, dataset


def test_a_layer_takes_a_range_at_run_time_where_that_is_cheapest():
    qmod = nets.quantized(mod := with_uneven_rows())
    layer = relayq.report(qmod)["uneven"]
    assert (layer.precision, layer.scale, layer.note) == ("int8", None, "it is dynamic to meet the floor of 25 dB")
    assert nets.db(mod, nets.quantized(mod, min_sqnr=0)) < 25 < nets.db(mod, qmod)


@pytest.mark.parametrize("symmetric", [False, True])
def test_the_export_keeps_what_a_range_at_run_time_gained(symmetric):
    model = relayq.to_onnx(nets.quantized(mod := with_uneven_rows()), symmetric)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    assert nets.worst_db(nets.in_numpy(mod), lambda feed: session.run(None, feed), nets.samples(mod, 4, 2)) > 25


def test_few_samples_get_a_wider_margin():
    mod = with_uneven_rows()
    with relayq.qconfig(min_sqnr=28):
        many, few = (relayq.quantize(mod, dataset=nets.samples(mod, count)) for count in (16, 8))
    assert (wider(many), wider(few)) == ({}, {"uneven": "int16"})


def test_static_ranges_stay_static_if_the_user_asks_for_them():
    assert wider(nets.quantized(with_uneven_rows(), token_ranges=False)) == {"uneven": "int16"}


def test_statistics_without_alternatives_get_the_wider_precision():
    statistics = relayq.calibrate(mod := with_uneven_rows(), dataset=nets.samples(mod, 16))
    statistics._forget(Alternatives)
    assert wider(relayq.quantize(mod, dataset=statistics)) == {"uneven": "int16"}


@pytest.mark.slow
def test_a_range_is_clipped_where_that_is_enough():
    mod, dataset = with_a_rare_outlier()
    with relayq.qconfig(min_sqnr=0):
        whole = relayq.quantize(mod, dataset=dataset)
    with relayq.qconfig(min_sqnr=nets.db(mod, whole)):
        clipped = relayq.quantize(mod, dataset=dataset)
    layer = relayq.report(clipped)["wide"]
    assert (layer.precision, layer.note) == ("int8", "its range is clipped to meet min_sqnr")
    assert nets.db(mod, clipped) > nets.db(mod, whole) + 2


def test_a_layer_whose_weights_are_to_blame_stays_float():
    qmod = nets.quantized(mod := with_a_spectrum())
    assert wider(qmod) == {"bands": "float32"}
    assert "floor of 25 dB" in relayq.report(qmod)["bands"].reason
    assert nets.db(mod, qmod) > 25


def test_a_layer_whose_input_is_to_blame_takes_16_bits():
    net = nets.Net()
    x = net.input(16, 32)
    # Rare values take up the range, and the sigmoid hides them from the output.
    spiky = ops.multiply(x, ops.add(ops.multiply(ops.cast(ops.binary(ops.Greater, x, 3.2), "float32"), 100), 1))
    mod = net.module(net.dense(ops.make("sigmoid", net.dense(spiky, 32, "spiky")), 8, "last"))
    qmod = nets.quantized(mod, equalize=False)
    assert wider(qmod) == {"spiky": "int16"}
    layer = relayq.report(qmod)["spiky"]
    assert (layer.precision, layer.reason) == ("int8/int16", "")
    assert layer.note == "it takes 16-bit activations to meet the floor of 25 dB"
    assert nets.db(mod, qmod) > 25


def test_one_layer_among_many_is_found():
    qmod = nets.quantized(mod := with_an_offset())
    assert list(wider(qmod)) == ["differences"]
    assert nets.db(mod, qmod) > 25


def test_an_easy_model_keeps_its_8_bits(qmod):
    assert not wider(qmod)


@pytest.mark.parametrize("make", [with_a_spectrum, with_an_offset, with_uneven_rows])
def test_statistics_give_the_model_of_their_dataset(make, tmp_path):
    relayq.calibrate(mod := make(), dataset=nets.samples(mod, 16)).save(tmp_path / "model.stats")
    qmod = relayq.quantize(mod, dataset=relayq.Statistics.load(tmp_path / "model.stats"))
    assert relayq.report(qmod) == relayq.report(nets.quantized(mod))
    assert nets.db(mod, qmod) > 25


def test_statistics_of_an_earlier_version_merge_with_new_ones():
    new = relayq.calibrate(mod := with_an_offset(), dataset=nets.samples(mod, 16))
    (old := relayq.calibrate(mod, dataset=nets.samples(mod, 4, seed=3)))._forget(Sensitivity)
    for merged in (new.merge(old), old.merge(new)):
        assert nets.db(mod, relayq.quantize(mod, dataset=merged)) > 25


@pytest.mark.parametrize(
    "options", [{"min_sqnr": 0}, {"nbit_weight": 7}, {"layer_options": {"bands": {"nbit_input": 8}}}]
)
def test_the_users_own_choice_stands(options):
    assert not wider(nets.quantized(with_a_spectrum(), **options))


def test_a_higher_floor_is_met(mod, qmod):
    assert nets.db(mod, qmod) < 55 < nets.db(mod, nets.quantized(mod, min_sqnr=58))


def test_a_floor_overrides_few_bits(mod):
    assert nets.db(mod, nets.quantized(mod, nbit_weight=3, min_sqnr=35)) > 33


def test_a_metric_is_met():
    def score(model):
        return nets.worst_db(nets.in_numpy(mod), model.run, nets.samples(mod, 2))

    mod = with_a_spectrum()
    assert wider(nets.quantized(mod, metric=score, min_metric=25)) == {"bands": "float32"}


@pytest.mark.parametrize(
    "options", [{"min_sqnr": 400}, {"metric": lambda model: 0, "min_metric": 1}], ids=["dB", "metric"]
)
def test_a_floor_that_float_misses_is_refused(mod, options):
    with pytest.raises(relayq.QuantizationError, match="can't be met: with every layer in float"):
        nets.quantized(mod, **options)


def test_the_floor_holds_for_each_part_of_a_joined_output():
    net = nets.Net()
    boxes, x = ops.multiply(net.dense(x := net.input(16, 32), 4, "boxes"), 600), ops.add(x, 100)
    scores = ops.dense(x, ops.const(np.eye(32) - np.roll(np.eye(32), 1, 0), "float32")).named("scores")
    qmod = nets.quantized(mod := net.module(ops.concatenate([boxes, scores], 1)))
    [feed] = nets.samples(mod, 1, 2)
    assert nets.sqnr(nets.in_numpy(mod)(feed)[0][:, 4:], nets.built(qmod).run(feed)[0][:, 4:]) > 25
    assert list(wider(qmod)) == ["scores"]


def test_the_floor_and_the_report_find_the_parts_of_each_level():
    net = nets.Net()
    boxes, x = ops.multiply(net.dense(x := net.input(16, 32), 4, "boxes"), 600), ops.add(x, 100)
    scores = ops.dense(x, ops.const(np.eye(32) - np.roll(np.eye(32), 1, 0), "float32")).named("scores")
    level = ops.reshape(ops.transpose(ops.concatenate([boxes, scores], 1), [1, 0]), (36, 4, 4))
    mod = net.module(ops.concatenate([level, ops.reshape(boxes, (4, 4, 4))], 0))
    assert list(wider(nets.quantized(mod))) == ["scores"]
    poor = nets.quantized(mod, min_sqnr=0)
    assert relayq.report(poor, mod, None, nets.samples(mod, 2, 2)).output_db < 25 < nets.db(mod, poor)


def test_the_export_rounds_no_result_that_it_cannot_afford_to():
    """One channel of the first layer lies far below zero, where the swish ignores it."""
    net = nets.Net()
    x = ops.add(net.conv(net.input(1, 3, 12, 12)), np.reshape([-400] + [0] * 15, (16, 1, 1)))
    qmod = nets.quantized(mod := net.module(net.conv(ops.multiply(x, ops.make("sigmoid", x)))))
    session = onnxruntime.InferenceSession(relayq.to_onnx(qmod).SerializeToString())
    assert nets.worst_db(nets.in_numpy(mod), lambda feed: session.run(None, feed), nets.samples(mod, 4, 2)) > 25


def test_a_small_recurrent_model_serves_input_that_is_quieter_than_its_dataset():
    net = nets.Net()
    hidden = ops.dense(ops.concatenate([net.input(1, 32), net.input(1, 16)], 1), net.weights(16, 48))
    mod = net.module(ops.dense(hidden, net.weights(8, 16)), ops.make("tanh", hidden))
    quiet = [{name: x / 100 for name, x in feed.items()} for feed in nets.samples(mod, 4, 2)]
    qmod = nets.quantized(mod, bias_correction=False)
    assert nets.worst_db(nets.in_numpy(mod), nets.built(qmod).run, quiet) > 30


def test_a_pooled_image_may_be_far_beyond_its_calibrated_range():
    net = nets.Net()
    pooled = ops.reduce(ops.Mean, net.input(1, 16, 8, 8), [2, 3])
    qmod = nets.quantized(mod := net.module(net.conv(pooled, size=1)))
    assert "pooled image" in relayq.report(qmod).layers[-1].note
    bright = [{"x": feed["x"] + 1} for feed in nets.samples(mod, 4, 2)]
    assert nets.worst_db(nets.in_numpy(mod), nets.built(qmod).run, bright) > 30


@pytest.mark.parametrize(("in_float", "dtypes"), [(10, {"int8"}), (20, set())])
def test_layers_stay_quantized_if_float_is_no_closer(in_float, dtypes, monkeypatch):
    def db_of(quantized, *_):
        return in_float if all(x.reason for x in quantized.records if x.macs) else 9

    monkeypatch.setattr(importlib.import_module("relayq.api.quantize"), "_db_of", db_of)
    net = nets.Net()
    with pytest.warns(relayq.RelayqWarning, match="judge the model by its task|No layer was quantized"):
        qmod = nets.quantized(net.module(net.dense(net.input(16, 32), 32)))
    assert set(nets.layer_dtypes(qmod).values()) - {"float32"} == dtypes
