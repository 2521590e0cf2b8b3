"""On Relax, operators are compiled at once, and travel in the module's `external_mods`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tvm_ffi
from tvm import relax

from ..compat import tvm
from ..dialects.interface import LOWER_PASS, LOWERED_FOR
from ..errors import QuantizationError
from ..graph import Foreign, Node
from ..quantizer import metadata
from .modules import lowered_graphs, with_graphs
from .operators import Lowering, Operator
from .targets import Hardware, check_platform, is_lowered_unasked


class DialectLowering(Lowering):
    def call(self, operator: Operator, operands: Sequence[Node]) -> Node:
        results = [relax.TensorType(x.shape, x.dtype) for x in operator.results]
        foreign = Foreign("call_dps_packed", lambda args: relax.call_dps_packed(operator.symbol, list(args), results))
        return Node("opaque", tuple(operands), {"foreign": foreign}, operator.type)

    def link(self, mod: Any) -> Any:
        attrs = dict(mod.attrs or {})
        compiled = [
            operator.code.compile({symbol: operator.function}, attrs.get("system_lib_prefix"))
            for symbol, operator in self.operators.items()
        ]
        return mod.with_attr("external_mods", [*attrs.get("external_mods", ()), *compiled])


def _lower_if_quantized(mod: Any, context: Any) -> Any:
    target = tvm.target.Target.current(allow_none=True)
    if LOWERED_FOR in (mod.attrs or ()):
        check_platform(str(mod.attrs[LOWERED_FOR]), target)
    elif metadata.is_quantized(mod) and is_lowered_unasked(target):
        lowering = DialectLowering(Hardware.of(target))
        graphs = lowered_graphs(mod, lowering)
        return with_graphs(mod, graphs, lowering) if lowering.operators else mod
    return mod


def _after_lowering(make_pipeline: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make_pipeline)
    def make(*args: Any, **options: Any) -> Any:
        lower = tvm.transform.module_pass(_lower_if_quantized, opt_level=0, name=LOWER_PASS)
        return tvm.transform.Sequential([lower, make_pipeline(*args, **options)])

    return make


def install_hooks() -> None:
    """`tvm.compile` looks its pipeline up by name, and `relax.get_default_pipeline` by the kind of target."""
    # Otherwise it would leave a pass as a RuntimeError.
    tvm_ffi.register_error(QuantizationError)
    cpu = relax.backend.cpu_generic
    cpu.get_default_pipeline = _after_lowering(cpu.get_default_pipeline)
    for name in ("default", "default_build", "zero"):
        relax.pipeline.PIPELINE_MAP[name] = _after_lowering(relax.pipeline.PIPELINE_MAP[name])
