"""`bits_per_weight`."""

import numpy as np
import pytest

import relayq
from relayq.api.quantize import read_float
from relayq.formats import metadata
from relayq.ir import ops
from relayq.quantizer.accuracy.sqnr import smooth_outputs
from tests import decoders, nets

SIDE = 1024


def widths(qmod):
    return {x.name: int(x.precision[3]) for x in metadata.read(qmod) if x.inputs}


def two_branches(quiet):
    """The layer of that name adds a tenth as much to the result as the other."""
    net = nets.Net()
    x, factors = net.input(16, SIDE), {"left": 1, "right": 1, quiet: 0.1}
    return net.module(ops.add(*(ops.multiply(nets.relu(net.dense(x, SIDE, name)), factors[name]) for name in factors)))


@pytest.mark.slow
@pytest.mark.relax_is_enough
@pytest.mark.parametrize(("quiet", "loud", "bits"), [("left", "right", 5.0), ("right", "left", 6.5)])
def test_the_file_fits_and_the_bits_go_where_the_output_needs_them(quiet, loud, bits, tmp_path):
    qmod = nets.quantized(mod := two_branches(quiet), bits_per_weight=bits)
    relayq.build(qmod).save(path := tmp_path / "model.rq")
    assert bits - 0.55 < 8 * path.stat().st_size / (2 * SIDE**2) <= bits
    assert 2 <= widths(qmod)[loud] - widths(qmod)[quiet] <= 4
    even = nets.quantized(mod, nbit_weight=round(np.mean(list(widths(qmod).values()))), rotate_groups=True)
    assert nets.db(mod, qmod) > nets.db(mod, even) + 2


@pytest.mark.slow
@pytest.mark.relax_is_enough
def test_with_no_dataset_a_layer_keeps_its_own_width():
    own = {"left": {"nbit_weight": 3}}
    qmod = nets.quantized(two_branches("right"), False, bits_per_weight=5.2, layer_options=own)
    assert widths(qmod) == {"left": 3, "right": 6}


@pytest.mark.slow
def test_a_tied_head_is_counted_once_and_gets_a_width(tmp_path):
    mod = decoders.decoder(decoders.Sizes(words=40_000))
    with relayq.qconfig(bits_per_weight=5.5):
        qmod = relayq.quantize(mod, dataset=decoders.texts(4, 16, words=40_000))
    relayq.build(qmod).save(path := tmp_path / "model.rq")
    count = decoders.WIDTH * (40_000 + decoders.LAYERS * (3 * decoders.WIDTH + 3 * 160))
    assert 8 * path.stat().st_size / count <= 5.5
    assert widths(qmod)["head"] == 4
    [text] = decoders.texts(1, 8, seed=1, words=40_000)
    assert nets.sqnr(nets.in_numpy(mod)(text)[0], relayq.load(path).run(text)[0]) > 12


@pytest.mark.slow
@pytest.mark.relax_is_enough
@pytest.mark.parametrize("is_a_guard", [True, False])
def test_a_layer_after_a_jump_is_not_taken_for_harmless(is_a_guard):
    """A test for NaN hides nothing after it. What a cast to integers hides gets the usual width."""
    net = nets.Net()
    x = net.dense(net.input(16, SIDE), SIDE, "first")
    zeros = ops.const(np.zeros(SIDE, "float32"))
    kept = ops.Where.of(ops.NotEqual.of(x, x), zeros, x) if is_a_guard else ops.cast(ops.cast(x, "int32"), "float32")
    graph, _ = read_float(mod := net.module(net.dense(kept, SIDE, "second")), None)
    assert (smooth_outputs(graph) == list(graph.outputs)) == is_a_guard
    assert set(widths(nets.quantized(mod, bits_per_weight=5.7)).values()) == {5}


@pytest.mark.relax_is_enough
def test_a_budget_that_is_too_small_says_what_would_do():
    net = nets.Net()
    mod = net.module(net.dense(net.input(4, 512), 512))
    with pytest.raises(relayq.QuantizationError, match=r"can't be met.* Give ([\d.]+) or more") as error:
        nets.quantized(mod, False, bits_per_weight=2.1)
    assert set(widths(nets.quantized(mod, False, bits_per_weight=float(str(error.value).split()[-3]))).values()) == {2}


@pytest.mark.parametrize(
    ("options", "message"),
    [({"nbit_weight": 4}, "layer_options"), ({"min_sqnr": 20}, "Drop one"), ({"integer_only": True}, "integer_only")],
)
def test_options_that_a_budget_rules_out(options, message):
    with pytest.raises(relayq.QuantizationError, match=message):
        relayq.qconfig(bits_per_weight=5, **options)
