from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import relayq
from relayq.ir import Symbol
from tests import nets
from tests.kernel_cases import case
from tests.runtime.cases import with_bools


@pytest.mark.slow
def test_models_run_from_several_threads():
    mod, feed, expected = case("convolutions")
    models = [relayq.build(mod, threads=count) for count in (1, 2, 5)]
    blank = {name: np.zeros_like(array) for name, array in feed.items()}

    def work(turn):
        assert not any(output.any() for output in models[turn % 3].run(blank))
        nets.assert_same(expected, models[turn % 3].run(feed))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(200)))


def test_a_later_run_leaves_earlier_results_alone(qmod):
    model, (first, second) = relayq.build(qmod), nets.samples(qmod, 2)
    results = model.run(first)
    model.run(second)
    assert nets.sqnr(nets.in_numpy(qmod)(first), results) > 40


@pytest.mark.parametrize("batch", [1, Symbol("batch")], ids=["fixed", "dynamic"])
def test_inputs_may_lie_anywhere(batch, tmp_path):
    net = nets.Net()
    built = nets.built(mod := net.module(net.dense(net.input(batch, 5, 48))))
    built.save(tmp_path / "model.rq")
    for model in (built, relayq.load(tmp_path / "model.rq")):
        for offset, feed in enumerate(nets.samples(mod, 6, symbol=1)):
            [x], block = feed.values(), np.zeros(2000, "uint8")
            (shifted := np.ndarray(x.shape, x.dtype, block, offset))[...] = x
            frozen = np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)
            for given in (shifted, frozen, np.asfortranarray(x), x.astype(">f4")):
                assert nets.sqnr(nets.in_numpy(mod)(feed), model.run({"x": given})) > 100
            assert np.array_equal(shifted, x)


def test_the_profile_has_each_layers_rate(qmod):
    model = relayq.build(qmod)
    steps = {step.name: step for step in model.profile(runs=2).steps if step.macs}
    assert {name: step.macs for name, step in steps.items()} == {
        "stem": 144 * 16 * 27,
        "block.a": 144 * 16 * 144,
        "block.b": 144 * 16 * 144,
        "head": 160,
    }
    assert steps["stem"].gmacs_per_second == pytest.approx(steps["stem"].macs / steps["stem"].ms / 1e6)
    assert steps["stem"].share_of_peak > 0
    timing = model.benchmark(runs=5)
    assert 0 < timing.min_ms <= timing.median_ms <= timing.p90_ms


def test_bad_arguments(qmod):
    model = relayq.build(qmod)
    with pytest.raises(relayq.QuantizationError, match="lacks the input 'x'"):
        model.run({"data": np.zeros((1, 3, 12, 12))})
    with pytest.raises(relayq.QuantizationError, match=r"has shape \(2, 3, 12, 12\)"):
        model.run({"x": np.zeros((2, 3, 12, 12))})
    with pytest.raises(relayq.QuantizationError, match="not for 'vulkan'"):
        relayq.build(qmod, "vulkan")
    with pytest.raises(relayq.QuantizationError, match="`threads`"):
        relayq.build(qmod, threads=0)
    with pytest.raises(relayq.QuantizationError, match="knows no CPU 'pentium9'"):
        relayq.build(qmod, "llvm -mcpu=pentium9")


def test_only_timing_makes_up_inputs(qmod):
    model = relayq.build(qmod)
    for run in (model.run, model.run_dlpack):
        with pytest.raises(relayq.QuantizationError, match="inputs: 'x'"):
            run(None)


@pytest.mark.parametrize("on_machine", [False, True], ids=["kernels", "virtual machine"])
def test_bool_inputs_and_outputs(on_machine):
    mod, feed, expected = with_bools()
    run = nets.in_tvm(mod) if on_machine else nets.built(mod).run
    nets.assert_same(expected, results := run(feed))
    assert [result.dtype for result in results] == [array.dtype for array in expected]


@pytest.mark.parametrize(
    ("feed", "cause"),
    [
        ({"x": np.zeros((2, 5, 47), "float32")}, "has shape"),
        ({"x": np.zeros((2, 5, 48, 1), "float32")}, "has shape"),
        ({"y": np.zeros((2, 5, 48), "float32")}, "lacks the input"),
    ],
)
def test_a_feed_of_plain_arrays_is_still_checked(feed, cause):
    net = nets.Net()
    with pytest.raises(relayq.QuantizationError, match=cause):
        relayq.build(net.module(nets.relu(net.input(Symbol("batch"), 5, 48)))).run(feed)
