"""Post-training int8 quantization for Apache TVM, on Relay and Relax.

with relayq.qconfig():
    qmod = relayq.quantize(mod, params, dataset)
model = relayq.build(qmod, "llvm")
"""

import importlib as _importlib
from typing import TYPE_CHECKING

from .api.hooks import install_hooks as _install_hooks
from .api.model import Model, load
from .config import current_qconfig, qconfig
from .errors import QuantizationError, RelayqWarning, VerificationError

if TYPE_CHECKING:
    from . import rules
    from .api.as_pass import quantize_pass
    from .api.build import build
    from .api.export import export
    from .api.lower import lower, narrow_operands
    from .api.onnx import from_onnx, to_onnx
    from .api.pytorch import from_torch
    from .api.quantize import calibrate, quantize
    from .api.report import report
    from .frontends.mxnet.importer import from_mxnet
    from .quantizer.accuracy.report import Report
    from .quantizer.calibration.statistics import Statistics

__version__ = "0.1.0"
__all__ = [
    "Model",
    "QuantizationError",
    "RelayqWarning",
    "Report",
    "Statistics",
    "VerificationError",
    "build",
    "calibrate",
    "current_qconfig",
    "export",
    "from_mxnet",
    "from_onnx",
    "from_torch",
    "load",
    "lower",
    "narrow_operands",
    "qconfig",
    "quantize",
    "quantize_pass",
    "report",
    "rules",
    "to_onnx",
]
# Imported at first use, so that a process that only serves a model loads no quantizer or compiler.
_HOMES = {
    "Report": "quantizer.accuracy.report",
    "Statistics": "quantizer.calibration.statistics",
    "build": "api.build",
    "calibrate": "api.quantize",
    "export": "api.export",
    "from_mxnet": "frontends.mxnet.importer",
    "from_onnx": "api.onnx",
    "from_torch": "api.pytorch",
    "lower": "api.lower",
    "narrow_operands": "api.lower",
    "quantize": "api.quantize",
    "quantize_pass": "api.as_pass",
    "report": "api.report",
    "to_onnx": "api.onnx",
}


def __getattr__(name: str) -> object:
    if name == "rules":
        return _importlib.import_module(".rules", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_install_hooks()
