"""Each option does what relay.quantize's users, and docs/options.md, expect."""

import threading

import numpy as np
import pytest

import relayq
from relayq.dialects import dialect
from relayq.formats import metadata
from relayq.ir import composites, ops
from relayq.ir.quantization import QuantType
from tests import nets

pytestmark = pytest.mark.relax_is_enough


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, []),
        ({"skip_conv_layers": [0, 2]}, ["stem", "block.b"]),
        ({"skip_k_conv": 2}, ["stem", "block.a"]),
        ({"skip_dense_layer": True}, ["head"]),
        ({"skip_layers": ["block.*"]}, ["block.a", "block.b"]),
        ({"skip_layers": "stem"}, ["stem"]),
        ({"skip_ops": ["nn.conv2d"]}, ["stem", "block.a", "block.b"]),
        ({"debug_enabled_ops": ["nn.conv2d"]}, ["head"]),
        ({"nbit_activation": 20, "skip_conv_layers": None}, ["stem", "block.a", "block.b", "head"]),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:No layer")
def test_which_layers_stay_float(mod, options, expected):
    qmod = nets.quantized(mod, **options)
    assert nets.float_layers(qmod) == expected
    assert all(next(iter(options)) in relayq.report(qmod)[name].reason for name in expected)
    assert nets.db(mod, qmod) > 35


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["minmax", "percentile", "kl_divergence", "mse", "output_error", "global_scale"])
def test_calibration_modes(mod, mode):
    assert nets.db(mod, nets.quantized(mod, calibrate_mode=mode)) > 30


def one_layer():
    net = nets.Net()
    return net.module(net.dense(net.input(64, 32), name="layer"))


@pytest.mark.parametrize(
    "options", [{"calibrate_mode": "percentile", "percentile": 99.9}, {"calibrate_mode": "kl_divergence"}]
)
def test_histogram_modes_ignore_an_outlier(options):
    mod = one_layer()
    data = nets.samples(mod, 16)
    data[3]["x"][0, 0] = 60
    with relayq.qconfig(equalize=False, **nets.NO_FLOOR, **options):
        assert relayq.report(relayq.quantize(mod, dataset=data))["layer"].scale < 60 / 255 / 3


def test_global_scale_needs_no_data():
    qmod = nets.quantized(one_layer(), calibrated=False, global_scale=4.0)
    assert relayq.report(qmod)["layer"].scale == 4 / 128


def test_weight_scales():
    def steps(**options):
        return metadata.read(nets.quantized(one_layer(), global_scale=8, **options))[0].weight_scale

    assert len(np.unique(steps())) == 16
    assert len(np.unique(steps(weight_scale="max"))) == 1
    assert np.log2(np.unique(steps(weight_scale="power2"))).item().is_integer()


def test_each_bit_is_worth_six_db():
    mod = one_layer()
    wide = {"dtype_input": "int16", "dtype_weight": "int16", "dtype_activation": "int64", "nbit_activation": 64}
    figures = [
        nets.worst_db(
            nets.in_numpy(mod),
            relayq.build(nets.quantized(mod, nbit_input=n, nbit_weight=n, **wide)).run,
            nets.samples(mod),
        )
        for n in (4, 8, 12)
    ]
    np.testing.assert_allclose(np.diff(figures), 24, atol=2)


def test_simulation_is_float_with_the_same_results(mod, qmod):
    simulated = nets.quantized(mod, do_simulation=True)
    assert all(node.is_float for node in dialect.read(simulated).nodes)
    assert nets.worst_db(nets.in_numpy(qmod), nets.in_numpy(simulated), nets.samples(mod)) > 70


def test_chunks_change_nothing_and_read_the_data_once(mod, qmod):
    with relayq.qconfig(calibrate_chunk_by=2):
        chunked = relayq.quantize(mod, dataset=iter(nets.samples(mod, 16)))
    assert nets.worst_db(nets.in_numpy(qmod), nets.in_numpy(chunked), nets.samples(mod)) > 70


def test_low_bit_outputs():
    mod = one_layer()
    [output] = nets.in_numpy(nets.quantized(mod, store_lowbit_output=True))(nets.samples(mod, 1)[0])
    assert 100 < len(np.unique(output)) <= 256


@pytest.mark.slow
@pytest.mark.parametrize("how", ["enabled", "fully_integral"])
def test_conversions_get_functions_of_their_own(mod, how):
    qmod = nets.quantized(mod, partition_conversions=how)
    assert dialect.function_names(qmod) == ["dequantize_outputs", "main", "quantize_inputs", "quantized_main"]
    middle = dialect.read(qmod, None, "quantized_main")
    assert [x.dtype for x in middle.inputs] == ["int8"]
    assert any(node.is_float for node in middle.nodes) == (how == "enabled")
    assert nets.worst_db(nets.in_numpy(mod), nets.in_tvm(qmod), nets.samples(mod, 2)) > 35


