"""A quantized module in users' own script, with no call of `lower`."""

import contextlib
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest

import relayq
from relayq import compat
from relayq.compat import HAS_RELAY, tvm
from relayq.compiler.backend import backend_for
from relayq.ir import Symbol, ops
from relayq.runtime.host import missing_here
from tests import nets
from tests.paths import FIXTURES, ROOT
from tests.quantizer.test_modules import recursive_module
from tests.tvm_scripts import EXECUTORS, Script

X86 = {"kind": "llvm", "mtriple": "x86_64-linux-gnu"}
TARGETS = {
    "x86-64": (X86, "pmaddwd"),
    "haswell": ({**X86, "mcpu": "haswell"}, "vpmaddubsw"),
    "skylake-avx512": ({**X86, "mcpu": "skylake-avx512"}, "vpmaddubsw"),
    "cascadelake": ({**X86, "mcpu": "cascadelake"}, "vpdpbusd"),
    "cortex-a76": ({"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a76"}, "sdot"),
}
relay_only = pytest.mark.skipif(not HAS_RELAY, reason="needs Relay")


def operators(script):
    return set(re.findall(r"fused_relayq_operator\w*" if HAS_RELAY else r"relayq_[0-9a-f]{16}", script.calls))


def assert_right(qmod, script, symbol=2):
    assert nets.worst_db(nets.in_numpy(qmod), script.run, nets.samples(qmod, 1, symbol=symbol)) > 60


def runs_here(target):
    return not missing_here(backend_for({"mcpu": "generic", **target}, 1).device.needs)


def assembly(module):
    imports = module.imported_modules if HAS_RELAY else module.imports
    own = compat.assembly(module) if (module.type_key if HAS_RELAY else module.kind) == "llvm" else ""
    return own + "".join(map(assembly, imports))


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_each_target_gets_its_kernels(qmod, name):
    target, instruction = TARGETS[name]
    script = Script(qmod, target)
    assert len(operators(script)) == 1
    assert instruction in assembly(script.built.lib if HAS_RELAY else script.built.mod)
    if runs_here(target):
        assert_right(qmod, script)


def test_plain_llvm_stays_portable(qmod):
    script = Script(qmod)
    assert not re.search(r"%[yz]mm|sdot", assembly(script.built.lib if HAS_RELAY else script.built.mod))


@pytest.mark.slow
@pytest.mark.parametrize("executor", EXECUTORS)
def test_each_executor(executor, calibrated):
    qmod = nets.quantized(nets.transformer(), calibrated, quantize_attention=True)
    script = Script(qmod, executor=executor)
    assert operators(script)
    assert nets.worst_db(nets.in_numpy(qmod), script.run, nets.samples(qmod, 1)) > 40


def test_the_module_is_left_unchanged(qmod):
    before = compat.save_json(qmod)
    Script(qmod)
    assert compat.save_json(qmod) == before


@pytest.mark.slow
def test_the_pass_can_be_disabled(qmod):
    script = Script(qmod, disabled=["relayq.Lower"])
    assert not operators(script)
    assert_right(qmod, script)


def test_recursion():
    mod, weights = recursive_module()
    script = Script(nets.quantized(mod), executor="vm")
    assert operators(script)
    assert nets.worst_db(lambda feed: [feed["x"] @ weights @ weights @ weights], script.run, nets.samples(mod)) > 30


def test_dynamic_shapes_get_relayqs_kernels():
    net = nets.Net()
    qmod = nets.quantized(net.module(net.dense(nets.relu(net.dense(net.input(Symbol("n"), 16))))), calibrated=False)
    script, [feed] = Script(qmod, executor="vm"), nets.samples(qmod, 1, symbol=3)
    assert operators(script)
    nets.assert_same(nets.in_numpy(qmod)(feed), script.run(feed))


@pytest.mark.skipif(not HAS_RELAY, reason="needs Relay")
def test_dynamic_dimensions_broadcast_on_relayqs_kernels():
    net = nets.Net()
    qmod = nets.quantized(
        net.module(net.dense(ops.add(*(net.input(Symbol(), 16) for _ in range(2))))), calibrated=False
    )
    feed = {"x": np.ones((3, 16), "float32"), "y": np.ones((1, 16), "float32")}
    for script in (Script(qmod, executor="vm"), Script(relayq.lower(qmod), executor="vm")):
        assert operators(script)
        assert nets.sqnr(nets.in_numpy(qmod)(feed)[0], script.run(feed)[0]) > 60


def test_partitioned_conversions(mod):
    qmod = nets.quantized(mod, partition_conversions="enabled")
    script = Script(qmod, executor="vm")
    assert operators(script)
    assert_right(qmod, script)


def test_a_module_of_format_version_1():
    expected = np.load(FIXTURES / "expected.npz")
    qmod = compat.load_json((FIXTURES / f"quantized_v1_{'relay' if HAS_RELAY else 'relax'}.json").read_text())
    for target in (TARGETS["haswell"][0], TARGETS["cascadelake"][0]):
        script = Script(qmod, target)
        assert operators(script)
        if runs_here(target):
            [name] = relayq.build(qmod).inputs
            assert nets.sqnr(expected["output"], script.run({name: expected["input"]})[0]) > 60


