"""The kinds of module that `quantize` takes, and what TVM alone can do with its result."""

import numpy as np
import pytest

import relayq
from relayq.compat import HAS_RELAY, structural_equal, tvm
from relayq.compiler.backend import backend_for
from relayq.compiler.jit import interpret
from relayq.dialects import dialect
from relayq.ir import Symbol, ops
from tests import nets
from tests.nets import Net, relu
from tests.random_graphs import random_module


def test_a_round_trip_keeps_the_meaning(graph_seed):
    mod = random_module(graph_seed)
    again = dialect.write(dialect.read(mod))
    run = nets.in_tvm(again) if graph_seed % 4 == 2 else nets.in_numpy(again)
    assert nets.worst_db(nets.in_numpy(mod), run, nets.samples(mod, 1)) > 100


def test_arguments_are_left_unchanged():
    net = Net()
    mod = net.module(ops.dense(net.input(2, 8), net.input(4, 8)))
    params, data = {"y": net.weights(4, 8).value}, [{"x": np.ones((2, 8))}]
    before = tvm.ir.save_json(mod), params["y"].copy()
    qmod = relayq.quantize(mod, params, data)
    assert (tvm.ir.save_json(mod), list(params), data[0]["x"].dtype) == (before[0], ["y"], "float64")
    np.testing.assert_array_equal(params["y"], before[1])
    assert list(relayq.build(qmod).inputs) == ["x"]


def test_a_bare_function(mod, qmod):
    assert structural_equal(relayq.quantize(mod["main"], None, nets.samples(mod, 16))["main"], qmod["main"])


def test_the_result_survives_json(qmod):
    loaded, [feed] = tvm.ir.load_json(tvm.ir.save_json(qmod)), nets.samples(qmod, 1)
    nets.assert_same(relayq.build(qmod).run(feed), relayq.build(loaded).run(feed))
    assert relayq.report(loaded) == relayq.report(qmod)


def test_as_a_pass(mod):
    with relayq.qconfig(skip_dense_layer=True):
        sequence = tvm.transform.Sequential([relayq.quantize_pass(dataset=nets.samples(mod))])
    assert nets.float_layers(sequence(mod)) == ["head"]
    with relayq.qconfig(skip_k_conv=1):
        assert nets.float_layers(sequence(mod)) == ["stem"]


@pytest.mark.slow
def test_nhwc(calibrated):
    net = Net()
    layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO", **({"kernel_size": (3, 3)} if HAS_RELAY else {})}
    x = net.input(1, 8, 8, 4)
    for _ in range(2):
        x = relu(dialect.call(lambda *args: dialect.ops.nn.conv2d(*args, **layouts), [x, net.const(3, 3, 4, 4)]))
    mod = net.module(x)
    assert nets.worst_db(nets.in_tvm(mod), relayq.build(nets.quantized(mod, calibrated)).run, nets.samples(mod)) > 32


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [lambda: nets.classifier(Symbol("n")), lambda: nets.transformer(1, Symbol("n"))],
    ids=["batch", "sequence length"],
)
def test_symbolic_dimensions(make, calibrated):
    mod = make()
    qmod = nets.quantized(mod, calibrated)
    assert set(nets.float_layers(qmod)) <= {"scores", "mix"}
    feeds = [nets.samples(mod, 1, symbol=size)[0] for size in (1, 5, 1)]
    expected, model = relayq.build(mod).run, relayq.build(qmod)
    assert all(nets.worst_db(expected, model.run, [feed]) > 30 for feed in feeds)
    # Relay alone can't compile erf on a symbolic shape, in the float model either.
    if not (HAS_RELAY and "erf" in mod.astext(False)):
        stock = nets.in_tvm(qmod)
        assert all(nets.worst_db(stock, model.run, [feed]) > 40 for feed in feeds)


@pytest.mark.slow
def test_both_branches_of_an_if_are_quantized(calibrated):
    net = Net()
    x = net.input(2, 8)
    is_positive = ops.binary(ops.Greater, ops.reduce(ops.Sum, x, [0, 1], keepdims=False), 0)
    mod = net.module(ops.make("if", is_positive, net.dense(x), relu(net.dense(x))))
    qmod = nets.quantized(mod, calibrated)
    assert not nets.float_layers(qmod)
    for run in (nets.in_tvm(qmod), relayq.build(qmod).run):
        assert nets.worst_db(nets.in_numpy(mod), run, nets.samples(mod)) > 35


