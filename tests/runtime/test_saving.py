import contextlib
import copy
import gc
import json
import os
import pickle
import resource
import stat
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import relayq
from relayq.compat.llvm import host_architecture
from relayq.dialects import dialect
from relayq.ir import Symbol, ops
from tests import nets
from tests.paths import ROOT
from tests.random_graphs import random_module

pytestmark = pytest.mark.relax_is_enough


@pytest.fixture
def path(qmod, tmp_path):
    relayq.build(qmod).save(tmp_path / "model.rq")
    return tmp_path / "model.rq"


def in_new_process(code, *args, **environment):
    command = [sys.executable, "-c", f"import sys, relayq, numpy as np\n{code}", *map(str, args)]
    return subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=120)


def edited(path, **changes):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["manifest.json"] = json.dumps({**json.loads(members["manifest.json"]), **changes})
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def test_it_runs_in_a_new_process_with_no_tvm_and_no_compiler(path):
    (model := relayq.build(nets.transformer(Symbol("n"), Symbol("length")))).save(path)
    code = """
import multiprocessing, pickle
model, ids = pickle.loads(pickle.dumps(relayq.load(sys.argv[1]))), np.arange(400).reshape(2, 200) % 50
model.benchmark(ids, runs=1)
print(model.run(ids)[0].tolist())
child = multiprocessing.get_context("fork").Process(target=model.benchmark, args=(ids, 3))
child.start(), child.join()
try:
    model.run(ids + 1)
except relayq.QuantizationError as error:
    print(child.exitcode, "the index 50" in str(error))
floors = {name.split(".")[1] for name in sys.modules if name.startswith("relayq.")}
assert floors.isdisjoint({"quantizer", "rules", "numerics", "compiler"}), floors
assert "libtvm" not in open("/proc/self/maps").read()
"""
    result = in_new_process(code, path, PATH="")
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [str(model.run(np.arange(400).reshape(2, 200) % 50)[0].tolist()), "0 True"]


def test_tvm_gets_its_hooks_when_it_is_imported_later():
    code = """
assert "tvm" not in sys.modules
if relayq.compat.HAS_RELAY:
    from tvm import relay
    assert relay.op.get("nn.dense").get_attr("FTVMQnnLegalize")
else:
    from tvm import relax
    assert "relayq.Lower" in str(relax.get_pipeline("default").passes[0].info.name)
"""
    result = in_new_process(code)
    assert result.returncode == 0, result.stderr


def test_a_loaded_model_still_checks_indices_that_it_computes(path):
    net = nets.Net()
    ids = net.input(Symbol("n"), dtype="int64")
    relayq.build(net.module(nets.look_up(table := net.const(5, 2), ops.add(ids, 1)))).save(path)
    nets.assert_same([table.value[[4, 0]]], (model := relayq.load(path)).run([3, -1]))
    with pytest.raises(relayq.QuantizationError, match="computes the index 5"):
        model.run([4])


def test_a_kernel_of_tvms_still_gets_its_runtime(path):
    relayq.build(nets.needing_tvms_runtime()).save(path)
    assert relayq.load(path).run(np.ones((1, 3, 6), "float32"))[0][0, ::2, 0].tolist() == [1, -1]
    with pytest.raises(relayq.QuantizationError, match=r"lacks: TVM 0\.3.*rebuild_for"):
        relayq.load(edited(path, tvm="0.3"))


def test_a_loaded_model_is_whole(qmod, path):
    relayq.load(path).save(path)
    model, [feed] = relayq.load(path, threads=1), nets.samples(qmod, 1)
    nets.assert_same(relayq.build(qmod).run(feed), model.run(feed))
    assert relayq.report(model) == relayq.report(qmod)
    assert "relayq_kernel" in model.source()


@pytest.mark.parametrize("seed", range(4))
def test_rebuilding_gives_the_same_results(seed, tmp_path):
    model = relayq.build(qmod := nets.quantized(random_module(seed), calibrated=seed % 2))
    model.save(tmp_path / "model.rq")
    [feed] = nets.samples(qmod, 1)
    nets.assert_same(model.run(feed), relayq.load(tmp_path / "model.rq", rebuild_for="llvm").run(feed))


def test_symbolic_dimensions_stay_open(tmp_path):
    model = relayq.build(qmod := nets.quantized(nets.classifier(Symbol("n"))))
    model.save(tmp_path / "model.rq")
    [feed] = nets.samples(qmod, 1, symbol=3)
    nets.assert_same(model.run(feed), relayq.load(tmp_path / "model.rq").run(feed))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"needs": [host_architecture(), "avx1024"]}, "lacks: avx1024"),
        ({"needs": ["sparc"]}, "lacks: the sparc architecture"),
        ({"needs": [host_architecture(), "os=haiku"]}, "lacks: the haiku operating system"),
    ],
)
def test_what_cannot_run_here_is_refused_and_can_be_rebuilt(mod, path, changes, message):
    with pytest.raises(relayq.QuantizationError, match=rf"model\.rq .*{message}.*rebuild_for"):
        relayq.load(edited(path, **changes))
    assert nets.worst_db(nets.in_numpy(mod), relayq.load(path, "llvm").run, nets.samples(mod)) > 35


