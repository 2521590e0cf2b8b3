"""Each notebook runs to its end, on one of the two TVMs."""

import shutil

import nbclient
import nbformat
import pytest

from relayq.compat import HAS_RELAY
from tests.paths import ROOT


def with_marks(path):
    needs_torch = "generation" in path.stem or "pytorch" in path.stem
    marks = [pytest.mark.frameworks] if needs_torch else [] if "rule" in path.stem else [pytest.mark.slow]
    return pytest.param(path, id=path.stem, marks=marks)


@pytest.mark.parametrize("path", list(map(with_marks, sorted(ROOT.glob("tutorials/*.ipynb")))))
def test_notebook(path, tmp_path):
    if ("relay" in path.stem or "rule" in path.stem) != HAS_RELAY:
        pytest.skip("runs on the other TVM")
    if "cuda" in path.stem and not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=tmp_path, timeout=600)
    assert any("image/png" in output.get("data", ()) for cell in notebook.cells for output in cell.get("outputs", ()))
