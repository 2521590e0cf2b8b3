"""On Relax, operators are compiled at once, and travel in the module's `external_mods`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import relax
from tvm.s_tir import meta_schedule

from ...compat import Expr, Function, Module, TvmObject, tvm
from ...dialects import dialect
from ...dialects.interface import LOWERED_FOR
from ...dialects.relax.reader import dimensions
from ...dialects.relax.writer import MARK
from ...formats import metadata
from ...ir import Mismatch, Node, dims, ops
from ...ir.types import symbols_of
from .modules import lowered_graphs, with_graphs, without_lowered_loops
from .operators import Lowering, Operator
from .targets import backend_as_tvm_reads, check_platform, is_lowered_unasked


class DialectLowering(Lowering):
    def call(self, operator: Operator, operands: Sequence[Node]) -> Node | Mismatch:
        stated = {dim: (n, axis) for n, x in enumerate(operands) for axis, dim in enumerate(x.shape)}
        unnamed = (x for x in operands if isinstance(x, ops.Var) and not x.is_static and not dimensions(x.dialect_type))
        if any(unnamed) or not symbols_of(operator.type) <= stated.keys():
            return Mismatch("an input that doesn't name its dynamic dimensions")

        # With exec_mode="compiled", only a function that is a value is looked for in the external modules.
        callee = ops.Opaque((), callee="extern", write=lambda _: relax.ExternFunc(operator.symbol), declared=None)

        def write(args: Sequence[Expr]) -> Expr:
            symbols = {x: dimensions(args[1 + stated[x][0]].ty)[stated[x][1]] for x in symbols_of(operator.type)}
            shapes = ([dims.to_tvm(dim, symbols) for dim in x.shape] for x in operator.results)
            results = [relax.TensorType(next(shapes), x.dtype) for x in operator.results]
            call = relax.call_dps_packed(args[0], list(args[1:]), results)
            return call if len(results) > 1 else relax.Tuple([call])

        return ops.Opaque((callee, *operands), callee="call_dps_packed", write=write, declared=operator.type)

    def link(self, mod: Module) -> Module:
        attrs = dict(mod.attrs or {})
        compiled = [
            operator.code.compile({symbol: operator.function}, attrs.get("system_lib_prefix"))
            for symbol, operator in self.operators.items()
        ]
        return mod.with_attr("external_mods", [*attrs.get("external_mods", ()), *compiled])


def _quantized_functions(mod: Module) -> list[str]:
    """Return the quantized functions' names. Their own marks count, since passes drop a module's attributes."""
    return [name for name in dialect.function_names(mod) if metadata.is_quantized(mod) or MARK in mod[name].attrs]


@dataclass(frozen=True)
class _Legalized:
    original: Module
    functions: list[Function]  # that the "zero" pipeline made of it


# Only the latest, since it holds a module's weights.
_legalized: list[_Legalized] = []


def legalize(pipeline: TvmObject, mod: Module) -> Module:
    """Runs the "zero" pipeline, which a tuner may follow as well as a build. So only the build chooses the kernels."""
    result = pipeline(mod)
    if _quantized_functions(mod) and meta_schedule.Database.current() is None:
        _legalized[:] = [_Legalized(mod.clone(), list(result.functions.values()))]
    return result


def _before_legalizing(mod: Module) -> Module:
    """Return the quantized module that `legalize` turned into `mod`, if no function was scheduled or changed since."""
    functions = list(mod.functions.values())
    for known in _legalized:
        if len(functions) == len(known.functions) and all(any(map(x.same_as, known.functions)) for x in functions):
            return tvm.IRModule(known.original.functions, mod.attrs, mod.global_infos)
    return mod


def lower_if_quantized(mod: Module, context: TvmObject) -> Module:
    target = tvm.target.Target.current(allow_none=True)
    if LOWERED_FOR in (mod.attrs or ()):
        check_platform(str(mod.attrs[LOWERED_FOR]), target)
    elif is_lowered_unasked(target) and (names := _quantized_functions(quantized := _before_legalizing(mod))):
        lowering = DialectLowering(backend_as_tvm_reads(target))
        graphs = lowered_graphs(quantized, names, lowering)
        return without_lowered_loops(with_graphs(quantized, graphs, lowering), graphs) if lowering.operators else mod
    return mod
