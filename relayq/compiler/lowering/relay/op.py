"""Defines the Relay op that calls an operator: its type relation, shape function and strategy.

An external function would need a placeholder for a body, and TVM's tuners inline such bodies. An op has none.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tvm import relay, te, tir, topi

from ....compat import TVM_LOCK, Expr, TvmObject, tvm
from ....dialects.relay import reader
from ....errors import QuantizationError
from ....ir import Node, Symbol, dims
from ..operators import Operator
from ..targets import check_platform, platform
from . import codegen
from .context import is_for_the_c_runtime


def writer(operator: Operator, operands: Sequence[Node]) -> Callable[[Sequence[Expr]], Expr]:
    """Return a function from the operands' expressions to the call.

    Dynamic dimensions are variables in its attributes.
    """
    variables: dict[Symbol, Expr] = {}
    attrs = tvm.ir.make_node(
        "DictAttrs",
        symbol=operator.symbol,
        function=operator.function,
        code={key: value for key, value in vars(operator.code).items() if value is not None},
        operand_shapes=[[dims.to_tvm(dim, variables) for dim in x.shape] for x in operands],
        result_shapes=[[dims.to_tvm(dim, variables) for dim in x.shape] for x in operator.results],
        result_dtypes=[x.dtype for x in operator.results],
    )
    with TVM_LOCK:
        op = _op(len(operands))
    return lambda args: relay.Call(op, list(args), attrs)


def _result_type(types: Sequence[TvmObject], attrs: TvmObject) -> TvmObject:
    shapes = ([dim if isinstance(dim, int) else relay.Any() for dim in reader.plain(x)] for x in attrs["result_shapes"])
    return relay.TupleType([relay.TensorType(*pair) for pair in zip(shapes, attrs["result_dtypes"], strict=True)])


def _result_shapes(attrs: TvmObject, shapes: Sequence[TvmObject], ranks: Sequence[int]) -> list[TvmObject]:
    """Compute the results' shapes from the operands', for the virtual machine to allocate them."""
    sizes = {
        dim: shape[axis]
        for stated, shape in zip(attrs["operand_shapes"], shapes, strict=True)
        for axis, dim in enumerate(stated)
        if isinstance(dim, tir.Var)
    }

    def computed(stated: Sequence[Expr]) -> TvmObject:
        values = list(enumerate(tir.stmt_functor.substitute(dim, sizes) for dim in stated))

        def at(*axis: Expr) -> Expr:
            return functools.reduce(
                lambda rest, x: tir.Select(axis[0] == x[0], x[1], rest), values, tir.const(0, "int64")
            )

        return te.compute((len(values),) if values else (), at)

    return list(map(computed, attrs["result_shapes"]))


def _compute(attrs: TvmObject, operands: Sequence[TvmObject], type_: TvmObject) -> list[TvmObject]:
    shapes, dtypes = [x.shape for x in type_.fields], [x.dtype for x in type_.fields]
    results = te.extern(shapes, list(operands), functools.partial(codegen.call, attrs), "operator", dtypes)
    return results if len(shapes) > 1 else [results]


def _strategy(attrs: TvmObject, operands: Sequence[TvmObject], type_: TvmObject, target: TvmObject) -> TvmObject:
    if is_for_the_c_runtime():
        raise QuantizationError("relayq's kernels don't run on TVM's C runtime. Build the module without `lower`.")
    code = codegen.code_of(attrs)
    check_platform(platform(code.device or code.host), target)
    result = relay.op.OpStrategy()
    result.add_implementation(_compute, lambda attrs, outs, target: topi.generic.schedule_extern(outs))
    return result


@functools.cache
def _op(count: int) -> TvmObject:
    """Register an op with `count` operands. The ahead-of-time executor loses inputs that are in a tuple."""
    name = f"{codegen.OPERATOR}{count}"
    relay.op.op.register(name, "Runs part of a model on relayq's kernels.")
    op = relay.op.get(name)
    op.set_num_inputs(count)
    op.set_attrs_type_key("DictAttrs")
    op.add_type_rel(name, _result_type)
    relay.op.register_pattern(name, relay.op.OpPattern.OPAQUE)
    (strategy := tvm.target.get_native_generic_func(name)).set_default(_strategy)
    relay.op.op.register_strategy(name, strategy)
    relay.op.op.register_shape_func(name, False, _result_shapes)
    return op