WITHOUT_RELAYQ = """
import pickle, sys
from tests.tvm_scripts import Script, tvm
results = []
for stored, target, feed in pickle.load(sys.stdin.buffer):
    script = Script(tvm.ir.load_json(stored), target)
    results.append((script.calls, feed and script.run(feed)))
assert "relayq" not in sys.modules
sys.stdout.buffer.write(pickle.dumps(results))
"""


def without_relayq(jobs):
    """For each (module, target, feed), what the executor runs and its outputs."""
    sent = pickle.dumps([(compat.save_json(mod), *rest) for mod, *rest in jobs])
    command = [sys.executable, "-c", WITHOUT_RELAYQ]
    return pickle.loads(subprocess.check_output(command, input=sent, cwd=ROOT))


@pytest.mark.slow
def test_a_stored_module_is_exact_without_relayq():
    net = nets.Net()
    qmod = nets.quantized(net.module(net.dense(ops.reshape(net.conv(net.input(1, 16, 4, 4)), (1, -1)))))
    # Full-scale data, where pairs of 8-bit products saturate.
    feed = {"x": 9 * np.sign(nets.samples(qmod, 1)[0]["x"])}
    jobs = [(qmod, target, feed if runs_here(target) else None) for target, _ in TARGETS.values()]
    results = [outputs for _, outputs in without_relayq(jobs) if outputs]
    assert min(nets.sqnr(nets.in_numpy(qmod)(feed)[0], output) for [output] in results) > 100


@pytest.mark.slow
def test_other_modules_compile_as_before():
    net = nets.Net()
    in_float = net.module(net.dense(net.input(2, 16)))
    if HAS_RELAY:
        x = tvm.relay.var("x", shape=(2, 16), dtype="int8")
        in_bytes = tvm.relay.nn.dense(x, tvm.relay.const(np.ones((16, 16), "int8")), out_dtype="int32")
        unconstrained = tvm.relay.annotation.on_device(in_bytes, tvm.cpu(), False, False)
        in_bytes = tvm.IRModule.from_expr(unconstrained)
    else:
        net = nets.Net()
        in_bytes = net.module(ops.dense(net.input(2, 16, dtype="int8"), ops.const(np.ones((16, 16), "int8")), "int32"))
        in_bytes = tvm.IRModule({"main": in_bytes["main"].without_attr("relayq")})
    jobs = [(mod, TARGETS["haswell"][0], None) for mod in (in_float, in_bytes)]
    assert [Script(mod, target).calls for mod, target, _ in jobs] == [calls for calls, _ in without_relayq(jobs)]


@pytest.mark.skipif(HAS_RELAY, reason="needs Relax")
def test_relaxs_other_pipelines(qmod):
    target = tvm.target.Target("llvm")
    script = Script(qmod, relax_pipeline=tvm.relax.get_default_pipeline(target))
    assert operators(script)
    assert_right(qmod, script)
    for scope in (target, contextlib.nullcontext()):
        with scope:
            script = Script(tvm.relax.get_pipeline("zero")(qmod))
        assert operators(script)
        assert_right(qmod, script)


@pytest.mark.skipif(HAS_RELAY, reason="needs Relax")
def test_compiled_mode_after_detaching_the_params(qmod, tmp_path):
    script = Script(tvm.relax.frontend.detach_params(qmod)[0], exec_mode="compiled")
    assert operators(script)
    assert_right(qmod, script)
    script.export(tmp_path / "model.so")
    [feed] = nets.samples(qmod, 1)
    nets.assert_same(script.run(feed), script.run(feed, tvm.runtime.load_module(str(tmp_path / "model.so"))))


@pytest.mark.slow
@relay_only
@pytest.mark.parametrize("level", range(5))
def test_every_opt_level(qmod, level):
    script = Script(qmod, level=level)
    assert bool(operators(script)) == (level > 0)
    assert_right(qmod, script)


@pytest.mark.slow
@relay_only
def test_after_the_users_own_passes(qmod):
    passes = tvm.relay.transform
    with tvm.transform.PassContext(3):
        layouts = passes.ConvertLayout({"nn.conv2d": ["NHWC", "default"]})
        changed = tvm.transform.Sequential([layouts, passes.FoldConstant(), passes.SimplifyExpr()])(qmod)
    script = Script(tvm.IRModule.from_expr(changed["main"]), TARGETS["haswell"][0])
    assert "vpmaddubsw" in assembly(script.built.lib)
    assert_right(qmod, Script(changed))


@relay_only
def test_other_targets_keep_their_8_bit_schedules(qmod):
    optimized, _ = tvm.relay.optimize(qmod, "cuda -arch=sm_80")
    assert "int16" not in optimized.astext(False)
    assert "int16" in qmod.astext(False)


@relay_only
def test_the_ahead_of_time_executor(qmod, tmp_path):
    built = tvm.relay.build(qmod, "llvm", executor=tvm.relay.backend.Executor("aot"))
    built.export_library(str(tmp_path / "model.so"))
    module = tvm.runtime.executor.AotModule(tvm.runtime.load_module(str(tmp_path / "model.so"))["default"](tvm.cpu()))
    [feed] = nets.samples(qmod, 1)
    module.run(**feed)
    assert nets.sqnr(nets.in_numpy(qmod)(feed)[0], module.get_output(0).numpy()) > 60


