"""On Relay, an operator is an external function that carries its TIR, and `relay.ext.relayq` compiles it."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import auto_scheduler, autotvm, relay

from ...compat import Expr, Function, Library, Module, TvmObject, tvm
from ...compat.code import Code
from ...errors import QuantizationError, warn_once
from ...io import metadata
from ...io.dialects.interface import COMPILER, LOWER_PASS
from ...io.dialects.relay import mark, read_expression, writer
from ...ir import Node, ops, sizes
from ...ir.types import BYTE_DTYPES, is_static
from .operators import Lowering, Operator
from .targets import backend_as_tvm_reads, check_platform, is_lowered_unasked, platform

_VERSION = 1


class DialectLowering(Lowering):
    takes_shapes = True

    def call(self, operator: Operator, operands: Sequence[Node]) -> Node:
        with sizes.tracking():
            for x in operands:
                sizes.tracked(x)
            shapes = [sizes.vector(x.shape) for x in operator.results if not is_static(x)]
        code = {key: value for key, value in vars(operator.code).items() if value is not None}
        carried = {"version": _VERSION, "function": operator.function, "code": code}
        params = [writer.variable(x, f"input{number}") for number, x in enumerate((*operands, *shapes))]
        # Relay never runs an external function's body, and only takes the result's type and shapes from it.
        vectors = iter(params[len(operands) :])
        first, *others = (relay.zeros(x.shape if is_static(x) else next(vectors), x.dtype) for x in operator.results)
        for param in params[: len(operands)] if shapes else ():
            # The virtual machine refuses a shape function that ignores an operand.
            first = relay.where(relay.cast(relay.sum(relay.cast(param, "int32")), "bool"), first, first)
        body = relay.Tuple([first, *others])
        attrs = {"Primitive": 1, "Compiler": COMPILER, "global_symbol": operator.symbol, COMPILER: carried}

        def write(args: Sequence[Expr]) -> Expr:
            return mark.marked(relay.Call(relay.Function(params, body).with_attr(attrs), args))

        return ops.Opaque((*operands, *shapes), callee="call", write=write, declared=operator.type)


def _module_in_progress() -> Module:
    """TVM gives its hooks no module, but points the pass context's diagnostics at it."""
    return tvm.transform.PassContext.current().diag_ctx.module


def _runtime() -> TvmObject:
    """The one that `relay.build` was given. The virtual machine names none."""
    return dict(_module_in_progress().attrs or {}).get("runtime", relay.backend.Runtime("cpp"))


def _is_for_the_c_runtime() -> bool:
    """It has no thread pool, and finds functions by a table of its own."""
    return _runtime().name == "crt"


def _is_finding_tasks_to_tune() -> bool:
    """A tuning script would fail if it found none, and these searches ignore the caller's `disabled_pass`."""
    templates, schedules = autotvm.task.TaskExtractEnv.current, auto_scheduler.relay_integration.TracingEnvironment
    if is_finding := bool(schedules.current or (templates and templates.tracing)):
        warn_once(
            "This module gets relayq's kernels, which need no tuning. To use the ones that you tune, "
            f'build under PassContext(disabled_pass=["{LOWER_PASS}"]).'
        )
    return is_finding


def _code(function: Function) -> Code:
    carried = function.attrs[COMPILER]
    if int(carried["version"]) > _VERSION:
        raise QuantizationError("The module was lowered by a newer relayq. Upgrade relayq, or lower it again.")
    return Code(**{str(key): value for key, value in carried["code"].items()})


def generate(function: Function) -> Library:
    if _is_for_the_c_runtime():
        raise QuantizationError("relayq's kernels don't run on TVM's C runtime. Build the module without `lower`.")
    is_system_library = dict(_runtime().attrs or {}).get("system-lib")
    entries = {str(function.attrs["global_symbol"]): function.attrs[COMPILER]["function"]}
    return _code(function).compile(entries, "" if is_system_library else None)


def _for_the_target(expr: Expr) -> Expr:
    """`expr` on relayq's kernels for x86 and ARM, and with the 8-bit layers that TVM's other targets schedule."""
    target = tvm.target.Target.current(allow_none=True)
    if target is None or LOWER_PASS in tvm.transform.PassContext.current().disabled_pass:
        return None
    if is_lowered_unasked(target) and _is_finding_tasks_to_tune():
        return None
    may_lower = is_lowered_unasked(target) and not _is_for_the_c_runtime()
    graph, variables = read_expression(expr, _module_in_progress())
    if may_lower:
        graph = DialectLowering(backend_as_tvm_reads(target)).of_graph(graph, may_refuse_shapes=False)
    # TVM demands a call.
    return mark.no_op(writer.write_body(graph, variables, widen=is_lowered_unasked(target)))


def legalize_marked(attrs: TvmObject, args: Sequence[Expr], types: Sequence[TvmObject]) -> Expr:
    if not mark.is_mark(attrs):
        return None
    callee = getattr(args[0], "op", None)
    if isinstance(callee, relay.Function) and COMPILER in (callee.attrs or ()):
        # This is the only hook that is told the target.
        code = _code(callee)
        return check_platform(platform(code.device or code.host), tvm.target.Target.current(allow_none=True))
    return _for_the_target(args[0])


def legalize_layer(op: str, attrs: TvmObject, args: Sequence[Expr], types: Sequence[TvmObject]) -> Expr:
    """A module of format version 1 has no mark, and has the 8-bit layers that saturate. Each is taken alone."""
    is_narrow = all(x.dtype in BYTE_DTYPES for x in types[:2])
    if not (is_narrow and is_lowered_unasked(tvm.target.Target.current(allow_none=True))):
        return None
    if not metadata.is_quantized(_module_in_progress()):
        return None
    operands = [x if isinstance(x, relay.Constant) else relay.Var("x", t) for x, t in zip(args, types, strict=False)]
    lowered = _for_the_target(relay.Call(relay.op.get(op), operands, attrs))
    passed = {variable: x for variable, x in zip(operands, args, strict=True) if isinstance(variable, relay.Var)}
    return lowered and relay.bind(lowered, passed)
