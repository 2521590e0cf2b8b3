"""`lower`."""

from __future__ import annotations

from ..compat import Module, Target
from ..compiler.lowering.installed import lowering_for
from ..compiler.lowering.modules import lowered_graphs, with_graphs
from ..compiler.lowering.targets import backend_as_tvm_reads
from ..io.dialects import dialect


def lower(mod: Module, target: Target = "llvm", params: object = None) -> Module:
    """A new module, which `relay.build` or `tvm.compile` turns into relayq's kernels. Give both the same target.

    `mod` is quantized or float. As in TVM, plain "llvm" means any CPU of this architecture; `-mcpu=native` means
    this one. Ops that relayq has no kernel for stay as they are, for TVM to compile.
    """
    mod, lowering = dialect.as_module(mod), lowering_for(backend_as_tvm_reads(target))
    return with_graphs(mod, lowered_graphs(mod, dialect.function_names(mod), lowering, params), lowering)
