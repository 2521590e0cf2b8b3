"""Registers relayq with TVM's own build. A hook imports the compiler only when TVM calls it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType

from ..compat import HAS_RELAY, TvmObject, install, tvm
from ..errors import QuantizationError
from ..ir import ops


def _relax_lowering() -> ModuleType:
    from ..compiler.lowering import relax

    return relax


def _relay_lowering() -> ModuleType:
    from ..compiler.lowering import relay

    return relay


def _after_lowering(make_pipeline: Callable[..., TvmObject]) -> Callable[..., TvmObject]:
    @functools.wraps(make_pipeline)
    def make(*args: object, **options: object) -> TvmObject:
        from ..io.dialects.interface import LOWER_PASS

        lower = tvm.transform.module_pass(_relax_lowering().lower_if_quantized, opt_level=0, name=LOWER_PASS)
        return tvm.transform.Sequential([lower, make_pipeline(*args, **options)])

    return make


def _hook_into_relax() -> None:
    """`tvm.compile` looks its pipeline up by name, and `relax.get_default_pipeline` by the kind of target."""
    import tvm_ffi
    from tvm import relax

    # Otherwise it would leave a pass as a RuntimeError.
    tvm_ffi.register_error(QuantizationError)
    cpu = relax.backend.cpu_generic
    cpu.get_default_pipeline = _after_lowering(cpu.get_default_pipeline)
    for name in ("default", "default_build", "zero"):
        relax.pipeline.PIPELINE_MAP[name] = _after_lowering(relax.pipeline.PIPELINE_MAP[name])


def _hook_into_relay() -> None:
    """QNN's legalization comes first in `relay.build` and the virtual machine, before any pass changes the graph."""
    from tvm.autotvm import tophub

    from ..io.dialects.interface import COMPILER
    from ..io.dialects.relay import mark

    # Otherwise Relay's compiler tries to download tuning logs. TOPHUB_LOCATION still overrides this.
    tophub.AUTOTVM_TOPHUB_DEFAULT_LOC = tophub.AUTOTVM_TOPHUB_NONE_LOC
    tvm.register_func(f"relay.ext.{COMPILER}", lambda function: _relay_lowering().generate(function))
    # The constants are an argument, so the function has none for TVM to collect.
    tvm.register_func(f"relay.ext.{COMPILER}.constant_updater", lambda function, symbol: {})
    tvm.ir.register_op_attr(mark.OP, "FTVMQnnLegalize", lambda *call: _relay_lowering().legalize_marked(*call))
    for op in ops.Layer.names():
        tvm.ir.register_op_attr(op, "FTVMQnnLegalize", lambda *call, op=op: _relay_lowering().legalize_layer(op, *call))


def _hook_into(module: ModuleType) -> None:
    if install.is_supported(module):
        _hook_into_relay() if HAS_RELAY else _hook_into_relax()


def install_hooks() -> None:
    install.when_imported(_hook_into)
