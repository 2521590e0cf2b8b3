"""A pytest plugin. With --strict-skips, as in CI, a skip is a failure unless its reason is listed here."""

import re

import pytest

# Each pattern matches a skip's whole reason.
_ON_BOTH = [
    r"runs on the other TVM",
    # Every x86 machine that CI uses has AVX2. Some have no more.
    r"(needs|this CPU lacks) ((avx512\w+|avxvnni|amx[\w-]+)(, )?)+",
    # tests/gpu runs on the GPU where there is one, and on the emulator where there is none.
    r"this machine has a GPU",
    r"this GPU has no int8 tensor cores of that shape",
    r"this machine has one GPU",
    r"needs --emulate-gpu",
]
_ON_RELAX = [
    r"needs Relay",
    r"needs mxnet",  # which needs NumPy 1, as only Relay's environment has
    r"this TVM generates CUDA",
]
_ON_RELAY = [
    r"needs Relax",
    # The packaged TVM 0.19 is built without CUDA.
    r"needs nvcc, and a TVM that generates CUDA",
    r"this machine lacks (NVIDIA.s driver|a TVM built with USE_CUDA).*",
]


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail on a skip that tests/skips.py doesn't list")


def _judged(report, config):
    if report.skipped and config.getoption("--strict-skips"):
        from relayq.compat import HAS_RELAY  # imports TVM, which must wait for the emulator

        reason = vars(report).pop("wasxfail", None)
        reason = report.longrepr[2].removeprefix("Skipped: ") if reason is None else f"xfail: {reason}"
        if not any(re.fullmatch(pattern, reason) for pattern in _ON_BOTH + (_ON_RELAY if HAS_RELAY else _ON_RELAX)):
            report.outcome, report.longrepr = "failed", f"Skipped for a reason that tests/skips.py lacks: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _judged((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _judged((yield), collector.config)
