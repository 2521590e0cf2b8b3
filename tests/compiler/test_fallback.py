"""Only a stated lack of support sends a model to TVM's virtual machine."""

import numpy as np
import pytest

import relayq
from relayq.compiler.schedule import placement
from relayq.ir.dims import Symbol
from tests import nets
from tests.onnx_models import OnnxNet, in_onnxruntime


def plant(monkeypatch, error):
    def fail(*_):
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


def test_a_layer_on_rows_that_data_selects_needs_no_virtual_machine():
    net = OnnxNet(6, 8)
    is_kept = net.op("Greater", net.op("Gather", "x", np.array(0), axis=1), 0.0)
    model = net.model(net.op("MatMul", net.op("Compress", "x", is_kept, axis=0), net.weights(8, 4)))
    mod, _ = relayq.from_onnx(model)
    built = nets.built(mod)
    assert nets.worst_db(in_onnxruntime(model), built.run, nets.samples(mod, 1)) > 100