def test_newer_files_and_other_kinds_are_refused(path):
    with pytest.raises(relayq.QuantizationError, match="is a relayq model file, not a relayq statistics file"):
        relayq.Statistics.load(path)
    with pytest.raises(relayq.QuantizationError, match=r"model\.rq has format version 99.*Upgrade"):
        relayq.load(edited(path, version=99))


def test_damage_anywhere_is_refused(path):
    whole = path.read_bytes()
    cuts = [whole[:size] for size in (0, 3, len(whole) // 2, len(whole) - 1)]
    with zipfile.ZipFile(path) as archive:
        places = [member.header_offset + 70 + member.compress_size // 3 for member in archive.infolist()[:5]]
    for content in (*cuts, *(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :] for at in places)):
        path.write_bytes(content)
        with pytest.raises(relayq.QuantizationError, match=r"model\.rq is not a relayq model file, or is damaged"):
            relayq.load(path)


def test_a_kill_during_save_leaves_the_old_file(path):
    before = path.read_bytes()
    code = """
import os
np.save = lambda *_, **__: os.kill(os.getpid(), 9)
relayq.load(sys.argv[1]).save(sys.argv[1])
"""
    assert in_new_process(code, path).returncode == -9
    assert path.read_bytes() == before


def test_a_failed_save_leaves_nothing(qmod, tmp_path):
    model = relayq.build(qmod)
    with pytest.raises(relayq.QuantizationError, match="no such folder"):
        model.save(tmp_path / "missing" / "model.rq")
    assert not list(tmp_path.iterdir())


def test_saving_needs_no_c_compiler(qmod, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    model, [feed] = relayq.build(qmod, threads=1), nets.samples(qmod, 1)
    with pytest.warns(relayq.RelayqWarning, match="no C compiler.*each load compiles"):
        model.save(tmp_path / "model.rq")
    nets.assert_same(model.run(feed), relayq.load(tmp_path / "model.rq").run(feed))


@contextlib.contextmanager
def full_disk(room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_is_named_and_keeps_the_old_file(qmod, path):
    fresh, loaded, before = relayq.build(qmod), relayq.load(path), path.read_bytes()
    for act, place in [
        (lambda: fresh.save(path), str(path) if fresh._whole.program.library else tempfile.gettempdir()),
        (lambda: loaded.save(path), str(path)),
    ]:
        with pytest.raises(OSError, match="too large") as failure, full_disk(2000):
            act()
        assert failure.value.filename == place
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_overwriting_keeps_the_mode_and_links(path, mode):
    model, link = relayq.load(path), path.with_name("latest.rq")
    link.symlink_to(path.name)
    path.write_bytes(b"old")
    path.chmod(mode)
    model.save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert relayq.load(path).inputs == model.inputs


def test_a_pipe_stays_a_pipe_and_a_name_may_be_long(path):
    model, pipe, long = relayq.load(path), path.with_name("pipe"), path.with_name("m" * 255)
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as reader:
        received = reader.submit(pipe.read_bytes)
        model.save(pipe)
        long.write_bytes(received.result())
    assert pipe.is_fifo()
    relayq.load(long).save(long)


def mappings():
    gc.collect()
    return sum("model.so" in line for line in Path("/proc/self/maps").read_text().splitlines())


def test_a_library_lasts_as_long_as_what_uses_it(qmod, path):
    before, [feed] = mappings(), nets.samples(qmod, 1)
    executable = relayq.load(path)._whole.local
    assert mappings() > before
    results = executable.run(list(feed.values()))[:1]
    del executable
    assert mappings() == before
    assert nets.sqnr(nets.in_numpy(qmod)(feed), results) > 40


@pytest.mark.parametrize("kind", ["fixed", "open", "no linker"])
def test_copies_and_pickles(kind, qmod, monkeypatch):
    if kind == "open":
        qmod = nets.quantized(nets.classifier(Symbol("n")))
    model, [feed] = relayq.build(qmod), nets.samples(qmod, 1)
    expected = model.run(feed)
    if kind == "no linker":
        monkeypatch.setenv("PATH", "")
    elif kind == "fixed":
        monkeypatch.setattr(relayq.compat.tir, "compile_functions", None)
    twin = pickle.loads(pickle.dumps(copy.deepcopy(copy.copy(model)) if kind == "fixed" else model))
    nets.assert_same(expected, twin.run(feed))
    assert (twin.inputs, relayq.report(twin)) == (model.inputs, relayq.report(model))


def threads_of(model):
    build = model._whole
    return build.local.threads, "loaded" if build.program.weights is None else "rebuilt"


def test_the_default_thread_count_is_that_of_the_machine_that_loads(path, monkeypatch):
    monkeypatch.setattr(relayq.runtime.device, "default_threads", lambda: 48)
    relayq.load(path).save(path)
    monkeypatch.setattr(relayq.runtime.device, "default_threads", lambda: 6)
    assert threads_of(relayq.load(path)) == threads_of(copy.copy(relayq.load(path))) == (6, "loaded")
    assert threads_of(relayq.load(path, threads=64)) == (64, "loaded")


def test_a_fixed_thread_count_is_kept_and_can_be_raised(qmod, path):
    relayq.build(qmod, threads=3).save(path)
    assert threads_of(relayq.load(path)) == (3, "loaded")
    assert threads_of(relayq.load(path, threads=2)) == (2, "loaded")
    assert threads_of(relayq.load(path, threads=4)) == (4, "rebuilt")


@pytest.mark.parametrize(
    ("triple", "system"),
    [("pc-windows-msvc", "windows"), ("apple-darwin", "macos"), ("unknown-linux-android", "android")],
)
def test_code_for_another_operating_system_is_neither_run_nor_linked(triple, system, tmp_path, monkeypatch):
    net, triple = nets.Net(), f"{host_architecture()}-{triple}"
    cpu = "x86-64" if "x86" in triple else "cortex-a76"
    model = relayq.build(net.module(nets.relu(net.input(4))), {"kind": "llvm", "mtriple": triple, "mcpu": cpu})
    monkeypatch.setenv("CC", f"{host_architecture()}-linux-gnu-gcc")
    for twin in (model, copy.copy(model)):
        with pytest.raises(relayq.QuantizationError, match=f"the {system} operating system"):
            twin.run(np.ones(4))
    with pytest.raises(relayq.QuantizationError, match=f"needs a C compiler for {triple}"):
        model.save(tmp_path / "model.rq")


@pytest.mark.parametrize("has_memory_files", [True, False])
def test_models_load_side_by_side_and_need_no_temporary_folder(has_memory_files, tmp_path, monkeypatch):
    """The last one needs TVM's runtime."""
    net = nets.Net()
    x, feed = net.input(4), np.array([3, -1, 2, 0], "float32")
    results = nets.relu(x), ops.make("negative", x), dialect.call(dialect.ops.sort, [x])
    for number, y in enumerate(results):
        relayq.build(net.module(y)).save(tmp_path / str(number))
    if has_memory_files:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    else:
        monkeypatch.setattr(relayq.compat.loading, "_memory_file", lambda: -1)
    models = [relayq.load(tmp_path / str(number)) for number in range(3)]
    assert [model.run(feed)[0].tolist() for model in models] == [[3, 0, 2, 0], [-3, 1, -2, 0], [-1, 0, 2, 3]]


@pytest.mark.parametrize(
    ("kernel", "bits", "runs"),
    [
        ("aarch64", 32, {"arm", "armv7l", "armv7a", "armv8l"}),
        ("armv7l", 32, {"arm", "armv7l", "armv7a"}),
        ("aarch64", 64, {"aarch64"}),
        ("x86_64", 32, {"i386", "i686"}),
    ],
)
def test_the_architecture_is_that_of_the_process(kernel, bits, runs, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: kernel)
    monkeypatch.setattr(sys, "maxsize", (1 << bits - 1) - 1)
    built_for = "arm", "armv7l", "armv7a", "armv8l", "aarch64", "i386", "i686", "x86_64"
    assert {name for name in built_for if not relayq.runtime.host.missing_here([name, "os=linux"])} == runs


def test_children_inherit_the_environment_as_it_was(tmp_path):
    code = """
import os, subprocess
import tvm  # 0.19 imports readline, which sets LINES and COLUMNS
def inherited(): return set(subprocess.check_output("env", text=True).splitlines())
del os.environ["TVM_THREAD_POOL_SPIN_COUNT"]
before = inherited()
import relayq
from tests import nets
relayq.build(nets.quantized(nets.classifier())).save(sys.argv[1])
relayq.load(sys.argv[1]).benchmark(runs=1)
print(sorted(inherited() ^ before))
"""
    command = [sys.executable, "-c", f"import sys{code}", tmp_path / "model.rq"]
    kept = {
        name: os.environ[name] for name in ("PATH", "PYTHONPATH", "TVM_THREAD_POOL_SPIN_COUNT") if name in os.environ
    }
    assert subprocess.check_output(command, cwd=ROOT, env=kept, text=True) == "[]\n"


@pytest.mark.parametrize("with_tvms_op", [False, True])
def test_a_loaded_model_reads_large_inputs_at_any_address(with_tvms_op, tmp_path):
    net = nets.Net()
    x = net.input(512, 128)
    y = dialect.call(lambda x: dialect.ops.atan(x), [x]) if with_tvms_op else x
    (model := nets.built(net.module(ops.add(net.dense(y, 128), y)), tvm_ops=True)).save(tmp_path / "model.rq")
    block = np.random.default_rng(0).standard_normal(512 * 128 + 3, "float32")
    loaded = relayq.load(tmp_path / "model.rq")
    for start in range(4):
        array = block[start:][: 512 * 128].reshape(512, 128)
        nets.assert_same(model.run(array), loaded.run(array))
    assert loaded._whole.program.unaligned_inputs == (() if with_tvms_op else (0,))
