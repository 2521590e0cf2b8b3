import copy
import importlib

import numpy as np
import pytest

import relayq
from relayq import compat, examples
from relayq.dialects import dialect
from relayq.ir import ops
from tests import nets

TABLE = np.arange(50, dtype="float32")
GRID = np.arange(12, dtype="float32").reshape(4, 3)
pytestmark = pytest.mark.filterwarnings("ignore::relayq.RelayqWarning")


def imported(body, declared="int64[1, 3] ids", result="float[?, ?]", **constants):
    model = examples.small_model(f"net ({declared}) => ({result} y) {{ {body} }}", table=TABLE, grid=GRID)
    for name, value in {"zero": 0, "one": 1, "yes": True, **constants}.items():
        model.graph.initializer.append(importlib.import_module("onnx").numpy_helper.from_array(np.asarray(value), name))
    for node in model.graph.node:
        node.name = node.output[0]
    return relayq.from_onnx(model)[0]


def from_onnx(*args, **options):
    return relayq.build(imported(*args, **options))


def refused(match=""):
    return pytest.raises(relayq.QuantizationError, match=match or None)


def calling(build, *inputs):
    net = nets.Net()
    variables = [x if isinstance(x, ops.Node) else net.input(*x[:-1], dtype=x[-1]) for x in inputs]
    return relayq.build(net.module(dialect.call(build, variables)))


@pytest.mark.parametrize("declared", ["int64[1, 3] ids", "int32[N, L] ids"])
def test_token_ids(declared):
    model = copy.copy(from_onnx("y = Gather(table, ids)", declared))
    assert [x.tolist() for x in model.run([[-50, -1, 49]])] == [[[0, 49, 49]]]
    for bad in (50, -51):
        for run in (model.run, model.run_dlpack, model.benchmark, model.profile):
            with refused(f"'ids' has the index {bad}, .*'y' .* 50 entries.*-50 to 49"):
                run([[0, bad, 1]])


def test_over_rpc():
    model, session = from_onnx("y = Gather(table, ids)"), importlib.import_module("tvm.rpc").LocalSession()
    assert [x.tolist() for x in model.run([[1, 2, -1]], session)] == [[[1, 2, 49]]]
    with refused("index 50"):
        model.run([[0, 50, 1]], session)


@pytest.mark.parametrize(
    ("dtype", "bad", "words"),
    [
        ("int64", 2**32 + 5, "the index 4294967301"),
        ("int64", -1, "the index -1"),
        ("int64", -(2**63), "a huge or NaN index"),
        ("uint64", 2**64 - 1, "a huge or NaN index"),
        ("float32", np.nan, "a huge or NaN index"),
        ("float32", 4.0, "the index 4"),
    ],
)
def test_a_cast_hides_nothing_from_a_front_ends_embedding(dtype, bad, words):
    net = nets.Net()
    model = relayq.build(net.module(ops.take(ops.const(GRID), ops.cast(net.input(2, dtype=dtype), "int32"), 0)))
    nets.assert_same([GRID[[0, 3]]], model.run([0, 3]))
    with refused(f"'x' has {words}, .* 0 to 3"):
        model.run(np.array([0, bad], dtype))


def test_computed_indices_and_made_up_inputs():
    model = from_onnx("m = Mul(b, k)  j = Add(a, m)  y = Gather(table, j)", "int64[2] a, int64[1] b", "float[2]", k=50)
    assert model.run({"a": [50, 99], "b": [-1]})[0].tolist() == [0, 49]
    with refused("'a' and 'b', the model computes the index 53"):
        model.run({"a": [3, -4], "b": [1]})
    assert model.benchmark(runs=1).runs == 1


def test_a_model_that_clips_its_indices_is_not_checked():
    model = from_onnx("j = Clip(ids, zero, last)  y = Gather(table, j)", last=49)
    assert model.run([[-7, 70, 3]])[0].tolist() == [[0, 49, 3]]
    assert not model._whole.program.checks


