"""What the kit runs: the kernels' tests, and networks with seeded weights."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import relayq
from relayq.dialects.dynamic_ops import with_shape_ops
from relayq.dialects.specialize import specialize
from relayq.dialects.tensor import of
from relayq.formats.quantized import read_lowered
from relayq.ir import Array, Graph, Node, Symbol, composites, ops
from relayq.ir.reference import evaluate
from relayq.ir.shapes import sizes
from tests import decoders, dynamic_cases, edge_values, kernel_cases, nets
from tests.compiler.dynamic_shapes import test_attention
from tests.gpu import cases as gpu_cases

_BATCHES = (1, 32)
_SAMPLES = 3  # which a larger batch repeats, so that the kit stays small
# Float sums differ in their last bit, so some values are rounded a step apart.
_AFTER_FLOAT_SUMS = {"db": 40.0}
# In a decoder, each such step changes how the next layers round. Once all round anew, right results are 39 dB apart.
_AFTER_MANY_ROUNDINGS = {"db": 35.0}
# Weights repeat after so many rows, and a cache after so many positions, so that they compress. No tile has this size.
_PERIOD = 127


@dataclass(frozen=True)
class Job:
    name: str
    graph: Graph
    feed: dict[str, Array]
    expected: Sequence[Array]
    tolerances: Sequence[dict[str, float]] = ()  # of each output: "rtol" and "atol", or "db". By default, none.
    batch: int | None = None  # to which the first axis of the feed and of the results is repeated
    peer: dict[str, Any] | None = None  # the same network for PyTorch. Only a job that has one is timed.
    in_session: bool = False  # whether the outputs hold their pasts already, and the logits are the last token's
    is_cold: bool = False  # whether it is bound by its weights, and so is timed with none of them in the cache


class _Net(nets.Net):
    def const(self, *shape: int, mean: float = 0, spread: float = 1) -> Node:
        distinct = (min(shape[0], _PERIOD), *shape[1:]) if len(shape) > 1 else shape
        return ops.const(np.resize(self.rng.normal(mean, spread, distinct).astype("float32"), shape))


def _graph(mod: Any) -> Graph:
    graph = with_shape_ops(read_lowered(mod, None))
    assert isinstance(graph, Graph)
    return graph


def _exact(name: str, mod: Any) -> Job:
    _, feed, expected = kernel_cases.with_results(mod)
    return Job(name, _graph(mod), feed, expected)


def with_open_shapes(name: str, case: Any, values: Sequence[int], tolerances: Sequence[dict[str, float]] = ()) -> Job:
    feed = case.feed(*values)
    return Job(f"open {name} at {tuple(values)}", _graph(case.mod), feed, case.expected(feed), tolerances)


def kernel_tests() -> Iterator[Job]:
    for name, make in (kernel_cases.CASES | gpu_cases.CASES).items():
        yield _exact(name, make())
    for group in edge_values.GROUPS:
        names, mod, feed = edge_values.case(group)
        expected = nets.in_numpy(mod)(feed)
        yield Job(
            f"edge values, {group}", _graph(mod), feed, expected, list(map(edge_values.tolerance, names, expected))
        )
    for name in dynamic_cases.CASES:
        yield with_open_shapes(name, dynamic_cases.case(name), (3, 5, 17))
    for rows in (3, 130):
        yield with_open_shapes("rows", gpu_cases.open_rows(), (rows,))
    grouped = gpu_cases.in_groups(Symbol("rows"), gpu_cases.GROUPED + gpu_cases.OTHER_GROUPED)
    graph, feed = _graph(grouped), gpu_cases.feed_in_groups(grouped, _SAMPLES)
    expected = nets.in_numpy(grouped)(feed)
    for rows in (1, 3, 17, 4200):  # one for each kernel
        yield Job(f"groups, {rows} rows", graph, feed, expected, [{"db": 125.0}] * len(expected), rows)
    attention = dynamic_cases.Case(*dynamic_cases.module_of(test_attention.causal_and_grouped, nets.Net()))
    for values in [(1, 1, 300), (2, 67, 131)]:
        yield with_open_shapes("attention", attention, values, [{"rtol": 0, "atol": 2e-5}])


def resnet(depths: Sequence[int], is_bottleneck: bool, width: int = 64, side: int = 224) -> Any:
    net = _Net()
    x = nets.relu(net.conv(net.input(Symbol("batch"), 3, side, side), width, 7, "stem", strides=[2]))
    x = composites.pool("max", x, (3, 3), (2, 2), (1,))
    for stage, depth in enumerate(depths):
        for number in range(depth):
            name, inner, stride, y = f"{stage + 1}.{number}", width << stage, 2 if stage and not number else 1, x
            layers = [(inner, 1, 1), (inner, 3, stride), (4 * inner, 1, 1)]
            for turn, (channels, size, step) in enumerate(layers if is_bottleneck else [layers[1], (inner, 3, 1)]):
                y = net.conv(nets.relu(y) if turn else y, channels, size, f"{name}.conv{turn + 1}", strides=[step])
            if y.shape != x.shape:
                x = net.conv(x, y.shape[1], 1, f"{name}.shortcut", strides=[stride])
            x = nets.relu(ops.add(x, y))
    return net.module(net.dense(ops.reduce(ops.Mean, x, [2, 3], keepdims=False), 1000, "head"))


@sizes.tracking()
def transformer(layers: int, width: int, heads: int) -> Any:
    """BERT's blocks, on embedded tokens."""
    net, batch, tokens = _Net(), Symbol("batch"), Symbol("tokens")

    def norm(x: Node, y: Node) -> Node:
        gamma, beta = net.const(width, mean=1, spread=0.1), net.const(width, spread=0.1)
        return ops.make("nn.layer_norm", ops.add(x, y), gamma, beta, epsilon=1e-5)

    x = net.input(batch, tokens, width)
    for number in range(layers):
        query, key, value = (
            of(net.dense(x, width, f"{number}.{part}"))
            .reshape(batch, tokens, heads, width // heads)
            .transpose(0, 2, 1, 3)
            for part in ("query", "key", "value")
        )
        weights = test_attention.softmax(query.matmul(key.swapped(), "") * (width // heads) ** -0.5)
        mixed = weights.matmul(value, "").transpose(0, 2, 1, 3).reshape(batch, tokens, width)
        x = norm(x, net.dense(mixed.node, width, f"{number}.out"))
        x = norm(x, net.dense(composites.gelu(net.dense(x, 4 * width, f"{number}.up")), width, f"{number}.down"))
    return net.module(x)


def network(name: str, peer: dict[str, Any], shapes: Sequence[Sequence[int]]) -> Iterator[Job]:
    """One quantized module at each shape of its input, so that all share their weights."""
    rng, (kind, *arguments) = np.random.default_rng(0), peer.values()
    mod = resnet(*arguments) if kind == "resnet" else transformer(*arguments)
    dataset = [rng.standard_normal((1, *shapes[0][1:]), "float32") for _ in range(4)]
    with relayq.qconfig(**nets.NO_FLOOR if dataset else {}):
        graph = _graph(relayq.quantize(mod, dataset=dataset))

    @functools.cache
    def samples(*shape: int) -> tuple[dict[str, Array], list[Array]]:
        feed = {"x": rng.standard_normal((_SAMPLES, *shape), "float32")}
        return feed, evaluate(specialize(graph, {"x": feed["x"].shape}), feed)

    for batch, *shape in shapes:
        fixed, tolerances = specialize(graph, {"x": (batch, *shape)}), [_AFTER_FLOAT_SUMS] * (kind == "transformer")
        label = f"{name}, {batch} x {shape[0]} tokens" if kind == "transformer" else f"{name}, batch {batch}"
        yield Job(label, fixed, *samples(*shape), tolerances, batch, peer)


def _in_groups(mod: Any, bits: int) -> Graph:
    with relayq.qconfig(nbit_weight=bits, rotate_groups=True):
        return _graph(relayq.quantize(mod))


def grouped_layer(width: int, bits: int, counts: Sequence[int]) -> Iterator[Job]:
    """A square layer in rotated groups, with the kernels that rotate and round its input."""
    net = _Net()
    graph = _in_groups(net.module(net.dense(net.input(Symbol("rows"), width), width, "layer")), bits)
    feed = {"x": net.rng.standard_normal((_SAMPLES, width), "float32")}
    expected, peer = evaluate(graph, feed), {"kind": "dense", "inputs": width, "outputs": width}
    for rows in counts:
        name = f"{width} x {width} weights of {bits} bits in groups, {rows} x {width}"
        yield Job(name, graph, feed, expected, [_AFTER_FLOAT_SUMS], rows, peer, is_cold=rows == 1)


def decoder(size: decoders.Sizes, bits: int, runs: Sequence[tuple[int, int]]) -> Iterator[Job]:
    """Runs of a session, each with so many new tokens after so many earlier ones."""
    graph, rng = _in_groups(decoders.decoder(size, _Net()), bits), np.random.default_rng(0)
    for length, seen in runs:
        feed, shape = {"ids": rng.integers(0, size.words, (1, length))}, (size.shared, size.width // size.heads)
        for x in graph.inputs[1:]:
            feed[x.name] = np.resize(rng.standard_normal((_PERIOD, *shape), "float32"), (1, seen, *shape)).swapaxes(
                1, 2
            )
        logits, *presents = evaluate(graph, feed)
        peer, expected = {"kind": "decoder", **size._asdict(), "seen": seen}, [logits[:, -1:], *presents]
        name, tolerances = (
            f"decoder of {bits} bits, {length} after {seen} tokens",
            [_AFTER_MANY_ROUNDINGS] * len(expected),
        )
        yield Job(name, graph, feed, expected, tolerances, None, peer, in_session=True, is_cold=length == 1)


def models() -> Iterator[Job]:
    images = [(batch, 3, 224, 224) for batch in _BATCHES]
    yield from network("ResNet-18", {"kind": "resnet", "depths": [2, 2, 2, 2], "is_bottleneck": False}, images)
    yield from network("ResNet-50", {"kind": "resnet", "depths": [3, 4, 6, 3], "is_bottleneck": True}, images)
    sequences = [*((batch, 128, 768) for batch in _BATCHES), (1, 1, 768)]
    yield from network("transformer", {"kind": "transformer", "layers": 2, "width": 768, "heads": 12}, sequences)
    for bits in (4, 8):
        yield from grouped_layer(4096, bits, (1, 16, 512))
    yield from decoder(decoders.Sizes(2, 1024, 16, 4, 2816, 4096), 4, [(128, 0), (1, 1024)])
