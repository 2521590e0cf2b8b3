"""`quantize` as a TVM pass."""

from __future__ import annotations

from typing import Any

from ..compat import tvm
from ..config import current_qconfig, is_in_scope
from .quantize import quantize


def quantize_pass(params: Any = None, dataset: Any = None) -> Any:
    """A module pass that does `quantize(mod, params, dataset)`, for `tvm.transform.Sequential`.

    It takes its options from the `qconfig` around it when it runs, or else from the one around it now.
    """
    made_with = current_qconfig()

    def transform(mod: Any, context: Any) -> Any:
        with current_qconfig() if is_in_scope() else made_with:
            return quantize(mod, params, dataset)

    return tvm.transform.module_pass(transform, opt_level=0, name="relayq.Quantize")
