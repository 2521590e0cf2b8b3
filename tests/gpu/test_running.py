"""How a model gets onto a GPU: its compiled code, the caller's stream, the choice of GPU, and CUDA graphs."""

import ctypes
import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import relayq
from relayq import compat
from relayq.compat import cuda_driver, tvm
from relayq.dialects import dialect
from relayq.ir import Graph, Symbol, ops
from relayq.runtime import host
from tests import nets
from tests.tvm_scripts import Script

pytestmark = pytest.mark.parametrize("cuda", [80], indirect=True)
DRIVER = functools.partial(ctypes.CDLL, "libcuda.so.1")
BASES = np.array([-2, -0.5, 3, 1e-40], "float32")


def powers():
    x, y = ops.var("x", (4,), "float32"), ops.var("y", (4,), "float32")
    return dialect.write(Graph.of([x, y], [ops.make("power", x, y), ops.multiply(x, 0.5)]))


def check_powers(run, count=4):
    """The last is denormal."""
    results = run({"x": BASES, "y": np.array([3, 2, -1, 1], "float32")})
    for actual, expected in zip(results, ([-8, 0.25, 1 / 3, 1e-40], BASES / 2), strict=True):
        np.testing.assert_allclose(actual[:count], expected[:count], rtol=1e-4)


@functools.cache
def doubling(on_host=False):
    """Of the rows' sums, which pass through the arena."""
    x = ops.var("x", (Symbol("rows"), 4), "float32")
    ordered = dialect.call(lambda x: dialect.ops.sort(x, axis=1), [ops.multiply(x, 2)]) if on_host else None
    sums = ops.reduce(ops.Sum, ordered or ops.multiply(x, 2), [1])
    return dialect.write(Graph.of([x], [ops.add(x, sums)]))


def rows(count, start=0):
    return np.arange(start, start + 4 * count, dtype="float32").reshape(count, 4)


def assert_doubled(x, results):
    nets.assert_same([x + 2 * x.sum(1, keepdims=True)], [y.numpy() if hasattr(y, "numpy") else y for y in results])


def on_gpu(x, number=0):
    return compat.empty_tensor(x.shape, str(x.dtype), tvm.cuda(number)).copyfrom(x)


@pytest.fixture
def second_gpu(cuda):
    if not tvm.cuda(1).exist:
        pytest.skip("this machine has one GPU")
    yield
    tvm.cuda(0).sync()


@pytest.fixture
def stream(cuda):
    """One that the default stream doesn't wait for."""
    tvm.cuda().sync()
    handle = ctypes.c_void_p()
    assert not DRIVER().cuStreamCreate(ctypes.byref(handle), 1)
    yield handle
    DRIVER().cuStreamDestroy_v2(handle)


def copy_later(target, source, stream):
    addresses = (ctypes.c_void_p(cuda_driver.address_of(x)) for x in (target, source))
    assert not DRIVER().cuMemcpyAsync(*addresses, ctypes.c_size_t(source.numpy().nbytes), stream)


def test_math_is_not_fast(cuda):
    check_powers(nets.built(powers(), cuda).run)


def test_source_that_tvm_compiles_has_exact_functions(cuda, monkeypatch, tmp_path):
    """As in a library of TVM's own, or on an RPC server, if there was no driver where it was built."""
    if compat.HAS_RELAY:
        pytest.skip("needs Relax")
    monkeypatch.setenv("TVM_COMPILE_FORCE_FALLBACK", "1")
    model = nets.built(powers(), cuda)
    model.save(tmp_path / "model.rq")
    monkeypatch.setattr(
        relayq.formats.model_file, "loading_code_for", lambda needs: model._backend.target
    )  # TVM asks it
    check_powers(relayq.load(tmp_path / "model.rq").run, count=3)


