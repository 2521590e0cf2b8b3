"""relayq says what to install when TVM is missing or mixed."""

import importlib.machinery
import importlib.util

import pytest

from relayq.compat import install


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
