import json
from html.parser import HTMLParser

import numpy as np
import pytest

import relayq
from relayq.dialects import dialect
from relayq.ir import ops
from relayq.quantizer.accuracy.sqnr import Noise, worst_db
from tests import nets

pytestmark = pytest.mark.relax_is_enough

HOSTILE = '<script>alert("x")</script> & $y$'


def sensitive_module(name="third"):
    """Its third layer takes small differences of large values."""
    net = nets.Net()
    x = net.dense(nets.relu(net.dense(net.input(32, 16), name="first")), name="second")
    offset, weights = ops.multiply(ops.reduce(ops.Sum, net.inputs[0], [1]), 30), net.weights(16, 16).value
    x = ops.dense(ops.add(x, offset), ops.const(weights - weights.mean(1, keepdims=True))).named(name)
    return net.module(net.dense(nets.relu(x), name="fourth"))


@pytest.fixture(scope="module")
def sensitive():
    return sensitive_module()


def test_quantize_warns_and_the_report_ranks_the_planted_layer_first(sensitive):
    with pytest.warns(relayq.RelayqWarning, match="The SQNR .* is only .* min_sqnr sets a floor"):
        qmod = nets.quantized(sensitive, layer_options={"third": {"nbit_input": 8}})
    report = relayq.report(qmod, sensitive, None, iter(nets.samples(sensitive, 4, seed=2)))
    assert [layer.name for layer in report.worst(1)] == ["third"]
    assert report["fourth"].accumulated_db < 15 < 35 < report["fourth"].own_db
    assert report.output_db == pytest.approx(nets.db(sensitive, qmod), abs=0.01)
    assert [layer.mac_share for layer in report.layers] == [0.25] * 4
    assert all(layer.ms > 0 for layer in report.layers)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"calibrated": False, "quantize_attention": True},
        {"do_simulation": True},
        {"partition_conversions": "enabled"},
    ],
    ids=str,
)
@pytest.mark.parametrize("make", [nets.classifier, nets.transformer])
def test_the_last_layers_accumulated_error_is_the_outputs(make, options):
    mod = make()
    report = relayq.report(nets.quantized(mod, **options), mod, None, nets.samples(mod, 4))
    assert report.layers[-1].accumulated_db == pytest.approx(report.output_db, abs=1.5)
    assert all(30 < layer.own_db < 70 for layer in report.layers if not layer.reason)


def test_the_error_is_taken_before_an_argmax():
    net = nets.Net()
    logits = net.dense(net.input(4, 16))
    mod = net.module(dialect.call(lambda x: dialect.ops.argmax(x, 1), [logits]))
    assert 30 < relayq.report(nets.quantized(mod), mod, None, nets.samples(mod, 2)).output_db < 60


def test_clipping_is_counted(mod, qmod):
    feeds = [{"x": np.where(np.arange(12) < 3, 50, 0) * np.ones((1, 3, 12, 1))}]
    assert relayq.report(qmod, mod, None, feeds)["stem"].clipped_share == 0.25


def test_exports_keep_names_as_text(tmp_path):
    mod = sensitive_module(HOSTILE)
    report = relayq.report(nets.quantized(mod), mod, None, nets.samples(mod, 2))
    report.to_json(tmp_path / "report.json"), report.to_html(tmp_path / "report.html")
    assert json.loads((tmp_path / "report.json").read_text())["layers"][2]["name"] == HOSTILE
    assert HOSTILE in str(report)
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attrs: tags.extend([tag, *dict(attrs)]), texts.append
    parser.feed((tmp_path / "report.html").read_text())
    assert HOSTILE in texts
    assert tags.count("svg") == 2
    assert not {"script", "src", "href"} & set(tags)


def test_a_float_model_that_gives_only_nan_is_never_called_exact():
    net = nets.Net()
    mod = net.module(ops.make("sqrt", ops.subtract(net.dense(net.input(2, 8)), 100)))
    with pytest.warns(relayq.RelayqWarning, match="only NaN"):
        qmod = nets.quantized(mod)
    with pytest.raises(relayq.QuantizationError, match="only NaN"):
        relayq.report(qmod, mod, None, nets.samples(mod))
    with pytest.raises(relayq.QuantizationError, match="only NaN"):
        nets.quantized(mod, min_sqnr=30)


@pytest.mark.parametrize(
    ("actual", "db"),
    [([11, -np.inf], 20), ([np.nan, -np.inf], -np.inf), ([np.inf, -np.inf], -np.inf), ([11, np.nan], -np.inf)],
)
def test_a_result_that_is_not_a_number_is_the_worst(actual, db):
    good, other = Noise(), Noise()
    good.add(np.array([100.0]), np.array([101.0]))
    other.add(np.array([10, -np.inf]), np.array(actual))
    assert worst_db([good, other]) == worst_db([other, good]) == db


def test_bad_arguments(mod, qmod):
    with pytest.raises(relayq.QuantizationError, match="not one"):
        relayq.report(mod)
    with pytest.raises(relayq.QuantizationError, match="pass both modules and data"):
        relayq.report(qmod, mod)
    with pytest.raises(relayq.QuantizationError, match="Pass the model and params that were quantized"):
        relayq.report(qmod, nets.transformer(), None, nets.samples(mod))
    with pytest.raises(relayq.QuantizationError, match="not measured"):
        relayq.report(qmod).worst()
