import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.paths import ROOT

pytestmark = pytest.mark.relax_is_enough

TESTS = """
import pytest

def test_listed(): pytest.skip("this CPU lacks avx512bw, avx512f")
def test_in_its_body(): pytest.skip("this CPU lacks avx2, avx512f")
@pytest.mark.skip(reason="later")
def test_by_a_mark(): pass
@pytest.mark.xfail
def test_expected_to_fail(): assert False
"""


def test_only_listed_skips_pass_in_a_worker(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('no_such_module')")
    options = ["-p", "tests.skips", "--strict-skips", "-n", "1", f"--junitxml={tmp_path / 'results.xml'}"]
    result = subprocess.run([sys.executable, "-m", "pytest", *options, tmp_path], cwd=ROOT)
    cases = ElementTree.parse(tmp_path / "results.xml").iter("testcase")
    assert {case.get("name").rpartition(".")[2]: case[0].tag for case in cases} == {
        "test_listed": "skipped",
        "test_in_its_body": "failure",
        "test_by_a_mark": "error",
        "test_expected_to_fail": "failure",
        "test_module": "error",
    }
    assert result.returncode == 1