def test_integer_only_has_tables_and_refuses_what_it_cannot_do():
    net = nets.Net()
    x = ops.make("nn.softmax", net.dense(composites.gelu(net.dense(net.input(4, 16)))), axis=1)
    mod = net.module(x)
    qmod = nets.quantized(mod, partition_conversions="fully_integral")
    assert not any(node.is_float for node in dialect.read(qmod, None, "quantized_main").nodes)
    assert nets.db(mod, qmod) > 28
    with pytest.raises(relayq.QuantizationError, match=r"can't be integer-only.*log"):
        nets.quantized(net.module(ops.make("log", x)), integer_only=True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [-1, 0, 1, 2]), ({"rounding": "TONEAREST"}, [-2, -1, 1, 2]), ({"round_for_shift": False}, [-2, -1, 0, 1])],
)
@pytest.mark.parametrize("integer_only", [False, True])
def test_ties(options, expected, integer_only):
    halves = relayq.rules.Wide.of(ops.const([-3, -1, 1, 3], "int32"), 0.5)
    config, out_type = relayq.qconfig(integer_only=integer_only, **options), QuantType.of(np.ones(()))
    assert relayq.numerics.requantize.quantize(halves, out_type, config).data.value.tolist() == expected


def test_scopes_nest_and_belong_to_their_thread():
    seen = []
    with relayq.qconfig(nbit_input=6):
        with relayq.qconfig(nbit_input=4):
            thread = threading.Thread(target=lambda: seen.append(relayq.current_qconfig().nbit_input))
            thread.start()
            thread.join()
            seen.append(relayq.current_qconfig().nbit_input)
        seen.append(relayq.current_qconfig().nbit_input)
    assert [*seen, relayq.current_qconfig().nbit_input] == [8, 4, 6, 8]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nbit_inptu": 8}, "Did you mean 'nbit_input'"),
        ({"calibrate_mode": "kl"}, "it takes minmax, percentile"),
        ({"nbit_weight": 12}, "Give a wider dtype_weight"),
        ({"equalize": "no"}, "True or False"),
        ({"skip_layers": ["stme"]}, "matches no layer. Did you mean 'stem'"),
        ({"skip_ops": ["conv2"]}, "Did you mean 'conv2d'"),
        ({"metric": len}, "together"),
    ],
)
def test_bad_options(mod, options, message):
    with pytest.raises(relayq.QuantizationError, match=message):
        nets.quantized(mod, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"weight_scale": "max", "weight_group_size": 32},
        {"weight_scale": "power2", "weight_group_size": 32},
        {"input_group_size": 64, "weight_group_size": 32},
        {"input_group_size": 0, "weight_group_size": 32},
        {"input_group_size": 64, "dtype_input": "uint8"},
        {"input_group_size": 64, "integer_only": True},
        {"token_ranges": False, "input_group_size": 64},
        {"percentile": 99.0, "calibrate_mode": "mse"},
    ],
    ids=str,
)
def test_an_option_that_another_overrides_is_refused(options):
    with pytest.raises(relayq.QuantizationError, match=f"^{next(iter(options))}=.* would have no effect"):
        relayq.qconfig(**options)


def test_a_percentile_selects_its_mode_unless_it_is_for_single_layers():
    assert relayq.qconfig(percentile=99).calibrate_mode == "percentile"
    own = {"head": {"calibrate_mode": "percentile"}}
    assert relayq.qconfig(percentile=99, layer_options=own).calibrate_mode == "minmax"


def test_low_bit_outputs_need_no_dataset():
    net = nets.Net()
    mod = net.module(net.dense(net.input(2, 32), 2000))
    qmod, [feed] = nets.quantized(mod, calibrated=False, store_lowbit_output=True), nets.samples(mod, 1)
    assert [len(np.unique(row)) <= 256 for row in nets.built(qmod).run(feed)[0]] == [True, True]
    assert nets.db(mod, qmod) > 35


@pytest.mark.parametrize(
    ("options", "has_dataset"),
    [
        ({"global_scale": 4.0, "calibrate_mode": "kl_divergence"}, True),
        ({"rounding": "TONEAREST", "do_simulation": True}, True),
        ({"rounding": "TONEAREST"}, False),
        ({"skip_conv_layers": [-1, 3]}, False),
    ],
    ids=str,
)
def test_what_relay_quantize_took_together_still_works(options, has_dataset):
    assert nets.db(one_layer(), nets.quantized(one_layer(), has_dataset, **options)) > 20
