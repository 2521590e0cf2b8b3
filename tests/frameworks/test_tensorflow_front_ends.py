"""Models that TensorFlow wrote, through TVM's own front ends. `ci/frameworks` writes them and runs this."""

import os
from pathlib import Path

import numpy as np
import pytest

import relayq
from relayq.compat import HAS_RELAY, tvm
from tests import nets
from tests.compiler.lowering.test_tvms_own_build import operators
from tests.tvm_scripts import Script

tflite = pytest.importorskip("tflite", reason="needs ci/frameworks")
FOLDER = Path(os.environ["RELAYQ_TENSORFLOW_MODELS"])
relay_only = pytest.mark.skipif(not HAS_RELAY, reason="needs Relay")


def from_tflite(name):
    model = tflite.Model.GetRootAsModel((FOLDER / name).read_bytes(), 0)
    if HAS_RELAY:
        return tvm.relay.frontend.from_tflite(model)
    from tvm.relax.frontend.tflite import from_tflite

    return from_tflite(model), None


def graph_def(name):
    import tensorflow as tf

    return tf.compat.v1.GraphDef.FromString((FOLDER / name).read_bytes())


def assert_quantizes(mod, params, name):
    stored = np.load(FOLDER / f"{name}.npz")
    qmod = relayq.quantize(mod, params, stored["samples"])
    assert {layer.precision for layer in relayq.report(qmod).layers if layer.mac_share} == {"int8"}
    script = Script(qmod, executor="vm")
    assert operators(script)
    assert nets.sqnr(stored["float"], script.run({"x": stored["samples"][0]})[0]) > 30


def test_a_float_tflite_model():
    assert_quantizes(*from_tflite("cnn.tflite"), "cnn")


def test_an_int8_tflite_model():
    (mod, params), stored = from_tflite("cnn_int8.tflite"), np.load(FOLDER / "cnn.npz")
    model, x = relayq.build(mod, "llvm", params), stored["samples"][0]
    assert {step.dtype for step in model.profile(x, 1).steps if step.macs} == {"int8"}
    # TFLite, TVM and relayq each round in their own way, so the measure is how far each is from the float model.
    name = mod["main"].params[0].name_hint if HAS_RELAY else "x"
    script = Script(mod, level=2, **({"params": params} if HAS_RELAY else {}))
    tvms_db = nets.sqnr(stored["float"], script.run({name: x})[0])
    for [result] in (model.run(x), Script(relayq.lower(mod, "llvm", params), executor="vm").run({"x": x})):
        assert nets.sqnr(stored["float"], result) > tvms_db - 1 > 30
        assert nets.sqnr(stored["int8"], result) > 30


@relay_only
def test_a_frozen_graph():
    assert_quantizes(*tvm.relay.frontend.from_tensorflow(graph_def("cnn.pb"), shape={"x": (1, 24, 24, 3)}), "cnn")


@relay_only
def test_a_keras_model():
    import tensorflow as tf

    model = tf.keras.models.load_model(FOLDER / "cnn.h5")
    assert_quantizes(*tvm.relay.frontend.from_keras(model, {"x": (1, 24, 24, 3)}, layout="NHWC"), "cnn")


@relay_only
def test_an_lstm():
    from tvm.relay.frontend.tensorflow2 import from_tensorflow

    assert_quantizes(*from_tensorflow(graph_def("lstm.pb"), shape={"x": (2, 5, 8)}), "lstm")