@pytest.mark.slow
@relay_only
def test_the_c_runtime_gets_tvms_kernels(qmod):
    runtime = tvm.relay.backend.Runtime("crt", {"system-lib": True})
    assert not operators(Script(qmod, runtime=runtime))
    with pytest.raises(relayq.QuantizationError, match="C runtime"):
        Script(relayq.lower(qmod), runtime=runtime)


def test_a_system_library_registers_the_operators(qmod):
    if HAS_RELAY:
        module = Script(qmod, runtime=tvm.relay.backend.Runtime("cpp", {"system-lib": True})).built.lib
    else:
        module = Script(qmod.with_attr("system_lib_prefix", "net_")).built.mod
    assert re.search(r"RegisterSystemLibSymbol(?s:.*)\"relayq_[0-9a-f]{16}", assembly(module))


def two_results():
    net = nets.Net()
    features = net.conv(net.input(1, 8, 6, 6))
    return nets.quantized(net.module(net.conv(features, 8), features))


@pytest.mark.slow
def test_every_result_is_kept_on_tvms_kernels():
    qmod = two_results()
    [feed] = nets.samples(qmod, 1)
    [(_, outputs)] = without_relayq([(qmod, X86, feed)])
    assert nets.worst_db(nets.in_numpy(qmod), lambda _: outputs, [feed]) > 60


@pytest.mark.slow
@relay_only
def test_several_results_whose_lengths_depend_on_data():
    relay, net = tvm.relay, nets.Net()
    x, first, second = relay.var("x", shape=(6, 8)), net.weights(8, 8).value, net.weights(4, 8).value
    rows = relay.squeeze(relay.argwhere(relay.max(x, 1) > relay.const(1.0)), [1])
    kept = relay.take(relay.nn.dense(x, relay.const(first)), rows, 0)
    mod = tvm.IRModule.from_expr(relay.Tuple([kept, relay.nn.dense(kept, relay.const(second))]))
    script = Script(nets.quantized(mod, calibrated=False), executor="vm")
    assert operators(script)

    def expected(feed):
        kept = feed["x"][feed["x"].max(1) > 1] @ first.T
        return [kept, kept @ second.T]

    assert nets.worst_db(expected, script.run, nets.samples(mod, 1)) > 35


@relay_only
def test_the_library_is_one_llvm_module(qmod, tmp_path):
    library = Script(qmod).built
    library.lib.save(str(tmp_path / "model.o"))
    assert "pmaddwd" in library.lib.get_source("asm")
    tvm.contrib.cc.create_shared(str(tmp_path / "model.so"), [str(tmp_path / "model.o")])
    linked = tvm.runtime.load_module(str(tmp_path / "model.so"))
    executor = tvm.contrib.graph_executor.create(library.get_graph_json(), linked, tvm.cpu())
    [feed] = nets.samples(qmod, 1)
    executor.run(**feed, **library.get_params())
    assert nets.sqnr(nets.in_numpy(qmod)(feed)[0], executor.get_output(0).numpy()) > 60


@pytest.mark.slow
@relay_only
@pytest.mark.parametrize("kind", ["graph", "vm", "debug", "aot"])
def test_create_executor(qmod, kind):
    [feed] = nets.samples(qmod, 1)
    result = tvm.relay.create_executor(kind, qmod.clone(), tvm.cpu(), "llvm").evaluate()(**feed)
    assert nets.sqnr(nets.in_numpy(qmod)(feed)[0], result.numpy()) > 60


@relay_only
def test_tvmc(qmod, tmp_path):
    from tvm.driver import tvmc

    tvmc.TVMCModel(qmod, {}).save(str(tmp_path / "model.tar"))
    model, [feed] = tvmc.TVMCModel(model_path=str(tmp_path / "model.tar")), nets.samples(qmod, 1)
    package = tvmc.compile(model, "llvm", package_path=str(tmp_path / "package.tar"), dump_code=["asm", "relay", "tir"])
    assert "pmaddwd" in (tmp_path / "package.tar.asm").read_text()
    [output] = tvmc.run(package, "cpu", inputs=feed).outputs.values()
    assert nets.sqnr(nets.in_numpy(qmod)(feed)[0], output) > 60


@pytest.mark.slow
@relay_only
@pytest.mark.parametrize("target", ["llvm", "c", "llvm -keys=arm_cpu,cpu -mtriple=thumbv7em-none-eabi -mcpu=cortex-m4"])
def test_the_c_runtime_gets_8_bit_weights(target):
    runtime = tvm.relay.backend.Runtime("crt", {"system-lib": True})
    with tvm.transform.PassContext(3, config={"tir.disable_vectorize": True}):
        params = tvm.relay.build(two_results(), target, runtime=runtime).get_params()
    assert [x.dtype for x in params.values() if x.numpy().size >= 8 * 16 * 9] == ["int8", "int8"]
