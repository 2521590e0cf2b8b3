"""Tells a hook what it can learn of the build that calls it."""

from __future__ import annotations

from collections.abc import Iterator

from tvm import auto_scheduler, autotvm

from ....compat import Expr, Module, TvmObject, tvm
from ....dialects.relay import operands

_TUNERS = ("relay.backend.use_auto_scheduler", "relay.backend.use_meta_schedule")


def module_in_progress() -> Module:
    """TVM gives its hooks no module, but points the pass context's diagnostics at it."""
    return tvm.transform.PassContext.current().diag_ctx.module


def is_for_the_c_runtime() -> bool:
    """Return whether the build is for TVM's C runtime, which has no thread pool and a function table of its own."""
    runtime = dict(module_in_progress().attrs or {}).get("runtime")
    return runtime is not None and runtime.name == "crt"


def is_extracting_tasks() -> bool:
    templates = autotvm.task.TaskExtractEnv.current
    return bool(auto_scheduler.relay_integration.TracingEnvironment.current or (templates and templates.tracing))


def _autotvm_workloads() -> Iterator[TvmObject]:
    context = autotvm.DispatchContext.current
    while context is not None:
        if isinstance(context, autotvm.task.ApplyHistoryBest):
            yield from (workload for _, workload in (*context.best_by_targetkey, *context.best_by_model))
        elif isinstance(context, autotvm.task.ApplyGraphBest):
            yield from (measured.task.workload for measured, _ in context._records)
        context = context._old_ctx


def is_tuned(expr: Expr) -> bool:
    """Return whether the build takes the schedules of the layers in `expr` from a tuner.

    An AutoTVM log must have one of those layers, since `relay.build` applies a log of its own unasked.
    """
    config = tvm.transform.PassContext.current().config
    if any(bool(config[key]) for key in _TUNERS if key in config):
        return True
    # A workload is a task's name and its arguments, of which a tensor is ("TENSOR", shape, dtype).
    weights = (workload[2] for workload in _autotvm_workloads() if len(workload) > 2)
    logged = {x[1] for x in weights if isinstance(x, tuple) and x[:1] == ("TENSOR",) and "int" in x[2]}
    return bool(logged) and not logged.isdisjoint(operands.weight_shapes(expr, module_in_progress()))
