"""Implements `build`, which compiles a module into a `Model`."""

from __future__ import annotations

from ..compat import Module, Target
from ..compiler.backend import backend_for
from ..compiler.passes.byte_cache import with_byte_caches
from ..dialects import dialect
from ..errors import QuantizationError
from ..formats import metadata, onnx_metadata, output_names
from ..formats.model_file import Saved
from ..formats.quantized import read_lowered
from ..garbage import fewer_collections
from ..ir import Graph, quantized
from ..quantizer import qdq
from ..quantizer.accuracy.report import Report
from . import checked
from .model import Model


def build(
    mod: Module,
    target: Target = "llvm",
    params: object = None,
    threads: int | None = None,
    cache_dtype: str | None = None,
) -> Model:
    """Compile a quantized or float module with relayq's kernels.

    `target` is a TVM target or a string; plain "llvm" means this CPU. `threads` is the most that a run uses; by
    default, one for each core of the machine that runs the model.
    One build serves every size of the model's dynamic dimensions. With `cache_dtype="int8"`, a decoder's KV cache takes
    a quarter of the memory.
    """
    if cache_dtype not in (None, "int8"):
        raise QuantizationError(f'cache_dtype can be "int8", or None for the model\'s own, but it is {cache_dtype!r}.')
    backend, mod = backend_for(target, threads), dialect.as_module(mod)
    if (adopted := qdq.adopt_if_quantized(mod, params)) is not None:
        mod, params = adopted, None
    notes = {"report": Report._of(metadata.read(mod))._as_dict()} if metadata.is_quantized(mod) else {}
    notes.update(output_names.as_notes(mod, dialect.entry_point(mod)))
    notes.update(onnx_metadata.as_notes(mod))
    with fewer_collections():
        known = checked.take(mod, backend) if params is None else None
        graph, program = known or (read_lowered(mod, params), None)
        if cache_dtype:
            graph, program = with_byte_caches(graph), None
        return Model(Saved(graph, backend.device, program, notes), backend)


def build_here(graph: Graph) -> Model:
    backend = backend_for("llvm")
    return Model(Saved(quantized.lower(graph), backend.device, None, {}), backend)
