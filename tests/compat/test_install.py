"""relayq says what to install when TVM is missing or mixed, and its own import harms nothing."""

import importlib.machinery
import importlib.util
import subprocess
import sys

import pytest

from relayq.compat import install
from relayq.ir import ops
from tests import nets


def test_no_tvm(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"none is installed.*pip install 'apache-tvm"):
        install.import_tvm()


def test_two_tvms(monkeypatch, tmp_path):
    (tmp_path / "tvm" / "relay").mkdir(parents=True)
    for package in ("tvm", "tvm/relay"):
        (tmp_path / package / "__init__.py").touch()
    spec = importlib.machinery.PathFinder.find_spec("tvm", [str(tmp_path)])
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: spec)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.27.0")
    with pytest.raises(ImportError, match=r"mixes two TVMs.*uninstall both"):
        install.import_tvm()


_IMPORTED_TWICE = """
import sys
models = []
for path in sys.argv[1:]:
    for name in [name for name in sys.modules if name.partition(".")[0] == "relayq"]:
        del sys.modules[name]
    import relayq
    models.append(relayq.load(path))
print([model.run({"x": [1.0]})[0].item() for model in models])
"""


def test_a_second_import_loads_its_own_models(tmp_path):
    """A server that reloads its modules does this."""
    for number, op in enumerate((ops.add, ops.multiply)):
        net = nets.Net()
        nets.built(net.module(op(net.input(1), 3))).save(tmp_path / f"{number}.rq")
    command = [sys.executable, "-c", _IMPORTED_TWICE, tmp_path / "0.rq", tmp_path / "1.rq"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[4.0, 3.0]\n"


def test_importing_leaves_the_garbage_collector_as_it_was():
    code = "import gc, relayq; relayq.quantize; print(gc.isenabled(), gc.get_freeze_count())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "True 0\n"
