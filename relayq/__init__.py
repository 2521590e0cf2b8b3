"""Post-training int8 quantization for Apache TVM, on Relay and Relax.

with relayq.qconfig():
    qmod = relayq.quantize(mod, params, dataset)
model = relayq.build(qmod, "llvm")
"""

from . import rules
from .accuracy.api import report
from .accuracy.report import Report
from .calibration.statistics import Statistics
from .config import current_qconfig, qconfig
from .errors import QuantizationError, RelayqWarning, VerificationError
from .frontends.mxnet import from_mxnet
from .frontends.onnx import from_onnx
from .lowering.api import install_hooks as _install_hooks
from .lowering.api import lower
from .quantizer.api import calibrate, quantize
from .quantizer.as_pass import quantize_pass
from .runtime.model import Model, build, load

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
    "from_mxnet",
    "from_onnx",
    "load",
    "lower",
    "qconfig",
    "quantize",
    "quantize_pass",
    "report",
    "rules",
]

_install_hooks()