@pytest.mark.parametrize(("mode", "expected"), [("clip", [0, 49]), ("wrap", [43, 20]), ("fast", None)])
def test_the_modes_of_take(mode, expected):
    model = calling(lambda x, i: dialect.ops.take(x, i, axis=0, mode=mode), ops.const(TABLE), (2, "int64"))
    if expected:
        assert model.run([-7, 70])[0].tolist() == expected
        return
    assert model.run([-7, 7])[0].tolist() == [43, 7]
    with refused("index 70"):
        model.run([-7, 70])


_UPDATE = np.full((1, 1), 99, "float32")
# Each has a last index that is good, and one that is not.
_OPS = {
    "GatherElements": ("y = GatherElements(x, i)", [[-4, 0, 3]], [[0, 0, 4]]),
    "GatherND": ("y = GatherND(x, i)", [[3, -3]], [[0, 3]]),
    "ScatterElements": ("y = ScatterElements(x, i, u)", [[-4]], [[4]]),
    "ScatterND": ("v = Squeeze(u, first)  y = ScatterND(x, i, v)", [[-1, 2]], [[0, -4]]),
    "after CumSum": ("c = CumSum(i, one)  y = Gather(x, c)", [[1, 1, 1]], [[2, 1, 1]]),
    "after a layer": ("f = Cast <to = 1> (i)  m = MatMul(f, u)  j = Cast <to = 7> (m)  y = Gather(x, j)", [[0]], [[1]]),
    "ReverseSequence": ("l = Squeeze(i, first)  y = ReverseSequence(x, l)", [[4, 1, 2]], [[5, 1, 2]]),
}


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["4, 3", "A, B"])
@pytest.mark.parametrize(("body", "good", "bad"), _OPS.values(), ids=_OPS)
def test_onnx_ops(body, good, bad, shape):
    declared = f"float[{shape}] x, int64[1, {len(good[0])}] i"
    model = from_onnx(body, declared, u=_UPDATE, first=[0])
    proto = examples.small_model(f"net ({declared}) => (float[?, ?] y) {{ {body} }}")
    feed, constants = {"x": GRID, "i": np.array(good)}, {"u": _UPDATE, "first": np.array([0]), "one": np.array(1)}
    reference = importlib.import_module("onnx.reference").ReferenceEvaluator(proto)
    if "Reverse" not in body:
        nets.assert_same(reference.run(None, feed | constants), model.run(feed))
    assert model.run(feed)[0].size
    with refused("'y.*looks up"):
        model.run({"x": GRID, "i": bad})


def test_a_sequence_length_beyond_the_steps():
    weights = {"w": GRID[None, :1], "r": _UPDATE[None]}
    model = from_onnx("y = RNN <hidden_size = 1> (x, w, r, , n)", "float[2, 1, 3] x, int32[1] n", **weights)
    assert model.run({"x": np.ones((2, 1, 3)), "n": [1]})[0].ravel().tolist() == pytest.approx([np.tanh(3), 0])
    with refused("'n' has the index 3"):
        model.run({"x": np.ones((2, 1, 3)), "n": [3]})


def test_tvms_own_gathers_and_scatters():
    is_relay, data, one = compat.HAS_RELAY, ops.const(GRID), ops.const(_UPDATE)
    gather = (lambda x, i: dialect.ops.gather(x, 0, i)) if is_relay else dialect.ops.gather_elements
    several = (
        (lambda x, i: dialect.ops.adv_index([x, i])) if is_relay else lambda x, i: dialect.ops.index_tensor(x, [i])
    )
    pair = (2, 1, "int64") if is_relay else (1, 2, "int64")
    cases = [
        (calling(gather, ops.const(GRID[:, :1]), (1, 1, "int64")), [-1], 9),
        (calling(several, data, (1, "int64")), [-1], 30),
        (calling(dialect.ops.gather_nd, data, pair), [1, -1], 5),
        (calling(dialect.ops.scatter_elements, data, (1, 1, "int64"), one), [-1], 66 - 9 + 99),
        (calling(dialect.ops.scatter_nd, data, pair, ops.reshape(one, (1,))), [1, -1], 66 - 5 + 99),
    ]
    for model, good, total in cases:
        shape = model.inputs["x"][0]
        assert model.run(np.reshape(good, shape))[0].sum() == total
        with refused(f"index {10**9}"):
            model.run(np.reshape([*good[:-1], 10**9], shape))


