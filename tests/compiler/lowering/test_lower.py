"""`relayq.lower`."""

import os
import pickle
import re
import subprocess
import sys
import tarfile

import numpy as np
import pytest

import relayq
from relayq import compat
from relayq.compat import HAS_RELAY, tvm
from relayq.dialects import dialect
from relayq.ir import ops
from tests import nets
from tests.compiler.lowering.test_tvms_own_build import operators
from tests.kernel_cases import case
from tests.paths import ROOT
from tests.runtime.test_remote import connect, server  # noqa: F401
from tests.tvm_scripts import EXECUTORS, Script

NATIVE = "llvm -mcpu=native"


def with_a_sort():
    """Two regions, a tensor that skips from one to the other, and several results."""
    net = nets.Net()
    first = net.dense(x := net.input(4, 16))
    ordered = dialect.call(lambda x: dialect.ops.sort(x, axis=1), [first])
    last = ops.add(net.dense(ordered), first)
    return nets.quantized(net.module(last, ops.binary(ops.Greater, last, 0), x))


@pytest.mark.parametrize("executor", EXECUTORS)
def test_the_same_bytes_as_relayq_build(qmod, executor):
    # With the pass disabled, only `lower` can have put the kernels there.
    script = Script(relayq.lower(qmod, NATIVE), executor=executor, disabled=["relayq.Lower"])
    [feed] = nets.samples(qmod, 1)
    assert len(operators(script)) == 1
    nets.assert_same(nets.built(qmod).run(feed), script.run(feed))


@pytest.mark.slow
@pytest.mark.parametrize("executor", EXECUTORS)
def test_an_exported_library_here_and_over_rpc(executor, server, tmp_path):  # noqa: F811
    qmod, path = with_a_sort(), tmp_path / "model.so"
    script, [feed] = Script(relayq.lower(qmod, NATIVE), executor=executor), nets.samples(qmod, 1)
    assert len(operators(script)) == 2
    script.export(path)
    expected = relayq.build(qmod).run(feed)
    nets.assert_same(expected, script.run(feed, tvm.runtime.load_module(str(path))))
    (session := connect(server)).upload(str(path))
    nets.assert_same(expected, script.run(feed, session.load_module(path.name), session.cpu()))


RUN_A_LIBRARY = """
import pickle, sys
from tests.tvm_scripts import run, tvm
outputs = run(tvm.runtime.load_module(sys.argv[1]), pickle.load(sys.stdin.buffer))
assert "relayq" not in sys.modules
sys.stdout.buffer.write(pickle.dumps(outputs))
"""


def a_batch():
    net = nets.Net()
    mod = net.module(
        ops.conv(net.input(9, 4, 6, 6, dtype="int8"), ops.const(np.ones((8, 4, 3, 3)), "int8"), dtype="int32")
    )
    [feed] = nets.samples(mod, 1)
    return mod, feed, nets.in_numpy(mod)(feed)


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: case("convolutions"), a_batch], ids=["layers", "samples"])
def test_a_library_needs_no_relayq_and_takes_any_number_of_threads(make, tmp_path):
    mod, feed, expected = make()
    Script(relayq.lower(mod, NATIVE)).export(tmp_path / "model.so")
    command, root = [sys.executable, "-c", RUN_A_LIBRARY, tmp_path / "model.so"], ROOT
    for threads in ("1", "19"):
        environment = {**os.environ, "TVM_NUM_THREADS": threads}
        outputs = subprocess.check_output(command, input=pickle.dumps(feed), env=environment, cwd=root)
        nets.assert_same(expected, pickle.loads(outputs))


def test_a_library_for_another_architecture(qmod, tmp_path):
    target = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a76"}
    # An archive of objects needs no cross compiler.
    Script(lowered := relayq.lower(qmod, target), target).export(tmp_path / "model.tar")
    with tarfile.open(tmp_path / "model.tar") as archive:
        objects = [archive.extractfile(member).read() for member in archive if member.name.endswith(".o")]
    assert {content[18] for content in objects} == {183}  # ELF's number for AArch64
    assert any(re.search(rb"relayq_[0-9a-f]{16}", content) for content in objects)
    with pytest.raises(relayq.QuantizationError, match="lowered for aarch64, and is being compiled for x86_64"):
        Script(lowered, {"kind": "llvm", "mtriple": "x86_64-linux-gnu"})


def test_a_float_module_and_its_params():
    net = nets.Net()
    mod, weights = net.module(ops.dense(net.input(2, 8), net.input(4, 8))), net.weights(4, 8).value
    script = Script(relayq.lower(mod, params={"y": weights}))
    assert operators(script)
    feed = {"x": np.ones((2, 8), "float32")}
    assert nets.sqnr(feed["x"] @ weights.T, script.run(feed)[0]) > 100


def test_a_region_that_occurs_twice_is_linked_once(tmp_path):
    net = nets.Net()
    x, weights = net.input(4, 8), net.weights(8, 8)
    for _ in range(2):
        x = dialect.call(lambda x: dialect.ops.sort(x, axis=1), [ops.dense(x, weights).named("tied")])
    script, feed = Script(relayq.lower(mod := net.module(x))), {"x": np.eye(4, 8, dtype="float32")}
    assert (
        len(set(re.findall(r"relayq_[0-9a-f]{16}", script.built.lib.get_source() if HAS_RELAY else script.calls))) == 1
    )
    script.export(tmp_path / "model.so")
    loaded = tvm.runtime.load_module(str(tmp_path / "model.so"))
    assert nets.sqnr(nets.in_tvm(mod)(feed)[0], script.run(feed, loaded)[0]) > 100


def test_what_cannot_be_lowered_is_named(qmod):
    with pytest.raises(relayq.QuantizationError, match="not for 'vulkan'"):
        relayq.lower(qmod, "vulkan")
    for call in (relayq.lower, relayq.build, relayq.quantize):
        with pytest.raises(relayq.QuantizationError, match="for TVM's build alone"):
            call(relayq.lower(qmod))


@pytest.mark.skipif(not HAS_RELAY, reason="needs Relay")
def test_a_lowered_module_survives_json(qmod):
    script, [feed] = Script(compat.load_json(compat.save_json(relayq.lower(qmod, NATIVE)))), nets.samples(qmod, 1)
    nets.assert_same(nets.built(qmod).run(feed), script.run(feed))


@pytest.mark.skipif(HAS_RELAY, reason="needs Relax")
def test_tvms_fusion_keeps_an_op_between_two_regions():
    lowered = relayq.lower(qmod := with_a_sort(), NATIVE)
    assert tvm.relax.analysis.check_well_formed(lowered)
    [feed] = nets.samples(qmod, 1)
    nets.assert_same(relayq.build(qmod).run(feed), Script(tvm.relax.get_pipeline("zero")(lowered)).run(feed))


@pytest.mark.skipif(not HAS_RELAY, reason="needs Relay")
def test_relays_library_for_cuda_launches_and_imports_the_kernels(qmod, monkeypatch):
    """The packaged TVM 0.19 generates no CUDA, so a module of plain text stands in for the device's."""
    stand_in = tvm.get_global_func("runtime.CSourceModuleCreate")("// kernels", "c", [], [])
    monkeypatch.setattr("relayq.compiler.cuda.compiler.require_compiler", lambda *_: None)
    monkeypatch.setattr("relayq.compat.gpu.compile_kernels", lambda *_: stand_in)
    library = Script(relayq.lower(qmod, "cuda -arch=sm_80"), "cuda -arch=sm_80").built.lib
    assert "__tvm_set_device" in library.get_source()
    assert [module.get_source() for module in library.imported_modules] == ["// kernels"]
