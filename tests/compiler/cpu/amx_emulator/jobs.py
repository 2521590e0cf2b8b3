"""What the tests do in a process with AMX."""

import ctypes
import importlib
from typing import NamedTuple

import numpy as np

import relayq
from relayq import compat
from relayq.compiler.backend import backend_for
from relayq.runtime import host
from relayq.runtime.memory import aligned_zeros
from tests import tvm_scripts
from tests.compiler.cpu import amx_emulator as emulator


class Run(NamedTuple):
    results: object
    multiplies: int  # that were emulated
    threads: int  # that ran any
    left_configured: int  # threads


def watched(is_refused, function, *args):
    emulator.variable("refuses").value = is_refused
    results = function(*args)
    return Run(results, *(emulator.variable(name).value for name in ("multiplies", "threads", "configured_threads")))


def _pointer(array):
    return ctypes.c_void_p(array.ctypes.data)


def _aligned(array):
    copy = aligned_zeros(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run_within_bounds(path, feed):
    """No tile may be loaded from a byte beyond the tensors of the call."""
    build = relayq.load(path)._whole
    program = build.program
    sizes = program.sizes_for(tuple(x.shape for x in feed.values()))
    outputs = [np.zeros(shape, x.dtype) for x, shape in zip(program.outputs, sizes.outputs, strict=True)]
    *tensors, arena = map(_aligned, [*feed.values(), *outputs, np.full(sizes.arena, 0xA5, "uint8")])
    for x in (*tensors, arena, program.constants):
        emulator.library.amx_allow(_pointer(x), ctypes.c_size_t(x.nbytes))
    arguments = build.local._arguments(tensors[: len(feed)], tensors[len(feed) :], arena)
    build.local._adaptive.run_part(lambda: build.local._call(arguments, 0, len(program.steps)))
    return build.results(tensors[len(feed) :])


def run_beside_another_library(path, feed, configurations):
    """Each run's results, and the configuration that the thread has after it."""
    model, seen = relayq.load(path), []
    for block in configurations:
        emulator.library.other_configure(_pointer(block))
        results, after = model.run(feed), np.ones(64, "uint8")
        emulator.library.other_read_configuration(_pointer(after))
        seen.append((results, after))
    return seen


def run_saved(path, feed):
    return relayq.load(path).run(feed)


def run_remotely(path, feed):
    """A local session uploads and loads the library as a server does."""
    return relayq.load(path).run(feed, importlib.import_module("tvm.rpc").LocalSession())


def run_library(path, feed):
    return tvm_scripts.run(compat.tvm.runtime.load_module(str(path)), feed)


def build_for_this_cpu(mod, feed):
    model = relayq.build(mod, "llvm", threads=2)
    return model.run(feed), backend_for("llvm").machine.has_amx


def multiply(configuration, data, weights, asks=True, allowed_bytes=1024):
    library, sums = emulator.library, np.zeros((16, 16), "int32")
    assert not asks or host.may_use(host.AMX_INT8)
    library.amx_allow(_pointer(data), ctypes.c_size_t(allowed_bytes))
    library.amx_allow(_pointer(weights), ctypes.c_size_t(weights.nbytes))
    library.other_configure(_pointer(configuration))
    library.other_multiply(*map(_pointer, (sums, data, weights)))
    return sums
