"""Implements `lower` and `narrow_operands`, which prepare a module for TVM's own build."""

from __future__ import annotations

from ..compat import Module, Target
from ..compiler.lowering.installed import lowering_for
from ..compiler.lowering.modules import lowered_graphs, with_graphs, without_lowered_loops
from ..compiler.lowering.targets import backend_as_tvm_reads
from ..dialects import dialect
from ..quantizer import qdq


def lower(mod: Module, target: Target = "llvm", params: object = None) -> Module:
    """Return a new module, which `relay.build` or `tvm.compile` turns into relayq's kernels. Give both the same target.

    `mod` is quantized or float. As in TVM, plain "llvm" means any CPU of this architecture; `-mcpu=native` means
    this one. Ops that relayq has no kernel for stay as they are, for TVM to compile.
    """
    mod, lowering = dialect.as_module(mod), lowering_for(backend_as_tvm_reads(target))
    if (adopted := qdq.adopt_if_quantized(mod, params)) is not None:
        mod, params = adopted, None
    graphs = lowered_graphs(mod, dialect.function_names(mod), lowering, params)
    return without_lowered_loops(with_graphs(mod, graphs, lowering), graphs)


def narrow_operands(qmod: Module) -> Module:
    """Return a new module, whose layers read 8-bit operands with no cast, for passes and patterns that look for those.

    On Relay, `quantize` casts them to int16, since TVM's 8-bit kernels for x86 saturate. So TVM builds the result
    exactly for x86 only with relayq imported. On Relax there are no such casts.
    """
    return dialect.with_narrow_operands(dialect.as_module(qmod))
