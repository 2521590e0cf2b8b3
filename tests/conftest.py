import os
import re

import pytest

# Tests run side by side, where threads that spin while they wait would starve each other.
os.environ.update(TVM_THREAD_POOL_SPIN_COUNT="0", OPENBLAS_NUM_THREADS="1")
pytest_plugins = ["tests.skips"]
# What these test is the same code on both TVMs, so Relay runs them only with --everything, which takes twice as long.
ABOVE_THE_DIALECTS = re.compile(
    r"tests/(accuracy/|cli/test_(data|flags)|calibration/test_(algorithms|datasets)|runtime/test_(saving|pacing|cores)"
    r"|quantizer/test_(options|layer_options|user_reports)|compiler/test_(batch_split|cpu_targets)|test_images)"
    r"|.*test_each_instruction_set\[(?!fused epilogues|products)"
)


def pytest_addoption(parser):
    parser.addoption("--random-graphs", type=int, default=11, help="how many seeds each property test takes")
    parser.addoption("--onnx-tests", type=int, default=12, metavar="N", help="take one in N of ONNX's operator tests")
    parser.addoption("--everything", action="store_true", help="on Relay, also run what Relax's run covers")
    parser.addoption("--emulate-gpu", action="store_true", help="run tests/gpu on a GPU in software")


def pytest_configure(config):
    from tests.gpu.emulator import Emulator

    config.emulator = Emulator() if config.getoption("--emulate-gpu") else None


def pytest_collection_modifyitems(config, items):
    from relayq.compat import HAS_RELAY

    if HAS_RELAY and config.args_source == config.ArgsSource.TESTPATHS and not config.getoption("--everything"):
        config.hook.pytest_deselected(items=[item for item in items if ABOVE_THE_DIALECTS.match(item.nodeid)])
        items[:] = [item for item in items if not ABOVE_THE_DIALECTS.match(item.nodeid)]


def pytest_generate_tests(metafunc):
    if "graph_seed" in metafunc.fixturenames:
        metafunc.parametrize("graph_seed", range(metafunc.config.getoption("--random-graphs")))


@pytest.fixture(scope="session")
def mod():
    from tests import nets  # imports TVM, which must wait for the emulator

    return nets.classifier()


@pytest.fixture(scope="session")
def qmod(mod):
    from tests import nets

    return nets.quantized(mod)


@pytest.fixture(params=[True, False], ids=["calibrated", "no dataset"])
def calibrated(request):
    return request.param
