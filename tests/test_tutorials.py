"""Each notebook runs to its end, on one of the two TVMs."""

import importlib.util
import shutil

import nbclient
import nbformat
import pytest

from relayq.compat import HAS_RELAY
from tests.paths import ROOT

NOTEBOOKS = sorted(ROOT.glob("tutorials/*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(path, tmp_path):
    if ("relay" in path.stem or "rule" in path.stem) != HAS_RELAY:
        pytest.skip("runs on the other TVM")
    if "cuda" in path.stem and not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    if ("generation" in path.stem or "pytorch" in path.stem) and not importlib.util.find_spec("torch"):
        pytest.skip("needs ci/frameworks")
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=tmp_path, timeout=600)
    assert any("image/png" in output.get("data", ()) for cell in notebook.cells for output in cell.get("outputs", ()))
