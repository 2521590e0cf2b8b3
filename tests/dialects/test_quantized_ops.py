"""A module holds quantized ops whole, under their names, for as long as their bodies stay as they were written."""

import collections
import re

import numpy as np
import pytest
import tvm

import relayq
from relayq import compat
from relayq.dialects import dialect
from relayq.ir import Symbol, ops, quantized
from tests import nets


def counts(mod):
    return collections.Counter(x.op for x in dialect.read(mod).nodes if not x.is_leaf)


def four_bits(*rows, calibrated=True):
    net = nets.Net()
    mod = net.module(net.dense(net.input(*rows, 72), 8, "layer"))
    return mod, nets.quantized(mod, calibrated, nbit_weight=4, weight_group_size=16)


def test_a_stored_module_names_its_ops(qmod):
    stored = compat.load_json(compat.save_json(qmod))
    assert re.search(r"stem.relayq.conv", str(stored))
    found = counts(stored)
    assert [found[f"relayq.{op}"] for op in ("conv", "matmul", "quantize", "requantize")] == [3, 1, 2, 2]
    assert not found["cast"]


@pytest.mark.parametrize("rows", [(3,), (2, 5), (Symbol("batch"), Symbol("length"))], ids=str)
def test_a_4_bit_dense_layer_is_two_ops(rows):
    mod, qmod = four_bits(*rows)
    # On Relay, the float model has ops of its own that flatten dynamic rows, and then its bias.
    others = counts(mod) if compat.HAS_RELAY and isinstance(rows[0], Symbol) else collections.Counter()
    assert counts(qmod) - others == {"relayq.matmul": 1, "relayq.dequantize": 1}
    [feed] = nets.samples(mod, 1)
    assert nets.sqnr(nets.in_tvm(qmod)(feed)[0], nets.built(qmod).run(feed)[0]) > 100


def test_a_function_carries_its_ops_out_of_its_module(qmod):
    assert counts(dialect.as_module(qmod["main"])) == counts(qmod)


def test_ops_stay_whole_when_a_graph_is_written_again(qmod):
    assert str(dialect.read(dialect.write(dialect.read(qmod)))) == str(dialect.read(qmod))


def with_constants(mod, change):
    """Returns the module with `change` applied to the values of every constant."""
    if compat.HAS_RELAY:

        class Changed(tvm.relay.ExprMutator):
            def visit_constant(self, constant):
                return tvm.relay.const(change(constant.data.numpy()))

        return tvm.IRModule.from_expr(Changed().visit(mod["main"]))

    @tvm.relax.expr_functor.mutator
    class Changed(tvm.relax.PyExprMutator):
        def visit_call_(self, call):
            args = [
                tvm.relax.const(change(x.value.numpy())) if isinstance(x, tvm.ir.GenericConst) else self.visit_expr(x)
                for x in call.args
            ]
            return tvm.relax.Call(call.op, args, call.attrs)

    return tvm.IRModule({"main": Changed().visit_expr(mod["main"])})


def test_a_changed_body_is_read_as_it_stands():
    mod, qmod = four_bits(3)
    changed = with_constants(qmod, lambda x: x * 2 if (x.dtype, x.ndim) == ("float32", 3) else x)
    assert counts(changed)["relayq.dequantize"] == 1
    assert not counts(changed)["relayq.matmul"]
    [feed], model = nets.samples(mod, 1), nets.built(changed)
    assert nets.sqnr(nets.in_tvm(changed)(feed)[0], model.run(feed)[0]) > 100
    assert nets.sqnr(nets.built(qmod).run(feed)[0], model.run(feed)[0]) < 10
    assert "grouped_dense" in [step.op for step in model.profile(feed, 1).steps]


def test_a_name_that_looks_like_a_label_stays_an_ordinary_op():
    net = nets.Net()
    mod = net.module(nets.relu(net.input(4)).named("mine|relayq.conv#0"))
    assert [type(x) for x in dialect.read(mod).outputs] == [ops.Relu]


def test_layers_that_share_weights_are_read_with_one_constant():
    net = nets.Net()
    weights = net.weights(16, 16)
    qmod = nets.quantized(net.module(ops.dense(nets.relu(ops.dense(net.input(4, 16), weights)), weights)))
    first, second = (x for x in dialect.read(qmod).nodes if isinstance(x, quantized.QuantizedMatmul))
    assert first.inputs[1] is second.inputs[1]
    assert np.abs(first.inputs[1].value).max() == 127
    assert [layer.precision for layer in relayq.report(qmod).layers] == ["int8", "int8"]
