"""Chooses the kernels of a quantized module as Relay's build meets it: relayq's, or those that TVM schedules."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import relay, topi

from ....compat import Expr, Module, Target, TvmObject, llvm, tvm
from ....dialects.interface import LOWER_PASS
from ....dialects.relay import mark, operands, read_expression, writer
from ....errors import warn_once
from ....formats import metadata
from ....ir.types import BYTE_DTYPES
from ..targets import backend_as_tvm_reads, is_lowered_unasked, platform
from . import DialectLowering, context


def _keeps_tvms_kernels(expr: Expr, target: Target) -> bool:
    if not is_lowered_unasked(target) or context.is_for_the_c_runtime():
        return True
    if context.is_extracting_tasks():
        warn_once("A build with these tuning results uses them in place of relayq's kernels, which need no tuning.")
        return True
    return LOWER_PASS in tvm.transform.PassContext.current().disabled_pass or context.is_tuned(expr)


def _for_tvms_kernels(expr: Expr, target: Target) -> Expr:
    """Rewrite `expr` with operands that TVM's schedules for `target` multiply exactly.

    On other x86 and ARM targets the module's own stay, since a graph tuner reads those with no hook.
    """
    mod = context.module_in_progress()
    if llvm.family(platform(target)) in ("x86_64", "i386") and topi.x86.is_int8_hw_support("uint8", "int8"):
        return operands.widened(expr, mod)
    return expr if is_lowered_unasked(target) and not context.is_for_the_c_runtime() else operands.narrowed(expr, mod)


def _for_the_target(expr: Expr, target: Target) -> Expr:
    if _keeps_tvms_kernels(expr, target):
        return _for_tvms_kernels(expr, target)
    graph, variables = read_expression(expr, context.module_in_progress())
    graph = DialectLowering(backend_as_tvm_reads(target)).of_graph(graph)
    return writer.write_body(graph, variables)


def legalize_marked(attrs: TvmObject, args: Sequence[Expr], types: Sequence[TvmObject]) -> Expr:
    target = tvm.target.Target.current(allow_none=True)
    if target is None or not mark.is_mark(attrs):
        return None
    # TVM demands a call.
    fields = types[-1].fields if isinstance(types[-1], relay.TupleType) else ()
    return mark.no_op(_for_the_target(args[0], target), [isinstance(x, relay.TensorType) for x in fields])


def legalize_layer(op: str, attrs: TvmObject, args: Sequence[Expr], types: Sequence[TvmObject]) -> Expr:
    """Lower one 8-bit layer of a module of format version 1, which has no mark, and whose layers saturate."""
    target = tvm.target.Target.current(allow_none=True)
    if not (all(x.dtype in BYTE_DTYPES for x in types[:2]) and is_lowered_unasked(target)):
        return None
    if metadata.version(context.module_in_progress()) != 1:
        return None
    stand_ins = [x if isinstance(x, relay.Constant) else relay.Var("x", t) for x, t in zip(args, types, strict=False)]
    lowered = _for_the_target(relay.Call(relay.op.get(op), stand_ins, attrs), target)
    passed = {variable: x for variable, x in zip(stand_ins, args, strict=True) if isinstance(variable, relay.Var)}
    return mark.no_op(relay.bind(lowered, passed), ())


def _is_quantized(mod: Module) -> bool:
    return metadata.is_quantized(mod) or any(map(mark.is_marked, mod.functions.values()))


def before_matching(mod: Module, _: TvmObject) -> Module:
    """Narrow the operands, since an accelerator's rules and patterns look for 8-bit ones."""
    return operands.in_each_function(mod, operands.narrowed) if _is_quantized(mod) else mod


def after_partitioning(mod: Module, _: TvmObject) -> Module:
    """Widen the operands again, so that layers that no accelerator took are exact in a process without relayq."""
    return operands.in_each_function(mod, operands.widened) if _is_quantized(mod) else mod
