"""Only a stated lack of support sends a model to TVM's virtual machine."""

import pytest

import relayq
from relayq.compiler import placement
from relayq.errors import Unsupported
from relayq.ir.dims import Symbol
from tests import nets


def plant(monkeypatch, error):
    def fail(graph):
        raise error

    monkeypatch.setattr(placement, "plan", fail)


@pytest.mark.parametrize("batch", [2, Symbol("n")], ids=str)
def test_a_fault_in_the_compiler_propagates(batch, monkeypatch):
    mod = nets.classifier(batch)
    plant(monkeypatch, NotImplementedError("a planted fault"))
    with pytest.raises(NotImplementedError, match="a planted fault"):
        relayq.build(mod).run(nets.samples(mod, 1)[0])
    with pytest.raises(NotImplementedError, match="a planted fault"):
        nets.quantized(mod)


def test_a_lack_of_support_is_named_and_the_result_is_right(monkeypatch):
    net = nets.Net()
    mod = net.module(net.dense(net.input(2, 8)))
    plant(monkeypatch, Unsupported("a planted gap"))
    with pytest.warns(relayq.RelayqWarning, match="has a planted gap, so it runs on TVM's virtual machine"):
        model = relayq.build(mod)
    assert nets.worst_db(nets.in_numpy(mod), model.run, nets.samples(mod, 2)) > 100
