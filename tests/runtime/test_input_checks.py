import numpy as np
import pytest

import relayq
from relayq.ir import Symbol, ops
from tests import nets

RNG = np.random.default_rng(0)
PHOTOS = RNG.random((16, 1, 3, 16, 16), "float32")


def convolutions(batch=1, before=lambda x: x):
    net = nets.Net()
    return net.module(net.conv(nets.relu(net.conv(before(net.input(batch, 3, 16, 16)), name="stem"))))


def refused(match):
    return pytest.raises(relayq.QuantizationError, match=match)


def with_values(x, value, count):
    x = x.copy()
    x.ravel()[:count] = value
    return x


@pytest.fixture(scope="module", params=[1, Symbol("n")], ids=["fixed", "open"])
def model(request):
    return nets.built(relayq.quantize(convolutions(request.param), dataset=PHOTOS))


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 768])
def test_nan(model, count):
    with refused("'x' has NaN"):
        model.run(with_values(PHOTOS[0], np.nan, count))


def test_far_beyond_the_calibrated_range(model):
    dark = PHOTOS[0] * (PHOTOS[1] > 0.9)
    for x in ((PHOTOS[0] * 255).astype("uint8"), dark * 255, -20 * PHOTOS[0], np.full_like(dark, np.inf)):
        with refused("'x' has many values far beyond"):
            model.run(x)


def test_somewhat_beyond_it_or_with_outliers(model):
    for x in (PHOTOS[0] * 3, PHOTOS[0] * 2 - 1, with_values(PHOTOS[0], 1e9, 20), with_values(PHOTOS[0], -np.inf, 20)):
        [y] = model.run(x)
        assert nets.sqnr(model.run(x.clip(0, 1))[0], y) > 30
    assert model.benchmark(PHOTOS[0], runs=1).runs == 1


@pytest.mark.parametrize("threads", [1, 2])
def test_one_bad_sample_in_a_batch(threads):
    batch = np.concatenate([*PHOTOS, *PHOTOS])
    model = nets.built(relayq.quantize(convolutions(32), dataset=[batch]), threads=threads)
    assert [x.shape for x in model.run(batch)] == [(32, 16, 16, 16)]
    batch[19] *= 255
    with refused("far beyond"):
        model.run(batch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "x"),
    [
        (lambda x: ops.clip(x, 0, 1), PHOTOS[0] * 255),
        (nets.relu, with_values(PHOTOS[0], -np.inf, 400)),
        (lambda x: ops.Where.of(ops.Equal.of(x, x), x, ops.const(0, "float32")), with_values(PHOTOS[0], np.nan, 400)),
        (lambda x: ops.divide(x, ops.reduce(ops.Max, x, [1, 2, 3])), PHOTOS[0] * 255),
    ],
    ids=["clip", "relu", "nan to zero", "normalized"],
)
def test_a_model_that_tames_its_input_serves_any(before, x):
    mod = convolutions(before=before)
    model = nets.built(relayq.quantize(mod, dataset=PHOTOS))
    assert nets.sqnr(nets.in_numpy(mod)({"x": x})[0], model.run(x)[0]) > 30


def test_after_a_first_layer_in_float():
    with relayq.qconfig(skip_layers=["stem"]):
        model = nets.built(relayq.quantize(convolutions(), dataset=PHOTOS))
    for x, cause in ((PHOTOS[0] * 255, "many values"), (PHOTOS[0] * np.nan, "NaN")):
        with refused(f"From input 'x', the model computes {cause}"):
            model.run(x)


def test_an_input_that_joins_after_a_layer():
    net = nets.Net()
    mod = net.module(net.dense(ops.add(net.dense(net.input(2, 16)), net.input(2, 16))))
    model, [feed] = nets.built(nets.quantized(mod)), nets.samples(mod, 1)
    with refused("'y'.* NaN"):
        model.run(feed | {"y": feed["y"] * np.nan})


@pytest.mark.parametrize("options", [{}, {"nbit_weight": 4, "weight_group_size": 16}], ids=["by token", "in groups"])
def test_ranges_at_run_time_give_the_right_answer(options):
    net = nets.Net()
    mod = net.module(net.dense(net.dense(net.input(2, 32), 32)))
    model, x = nets.built(nets.quantized(mod, calibrated=False, **options)), RNG.normal(size=(2, 32)).astype("float32")
    assert nets.sqnr(nets.in_numpy(mod)({"x": x * 255})[0], model.run(x * 255)[0]) > 15
    x[0, 5] = np.nan
    assert np.isnan(model.run(x)[0]).tolist() == [[True] * 16, [False] * 16]
