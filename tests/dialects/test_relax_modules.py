"""Modules as Relax's front ends give them: several methods, params in each form, and kernels in place of ops."""

import numpy as np
import pytest

import relayq
from relayq.compat import HAS_RELAY, tensor, tvm
from relayq.dialects import dialect
from relayq.ir import ops
from tests import nets
from tests.tvm_scripts import Script

if HAS_RELAY:
    pytest.skip("needs Relax", allow_module_level=True)

from tvm import relax
from tvm.relax.frontend import nn

RNG = np.random.default_rng(0)
PARAMS = {"table.weight": (20, 16), "down.weight": (8, 16), "up.weight": (16, 8)}
PARAMS = {name: RNG.normal(0, 0.3, shape).astype("float32") for name, shape in PARAMS.items()}
TABLE, DOWN, UP = PARAMS.values()
X, CODE = (RNG.normal(size=(4, width)).astype("float32") for width in (16, 8))
SPECS = {
    "embed": {"ids": nn.spec.Tensor((3,), "int32")},
    "encode": {"x": nn.spec.Tensor(("n", 16), "float32")},
    "decode": {"code": nn.spec.Tensor((4, 8), "float32")},
    "forward": {"x": nn.spec.Tensor((4, 16), "float32")},
}


class Autoencoder(nn.Module):
    def __init__(self):
        self.table = nn.Embedding(20, 16)
        self.down, self.up = nn.Linear(16, 8, bias=False), nn.Linear(8, 16, bias=False)

    def embed(self, ids):
        return self.table(ids)

    def encode(self, x):
        return self.down(x)

    def decode(self, code):
        return self.up(code)

    def forward(self, x):
        return self.decode(nn.relu(self.encode(x)))


def exported(*methods, mode="plain", **options):
    model = Autoencoder()
    for name, parameter in model.named_parameters():
        parameter.data = PARAMS[name]
    modes = {"$": {"param_mode": mode, "effect_mode": "plain" if options else "none"}}
    return model.export_tvm({name: SPECS[name] | modes for name in methods}, **options)


def machine(mod):
    return relax.VirtualMachine(Script(mod).built, tvm.cpu())


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["plain", "packed"])
@pytest.mark.parametrize("form", ["by name", "a list", "as exported"])
def test_every_method_gets_its_weights(mode, form):
    mod, own = exported(*SPECS, mode=mode)
    params = {"by name": dict(reversed(PARAMS.items())), "a list": list(PARAMS.values()), "as exported": own}[form]
    qmod = relayq.quantize(mod, params, [X])
    assert {layer.precision for layer in relayq.report(qmod).layers if layer.mac_share} == {"int8"}
    vm, ids = machine(qmod), np.int32([3, 0, 19])
    expected = {"embed": TABLE[ids], "encode": X @ DOWN.T, "decode": CODE @ UP.T}
    expected["forward"] = np.maximum(expected["encode"], 0) @ UP.T
    for name, x in zip(SPECS, (ids, X, CODE, X), strict=True):
        assert nets.sqnr(expected[name], vm[name](tensor(x)).numpy()) > 33


def test_the_dataset_calibrates_the_method_that_takes_it():
    mod, params = exported("embed", "encode", "decode")
    for x, weights in ((X, DOWN), (CODE, UP)):
        qmod = relayq.quantize(mod, params, iter([x]))
        assert nets.sqnr(x @ weights.T, relayq.build(qmod).run(x)[0]) > 35
    with pytest.raises(relayq.QuantizationError, match=r"None of the module's methods \(decode, embed, encode\)"):
        relayq.quantize(mod, params, [np.ones((4, 5))])


def test_a_method_with_effects():
    mod, params = exported("encode", debug=True)
    qmod = relayq.quantize(mod, params)
    relayq.errors.warn_once.cache_clear()
    with pytest.warns(relayq.RelayqWarning, match="such as 'matmul'.* TVM's kernels"):
        vm = machine(qmod)
    result, _ = vm["encode"](tensor(X), *vm["_initialize_effect"]())
    assert nets.sqnr(X @ DOWN.T, result.numpy()) > 35


