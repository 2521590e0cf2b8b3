import re

import numpy as np
import pytest

import relayq
from relayq.compiler.backend import backend_for
from relayq.compiler.cpu.machine import Machine
from relayq.compiler.cpu.matmul import dispatch
from relayq.compiler.cpu.matmul.winograd import forms
from relayq.compiler.cpu.matmul.winograd.forms import FORMS, largest_result
from relayq.compiler.cpu.matmul.winograd.schedule import Schedule
from relayq.ir import ops
from relayq.runtime.host import missing_here
from tests import nets

pytestmark = pytest.mark.relax_is_enough


@pytest.fixture(params=["haswell", "cascadelake"])
def target(request):
    name = f"llvm -mtriple=x86_64-linux-gnu -mcpu={request.param}"
    if missing := missing_here(backend_for(name, 1).device.needs):
        pytest.skip(f"needs {missing}")
    return name


def check(target, shape, weights, threads=2):
    """On data at the extremes, whose transforms are the largest."""
    net = nets.Net()
    mod = net.module(ops.conv(net.input(*shape, dtype="int8"), ops.const(weights, "int8"), padding=[1], dtype="int32"))
    model = nets.built(mod, target, threads=threads)
    for data in (net.rng.choice([-128, 127], shape), np.full(shape, 127)):
        feed = {"x": data.astype("int8")}
        nets.assert_same(nets.in_numpy(mod)(feed), model.run(feed))
    return model


@pytest.mark.parametrize("form", FORMS, ids=lambda form: f"{form.outputs} outputs")
@pytest.mark.parametrize(("rows", "groups", "parts", "threads"), [(5, 2, 1, 3), (4, 1, 4, 4), (6, 12, 1, 1)])
def test_every_schedule_is_exact_on_odd_shapes(form, rows, groups, parts, threads, target, monkeypatch):
    monkeypatch.setattr(dispatch, "choose_schedule", lambda *_: Schedule(form, rows, groups, parts))
    check(target, (2, 38, 9, 15), np.random.default_rng(0).choice([-128, 127, 5], (37, 38, 3, 3)), threads)


def extreme_filters(outputs, inputs):
    """Some give the largest transformed weights, with either sign."""
    rng = np.random.default_rng(0)
    weights = rng.choice([-128, 127, 5, 0, 0, 0], (outputs, inputs, 3, 3))
    weights[:, :8] = rng.choice([-128, 127], (outputs, 8, 1, 1))
    assert FORMS[1].holds(largest_result(weights, "uint8"))
    return weights


@pytest.mark.parametrize("form", FORMS, ids=lambda form: f"{form.outputs} outputs")
@pytest.mark.parametrize(
    ("trades", "transforms_weights", "parts"),
    [(True, False, 1), (False, True, 2), pytest.param(True, True, 1, marks=pytest.mark.slow)],
    ids=["inner product", "plain weights", "both"],
)
def test_the_variants_are_exact(form, trades, transforms_weights, parts, target, monkeypatch):
    monkeypatch.setattr(dispatch, "choose_schedule", lambda *_: Schedule(form, 5, 2, parts, transforms_weights))
    monkeypatch.setattr(Machine, "has_spare_adders", trades)
    check(target, (2, 128, 9, 15), extreme_filters(37, 128))


@pytest.mark.parametrize("form", FORMS, ids=lambda form: f"{form.outputs} outputs")
def test_any_transformed_byte_plus_any_weight_fits_in_int16(form, monkeypatch):
    monkeypatch.setattr(forms, "like", lambda factor, _: factor)
    data = np.kron(*[np.array(form.of_data(list(np.eye(form.points, dtype=int))))] * 2)
    assert (128 * (abs(data).sum(1) + abs(form.matrix).sum(1))).max() < 2**15
    assert data.sum(1).tolist() == [form.gain * (point == form.points + 1) for point in range(form.points**2)]


def test_a_small_image_with_many_channels_keeps_its_weights_plain(tmp_path):
    target, weights = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell", extreme_filters(256, 128)
    model = check(target, (1, 128, 7, 7), weights)
    assert "vpmaddubsw" not in model.source()
    assert model._whole.program.constants.size < 1.1 * weights.size
    model.save(tmp_path / "model.rq")
    assert (tmp_path / "model.rq").stat().st_size < 1.5 * weights.size
    feed = {"x": np.random.default_rng(0).integers(-128, 128, (1, 128, 7, 7), "int8")}
    nets.assert_same(model.run(feed), relayq.load(tmp_path / "model.rq", rebuild_for="llvm").run(feed))


@pytest.mark.parametrize("inputs", [112, 128])
def test_sums_at_the_limit_of_the_larger_form(inputs, target):
    weights = np.full((32, inputs, 3, 3), -128)
    assert FORMS[1].holds(largest_result(weights, "uint8")) == (inputs == 112)
    source = check(target, (1, inputs, 48, 48), weights).source()
    assert inputs == 128 or not re.search("vpmaddubsw|vpdpbusd", source)
