"""Small seeded decoders, with the inputs and outputs that Optimum gives them."""

from typing import NamedTuple

import numpy as np

from relayq.dialects.tensor import arange, concatenate, of, where
from relayq.formats import output_names
from relayq.ir import Symbol, ops
from relayq.ir.shapes import sizes
from tests import nets

WORDS, WIDTH, HEADS, SHARED, LAYERS = 600, 64, 4, 2, 2
CACHE = {f"present.{n}": f"past.{n}" for n in range(2 * LAYERS)}


class Sizes(NamedTuple):
    layers: int = LAYERS
    width: int = WIDTH
    heads: int = HEADS
    shared: int = SHARED  # the heads of keys and values
    hidden: int = 160
    words: int = WORDS


def _attention(net, size, x, past, visible, name):
    def heads(count, role):
        y = of(net.dense(x.node, count * size.width // size.heads, f"{name}.{role}"))
        return y.reshape(*x.shape[:2], count, size.width // size.heads).transpose(0, 2, 1, 3)

    def repeated(y):
        batch, _, length, width = y.shape
        return (
            y.unsqueeze(2)
            .broadcast_to((batch, size.shared, size.heads // size.shared, length, width))
            .reshape(batch, size.heads, length, width)
        )

    present = [concatenate([old, heads(size.shared, role)], 2) for old, role in zip(past, "kv", strict=True)]
    products = heads(size.heads, "q").matmul(repeated(present[0]).swapped(), "")
    scores = where(visible, products / (size.width // size.heads) ** 0.5, -1e30)
    mixed = of(ops.softmax(scores.node, -1)).matmul(repeated(present[1]), "").transpose(0, 2, 1, 3).reshape(*x.shape)
    return of(net.dense(mixed.node, size.width, f"{name}.out")), present


def _normed(net, x):
    return x / (x * x).reduce(ops.Mean, [-1]).apply(ops.Sqrt) * of(net.const(x.shape[-1], mean=1, spread=0.3))


def decoder(size=Sizes(), net=None):  # noqa: B008
    """Like Llama: keys that heads share, a gated block, and a head that is the embedding table."""
    net, (batch, length, seen) = net or nets.Net(), map(Symbol, ("batch", "length", "seen"))
    ids = ops.var("ids", (batch, length), "int64")
    caches, shape = range(2 * size.layers), (batch, size.shared, seen, size.width // size.heads)
    net.inputs += [ids, *(ops.var(f"past.{n}", shape) for n in caches)]
    table, presents = net.const(size.words, size.width, spread=0.3), []
    with sizes.tracking():
        for x in net.inputs:
            sizes.tracked(x)
        x, visible = of(table).look_up(of(ids), 0), arange(seen + length) <= arange(length).unsqueeze(1) + seen
        for layer in range(size.layers):
            past = map(of, net.inputs[1 + 2 * layer :][:2])
            mixed, present = _attention(net, size, _normed(net, x), past, visible, f"layer{layer}")
            normed, presents = _normed(net, x := x + mixed).node, presents + present
            gate, up = (of(net.dense(normed, size.hidden, f"layer{layer}.{role}")) for role in ("gate", "up"))
            x += of(net.dense((gate * gate.apply(ops.Sigmoid) * up).node, size.width, f"layer{layer}.down"))
        logits = ops.dense(_normed(net, x).node, table).named("head")
    names = ["logits", *(f"present.{n}" for n in caches)]
    return output_names.attach(net.module(logits, *(x.node for x in presents)), names)


def feed(ids, past=None):
    ids = np.atleast_2d(ids)
    past = past or [np.zeros((len(ids), SHARED, 0, WIDTH // HEADS), "float32")] * len(CACHE)
    return {"ids": ids, **dict(zip(CACHE.values(), past, strict=True))}


def texts(count, length=48, seed=0, words=WORDS):
    return list(map(feed, np.random.default_rng(seed).integers(0, words, (count, length))))
