import copy

import numpy as np
import pytest

import relayq
from relayq import examples
from relayq.ir import ops
from tests import nets

TABLE = np.arange(50, dtype="float32")


def from_onnx(body, declared="int64[1, 3] ids"):
    text = f"net ({declared}) => (float[?, ?] y) {{ {body} }}"
    return relayq.build(relayq.from_onnx(examples.small_model(text, table=TABLE))[0])


def looking_up(indices, *inputs):
    net = nets.Net()
    variables = [net.input(*shape, dtype=dtype) for *shape, dtype in inputs]
    return relayq.build(net.module(indices(lambda x: ops.take(ops.const(TABLE), x, 0), *variables)))


@pytest.mark.parametrize("declared", ["int64[1, 3] ids", "int32[N, L] ids"])
def test_token_ids(declared):
    model = copy.copy(from_onnx("y = Gather(table, ids)", declared))
    assert model.run([[-50, -1, 49]])[0].tolist() == [[0, 49, 49]]
    for bad in (50, -51):
        for run in (model.run, model.run_dlpack, model.benchmark):
            with pytest.raises(relayq.QuantizationError, match=f"'ids' has the index {bad}, .* 50 entries.*-50 to 49"):
                run([[0, bad, 1]])


@pytest.mark.parametrize(
    ("dtype", "bad"), [("int64", 2**32 + 5), ("int64", -1), ("float32", np.nan), ("float32", 50.0)]
)
def test_a_cast_hides_nothing(dtype, bad):
    model = looking_up(lambda take, x: take(ops.reshape(ops.cast(x, "int32"), (1, 2))), (2, dtype))
    assert model.run([0, 49])[0].tolist() == [[0, 49]]
    with pytest.raises(relayq.QuantizationError, match=f"'x' has the index {bad}, .* 0 to 49"):
        model.run([0, bad])


def test_computed_indices_and_made_up_inputs():
    def offset(take, x, y):
        return take(ops.add(ops.slice_axis(x, 0, range(2)), ops.multiply(y, 50)))

    model = looking_up(offset, (3, "int64"), (1, "int64"))
    assert model.run({"x": [50, 99, 1000], "y": [-1]})[0].tolist() == [0, 49]
    with pytest.raises(relayq.QuantizationError, match="'x' and 'y', the model computes the index 53"):
        model.run({"x": [3, 4, 0], "y": [1]})
    assert model.benchmark(runs=1).runs == 1


def test_a_model_that_clips_its_indices_is_not_checked():
    model = looking_up(lambda take, x: take(ops.cast(ops.clip(x, 0, 49), "int32")), (2, "float32"))
    assert model.run([-7, 70])[0].tolist() == [0, 49]
    assert not model._whole.index_checks._lookups


def test_only_the_branch_that_is_taken_counts():
    def choice(take, x, flag):
        return ops.make("if", flag, take(x), ops.cast(x, "float32"))

    model = looking_up(choice, (1, "int64"), ("bool",))
    assert model.run({"x": [70], "y": False})[0].tolist() == [70]
    with pytest.raises(relayq.QuantizationError, match="index 70"):
        model.run({"x": [70], "y": True})
