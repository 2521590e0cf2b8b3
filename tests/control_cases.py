"""Small ONNX models whose shapes, branches or loops depend on data, each with requests that go different ways."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

INTEGERS = {"zero": 0, "one": 1, "two": 2, "first": [0], "second": [1], "last": [-1], "end": [2**63 - 1]}


def model_of(text, **shapes):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(0, 0.3, shape).astype("float32") for name, shape in shapes.items()}
    arrays |= {name: np.array(value) for name, value in INTEGERS.items()} | {"yes": np.array(True)}
    words = set(text.replace("(", " ").replace(")", " ").replace(",", " ").split())
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in arrays.items() if name in words)
    for node in model.graph.node:
        node.name = node.output[0]
        node.input[:] = ["" if name == "none" else name for name in node.input]
    return model


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def _rows(*counts, **others):
    return [{"x": normal(count, 8), **{name: np.array(x) for name, x in others.items()}} for count in counts]


CASES = {
    "a predicted length": (
        model_of(
            """n (float[L,8] x, int64 n) => (float[T,4] y, float[1,4] z) {
            r = Range(zero, n, one)  k = Shape(x)  l = Gather(k, zero)  i = Mod(r, l)  g = Gather(x, i)
            y = MatMul(g, w)  z = ReduceSum(y, first) }""",
            w=(8, 4),
        ),
        [*_rows(3, n=5), *_rows(2, n=4000), *_rows(5, n=1), *_rows(3, n=0)],
    ),
    "a shape that is an input": (
        model_of(
            """n (float[6,8] x, int64[2] s) => (float[A,B] y) {
            h = MatMul(x, w)  r = Reshape(h, s)  y = Softmax(r) }""",
            w=(8, 4),
        ),
        [*_rows(6, s=[2, 12]), *_rows(6, s=[-1, 3]), *_rows(6, s=[0, 4])],
    ),
    "a measured tensor joined to an earlier one": (
        model_of(
            """n (float[L,8] x) => (float[T,8] y) {
            h = MatMul(x, w)  a = Abs(h)  s = ReduceSum <keepdims = 0> (a)  n = Cast <to = 7> (s)
            r = Range(zero, n, one)  k = Shape(x)  l = Gather(k, zero)  i = Mod(r, l)  g = Gather(x, i)
            y = Concat <axis = 0> (g, h) }""",
            w=(8, 8),
        ),
        _rows(2, 40, 1),
    ),
    "branches of different shapes": (
        model_of(
            """n (float[L,8] x, bool c) => (float[A,B] y, float[L,8] z) {
            y, z = If(c) <then_branch = t () => (float[L,4] a, float[L,8] b) { a = MatMul(x, w)  b = Relu(x) },
                else_branch = f () => (float[T,8] d, float[L,8] e) {
                    e = MatMul(x, v)  d = Concat <axis = 0> (e, x) }> }""",
            w=(8, 4),
            v=(8, 8),
        ),
        [*_rows(3, c=True), *_rows(3, 50, c=False), *_rows(0, c=True)],
    ),
    "branches with their own requirements": (
        model_of(
            """n (float[L,8] x, float[P,8] p, bool c) => (float[L,8] y) {
            y = If(c) <then_branch = t () => (float[L,8] a) { j = Concat <axis = 1> (x, p)  a = MatMul(j, w) },
                else_branch = f () => (float[L,8] b) { b = MatMul(x, v) }> }""",
            w=(16, 8),
            v=(8, 8),
        ),
        [*_rows(3, p=normal(3, 8) + 1, c=True), *_rows(30, p=normal(0, 8), c=False)],
    ),
    "a branch that the shape doesn't fit": (
        model_of(
            """n (float[1,2,L] x) => (float[1,2,1] y) { s = Shape(x)  l = Gather(s, two)  c = Greater(l, two)
            y = If(c) <then_branch = t () => (float[1,2,1] a) { k = Conv(x, w)  a = GlobalAveragePool(k) },
                else_branch = f () => (float[1,2,1] b) { b = GlobalAveragePool(x) }> }""",
            w=(2, 2, 3),
        ),
        [{"x": normal(1, 2, length)} for length in (9, 1, 3)],
    ),
    "a length within nested branches": (
        model_of(
            """n (float[4,8] x, int64 n) => (float[T,8] y) { c = Greater(n, zero)
            y = If(c) <then_branch = t () => (float[T,8] a) { d = Greater(n, two)
                a = If(d) <then_branch = u () => (float[T,8] e) {
                        k = Unsqueeze(n, first)  g = Slice(x, first, k)  e = MatMul(g, w) },
                    else_branch = g () => (float[4,8] h) { h = MatMul(x, v) }> },
                else_branch = f () => (float[4,8] b) { b = Neg(x) }> }""",
            w=(8, 8),
            v=(8, 8),
        ),
        [*_rows(4, n=3), *_rows(4, n=1), *_rows(4, n=-1)],
    ),
    "a loop that ends on data": (
        model_of(
            """n (float[L,8] x, float limit) => (float[L,8] y, float[N,L,8] steps) { start = Abs(x)
            y, steps = Loop(none, yes, start) <body = b (int64 i, bool go, float[L,8] s) =>
                (bool again, float[L,8] t, float[L,8] item) { m = MatMul(x, w)  a = Abs(m)  t = Add(s, a)
                    item = MatMul(t, w)  top = ReduceMax <keepdims = 0> (t)  again = Less(top, limit) }> }""",
            w=(8, 8),
        ),
        [*_rows(2, limit=np.float32(10)), *_rows(5, limit=np.float32(700)), *_rows(1, limit=np.float32(0))],
    ),
    "a state that grows": (
        model_of(
            """n (float[L,8] x, int64 n) => (float[T,8] y) {
            y = Loop(n, yes, x) <body = b (int64 i, bool go, float[S,8] s) => (bool again, float[U,8] t) {
                mean = ReduceMean <axes = [0]> (s)  m = MatMul(mean, w)  t = Concat <axis = 0> (m, s)
                again = Identity(go) }> }""",
            w=(8, 8),
        ),
        [*_rows(2, n=3), *_rows(1, n=300), *_rows(3, n=0)],
    ),
    "nested loops that swap their state": (
        model_of(
            """n (float[L,8] x, int64 n) => (float[L,8] y, float[L,8] z) { other = Neg(x)
            y, z = Loop(n, yes, x, other) <body = b (int64 i, bool go, float[L,8] p, float[L,8] q) =>
                (bool again, float[L,8] r, float[L,8] s) { again = Identity(go)  r = Identity(q)
                    s = Loop(i, yes, p) <body = c (int64 j, bool on, float[L,8] u) => (bool more, float[L,8] v) {
                        more = Identity(on)  m = MatMul(u, w)  v = Tanh(m) }> }> }""",
            w=(8, 8),
        ),
        [*_rows(2, n=4), *_rows(3, n=1), *_rows(1, n=0)],
    ),
    "a branch and a length in each iteration": (
        model_of(
            """n (float[L,8] x) => (float[1,8] y) { k = Shape(x)  l = Gather(k, zero)  start = ReduceSum(x, first)
            y = Loop(l, none, start) <body = b (int64 i, bool go, float[1,8] s) => (bool again, float[1,8] t) {
                again = Identity(go)  odd = Mod(i, two)  c = Equal(odd, one)
                t = If(c) <then_branch = u () => (float[1,8] a) {
                        e = Unsqueeze(i, first)  g = Slice(x, first, e)  m = MatMul(g, w)  r = ReduceSum(m, first)
                        a = Add(s, r) },
                    else_branch = f () => (float[1,8] d) { d = Tanh(s) }> }> }""",
            w=(8, 8),
        ),
        _rows(4, 60, 1),
    ),
    "each row over the last": (
        model_of("n (float[L,8] x) => (float[L,8] y) { l = Slice(x, last, end)  y = Div(x, l) }"),
        _rows(5, 1, 0),
    ),
    "attention whose mask broadcasts": (
        model_of(
            """n (float[B,L,8] x, float[C,Q,K] mask) => (float[D,M,8] y) {
            q = MatMul(x, w)  k = Transpose <perm = [0, 2, 1]> (x)  s = MatMul(q, k)  t = Add(s, mask)
            p = Softmax(t)  y = MatMul(p, x) }""",
            w=(8, 8),
        ),
        [
            {"x": normal(*x, 8), "mask": normal(*mask)}
            for x, mask in (((2, 5), (2, 5, 5)), ((1, 5), (3, 1, 5)), ((2, 4), (1, 4, 1)), ((2, 1), (2, 3, 1)))
        ],
    ),
}
