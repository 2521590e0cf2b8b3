import os

import pytest

# Tests run side by side, where threads that spin while they wait would starve each other.
os.environ.update(TVM_THREAD_POOL_SPIN_COUNT="0", OPENBLAS_NUM_THREADS="1")
# A child process that lacks relayq would otherwise try to download tuning logs.
os.environ["TOPHUB_LOCATION"] = "NONE"
pytest_plugins = ["tests.skips"]


def pytest_addoption(parser):
    parser.addoption("--random-graphs", type=int, default=5, help="how many seeds each property test takes")
    parser.addoption("--onnx-tests", type=int, default=12, metavar="N", help="take one in N of ONNX's operator tests")
    parser.addoption("--emulate-gpu", action="store_true", help="run tests/gpu on a GPU in software")


def pytest_configure(config):
    from tests.gpu.emulator import Emulator

    config.emulator = Emulator() if config.getoption("--emulate-gpu") else None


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