def test_params_that_dont_fit_are_named():
    mod, _ = exported("forward", mode="packed")
    with pytest.raises(relayq.QuantizationError, match="lacks 'up_weight'"):
        relayq.quantize(mod, {name: x for name, x in PARAMS.items() if name != "up.weight"})
    with pytest.raises(relayq.QuantizationError, match="has 2 arrays, but the model declares 3"):
        relayq.quantize(mod, [DOWN, UP])
    with pytest.raises(relayq.QuantizationError, match="lists 2 arrays, but the model has 3"):
        relayq.quantize(exported("forward")[0], [DOWN, UP])
    with pytest.raises(relayq.QuantizationError, match=r"'table\.weight' has no data"):
        relayq.quantize(*Autoencoder().export_tvm({"forward": SPECS["forward"]}))


@pytest.mark.parametrize("count", [1, 2])
def test_weights_that_are_both_constants_and_listed_replace_no_input(count):
    """The TFLite front end does that."""
    net = nets.Net()
    mod = net.module(net.dense(net.input(4, 16), 16))
    listed = mod["main"].with_attrs({"num_input": 1, "params": [tensor(X)] * count})
    for pair in ((tvm.IRModule({"main": listed}), None), relax.frontend.detach_params(tvm.IRModule({"main": listed}))):
        assert nets.db(mod, relayq.quantize(*pair, nets.samples(mod))) > 33


@pytest.mark.parametrize("lowering", [relax.transform.LegalizeOps, relax.get_pipeline])
def test_a_legalized_module_is_refused(mod, lowering):
    with pytest.raises(relayq.QuantizationError, match="before LegalizeOps"):
        relayq.quantize(lowering()(mod))


def test_a_kernel_among_layers_stays_float():
    class Mixed(Autoencoder):
        def forward(self, x):
            return nn.tensor_expr_op(tvm.topi.nn.dense, "own_product", [self.encode(x), self.up.weight])

    mod, _ = Mixed().export_tvm({"forward": SPECS["forward"]})
    assert nets.sqnr(X @ DOWN.T @ UP.T, relayq.build(relayq.quantize(mod, PARAMS, [X])).run(X)[0]) > 33


@pytest.mark.slow
@pytest.mark.parametrize("is_trained", [True, False])
def test_a_batch_norm_in_training_mode(is_trained):
    net = nets.Net()
    ones, zeros = np.ones(8, "float32"), np.zeros(8, "float32")
    operands = [net.conv(net.input(2, 4, 6, 6), 8), *map(ops.const, (ones, zeros, zeros + is_trained, ones))]
    norm = dialect.call(lambda *args: relax.op.nn.batch_norm(*args, axis=1, training=True), operands)
    mod = net.module(net.conv(ops.get_item(norm, 0)))
    meant = relax.transform.DecomposeOpsForInference()(mod) if is_trained else mod
    assert nets.worst_db(Script(meant).run, Script(nets.quantized(mod)).run, nets.samples(mod, 1)) > 30


def test_a_layer_after_nms_gets_only_the_boxes_that_were_kept():
    boxes = np.float32([[[0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 7, 7], [5, 5, 7, 7.1]]])
    scores, builder = relax.Var("scores", relax.TensorType((1, 1, 4), "float32")), relax.BlockBuilder()
    with builder.function("main", [scores]):
        limits = relax.const(4, "int64"), relax.const(0.5), relax.const(0.0)
        kept = builder.emit(relax.op.vision.all_class_non_max_suppression(relax.const(boxes), scores, *limits, "onnx"))
        rows = relax.op.take(relax.const(X), relax.op.take(kept[0], relax.const(2, "int64"), 1), 0)
        builder.emit_func_output(relax.op.matmul(relax.op.exp(rows), relax.const(UP)))
    feed = {"scores": np.float32([[[0.6, 0.9, 0.8, 0.7]]])}
    script = Script(nets.quantized(builder.get(), calibrated=False))
    assert nets.sqnr(np.exp(X[[1, 2]]) @ UP, script.run(feed)[0]) > 30
