import re

import numpy as np
import pytest

from relayq.compiler.backend import backend_for
from relayq.compiler.cpu.matmul import winograd
from relayq.compiler.cpu.matmul.winograd_forms import FORMS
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
    monkeypatch.setattr(winograd, "choose_schedule", lambda *_: winograd.Schedule(form, rows, groups, parts))
    check(target, (2, 38, 9, 15), np.random.default_rng(0).choice([-128, 127, 5], (37, 38, 3, 3)), threads)


@pytest.mark.parametrize("inputs", [112, 128])
def test_sums_at_the_limit_of_the_larger_form(inputs, target):
    weights = np.full((32, inputs, 3, 3), -128)
    assert FORMS[1].holds(weights, "uint8") == (inputs == 112)
    source = check(target, (1, inputs, 48, 48), weights).source()
    assert inputs == 128 or not re.search("vpmaddubsw|vpdpbusd", source)
