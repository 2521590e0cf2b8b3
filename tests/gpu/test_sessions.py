"""A session's KV cache stays on the GPU, and one CUDA graph serves every length."""

import copy
import functools
import pickle

import numpy as np
import pytest

import relayq
from relayq.compat import cuda_driver, tvm
from relayq.dialects.tensor import concatenate, of
from relayq.ir import Symbol, ops
from relayq.ir.shapes import sizes
from tests import decoders, nets
from tests.decoders import CACHE, feed

pytestmark = pytest.mark.parametrize("cuda", [80], indirect=True)


@functools.cache
def decoder(cuda):
    return nets.built(nets.quantized(decoders.decoder(), calibrated=False), cuda)


@pytest.fixture
def model(cuda):
    return decoder(cuda)


@functools.cache
def appending(cuda):
    """Its first output sums a cache of (batch, 2, position, 3), under a mask that grows with it."""
    net, batch, length, seen = nets.Net(), *map(Symbol, ("batch", "length", "seen"))
    with sizes.tracking():
        new, past = (of(net.input(batch, 2, count, 3)) for count in (length, seen))
        present = concatenate([past, new * 2], 2)
        mask = of(net.input(Symbol("total"), 1))
        return nets.built(net.module((present * mask).reduce(ops.Sum, [2]).node, present.node), cuda)


class Sequence:
    """A session of `appending`, beside the same in NumPy."""

    def __init__(self, cuda, batch=1):
        self.session, self.past = appending(cuda).session({"output1": "y"}), np.zeros((batch, 2, 0, 3), "float32")
        self.rng = np.random.default_rng(batch)

    def run(self, length=1, **given):
        new = self.rng.integers(0, 9, (len(self.past), 2, length, 3)).astype("float32")
        self.past = np.concatenate([self.past, 2 * new], 2)
        mask = self.rng.integers(0, 2, (self.past.shape[2], 1)).astype("float32")
        total, present = self.session.run({"x": new, "z": mask, **given})
        nets.assert_same([(self.past * mask).sum(2, keepdims=True)], [total])
        return self.past, present


def test_a_session_gives_the_bytes_of_run(model, tmp_path):
    model.save(tmp_path / "model.rq")
    session, past, earlier = relayq.load(tmp_path / "model.rq").session(CACHE), None, []
    for ids in np.split(np.arange(11)[None], [5, 6, 7, 8, 8, 10], 1):
        _, *past = expected = model.run(feed(ids, past))
        earlier.append((expected, session.run(ids)))
    for expected, actual in earlier:
        nets.assert_same(expected, actual)
    [last, *_] = model.session(CACHE, last_token=True).run([[0, 1, 2, 3, 4]])
    assert nets.sqnr(earlier[0][0][0][:, -1:], last) > 100


def test_a_token_moves_no_cache_and_is_one_graph(emulator, model):
    session = model.session(CACHE)
    for ids in ([[1, 2, 3]], [[4]], [[5]]):
        session.run(ids)
    status = model._whole.program.outputs[-1]
    expected = {
        "bytes_from_host": 8,
        "bytes_to_host": 4 * decoders.WORDS + status.size * np.dtype(status.dtype).itemsize,
    }
    expected |= {"bytes_on_gpu": 0, "allocations": 0, "launches": 0, "captures": 0, "graph_launches": 1}
    for _ in range(6):
        counts = emulator.counted(lambda: session.run([[6]]), *expected)
        assert dict(zip(expected, counts, strict=True)) == expected


def test_one_graph_serves_every_capacity_and_session(emulator, cuda):
    first, second = Sequence(cuda), Sequence(cuda, 3)
    earlier = [first.run(length) for length in (1, 1, 250)]

    def run():
        earlier.extend(sequence.run(length) for length in (1, 9, 1, 600) for sequence in (first, second))

    assert emulator.counted(run, "launches", "captures", "graph_launches") == (0, 0, 8)
    nets.assert_same(*zip(*earlier, strict=True))


