"""Options for single layers."""

import pytest

import relayq
from relayq.cli.arguments import parser
from relayq.formats.quantized import read_lowered
from relayq.ir import ops
from tests import nets

pytestmark = pytest.mark.relax_is_enough

WIDE = {"nbit_input": 14, "dtype_input": "int16", "nbit_weight": 14, "dtype_weight": "int16"}
WIDE |= {"nbit_activation": 64, "dtype_activation": "int64"}


def bits(qmod, operand):
    layers = (node for node in read_lowered(qmod).nodes if isinstance(node, ops.Layer))
    return {node.name: node.inputs[operand].quantization.storage.bits for node in layers}


def test_names_and_patterns_and_the_last_wins(mod, calibrated):
    own = {"block.*": {"nbit_weight": 4, "nbit_input": 7}, "block.b": {"nbit_weight": 6}}
    qmod = nets.quantized(mod, calibrated, layer_options=own)
    assert bits(qmod, 1) == {"stem": 8, "block.a": 4, "block.b": 6, "head": 8}
    assert [x.precision for x in relayq.report(qmod).layers if x.mac_share] == [
        "int8",
        "int4/int7",
        "int6/int7",
        "int8",
    ]
    assert nets.worst_db(nets.in_numpy(qmod), nets.built(qmod).run, nets.samples(mod, 2)) > 60


def test_options_for_every_layer_are_the_scopes_own(mod):
    options, [feed] = {"nbit_weight": 5, "weight_scale": "max", "bias_correction": False}, nets.samples(mod, 1)
    results = (
        nets.in_numpy(nets.quantized(mod, **given))(feed) for given in (options, {"layer_options": {"*": options}})
    )
    nets.assert_same(*results)


@pytest.mark.parametrize("others", [{}, {"integer_only": True}], ids=str)
def test_layers_that_read_one_tensor_each_get_their_own_rounding(others):
    net = nets.Net()
    x = nets.relu(net.input(4, 32))
    mod = net.module(*(net.dense(x, name=name) for name in ("coarse", "usual", "fine")))
    qmod = nets.quantized(mod, layer_options={"coarse": {"nbit_input": 3}, "fine": WIDE}, equalize=False, **others)
    [feed] = nets.samples(mod, 1)
    coarse, usual, fine = map(nets.sqnr, nets.in_numpy(mod)(feed), nets.in_numpy(qmod)(feed))
    assert coarse < 25 < 35 < usual < 60
    # Under integer_only, the model's input is rounded once, as the scope says.
    assert fine > (usual if others else 70)


def test_one_layer_alone_may_need_a_histogram():
    net = nets.Net()
    x = net.input(256, 16)
    mod, data = net.module(net.dense(x, name="clipped"), net.dense(x, name="whole")), net.rng.normal(size=(4, 256, 16))
    data[0, 0, 0] = 100
    with relayq.qconfig(
        equalize=False, layer_options={"clipped": {"calibrate_mode": "percentile", "percentile": 99.9}}, **nets.NO_FLOOR
    ):
        report = relayq.report(relayq.quantize(mod, dataset=list(data)))
    with pytest.raises(relayq.QuantizationError, match="calibrate_mode='percentile' needs a dataset"):
        nets.quantized(mod, False, layer_options={"clipped": {"calibrate_mode": "percentile"}})
    assert report["clipped"].scale < 7 / 255 < 100 / 255 < report["whole"].scale


def test_a_layers_own_groups_override_the_scopes_weight_scale(mod):
    qmod = nets.quantized(mod, weight_scale="max", layer_options={"head": {"nbit_weight": 4, "weight_group_size": 16}})
    assert [relayq.report(qmod)[name].precision for name in ("stem", "head")] == ["int8", "int4/int8"]


def test_an_embedding_table_takes_no_options():
    with pytest.raises(relayq.QuantizationError, match="embedding table takes no options"):
        nets.quantized(nets.transformer(), layer_options={"take_0": {"nbit_weight": 4}})


def test_attention_in_one_product_only():
    qmod = nets.quantized(nets.transformer(), layer_options={"mix": {"quantize_attention": True}})
    assert nets.float_layers(qmod) == ["scores"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"haed": {"nbit_weight": 4}}, "layer_options has 'haed', which matches no layer. Did you mean 'head'"),
        ({"head": {"nbit_wieght": 4}}, "no option 'nbit_wieght'. Did you mean 'nbit_weight'"),
        ({"head": {"nbit_weight": 1}}, "between 2 and 16"),
        ({"head": {"nbit_weight": 12}}, "options of 'head': nbit_weight=12 doesn't fit"),
        ({"stem": {"weight_group_size": 32}}, "'stem' a weight_group_size, which only dense layers take"),
        (
            {"head": {"weight_group_size": 16, "weight_scale": "max"}},
            "of 'head': weight_scale='max' would have no effect",
        ),
        ({"head": {"integer_only": True}}, "integer_only is for the whole model"),
        ({"nbit_weight": 4}, "options of 'nbit_weight' must be a dict"),
        ("head", "layer_options must be a dict"),
    ],
)
def test_mistakes_are_named(mod, given, message):
    with pytest.raises(relayq.QuantizationError, match=message):
        nets.quantized(mod, layer_options=given)


def test_the_flag_and_a_scopes_own_value_give_the_same():
    config = relayq.qconfig(layer_options={"a:0": {"nbit_weight": 4, "equalize": False}, "b*": {"weight_scale": "max"}})
    flags = ["--layer-options", "a:0: nbit-weight = 4, equalize=false", "--layer-options=b*:weight_scale='max'"]
    args = parser().parse_args(["quantize", "m.onnx", "-o", "m.rq", *flags])
    assert (
        relayq.qconfig(layer_options=args.layer_options) == relayq.qconfig(layer_options=config.layer_options) == config
    )
