"""Against an RPC server that each test starts on the loopback address."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

import relayq
from tests import control_cases, nets
from tests.runtime.cases import with_bools

SERVER = """
import sys
from tvm import rpc
server = rpc.Server("127.0.0.1", 19100, 19900)
print(server.port, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def server():
    environment = {**os.environ, "TVM_NUM_THREADS": "2"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SERVER], env=environment, start_new_session=True, **pipes) as process:
        process.port = int(process.stdout.readline())
        yield process
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def connect(server):
    from tvm import rpc

    return rpc.connect("127.0.0.1", server.port)


def test_run_benchmark_and_profile(qmod, server):
    model, [feed], session = relayq.build(qmod), nets.samples(qmod, 1), connect(server)
    nets.assert_same(model.run(feed), model.run(feed, session))
    assert model.benchmark(runs=3, remote=session).median_ms > 0
    assert [step.name for step in model.profile(runs=1, remote=session).steps if step.macs][-1] == "head"


def test_shapes_that_depend_on_data(server):
    (onnx_model, feeds), session = control_cases.CASES["a predicted length"], connect(server)
    model = relayq.build(relayq.from_onnx(onnx_model)[0])
    for feed in feeds:
        nets.assert_same(model.run(feed), model.run(feed, session))
    assert sum(step.macs for step in model.profile(feeds[0], runs=1, remote=session).steps) == 5 * 8 * 4


def test_bools_and_each_models_own_thread_count(server, monkeypatch):
    (mod, feed, expected), session = with_bools(), connect(server)
    monkeypatch.setenv("TVM_NUM_THREADS", "1")
    default, single = relayq.build(mod), relayq.build(mod, threads=1)
    for model, threads in [(default, 2), (single, 1), (default, 2)]:
        nets.assert_same(expected, model.run(feed, session))
        assert session.get_function("runtime.NumThreads")() == min(threads, os.cpu_count())


@pytest.mark.slow
def test_an_address_frees_the_server_after_each_call(mod, qmod, server, tmp_path, monkeypatch):
    monkeypatch.setenv("RELAYQ_RPC_TIMEOUT", "30")
    relayq.build(qmod).save(tmp_path / "model.rq")
    [feed], models = nets.samples(qmod, 1), [relayq.build(mod), relayq.load(tmp_path / "model.rq")]
    for model in models:
        nets.assert_same(model.run(feed), model.run(feed, f"127.0.0.1:{server.port}"))


@pytest.mark.slow
@pytest.mark.relax_is_enough
@pytest.mark.parametrize(("how", "message"), [(signal.SIGKILL, "failed or died"), (signal.SIGSTOP, "no answer in 2 s")])
def test_a_server_that_dies_or_freezes(qmod, server, how, message, monkeypatch):
    model, session = relayq.build(qmod), connect(server)
    model.benchmark(runs=1, remote=session)
    monkeypatch.setenv("RELAYQ_RPC_TIMEOUT", "2")
    os.killpg(server.pid, how)
    for _ in range(2):
        with pytest.raises(ConnectionError, match=message):
            model.benchmark(remote=session)


CLIENT = """
import os, signal, sys
import relayq
from tvm import rpc
from tests import nets

model, session = relayq.build(nets.classifier()), rpc.connect("127.0.0.1", int(sys.argv[1]))
model.benchmark(runs=1, remote=session)
os.environ["RELAYQ_RPC_TIMEOUT"] = "1"
os.killpg(int(sys.argv[2]), signal.SIGSTOP)
try:
    model.benchmark(remote=session)
except ConnectionError:
    print("gave up")
"""


@pytest.mark.slow
@pytest.mark.relax_is_enough
def test_a_program_ends_though_its_server_is_frozen(server, pytestconfig):
    command = [sys.executable, "-c", CLIENT, str(server.port), str(server.pid)]
    assert subprocess.check_output(command, cwd=pytestconfig.rootpath, timeout=90, text=True) == "gave up\n"


def test_a_bad_address(qmod):
    with pytest.raises(relayq.QuantizationError, match="host:port"):
        relayq.build(qmod).benchmark(remote="board")
