"""Offers `quantize` as a TVM pass."""

from __future__ import annotations

from ..compat import Module, TvmObject, tvm
from ..config import current_qconfig, is_in_scope
from .quantize import quantize


def quantize_pass(params: object = None, dataset: object = None) -> TvmObject:
    """Return a module pass that does `quantize(mod, params, dataset)`, for `tvm.transform.Sequential`.

    It takes its options from the `qconfig` around it when it runs, or else from the one around it now.
    """
    made_with = current_qconfig()

    def transform(mod: Module, context: TvmObject) -> Module:
        with current_qconfig() if is_in_scope() else made_with:
            return quantize(mod, params, dataset)

    return tvm.transform.module_pass(transform, opt_level=0, name="relayq.Quantize")
