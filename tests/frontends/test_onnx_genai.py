"""Models as onnxruntime-genai's builder writes them."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import relayq
from relayq.formats import metadata
from tests import nets
from tests.onnx_models import OnnxNet, in_onnxruntime

MICROSOFT = {"domain": "com.microsoft"}
WORDS, WIDTH, HEADS, SHARED, HEAD, BLOCK = 2000, 64, 4, 2, 16, 32
CACHE = {"present.key": "past.key", "present.value": "past.value"}


def blocks(net, rows, depth=WIDTH, bits=4, has_zero_points=False):
    count = -(-depth // BLOCK)
    packed = net.rng.integers(0, 256, (rows, count, BLOCK * bits // 8), "uint8")
    scales = net.rng.uniform(0.2, 0.6, (rows, count)) * net.rng.choice([-1, 1], (rows, count)) / 2**bits
    return packed, scales, *[net.rng.integers(0, 256, (rows, -(-count * bits // 8)), "uint8")] * has_zero_points


def product(net, x, weights, depth=WIDTH, bits=4, accuracy_level=4):
    sizes = {"K": depth, "N": len(weights[0]), "bits": bits, "block_size": BLOCK}
    return net.op("MatMulNBits", x, *weights, accuracy_level=accuracy_level, **sizes, **MICROSOFT)


def decoder(norms="", accuracy_level=4):
    """`norms` of the queries and keys are "fused" into the attention, as for Qwen3, or lie "apart"."""
    net = OnnxNet()
    table, gains = blocks(net, WORDS), [np.random.default_rng(n).uniform(0.5, 2, HEAD) for n in (0, 1)]
    x = net.op("GatherBlockQuantized", table[0].reshape(WORDS, -1), "ids", table[1], block_size=BLOCK, **MICROSOFT)
    x = net.op("SimplifiedLayerNormalization", x, np.ones(WIDTH), axis=-1)
    parts = [product(net, x, blocks(net, n * HEAD), accuracy_level=accuracy_level) for n in (HEADS, SHARED, SHARED)]
    for n, count in enumerate((HEADS, SHARED) if norms == "apart" else ()):
        by_head = net.op("Reshape", parts[n], [0, -1, HEAD])
        normed = net.op("SimplifiedLayerNormalization", by_head, gains[n], axis=-1, epsilon=0.01)
        parts[n] = net.op("Reshape", normed, [0, -1, count * HEAD])
    last = net.op("Sub", net.op("ReduceSum", "mask", [1], keepdims=0), [1])
    lengths = (net.op("Cast", n, to=TensorProto.INT32) for n in (last, net.op("Gather", net.op("Shape", "mask"), 1)))
    angles = np.arange(64)[:, None] * 0.5 ** np.arange(HEAD // 2)
    operands = [*parts, *CACHE.values(), *lengths, np.cos(angles), np.sin(angles)]
    attrs = {"num_heads": HEADS, "kv_num_heads": SHARED, "do_rotary": 1, **MICROSOFT}
    if norms == "fused":
        operands, attrs = [*operands, *[""] * 5, *gains], {**attrs, "qk_norm_epsilon": 0.01}
    mixed, *_ = net.op("GroupQueryAttention", *operands, results=3, **attrs)
    net.nodes[-1].output[1:] = CACHE
    model = net.model(product(net, net.op("Add", x, mixed), table, accuracy_level=accuracy_level), *CACHE)
    ports = [("ids", TensorProto.INT64, ["batch", "length"]), ("mask", TensorProto.INT64, ["batch", "total"])]
    ports += [(name, TensorProto.FLOAT, ["batch", SHARED, "past", "kv_cache_dim"]) for name in CACHE.values()]
    model.graph.ClearField("input")
    model.graph.input.extend(helper.make_tensor_value_info(*port) for port in ports)
    return model


def generate(run, lengths, holds_cache=False):
    """Return the logits of prompts of these lengths, which are padded on the right, and of three more tokens."""
    rng, mask = np.random.default_rng(0), (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype("int64")
    past, results, new = [np.zeros((len(mask), SHARED, 0, HEAD), "float32")] * 2, [], mask
    for _ in range(4):
        cache = {} if holds_cache else dict(zip(CACHE.values(), past, strict=True))
        logits, *past = run({"ids": rng.integers(0, WORDS, new.shape), "mask": mask, **cache})
        results.append(logits[new > 0])
        mask = np.concatenate([mask, new := np.ones((len(mask), 1), "int64")], 1)
    return np.concatenate(results)


@pytest.mark.slow
def test_a_decoder_keeps_its_bits_and_appends_to_its_cache(tmp_path):
    built, expected = relayq.build(relayq.from_onnx(model := decoder())[0]), in_onnxruntime(model)
    built.save(path := tmp_path / "model.rq")
    # The head and the table are one, of 4 bits and a float for every 32.
    assert built._whole.program.constants.size < WORDS * WIDTH * 1.25
    for lengths in ([7], [3, 6]):
        found = generate(relayq.load(path).run, lengths)
        assert nets.sqnr(generate(expected, lengths), found) > 38
        # A session that had to copy its cache would warn.
        assert nets.sqnr(found, generate(built.session(CACHE).run, lengths, holds_cache=True)) > 100


@pytest.mark.slow
@pytest.mark.parametrize("norms", ["fused", "apart"])
def test_norms_of_queries_and_keys(norms):
    built = relayq.build(relayq.from_onnx(decoder(norms, accuracy_level=0))[0])
    expected = generate(in_onnxruntime(decoder("apart", accuracy_level=0)), [3, 6])
    np.testing.assert_allclose(generate(built.run, [3, 6]), expected, atol=1e-4)


def test_a_mask_must_cover_the_cache_and_the_new_tokens():
    past = dict.fromkeys(CACHE.values(), np.zeros((1, SHARED, 9, HEAD), "float32"))
    with pytest.raises(relayq.QuantizationError, match="mask"):
        relayq.build(relayq.from_onnx(decoder())[0]).run({"ids": [[1]], "mask": [[1, 1, 1]], **past})


@pytest.mark.parametrize(("bits", "has_zero_points"), [(2, True), (4, False), (4, True), (8, False), (8, True)])
def test_layers_keep_their_values(bits, has_zero_points):
    def model(accuracy_level):
        net = OnnxNet("batch", 80)
        return net.model(product(net, "x", blocks(net, 24, 80, bits, has_zero_points), 80, bits, accuracy_level))

    qmod, identity = relayq.from_onnx(model(4))[0], np.eye(80, dtype="float32")
    assert [x.precision for x in metadata.read(qmod)] == ["int8" if bits == 8 else f"int{bits}/int8"]
    [expected] = in_onnxruntime(model(0))({"x": identity})
    np.testing.assert_allclose(relayq.build(qmod).run(identity)[0], expected, atol=1e-5)
    np.testing.assert_allclose(in_onnxruntime(relayq.to_onnx(qmod))({"x": identity})[0], expected, atol=1e-5)


def test_such_layers_can_be_quantized_again():
    net = OnnxNet("batch", 80)
    given = relayq.from_onnx(net.model(product(net, "x", blocks(net, 24, 80, 8, True), 80, 8)))[0]
    with relayq.qconfig(nbit_weight=5, weight_group_size=16):
        qmod = relayq.quantize(given)
    assert [x.precision for x in metadata.read(qmod)] == ["int5/int8"]
    assert 24 < nets.sqnr(*(relayq.build(x).run(np.eye(80))[0] for x in (given, qmod))) < 40


@pytest.mark.parametrize("bits", [4, 8])
def test_a_table_with_zero_points(bits):
    net = OnnxNet(2, 3)
    packed, *others = blocks(net, 10, 96, bits, has_zero_points=True)
    ids, attrs = net.op("Cast", "x", to=TensorProto.INT64), {"block_size": BLOCK, "bits": bits, **MICROSOFT}
    model = net.model(net.op("GatherBlockQuantized", packed.reshape(10, -1), ids, *others, **attrs))
    feed = {"x": np.float32([[0, 9, 4], [-1, 2, 2]])}
    found = relayq.build(relayq.from_onnx(model)[0]).run(feed)
    np.testing.assert_allclose(found[0], in_onnxruntime(model)(feed)[0], atol=1e-6)