def recursive_module():
    """`main(x)` applies one layer three times."""
    weights = np.random.default_rng(0).normal(0, 0.3, (8, 8)).astype("float32")
    if HAS_RELAY:
        from tvm import relay

        mod, loop = tvm.IRModule(), relay.GlobalVar("loop")
        x, count, data = (
            relay.var("x", shape=(2, 8)),
            relay.var("count", shape=(), dtype="int32"),
            relay.var("x", shape=(2, 8)),
        )
        again = loop(relay.nn.dense(x, relay.const(weights.T.copy())), count - relay.const(1))
        mod[loop] = relay.Function([x, count], relay.If(count > relay.const(0), again, x), x.type_annotation)
        mod = relay.transform.InferType()(mod)
        mod["main"] = relay.Function([data], loop(data, relay.const(3)))
        return mod, weights
    source = """
@I.ir_module
class Module:
    @R.function
    def loop(x: R.Tensor((2, 8), "float32"), count: R.Tensor((), "int32")) -> R.Tensor((2, 8), "float32"):
        if R.greater(count, R.const(0, "int32")):
            y = Module.loop(R.matmul(x, R.const(WEIGHTS, "float32")), R.subtract(count, R.const(1, "int32")))
        else:
            y = x
        return y

    @R.function
    def main(x: R.Tensor((2, 8), "float32")):
        return Module.loop(x, R.const(3, "int32"))
"""
    return tvm.script.from_source(source.replace("WEIGHTS", str(weights.tolist()))), weights


@pytest.mark.slow
def test_several_functions_and_recursion(calibrated):
    mod, weights = recursive_module()
    qmod = nets.quantized(mod, calibrated)
    assert "float32" not in {x.inputs[0].dtype for x in dialect.read(qmod, None, "loop").nodes if x.op == "nn.dense"}
    model = relayq.build(qmod)
    assert nets.worst_db(lambda feed: [feed["x"] @ weights @ weights @ weights], model.run, nets.samples(mod)) > 30


def test_a_result_never_depends_on_the_rest_of_its_batch():
    for mod in (nets.classifier(batch=3), nets.transformer(batch=3)):
        model = relayq.build(nets.quantized(mod, calibrated=False, quantize_attention=True))
        feed, other = (sample["x"] for sample in nets.samples(mod, 2))
        other = other * 100 if other.dtype == "float32" else other
        other[1] = feed[1]
        np.testing.assert_array_equal(model.run(feed)[0][1], model.run(other)[0][1])


def test_a_mask_keeps_its_meaning(calibrated):
    net = Net()
    masked = ops.add(net.dense(net.input(4, 8), 4), np.array([0, -np.inf, 0, np.finfo("float32").min]))
    mod = net.module(weights := ops.make("nn.softmax", masked, axis=1), net.dense(weights))
    qmod = nets.quantized(mod, calibrated)
    assert nets.db(mod, qmod) > 30
    assert not relayq.build(qmod).run(nets.samples(mod, 1)[0])[0][:, 1::2].any()


def test_no_dataset_is_mentioned_once(mod):
    relayq.errors.warn_once.cache_clear()
    with pytest.warns(relayq.RelayqWarning, match="make the model faster") as caught:
        relayq.quantize(mod), relayq.quantize(mod)
    assert [warning.filename for warning in caught if warning.category is relayq.RelayqWarning] == [__file__]


def test_the_virtual_machine_is_exact_on_this_cpu(qmod):
    interpreted, [feed] = interpret(dialect.read(qmod), backend_for("llvm", 1)), nets.samples(qmod, 1)
    assert nets.sqnr(nets.in_numpy(qmod)(feed)[0], interpreted.run([feed["x"]])[0]) > 60


def test_bad_modules(mod, qmod):
    with pytest.raises(relayq.QuantizationError, match="already quantized"):
        relayq.quantize(qmod)
    with pytest.raises(relayq.QuantizationError, match="already quantized"):
        relayq.quantize(qmod["main"])
    with pytest.raises(TypeError, match="Unpack it"):
        relayq.quantize((mod, {}))
    net = Net()
    broken = net.module(ops.dense(net.input(2, 8), net.input(4, 8)))
    with pytest.raises(relayq.QuantizationError, match=r"weights 'y' .* NaN"):
        relayq.quantize(broken, {"y": np.full((4, 8), np.nan)})
    with pytest.raises(relayq.QuantizationError, match=r"params\['y'\] has shape \(8, 4\)"):
        relayq.quantize(broken, {"y": np.ones((8, 4))})
    with pytest.warns(relayq.RelayqWarning, match="No layer was quantized.*`params`"):
        relayq.quantize(broken)
