import tracemalloc

import numpy as np
import pytest

import relayq
from relayq.compat import tensor
from relayq.ir import ops
from relayq.quantizer.calibration.dataset import feeds
from tests import nets

pytestmark = pytest.mark.relax_is_enough

FORMS = {
    "generator": lambda images: ({"x": x} for x in images),
    "bare arrays": list,
    "tuples with labels": lambda images: [(x, np.array([3])) for x in images],
    "float64": lambda images: [{"x": x.astype("float64"), "label": 1} for x in images],
    "tvm tensors": lambda images: [{"x": tensor(x)} for x in images],
    "no batch axis": lambda images: [x[0] for x in images],
    "batches of five": lambda images: np.split(images[:, 0], [5, 10, 15]),
    "a stack of batches": lambda images: images.reshape(4, 4, *images.shape[2:]),
    "one array": lambda images: images[:, 0],
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_model(mod, qmod, form):
    images = np.array([sample["x"] for sample in nets.samples(mod, 16)])
    assert relayq.compat.structural_equal(relayq.quantize(mod, dataset=FORMS[form](images))["main"], qmod["main"])


def test_single_samples_fill_a_larger_batch():
    mod = nets.classifier(batch=4)
    assert nets.db(mod, relayq.quantize(mod, dataset=nets.samples(nets.classifier(), 15))) > 35


def test_rows_that_wait_for_a_batch_survive_a_reused_buffer():
    def loader(buffer):
        for value in range(4):
            buffer[:] = value
            yield buffer

    [[batch]] = feeds(loader(np.empty((1, 2), "float32")), [ops.var("x", (4, 2))])
    assert batch[:, 0].tolist() == [0, 1, 2, 3]


def image(value=0.0, shape=(1, 3, 12, 12)):
    return np.full(shape, value, "float32")


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ([], "empty"),
        (iter(()), "used up"),
        ([{"xx": image()}], "lacks the input 'x'; it has 'xx'"),
        ([image(shape=(1, 12, 12, 3))], r"shape \(1, 12, 12, 3\).*Transpose"),
        ([image(), image(), image(np.nan)], "sample 2 holds NaN"),
        ([image(np.inf)], "sample 0 holds NaN or infinity"),
        (["cat.jpg"], "must be an array"),
        ([(image(), image())], "has 2 arrays, but the model takes 1"),
        ([(image(shape=(2, 3, 12, 12)), image())], "has 2 arrays, but the model takes 1"),
    ],
)
def test_bad_data(mod, dataset, message):
    with pytest.raises(relayq.QuantizationError, match=message):
        relayq.quantize(mod, dataset=dataset)


def test_blank_data_leaves_a_working_model(mod):
    net = nets.Net()
    mod = net.module(net.dense(net.input(4, 8)))
    assert nets.db(mod, relayq.quantize(mod, dataset=[np.zeros((4, 8))])) > 35


def test_memory_does_not_grow_with_the_samples():
    net = nets.Net()
    mod, rng = net.module(net.conv(net.input(1, 8, 64, 64))), np.random.default_rng(0)

    def peak(count):
        tracemalloc.start()
        relayq.quantize(mod, dataset=(rng.standard_normal((1, 8, 64, 64), "float32") for _ in range(count)))
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # With fewer, a busy machine may never give the second thread a sample, and so its memory.
    few = peak(100)
    assert peak(600) < 1.1 * few