def test_fork_trim_select_and_reset_stay_on_the_gpu(emulator, cuda):
    first = Sequence(cuda, 3)
    earlier = [first.run(5)]
    second = copy.copy(first)

    def change():
        second.session = copy.copy(first.session)
        second.session.trim(4)
        second.session.select([2, 0, 2, 2])
        second.past = second.past[[2, 0, 2, 2], :, :4]

    assert emulator.counted(change, "bytes_to_host", "bytes_from_host") == (0, 0)
    earlier += [first.run(), second.run(), first.run(2)]
    first.session.trim(2)
    first.past = first.past[:, :, :2]
    earlier.append(first.run(3))
    first.session.reset()
    first.past = first.past[:1, :, :0]
    earlier.append(first.run(2))
    nets.assert_same(*zip(*earlier, strict=True))


def test_a_given_cache_and_a_refused_run(model):
    _, *past = (first := model.session(CACHE)).run([[1, 2]])
    expected = model.run(feed([3], past))
    for given, message in [([[1], [2]], "dimension 0 of input"), ([[decoders.WORDS]], "index")]:
        with pytest.raises(relayq.QuantizationError, match=message):
            first.run(given)
    nets.assert_same(expected, first.run([[3]]))
    nets.assert_same(expected, first.run(feed([3], past)))


def test_logits_that_are_too_large_for_a_gpu_need_last_token(model):
    refusal = model._whole.program.sizes_for.refusal
    shapes = tuple(x.shape for x in feed(np.zeros((1000, 1000), "int64")).values())
    assert "CUDA's limit" in refusal(shapes)
    assert not refusal(shapes, last_only=1)


def test_the_cache_acts_as_a_read_only_array(cuda):
    expected, cache = Sequence(cuda).run(4)
    assert (cache.shape, cache.dtype, len(cache), cache.sum()) == (expected.shape, "float32", 1, expected.sum())
    forms = [lambda x: x[0, 1], lambda x: 1 - x * x, lambda x: np.stack([x, x]), lambda x: x.astype("int8").T]
    for form in (*forms, lambda x: x == expected, lambda x: pickle.loads(pickle.dumps(x))):
        nets.assert_same([form(expected)], [form(cache)])
    with pytest.raises(ValueError, match="read-only"):
        cache += 1


def test_a_session_goes_on_after_a_spoiled_capture(emulator, cuda, monkeypatch):
    monkeypatch.setattr(emulator.variable("spoils_captures"), "value", 1)
    sequence = Sequence(cuda)
    sequence.session = pickle.loads(pickle.dumps(appending(cuda))).session({"output1": "y"})
    assert emulator.counted(lambda: [sequence.run() for _ in range(4)], "captures", "graph_launches") == (1, 0)


def test_a_session_stays_on_its_gpu_and_uses_the_callers_stream(emulator, cuda):
    sequence = Sequence(cuda)
    with cuda_driver.on_gpu(1), cuda_driver.on_stream(1, cuda_driver.created("cuStreamCreate", 1)):
        earlier = [sequence.run() for _ in range(3)]
    tvm.cuda(0).sync()
    earlier.append(sequence.run())
    assert (earlier[-1][1].block.number, cuda_driver.current_gpu()) == (1, 0)
    nets.assert_same(*zip(*earlier, strict=True))


def test_a_cache_that_is_not_just_appended_to_stays_there_too(emulator, cuda):
    net = nets.Net()
    with sizes.tracking():
        new, past = of(net.input(2, 1)), of(net.input(2, Symbol("seen")))
        built = nets.built(net.module(concatenate([past * 2, new], 1).node), cuda)
    with pytest.warns(relayq.RelayqWarning, match="copies the KV cache"):
        session, results = built.session({"output0": "y"}), []

    def run():
        results.extend(session.run([[n], [-n]])[0] for n in (1, 3, 5))
        session.trim(2)
        results.extend(session.run([[7], [-7]]))

    assert emulator.counted(run, "bytes_to_host") == (0,)
    assert [(-x[1]).tolist() for x in results] == [[1], [2, 3], [4, 6, 5], [8, 12, 7]]
