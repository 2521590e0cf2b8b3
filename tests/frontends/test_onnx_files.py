"""Where an ONNX model's values come from, and how far it may expand."""

import copy
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import external_data_helper, helper, numpy_helper

import relayq
from relayq.dialects import dialect
from relayq.dialects.specialize import specialize
from relayq.frontends.onnx import expansion
from relayq.ir import ops
from tests import nets, onnx_models
from tests.frontends.test_onnx_graphs import assert_exact, parsed

ONES = {"x": np.ones((1, 4), "float32")}


def test_a_value_for_an_input_with_a_default_is_used_or_refused():
    mod, _ = relayq.from_onnx(source := onnx_models.with_a_default())
    feed, model = {**ONES, "temperature": np.float32(4)}, relayq.build(qmod := relayq.quantize(mod, None, [ONES]))
    assert model.run({**ONES, "label": 3})[0].mean() == 0.5
    for act in (
        lambda: model.run(feed),
        lambda: copy.copy(model).run(feed),
        lambda: relayq.quantize(mod, None, [(feed, 3)]),
        lambda: relayq.calibrate(mod, None, [feed]),
        lambda: relayq.report(qmod, mod, None, [feed]),
    ):
        with pytest.raises(relayq.QuantizationError, match=r"gives 'temperature'.*`shape`"):
            act()
    assert relayq.build(relayq.from_onnx(source, {"temperature": ()})[0]).run(feed)[0].mean() == 0.25


CONSTANT = "k = Constant <value = float[4] {0, 0, 0, 0}> ()"
BRANCH = "t () => (float[4] k) <float[4] k = {0, 0, 0, 0}> {}"
# Each is a graph that adds a tensor to its input, and the way to that tensor.
PLACES = {
    "initializer": ("<float[4] k = {0, 0, 0, 0}> { y = Add(x, k) }", lambda m: m.graph.initializer[0]),
    "attribute": (f"{{ {CONSTANT} y = Add(x, k) }}", lambda m: m.graph.node[0].attribute[0].t),
    "subgraph": (
        f"<bool c = {{1}}> {{ z = If(c) <then_branch = {BRANCH}, else_branch = {BRANCH}> y = Add(x, z) }}",
        lambda m: m.graph.node[0].attribute[0].g.initializer[0],
    ),
    "function": (
        f'{{ y = local.f(x) }} <domain: "local", opset_import: ["": 17]> f (a) => (b) {{ {CONSTANT} b = Add(a, k) }}',
        lambda m: m.functions[0].node[0].attribute[0].t,
    ),
}


def made_external(tensor):
    tensor.CopyFrom(numpy_helper.from_array(np.zeros(4, "float32"), tensor.name))
    external_data_helper.set_external_data(tensor, "data")
    tensor.ClearField("raw_data")


def added(source):
    return nets.in_numpy(relayq.from_onnx(source)[0])(ONES)[0].mean() - 1


@pytest.mark.parametrize("place", PLACES)
def test_external_data_comes_from_the_models_folder_alone(place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, tensor_of = PLACES[place]
    made_external(tensor_of(model := parsed(f"g (float[1, 4] x) => (float[1, 4] y) {text}")))
    for folder, value in ((".", 7), ("blobs", 2)):
        Path(folder).mkdir(exist_ok=True)
        np.full(4, value, "float32").tofile(f"{folder}/data")
    Path("blobs/model").write_bytes(model.SerializeToString())
    with pytest.raises(relayq.QuantizationError, match="doesn't know its folder"):
        relayq.from_onnx(model)

    Path("snapshot").mkdir()
    for name in ("model", "data"):
        Path("snapshot", name).symlink_to(f"../blobs/{name}")
    Path("latest").symlink_to("snapshot")
    assert added("blobs/model") == added("snapshot/model") == added("latest/model") == 2

    Path("blobs/data").unlink()
    Path("blobs/data").symlink_to("../data")
    for path in ("blobs/model", "snapshot/model"):
        with pytest.raises(relayq.QuantizationError, match=r"is a link to .* outside the model's folder"):
            relayq.from_onnx(path)


def test_onnxs_reference_is_given_no_external_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.full(4, 7, "float32").tofile("data")
    model = parsed("g (float[1, 4] x) => (float[1, 4] y) <int64[1] i = {0}> { y = Add(x, k) }")
    made_external(values := onnx.TensorProto())
    attrs = {"domain": "ai.onnx.ml", "keys_int64s": [0, 1, 2, 3], "values_tensor": values}
    model.graph.node.append(helper.make_node("LabelEncoder", ["i"], ["k"], **attrs))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 4))
    with pytest.raises(relayq.QuantizationError, match="LabelEncoder"):
        relayq.from_onnx(model)


def loop(level, body):
    signature = f"b (int64 i{level}, bool c{level}, float[4] u{level}) => (bool d{level}, float[4] v{level})"
    return f"v{level + 1} = Loop(n, yes, u{level + 1}) <body = {signature} {{ d{level} = Identity(c{level}) {body} }}>"


def scan(level, body):
    signature = f"b (float[4] u{level}, float i{level}) => (float[4] v{level})"
    return f"v{level + 1} = Scan(u{level + 1}, items) <num_scan_inputs = 1, body = {signature} {{ {body} }}>"


@pytest.mark.parametrize("outer", [loop, scan])
@pytest.mark.parametrize(("most", "sines"), [(64, 27), (16, 9)], ids=["within the limit", "beyond it"])
def test_nested_loops_share_one_limit(outer, most, sines, monkeypatch):
    monkeypatch.setattr(expansion, "_MAX_NESTED_ITERATIONS", most)
    constants = "int64 n = {3}, bool yes = {1}, float[3] items = {0, 0, 0}"
    body = outer(2, loop(1, scan(0, "v0 = Sin(u0)")))
    mod = assert_exact(parsed(f"g (float[4] u3) => (float[4] v3) <{constants}> {{ {body} }}"))
    graphs = [dialect.read(mod, None, name) for name in dialect.function_names(mod)]
    assert max(sum(node.op_name == "sin" for node in graph.nodes) for graph in graphs) == sines


@pytest.mark.parametrize(
    ("last", "problem"), [("Sin", "inlined, the model has [0-9,]{17} nodes"), ("local.f0", "itself")]
)
def test_functions_that_would_inline_without_end_are_refused(last, problem):
    bodies = [*(f"t = local.f{n + 1}(a) b = local.f{n + 1}(t)" for n in range(40)), f"b = {last}(a)"]
    header = '<domain: "local", opset_import: ["": 17, "local": 1]>'
    functions = " ".join(f"{header} f{n} (a) => (b) {{ {body} }}" for n, body in enumerate(bodies))
    with pytest.raises(relayq.QuantizationError, match=problem):
        relayq.from_onnx(parsed(f"g (float[4] x) => (float[4] y) {{ y = local.f0(x) }} {functions}"))


@pytest.mark.parametrize(("length", "sines"), [(2, 4), (5, 0)])
def test_nested_loops_share_one_limit_when_their_shapes_are_fixed_later(length, sines, monkeypatch):
    body = loop(1, loop(0, "v0 = Sin(u0)")).replace("[4]", "[N]")
    constants = "int64 zero = {0}, bool yes = {1}"
    text = f"g (float[N] u2) => (float[N] v2) <{constants}> {{ s = Shape(u2) n = Gather(s, zero) {body} }}"
    monkeypatch.setattr(ops, "MAX_UNROLLED", 8)
    graph = specialize(dialect.read(assert_exact(parsed(text), [length])), {"u2": [length]})
    assert sum(node.op_name == "sin" for node in graph.nodes) == sines
