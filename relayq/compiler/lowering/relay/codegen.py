"""Adds operators' kernels to the one LLVM module of Relay's build, so that `lib.save` and `get_source` have them.

Relay lowers an op to a single function, and Python can register no pass that adds others. So that function carries
them in an attribute, and a wrapper of TVM's LLVM code generator takes them out. Other modules pass through unchanged.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tvm import tir

from ....compat import Library, Module, Target, TvmObject, tvm
from ....compat.code import Code
from ....compat.tir import BUILD_LLVM, tensor_at

OPERATOR = "relayq.operator"


def code_of(attrs: TvmObject) -> Code:
    return Code(**{str(key): value for key, value in attrs["code"].items()})


def call(attrs: TvmObject, operands: Sequence[TvmObject], results: Sequence[TvmObject]) -> TvmObject:
    """Return the body of the function that Relay makes of the op."""
    _wrap_code_generator()
    *inputs, constants = operands
    # A build that links its constants into the functions only finds those that are loaded, or passed in this way.
    packed = tensor_at(constants.access_ptr("r"), constants.shape, constants.dtype)
    no_resources = tir.reinterpret("handle", tir.const(0, "uint64"))
    invoke = tir.call_cpacked(str(attrs["symbol"]), *inputs, packed, *results, no_resources)
    # The ahead-of-time executor would look for the callee of a bare call, before it is in the module.
    return tir.AttrStmt(attrs, OPERATOR, 0, tir.Evaluate(tir.Cast("int64", invoke)))


def _carried(mod: Module) -> dict[str, TvmObject]:
    """Return the attributes of each operator that `mod` calls, by its symbol."""
    found = {}

    def visit(node: TvmObject) -> None:
        if isinstance(node, tir.AttrStmt) and node.attr_key == OPERATOR:
            found[str(node.node["symbol"])] = node.node

    for name, function in mod.functions.items():
        # Relay names a function after its ops, which spares other modules the search.
        if OPERATOR.replace(".", "_") in name.name_hint:
            tir.stmt_functor.post_order_visit(function.body, visit)
    return found


def _with_features(target: Target, hosts: Sequence[Target]) -> Target:
    """A module may be lowered for a newer CPU than the one that TVM is told of."""
    features = tvm.target.codegen.llvm_get_cpu_features
    missing = {str(name) for host in hosts for name in features(host)} - set(map(str, features(target)))
    options = {key: value for key, value in target.export().items() if key != "features"}
    attributes = [*options.get("mattr", ()), *(f"+{name}" for name in sorted(missing))]
    return tvm.target.Target({**options, "mattr": attributes}) if missing else target


@functools.cache
def _wrap_code_generator() -> None:
    generate = tvm.get_global_func(BUILD_LLVM)

    def with_operators(mod: Module, target: Target) -> Library:
        if not (carried := _carried(mod)):
            return generate(mod, target)
        whole, codes = mod.clone(), list(map(code_of, carried.values()))
        for (symbol, attrs), code in zip(carried.items(), codes, strict=True):
            whole.update(code.host_functions({symbol: attrs["function"]}))
        library = generate(whole, _with_features(target, [code.host for code in codes]))
        for imported in (module for code in codes for module in code.device_modules()):
            library.import_module(imported)
        return library

    tvm.register_func(BUILD_LLVM, with_operators, override=True)