def test_a_model_saved_with_no_driver_loads_with_nvcc_alone(cuda, tmp_path):
    if compat.HAS_RELAY:
        pytest.skip("needs Relax")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TVM_COMPILE_FORCE_FALLBACK", "1")
        nets.built(powers(), "cuda -arch=sm_75").save(tmp_path / "model.rq")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TVM_CUDA_COMPILE_MODE", raising=False)
        patch.setattr(compat.cuda_compilers, "_has_bindings", lambda: False)
        check_powers(relayq.load(tmp_path / "model.rq").run)
        patch.setattr(compat.cuda_compilers, "_nvcc", lambda: None)
        with pytest.raises(relayq.QuantizationError, match="needs nvcc or NVRTC"):
            relayq.load(tmp_path / "model.rq")


def test_a_file_runs_on_later_gpus_with_no_compiler(emulator, cuda, tmp_path, monkeypatch):
    model = nets.built(powers(), cuda)
    model.save(tmp_path / "model.rq")
    model._device.needs.remove(host.PTX)
    model.save(tmp_path / "earlier.rq")
    monkeypatch.setattr(compat.cuda_compilers, "compiled", None)
    emulator.become(90)
    check_powers(relayq.load(tmp_path / "model.rq").run)
    with pytest.raises(relayq.QuantizationError, match=r"an sm_80 GPU \(it has sm_90\).*Rebuild"):
        relayq.load(tmp_path / "earlier.rq")
    monkeypatch.setattr(emulator.variable("driver_is_old"), "value", 1)
    with pytest.raises(relayq.QuantizationError, match="Update the driver"):
        check_powers(relayq.load(tmp_path / "model.rq").run)
    emulator.become(75)
    with pytest.raises(relayq.QuantizationError, match=r"an sm_80 GPU \(it has sm_75\)"):
        relayq.load(tmp_path / "model.rq")


def test_an_input_that_another_stream_still_writes(cuda, stream):
    class Pending:
        """Like PyTorch's tensors, it orders its stream only before one that it is told of."""

        def __init__(self, x):
            self.shape, self.dtype, self.source, self.tensor = x.shape, x.dtype, on_gpu(x), on_gpu(0 * x)
            self.__dlpack_device__ = self.tensor.__dlpack_device__
            copy_later(self.tensor, self.source, stream)

        def __dlpack__(self, stream=-1):
            assert stream in (-1, 1)
            if stream == 1:
                cuda_driver.wait_for(own)
            return self.tensor.__dlpack__()

    model, own = nets.built(doubling(), cuda), stream
    assert_doubled(rows(3), model.run_dlpack({"x": Pending(rows(3))}))


@pytest.mark.parametrize("on_host", [False, True])
def test_a_run_on_the_callers_stream(cuda, stream, on_host):
    model, x = nets.built(doubling(on_host), cuda, tvm_ops=on_host), on_gpu(rows(3))
    with cuda_driver.on_stream(0, stream):
        for start in range(1, 4):
            copy_later(x, source := on_gpu(rows(3, start)), stream)
            assert_doubled(source.numpy(), model.run({"x": x}))
            assert cuda_driver.current_stream().value == stream.value


def test_indices_are_checked_once_they_are_written(cuda, stream):
    ids = ops.var("x", (2,), "int64")
    model = nets.built(dialect.write(Graph.of([ids], [nets.look_up(ops.const(rows(3)), ids)])), cuda)
    x, source = on_gpu(np.array([7, 7])), on_gpu(np.array([2, 0]))
    with cuda_driver.on_stream(0, stream):
        copy_later(x, source, stream)
        nets.assert_same([rows(3)[[2, 0]]], model.run({"x": x}))


def test_bad_indices_and_values_are_refused(cuda):
    net = nets.Net()
    mod = net.module(net.dense(net.input(2, 16)), nets.look_up(net.const(50, 4), net.input(3, dtype="int64")))
    model, [feed] = nets.built(qmod := nets.quantized(mod), cuda), nets.samples(mod, 1)
    for change, problem in [
        ({"y": [0, -51, 1]}, "index -51"),
        ({"x": feed["x"] * np.nan}, "NaN"),
        ({"x": feed["x"] * 255}, "far beyond"),
    ]:
        for run in (model.run, model.run_dlpack):
            with pytest.raises(relayq.QuantizationError, match=problem):
                run(feed | change)
    nets.assert_same(nets.in_numpy(qmod)(feed), model.run(feed))


