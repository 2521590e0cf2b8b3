"""Passes are verified, and their graphs can be read."""

import numpy as np
import pytest

import relayq
from relayq.compiler.passes.attention import fuse_attention
from relayq.ir import Graph, Symbol, ops
from relayq.ir.passes.manager import Pass, run_passes
from relayq.ir.quantization import QuantType, Storage
from tests import nets

X = ops.var("x", (2, 3))
GRAPH = Graph.of([X], [nets.relu(X)])


def through(out_type):
    return ops.cast(ops.StorageCast((X,), out_type=out_type, lowest=0), "float32")


@pytest.mark.parametrize(
    ("result", "fault"),
    [
        (ops.cast(X, "int32"), "the output .* became"),
        (ops.transpose(X, (1, 0)), "the output .* became"),
        (ops.add(X, ops.var("stray", (3,))), "'stray'.* is no input"),
        (through(QuantType(Storage("int8", 12))), "can't store 12-bit integers"),
        (through(QuantType(Storage(), zero_point=128)), "can't store its zero point"),
        (through(QuantType.of(np.ones((3, 1)))), r"scales of shape \(3, 1\)"),
        (through(QuantType.of(np.array(np.nan))), "negative or NaN"),
    ],
)
def test_a_faulty_pass_is_named(result, fault):
    passes = [Pass("fine", lambda graph: graph), Pass("faulty", lambda graph: graph.with_outputs([result]))]
    with pytest.raises(relayq.VerificationError, match=f"After the pass faulty of test, .*{fault}"):
        run_passes("test", passes, GRAPH)


def test_what_a_pass_removes_stays_away():
    removing = Pass("drop_relu", lambda graph: graph.with_outputs([X]), lambda node: isinstance(node, ops.Relu))
    assert run_passes("test", [removing], GRAPH).outputs == (X,)
    with pytest.raises(relayq.VerificationError, match=r"After the pass undo of test.*drop_relu removes"):
        run_passes("test", [removing, Pass("undo", lambda graph: GRAPH)], GRAPH)


def test_a_graph_prints_readably():
    x = ops.var("x", (1, 2, Symbol("width")))
    layer = ops.conv(x, ops.const(np.ones((4, 2, 3)), "float32"), strides=[2], padding=[1]).named("stem\n")
    stored = ops.StorageCast((ops.multiply(layer, 2),), out_type=QuantType.of(np.array(0.5), -3), lowest=-128)
    shape = "[1, 4, (width - 1) // 2 + 1]"
    assert str(Graph.of([x], [stored])).splitlines() == [
        "graph {",
        "  %0 = input: float32[1, 2, width]  # 'x'",
        "  %1 = nn.conv1d(%0, const float32[4, 2, 3], strides=(2,), padding=(1, 1), dilation=(1,), groups=1): "
        f"float32{shape}  # 'stem\\n'",
        f"  %2 = multiply(%1, float32(2.0)): float32{shape}",
        f"  %3 = relayq.storage_cast(%2, lowest=-128): int8{shape}{{int8, per tensor, scale 0.5, zero point -3}}",
        "  return %3",
        "}",
    ]


def test_one_switch_dumps_every_pass(mod, tmp_path, monkeypatch):
    monkeypatch.setenv("RELAYQ_DUMP", str(tmp_path / "new"))
    relayq.build(relayq.quantize(mod))
    dumps = {path.stem.split("-", 2)[2]: path.read_text() for path in sorted((tmp_path / "new").iterdir())}
    order = ["prepare-start", "prepare-fold_scales", "quantize-realize", "compile-decompose", "compile-channels_last"]
    assert [label for label in dumps if label in order] == order
    assert ["relayq.conv" in dumps[label] for label in order] == [False, False, True, False, False]
    assert ["relayq.storage_cast" in dumps[label] for label in order] == [False, False, False, True, False]


def test_the_dump_says_why_attention_is_not_fused(tmp_path, monkeypatch):
    monkeypatch.setenv("RELAYQ_DUMP", str(tmp_path))
    query, key, value = inputs = [ops.var(name, (2, 8, 8)) for name in "qkv"]
    weights = ops.softmax(ops.matmul(query, key), -1).named("weights")
    graph = Graph.of(inputs, [ops.matmul(weights, value), weights])
    assert fuse_attention(graph, lambda node: True) is graph
    [dump] = tmp_path.glob("*-mismatches.txt")
    assert dump.read_text() == (
        "The attention at 'weights' is not fused: it has attention weights that something else reads.\n"
    )
