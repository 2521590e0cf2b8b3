"""Dimensions are expressions, which follow from those of the inputs on either TVM."""

import itertools

import numpy as np
import pytest

import relayq
from relayq.compat import HAS_RELAY
from relayq.dialects import dialect
from relayq.dialects.specialize import specialize
from relayq.ir import Graph, Symbol, composites, dims, ops
from relayq.ir.reference import evaluate
from tests import nets

PAST, LENGTH = Symbol("past"), Symbol("length")


def test_arithmetic_is_simplified():
    assert PAST + LENGTH == LENGTH + PAST
    assert (PAST + LENGTH) - PAST == LENGTH
    assert (LENGTH + 3) - LENGTH == 3
    assert LENGTH * 12 // 4 == 3 * LENGTH
    assert dims.are_equal((LENGTH + 1) // 2, (LENGTH - 1) // 2 + 1)
    assert not dims.are_equal(LENGTH // 2, (LENGTH + 1) // 2)
    assert Symbol() != Symbol()


def test_expressions_keep_their_values_and_print_as_python(graph_seed):
    rng, values = np.random.default_rng(graph_seed), [(PAST, lambda p, n: p), (LENGTH, lambda p, n: n)]
    for op in rng.choice(["+", "-", "*", "//", "max", "min"], 8):
        (a, f), (b, g), k = *(values[i] for i in rng.integers(len(values), size=2)), int(rng.integers(1, 6))
        b, g = (k, lambda p, n, k=k: k) if op == "//" or k < 3 else (b, g)
        values.append((dims.combine(op, a, b), lambda p, n, op=op, f=f, g=g: dims.combine(op, f(p, n), g(p, n))))
    for (dim, function), past, length in itertools.product(values, (0, 1, 7), (0, 5, 64)):
        expected = function(past, length)
        assert dims.substitute(dim, {PAST: past, LENGTH: length}) == expected
        assert eval(str(dim), {"past": past, "length": length}) == expected


def test_bounds():
    kept = Symbol(most=100)
    assert dims.upper_bound((kept - 1) // 2 + 1) == 50
    assert dims.upper_bound(kept + LENGTH) is None


def open_net():
    net = nets.Net()
    past, new = net.input(1, 4, PAST), net.input(1, 4, LENGTH)
    both = ops.concatenate([past, new], 2)
    return net, composites.pool("max", net.conv(both, 8, strides=[2]), [2], padding=[1, 0])


def test_a_module_is_read_with_its_expressions():
    """Relay's `Any` has forgotten them, and the symbols' names too."""
    net, result = open_net()
    graph = dialect.read(net.module(result))
    past, length = (x.shape[2] for x in graph.inputs)
    assert (str(past), str(length)) == (("x[2]", "y[2]") if HAS_RELAY else ("past", "length"))
    assert graph.outputs[0].shape == (1, 8, (past + length - 1) // 2 + 1)


@pytest.mark.parametrize(("past", "length"), [(1, 1), (6, 1), (3, 8)])
def test_fixing_shapes_needs_no_trip_through_tvm(past, length, monkeypatch):
    net, result = open_net()
    model = relayq.build(net.module(result))
    feed = {"x": np.ones((1, 4, past), "float32"), "y": -np.ones((1, 4, length), "float32")}
    monkeypatch.setattr(dialect, "write", None)
    monkeypatch.setattr(dialect, "read", None)
    assert nets.sqnr(evaluate(Graph.of(net.inputs, [result]), feed), model.run(feed)) > 100


def test_shapes_that_a_model_can_not_take_are_named():
    net = nets.Net()
    x, y = net.input(LENGTH, PAST), net.input(LENGTH, 16)
    graph = Graph.of(net.inputs, [ops.add(net.dense(y), ops.dense(x, net.weights(16, 8)).named("head"))])
    with pytest.raises(relayq.QuantizationError, match="Dimension length is 2 in one input, and 3 in another"):
        specialize(graph, {"x": (2, 8), "y": (3, 16)})
    with pytest.raises(relayq.QuantizationError, match=r"'x' of \(2, 9\).*at 'head'.*inner dimensions.*9 and 8"):
        specialize(graph, {"x": (2, 9), "y": (2, 16)})


def test_a_dimension_that_depends_on_data_has_a_bound():
    net = nets.Net()
    select = dialect.ops.argwhere if HAS_RELAY else dialect.ops.nonzero
    [found] = dialect.read(net.module(dialect.call(select, [net.input(3, 5)]))).outputs
    assert max(map(dims.upper_bound, found.shape)) == 15
    assert not found.is_static


@pytest.mark.filterwarnings("ignore:.*virtual machine")
def test_dynamic_shapes_beside_ones_that_depend_on_data():
    ir = dialect.ops
    if HAS_RELAY:
        x = ir.var("x", shape=(ir.Any(), 4))
        mod = ir.Function([x], ir.Tuple([ir.argwhere(x), ir.reshape(x, (-1, 2))]))
    else:
        from tvm import ir as core
        from tvm import relax

        x, builder = relax.Var("x", relax.TensorType((n := core.Var("n", "int64"), 4), "float32")), relax.BlockBuilder()
        with builder.function("main", [x]):
            found = builder.match_cast(ir.nonzero(x), relax.TensorType((2, core.Var("count", "int64")), "int64"))
            found = builder.emit(ir.permute_dims(found))
            builder.emit_func_output((found, builder.emit(ir.reshape(x, (2 * n, 2)))))
        mod = builder.get()
    data = np.arange(12, dtype="float32").reshape(3, 4) % 3
    nets.assert_same([data.reshape(6, 2)], (results := relayq.build(mod).run(data))[1:])
    assert results[0].tolist() == np.argwhere(data).tolist()
