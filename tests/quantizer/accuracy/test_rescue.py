"""A few layers never ruin a model."""

import numpy as np
import pytest

import relayq
from relayq.ir import ops
from tests import nets

pytestmark = pytest.mark.relax_is_enough


def with_a_spectrum():
    """The logarithm of a power magnifies the error of the layer before it."""
    net = nets.Net()
    bands = net.dense(net.input(16, 32), 32, "bands")
    levels = ops.Log.of(ops.add(ops.multiply(bands, bands), 1e-9))
    return net.module(net.dense(nets.relu(net.dense(ops.add(levels, 1.3), 32, "hidden")), 8, "last"))


def test_the_layer_that_ruins_the_result_stays_float():
    with pytest.warns(relayq.RelayqWarning, match="the layers 'bands' would bring the SQNR .* so they stay float"):
        qmod = nets.quantized(mod := with_a_spectrum())
    assert nets.float_layers(qmod) == ["bands"]
    assert "ruin" in relayq.report(qmod)["bands"].reason
    assert nets.db(mod, qmod) > 25


@pytest.mark.parametrize("options", [{"min_sqnr": 0}, {"layer_options": {"bands": {"nbit_weight": 7}}}])
def test_the_users_own_choice_stands(options):
    assert not nets.float_layers(nets.quantized(with_a_spectrum(), **options))


def test_an_error_that_many_layers_share_keeps_them_all():
    net = nets.Net()
    x = net.input(16, 32)
    for _ in range(6):
        x = net.dense(x, 32)
    with pytest.warns(relayq.RelayqWarning, match="SQNR on the calibration data is only"):
        qmod = nets.quantized(net.module(x), nbit_weight=3)
    assert np.unique(list(nets.layer_dtypes(qmod).values())).tolist() == ["int8"]


def test_calibrations_program_finds_a_layer_whose_data_is_to_blame(monkeypatch):
    monkeypatch.setattr("relayq.quantizer.accuracy.rescue.output_db_by_layer", None)
    net = nets.Net()
    x = net.input(16, 32)
    for _ in range(9):
        x = ops.add(x, ops.multiply(net.dense(x, 32), 0.1))
    # The offset takes up the whole range, and the weights cancel it.
    differences = ops.const(np.eye(32) - np.roll(np.eye(32), 1, 0), "float32")
    mod = net.module(ops.dense(ops.add(x, 100), differences).named("differences"))
    with pytest.warns(relayq.RelayqWarning, match="the layers 'differences' would"):
        assert nets.db(mod, nets.quantized(mod)) > 30


@pytest.mark.parametrize(("usable_db", "in_float"), [(20, ["bands"]), (10, [])])
def test_dear_layers_stay_int8_where_the_result_is_usable(usable_db, in_float, monkeypatch):
    monkeypatch.setattr("relayq.quantizer.accuracy.rescue._CHEAP_MACS", 0)
    monkeypatch.setattr("relayq.quantizer.accuracy.rescue._USABLE_DB", usable_db)
    with pytest.warns(relayq.RelayqWarning, match="SQNR"):
        assert nets.float_layers(nets.quantized(with_a_spectrum())) == in_float