@pytest.mark.slow
@pytest.mark.parametrize(
    "rest", ["y = Identity(g)", "n = NonZero(g)  y = Cast <to = 1> (n)"], ids=["once", "per shape"]
)
@pytest.mark.parametrize("indices", [2, -3, [2, -3]])
def test_constant_indices_on_a_dynamic_axis(indices, rest):
    model = from_onnx(f"e = Gather(x, i)  g = Reshape(e, flat)  {rest}", "float[L] x", i=indices, flat=[-1])
    assert model.run([1, 2, 3])[0].size == np.size(indices)
    with refused("'e'"):
        model.run([1, 2])


_BRANCH = """y = If(c) <then_branch = t () => (float[1] a) { a = Gather(table, i) },
                        else_branch = f () => (float[1] b) { b = Cast <to = 1> (i) }>"""


def test_only_the_branch_that_is_taken_counts():
    model = from_onnx(_BRANCH, "int64[1] i, bool c", "float[1]")
    assert model.run({"i": [70], "c": False})[0].tolist() == [70]
    with refused("index 70"):
        model.run({"i": [70], "c": True})


def test_calibration_refuses_what_a_run_would():
    body = _BRANCH.replace("a = Gather(table, i)", "e = Gather(grid, i)  a = MatMul(e, w)").replace(
        "b = Cast <to = 1> (i)", "b = Identity(u)"
    )
    mod = imported(body, "int64[1] i, bool c", w=GRID[:3, :1], u=_UPDATE)
    samples = [{"i": [3], "c": True}, {"i": [4], "c": False}]
    assert relayq.build(relayq.quantize(mod, dataset=samples)).run(samples[1])[0].item() == 99
    with refused("index 4"):
        relayq.quantize(mod, dataset=[*samples, {"i": [4], "c": True}])


@pytest.mark.slow
@pytest.mark.parametrize("limit", [4, 1000], ids=["unrolled", "as a loop"])
def test_a_loop_that_ends_on_data(limit):
    body = """go = Less(start, end)
        last, y = Loop(limit, go, start) <body = b (int64 n, bool c, int64 at) => (bool d, int64 next, float item) {
            item = Gather(table, at)  next = Add(at, one)  d = Less(next, end) }>"""
    model = from_onnx(body, "int64 start, int64 end", "float[?]", limit=limit)
    assert model.run({"start": 48, "end": 50})[0].tolist() == [48, 49]
    with refused("index 5[01], .*last/.*/Gather"):
        model.run({"start": 48, "end": 52})


def test_a_loop_over_a_dynamic_length():
    body = """last, y = Scan(zero, steps) <num_scan_inputs = 1,
        body = b (int64 at, int64 step) => (int64 next, float item) {
        next = Add(at, step)  item = Gather(table, next) }>"""
    model = from_onnx(body, "int64[L] steps", "float[?]")
    assert model._whole.program
    assert model.run([20, 20, -40])[0].tolist() == [20, 40, 0]
    assert model.run(np.zeros(0))[0].tolist() == []
    with refused("index 60, .*last/.*/Gather"):
        model.run([20, 40, -40])


@pytest.mark.slow
def test_after_a_shape_that_depends_on_data():
    model = from_onnx("j = Compress(ids, keep)  y = Gather(table, j)", "int64[2] ids, bool[2] keep", "float[?]")
    assert model.run({"ids": [3, 70], "keep": [True, False]})[0].tolist() == [3]
    assert model.run({"ids": [3, 70], "keep": [False, False]})[0].tolist() == []
    with refused("index 70"):
        model.run({"ids": [3, 70], "keep": [True, True]})


def test_a_refused_run_leaves_a_session_as_it_was():
    body = "e = Gather(table, ids)  y = Concat <axis = 1> (past, e)"
    session = from_onnx(body, "int64[B, L] ids, float[B, P] past").session({"y": "past"})
    for bad, good, expected in (([[70], [1]], [[1]], [1]), ([[70]], [[2]], [1, 2])):
        with refused("index 70"):
            session.run({"ids": bad})
        assert [x.tolist() for x in session.run({"ids": good})] == [[expected]]