def test_a_model_runs_where_its_inputs_are_or_on_the_current_gpu(cuda, second_gpu):
    model, x = nets.built(doubling(), cuda), rows(3)
    for current, number in [(0, 1), (1, 0), (0, 1), (0, None), (1, None)]:
        feed = {"x": x if number is None else on_gpu(x, number)}
        tvm.cuda(current).sync()
        [result] = model.run_dlpack(feed)
        assert cuda_driver.current_gpu() == current
        assert result.__dlpack_device__()[1] == (current if number is None else number)
        assert_doubled(x, [result])
    with pytest.raises(relayq.QuantizationError, match="on GPUs 0 and 1"):
        nets.built(powers(), cuda).run({"x": on_gpu(BASES), "y": on_gpu(BASES, 1)})


def test_a_lowered_module_keeps_its_open_arena_on_its_own_gpu(cuda, second_gpu):
    net, target = nets.Net(), tvm.target.Target(cuda, host="llvm")
    mod = net.module(net.dense(net.dense(net.input(Symbol("rows"), 4))))
    script, feeds = Script(relayq.lower(mod, target), target, "vm"), nets.samples(mod, 1)
    assert nets.worst_db(nets.in_numpy(mod), lambda feed: script.run(feed, device=tvm.cuda(1)), feeds) > 100


def test_a_run_that_repeats_is_one_graph(emulator, cuda):
    model = nets.built(doubling(), cuda)

    def launches(x):
        expected = x.numpy() if hasattr(x, "numpy") else x
        return emulator.counted(lambda: assert_doubled(expected, model.run({"x": x})), "launches", "graph_launches")

    direct, recorded, replayed = (2, 0), (2, 1), (0, 1)
    assert [launches(rows(5, start)) for start in range(3)] == [direct, recorded, replayed]
    # Fewer rows use the same memory, and more need new memory.
    assert [launches(rows(count)) for count in (2, 5, 2, 9000, 5)] == [direct, replayed, recorded, direct, direct]
    first, second = on_gpu(rows(5, 7)), on_gpu(rows(5, 8))
    assert list(map(launches, (first, first, second, first))) == [direct, recorded, direct, replayed]
    for count in range(10, 30):
        launches(rows(count))
    assert launches(first) == direct
    assert emulator.counted(lambda: model.benchmark({"x": rows(5)}, runs=2), "graph_launches") >= (2,)


@pytest.mark.parametrize("is_spoiled", [True, False], ids=["spoiled by another thread", "turned off"])
def test_a_run_with_no_capture(emulator, cuda, monkeypatch, is_spoiled):
    monkeypatch.setattr(emulator.variable("spoils_captures"), "value", 1)
    monkeypatch.setenv("RELAYQ_CUDA_GRAPHS", str(int(is_spoiled)))
    model = nets.built(doubling(), cuda)

    def run():
        for start in range(4):
            assert_doubled(rows(5, start), model.run({"x": rows(5, start)}))

    assert emulator.counted(run, "captures", "graph_launches") == (is_spoiled, 0)


@pytest.mark.parametrize("imports", ["relayq", "tvm, relayq"])
def test_the_cuda_runtime_is_found_where_pip_puts_it(emulator, cuda, tmp_path, imports):
    nets.built(doubling(), cuda).save(tmp_path / "model.rq")
    libraries = Path(emulator.environment["LD_LIBRARY_PATH"])
    (installed := tmp_path / "site/nvidia/cu13/lib").mkdir(parents=True)
    (installed / "libcudart.so.13").symlink_to(libraries / "libcudart.so.13")
    (tmp_path / "libcuda.so.1").symlink_to(libraries / "libcuda.so.1")
    # The loader stops at a file that is no library, and so doesn't find a toolkit's.
    (tmp_path / "libcudart.so.13").touch()
    paths = os.pathsep.join([str(tmp_path / "site"), str(Path(relayq.__file__).parents[1])])
    code = f"import {imports}; print(relayq.load('model.rq').run([[1, 2, 3, 4]])[0])"
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": paths}
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=env) == b"[[21. 22. 23. 24.]]\n"
