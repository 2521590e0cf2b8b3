"""What Relay's front ends leave in a module: the prelude, its types, and loops."""

import numpy as np
import pytest

import relayq
from relayq import compat
from relayq.compat import tvm
from tests import nets
from tests.tvm_scripts import Script

relay = pytest.importorskip("tvm.relay", reason="needs Relay")
loops = pytest.importorskip("tvm.relay.loops", reason="needs Relay")
WEIGHTS = np.random.default_rng(0).normal(0, 0.3, (8, 8)).astype("float32")
FEEDS = [{"x": x} for x in np.random.default_rng(1).normal(size=(4, 2, 8)).astype("float32")]


def precisions(qmod):
    return [layer.precision for layer in relayq.report(qmod).layers if layer.mac_share]


def function_names(mod):
    return {var.name_hint for var in mod.functions}


@pytest.mark.slow
def test_the_prelude_goes_and_the_users_functions_stay(mod):
    whole, x = relay.prelude.Prelude().mod, relay.var("x", shape=(2,))
    whole["main"], whole["unused"] = mod["main"], relay.Function([x], relay.exp(x))
    before = compat.save_json(whole)
    qmod = relayq.quantize(whole, None, nets.samples(mod))
    assert compat.save_json(whole) == before
    assert function_names(qmod) == {"main", "unused"}
    assert nets.worst_db(nets.in_numpy(mod), Script(qmod).run, nets.samples(mod, 1)) > 30
    assert nets.db(mod, relayq.quantize(relay.transform.RemoveUnusedFunctions()(whole), None, nets.samples(mod))) > 30


def three_times(feed):
    x = feed["x"]
    for _ in range(3):
        x = np.tanh(x @ WEIGHTS.T)
    return [x]


def counter():
    return relay.var("count", shape=(), dtype="int32"), relay.const(0)


def below_three(count, *_):
    return count < relay.const(3)


def as_tensorflow_2_writes_it():
    """The body is a global function, and the weights are passed from each iteration to the next."""
    mod, x, weights = tvm.IRModule(), relay.var("x", shape=(2, 8)), relay.var("weights", shape=(8, 8))
    own = [relay.var("state", shape=(2, 8)), relay.var("kernel", shape=(8, 8))]
    mod[body := relay.GlobalVar("body")] = relay.Function(own, relay.Tuple([relay.tanh(relay.nn.dense(*own)), own[1]]))
    mod, (count, zero) = relay.transform.InferType()(mod), counter()

    def iteration(count, *state):
        return [count + relay.const(1), *(relay.TupleGetItem(new, n) for new in [body(*state)] for n in range(2))]

    carried = [count, relay.var("h", shape=(2, 8)), relay.var("w", shape=(8, 8))]
    loop = loops.while_loop(below_three, carried, iteration)
    mod["main"] = relay.Function([x, weights], relay.TupleGetItem(loop(zero, x, weights), 1))
    return mod


def closure(x, weights):
    (count, zero), state = counter(), relay.var("h", shape=(2, 8))

    def iteration(count, state):
        return [count + relay.const(1), relay.tanh(relay.nn.dense(state, weights))]

    return loops.while_loop(below_three, [count, state], iteration), [zero, x]


def as_pytorch_writes_it():
    """The loop captures the weights."""
    inputs = relay.var("x", shape=(2, 8)), relay.var("weights", shape=(8, 8))
    loop, first = closure(*inputs)
    return tvm.IRModule.from_expr(relay.Function(inputs, relay.TupleGetItem(loop(*first), 1)))


def as_tensorflow_1_writes_it():
    """The call is inside the `let`."""
    inputs = relay.var("x", shape=(2, 8)), relay.var("weights", shape=(8, 8))
    loop, first = closure(*inputs)
    result = relay.Let(loop.var, loop.value, loop.var(*first))
    return tvm.IRModule.from_expr(relay.Function(inputs, relay.TupleGetItem(result, 1)))


@pytest.mark.parametrize("make", [as_tensorflow_2_writes_it, as_pytorch_writes_it, as_tensorflow_1_writes_it])
def test_the_layers_of_a_while_loop_are_quantized(make):
    qmod = relayq.quantize(make(), {"weights": WEIGHTS}, FEEDS)
    assert precisions(qmod) == ["int8"]
    assert "Tensor[(8, 8), float32]" not in qmod.astext(False)
    assert nets.worst_db(three_times, Script(qmod, executor="vm").run, FEEDS) > 33
    assert nets.worst_db(three_times, nets.built(qmod).run, FEEDS) > 33


def test_a_loop_that_changes_its_matrix_keeps_doing_so():
    x, (count, zero) = relay.var("x", shape=(2, 8)), counter()
    carried = [count, relay.var("h", shape=(2, 8)), relay.var("w", shape=(8, 8))]
    loop = loops.while_loop(below_three, carried, lambda n, h, w: [n + relay.const(1), relay.nn.dense(h, w), -w])
    mod = tvm.IRModule.from_expr(relay.TupleGetItem(loop(zero, x, relay.const(WEIGHTS)), 1))
    with pytest.warns(relayq.RelayqWarning, match="No layer was quantized"):
        script = Script(relayq.quantize(mod), executor="vm")
    assert nets.worst_db(lambda feed: [-feed["x"] @ np.linalg.matrix_power(WEIGHTS.T, 3)], script.run, FEEDS) > 100


def test_a_module_that_is_optimized_already_is_not_left_float_in_silence():
    net = nets.Net()
    with tvm.transform.PassContext(3):
        optimized, _ = relay.optimize(net.module(net.conv(net.input(1, 8, 6, 6))), "llvm")
    with pytest.warns(relayq.RelayqWarning, match="No layer was quantized.*contrib_conv2d_NCHWc"):
        relayq.quantize(optimized)
