"""Operands arrive in the forms that docs/rules.md gives."""

import numpy as np
import pytest

from relayq import rules
from relayq.ir import ops
from relayq.rules import registry
from tests import nets

pytestmark = pytest.mark.relax_is_enough


def test_a_layers_weights(monkeypatch, calibrated):
    def realize(node, operands, config):
        x, weights = operands
        assert not isinstance(weights, rules.Narrow)
        assert len(np.unique(weights.scale)) == 16
        sums = ops.dense(x.centered(), ops.cast(weights.data, "int32"))
        result = rules.Wide.of(sums, 1.0 if calibrated else x.grid.scale)
        return result.scaled(weights.scale).shifted(weights.bias)

    monkeypatch.setitem(registry.REALIZE, "nn.dense", realize)
    net = nets.Net()
    mod = net.module(net.dense(net.input(4, 8)))
    qmod = nets.quantized(mod, calibrated)
    assert list(nets.layer_dtypes(qmod).values()) == ["int32"]
    assert nets.db(mod, qmod) > 30


@pytest.mark.parametrize("kind", [rules.Kind.WEIGHT, rules.Kind.INPUT], ids=lambda kind: kind.name)
def test_other_constants_get_one_scale_and_no_zero_point(monkeypatch, kind):
    seen = []

    def realize(node, operands, config):
        seen.extend(operands)
        a, b = operands
        return rules.Wide.of(ops.multiply(a.centered(), b.centered()), a.grid.scale * b.grid.scale)

    kinds = rules.Annotation([rules.Kind.INPUT, kind], rules.Kind.ACTIVATION)
    monkeypatch.setitem(registry.ANNOTATE, "multiply", lambda node, config: kinds)
    monkeypatch.setitem(registry.REALIZE, "multiply", realize)
    net = nets.Net()
    mod = net.module(ops.multiply(nets.relu(net.input(4, 8)), net.const(8)))
    assert nets.db(mod, nets.quantized(mod)) > 30
    assert [(x.grid.scale.size, x.grid.zero_point) for x in seen] == [(1, -128), (1, 0)]
