import numpy as np
import pytest
from onnx import numpy_helper

import relayq
from relayq import examples
from relayq.dialects import dialect
from relayq.ir import Symbol
from tests import nets

SHAPES = [(2, 3, 4), (2, 0, 4), (0, 3, 4), (2, 3, 0)]
CONSTANTS = {"axis": 1, "zero": [0], "one": [1], "two": [2], "back": [-1], "far": [1 - 2**63], "twice": [1, 2, 1]}
_NOTHING = "t = Slice(x, two, far, two, one)"
CASES = {
    "cumsum": ("y = CumSum <exclusive = 1> (x, axis)", lambda x: x.cumsum(1) - x),
    "flip": ("y = Slice(x, back, far, one, back)", lambda x: x[:, ::-1]),
    "backward from the first": ("y = Slice(x, zero, far, one, back)", lambda x: x[:, :1]),
    "tile of nothing": (f"{_NOTHING}  y = Tile(t, twice)", lambda x: np.tile(x[..., :0], (1, 2, 1))),
    "sum of nothing": (f"{_NOTHING}  y = ReduceSum(t, two)", lambda x: x[..., :0].sum(2, keepdims=True)),
    "joined with nothing": (f"{_NOTHING}  s = Sin(t)  y = Concat <axis = 2> (s, x)", lambda x: x),
    "top 0": ("y, i = TopK <axis = 1> (x, zero)", lambda x: x[:, :0]),
}
# Keeps the columns whose first element is positive, so that their number depends on the data.
_CHOSEN = """r = Gather(w, zero)  c = Gather <axis = 2> (r, zero)  f = Reshape(c, back)  n = Neg(f)  p = Greater(f, n)
    x = Compress <axis = 1> (w, p)"""


def imported(body, declared="float[A, B, C] x"):
    model = examples.small_model(f"net ({declared}) => (float[?, ?, ?] y) {{ {body} }}")
    model.graph.initializer.extend(numpy_helper.from_array(np.array(x), name) for name, x in CONSTANTS.items())
    return relayq.from_onnx(model)[0]


def counting(shape):
    return np.arange(1, np.prod(shape) + 1, dtype="float32").reshape(shape)


@pytest.mark.parametrize(("body", "expected"), CASES.values(), ids=CASES)
def test_one_build_serves_empty_axes(body, expected):
    model = nets.built(imported(body), tvm_ops=True)
    for x in map(counting, SHAPES):
        nets.assert_same([expected(x)], model.run(x))


@pytest.mark.parametrize(("op", "expected"), [("cumsum", np.cumsum), ("prod", np.prod), ("argmax", np.argmax)])
def test_tvms_own_ops(op, expected):
    net = nets.Net()
    result = dialect.call(lambda x: getattr(dialect.ops, op)(x, 1), [net.input(Symbol("a"), Symbol("b"), 2)])
    model = nets.built(net.module(result), tvm_ops=True)
    for x in map(counting, [(2, 3, 2), (0, 3, 2), (2, 0, 2)]):
        if op == "argmax" and not x.shape[1]:
            with pytest.raises(relayq.QuantizationError, match="'x' is 0"):
                model.run(x)
        else:
            np.testing.assert_array_equal(model.run(x)[0], expected(x, 1))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::relayq.RelayqWarning")
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = ReduceSum(x, one)", lambda x: x.sum(1, keepdims=True)),
        ("t = Transpose <perm = [0, 2, 1]> (x)  y = MatMul(t, x)", lambda x: x.swapaxes(1, 2) @ x),
        ("y = CumSum(x, axis)", lambda x: x.cumsum(1)),
    ],
    ids=["sum", "product", "cumsum"],
)
def test_an_axis_that_the_data_leaves_empty(body, expected):
    model, w = relayq.build(imported(f"{_CHOSEN}  {body}", "float[2, 3, 4] w")), counting((2, 3, 4))
    nets.assert_same([expected(w)], model.run(w))
    nets.assert_same([expected(w[:, :0])], model.run(-w))


@pytest.mark.slow
def test_more_than_the_data_leaves_is_refused():
    model = relayq.build(imported(f"{_CHOSEN}  y, i = TopK <axis = 1> (x, two)", "float[2, 3, 4] w"))
    nets.assert_same([(w := counting((2, 3, 4)))[:, :0:-1]], model.run(w))
    w[:, 1:] = -1
    with pytest.raises(relayq.QuantizationError, match="at 'y' it needs a size of 2 where there is 1"):
        model.run(w)
