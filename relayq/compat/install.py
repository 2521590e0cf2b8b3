"""Finds the installed TVM, or says what to install. Importing it takes seconds, so that waits until it is used."""

from __future__ import annotations

import contextlib
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..garbage import without_collections

RELAY_RELEASE, RELAX_RELEASE = "0.19", "0.27"
_ADVICE = (
    "For Relax, run `pip install 'apache-tvm>=0.27,<0.28'`. For Relay, use an environment of its own that has "
    "TVM 0.19, and install relayq there with `pip install --no-deps`."
)


def _has_apache_tvm() -> bool:
    from importlib import metadata

    try:
        metadata.version("apache-tvm-ffi")
        metadata.version("apache-tvm")
    except metadata.PackageNotFoundError:
        return False
    return True


def has_relay() -> bool:
    """Return whether TVM has Relay, by its files, since importing a mixture of two TVMs can abort the process."""
    spec = importlib.util.find_spec("tvm")
    folders = list(spec.submodule_search_locations or ()) if spec else []
    return importlib.machinery.PathFinder.find_spec("relay", folders) is not None


def is_supported(tvm: ModuleType) -> bool:
    return tvm.__version__.split(".")[:2] == (RELAY_RELEASE if has_relay() else RELAX_RELEASE).split(".")


def import_tvm() -> ModuleType:
    spec = importlib.util.find_spec("tvm")
    if spec is None or spec.origin is None:
        raise ImportError(f"This needs TVM, and none is installed. {_ADVICE}")
    if has_relay() and _has_apache_tvm():
        raise ImportError(
            "This environment mixes two TVMs: apache-tvm (Relax) and a TVM with Relay. They share the package name "
            f"`tvm`, so uninstall both and install one. {_ADVICE}"
        )
    with contextlib.nullcontext() if "tvm" in sys.modules else without_collections():
        tvm = importlib.import_module("tvm")
    if not is_supported(tvm):
        raise ImportError(f"relayq doesn't support TVM {tvm.__version__}. {_ADVICE}")
    return tvm


class Deferred:
    """Stands for the module that `load` gives, and calls that when one of its names is first wanted."""

    def __init__(self, load: Callable[[], ModuleType]) -> None:
        self._load = load

    def __getattr__(self, name: str) -> Any:
        if "_module" not in vars(self):
            self._module = self._load()
        setattr(self, name, value := getattr(self._module, name))
        return value


class _Watcher:
    """Hooks the import of TVM, which it finds where the later finders would."""

    def __init__(self, action: Callable[[ModuleType], None]) -> None:
        self._action = action

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "tvm":
            return None
        # An earlier finder may be the watcher of a second import of relayq, which would ask this one in turn.
        others = (x for x in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(x, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and (loader := spec.loader):
            execute = loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                execute(module)
                self._action(module)

            loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec


def when_imported(action: Callable[[ModuleType], None]) -> None:
    """Calls `action` with TVM: now, or as soon as anyone imports that."""
    if "tvm" in sys.modules:
        action(sys.modules["tvm"])
    else:
        sys.meta_path.insert(0, _Watcher(action))
