"""`lower`."""

from __future__ import annotations

from typing import Any

from ..compat import HAS_RELAY
from ..dialects import dialect
from .modules import lowered_graphs, with_graphs
from .targets import Hardware

if HAS_RELAY:
    from . import relay as _side
else:
    from . import relax as _side  # type: ignore[no-redef]

install_hooks = _side.install_hooks


def lower(mod: Any, target: Any = "llvm", params: Any = None) -> Any:
    """A new module, which `relay.build` or `tvm.compile` turns into relayq's kernels. Give both the same target.

    `mod` is quantized or float. As in TVM, plain "llvm" means any CPU of this architecture; `-mcpu=native` means
    this one. Ops that relayq has no kernel for stay as they are, for TVM to compile.
    """
    mod, lowering = dialect.as_module(mod), _side.DialectLowering(Hardware.of(target))
    return with_graphs(mod, lowered_graphs(mod, dialect.function_names(mod), lowering, params), lowering)
