"""Registers relayq with TVM's own build. A hook imports the compiler only when TVM calls it."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import ModuleType

from ..aliases import Untyped
from ..compat import HAS_RELAY, TvmObject, cuda_runtime, install, tvm
from ..errors import QuantizationError
from ..ir import ops

MakePass = Callable[..., TvmObject]


def _lazy(module: str, function: str) -> Callable[..., Untyped]:
    """Return a function that imports a module of `compiler.lowering` when it is called, and calls into that."""
    return lambda *args: getattr(importlib.import_module(f"..compiler.lowering.{module}", __package__), function)(*args)


def _with_pass(make: MakePass, name: str, transform: Callable[..., Untyped], is_first: bool = True) -> MakePass:
    """Wrap the pass factory `make`, so that `transform` runs before its pass, or after it."""

    def make_both(*args: object, **options: object) -> TvmObject:
        passes = [tvm.transform.module_pass(transform, opt_level=0, name=name), make(*args, **options)]
        return tvm.transform.Sequential(passes if is_first else passes[::-1])

    return functools.wraps(make)(make_both)


def _hook_into_relax() -> None:
    """`tvm.compile` looks its pipeline up by name, and `relax.get_default_pipeline` by the kind of target."""
    import tvm_ffi
    from tvm import relax

    from ..dialects.interface import LOWER_PASS

    # Otherwise it would leave a pass as a RuntimeError.
    tvm_ffi.register_error(QuantizationError)
    cpu, pipelines, lower = relax.backend.cpu_generic, relax.pipeline.PIPELINE_MAP, _lazy("relax", "lower_if_quantized")
    cpu.get_default_pipeline = _with_pass(cpu.get_default_pipeline, LOWER_PASS, lower)
    for name in ("default", "default_build"):
        pipelines[name] = _with_pass(pipelines[name], LOWER_PASS, lower)
    make_zero, legalize = pipelines["zero"], _lazy("relax", "legalize")

    @functools.wraps(make_zero)
    def zero(**options: object) -> TvmObject:
        pipeline = make_zero(**options)
        return tvm.transform.module_pass(lambda mod, _: legalize(pipeline, mod), opt_level=0, name="relayq.Legalize")

    pipelines["zero"] = zero


def _hook_into_relay() -> None:
    """QNN's legalization comes first in `relay.build` and the virtual machine, before any pass changes the graph."""
    from tvm.autotvm import tophub
    from tvm.relay.transform import _ffi_api as passes

    from ..dialects.relay import mark

    # Otherwise Relay's compiler tries to download tuning logs. TOPHUB_LOCATION still overrides this.
    tophub.AUTOTVM_TOPHUB_DEFAULT_LOC = tophub.AUTOTVM_TOPHUB_NONE_LOC
    tvm.ir.register_op_attr(mark.OP, "FTVMQnnLegalize", _lazy("relay.hooks", "legalize_marked"))
    for op in ops.Layer.names():
        tvm.ir.register_op_attr(op, "FTVMQnnLegalize", functools.partial(_lazy("relay.hooks", "legalize_layer"), op))
    # BYOC has no hook of its own. Python's constructors of these passes call the ones that are replaced here.
    narrow, widen = _lazy("relay.hooks", "before_matching"), _lazy("relay.hooks", "after_partitioning")
    passes.MergeComposite = _with_pass(passes.MergeComposite, "relayq.NarrowOperands", narrow)
    passes.AnnotateTarget = _with_pass(passes.AnnotateTarget, "relayq.NarrowOperands", narrow)
    passes.PartitionGraph = _with_pass(passes.PartitionGraph, "relayq.WidenOperands", widen, is_first=False)


def _hook_into(module: ModuleType) -> None:
    if install.is_supported(module):
        cuda_runtime.load_into(module)
        _hook_into_relay() if HAS_RELAY else _hook_into_relax()


def install_hooks() -> None:
    install.when_imported(_hook_into)
