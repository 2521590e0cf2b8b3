"""Runs a model that was built for a CPU other than this one."""

import contextlib
import dataclasses
import io
import shutil
import subprocess
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from relayq import compat
from relayq.compat import libraries, tir
from relayq.compiler.cpu import machine
from relayq.compiler.cpu.isa.x86 import _truncated
from relayq.compiler.cpu.isa.x86 import intrinsic as _avx2
from relayq.compiler.cpu.matmul.amx import product as amx
from relayq.compiler.cpu.matmul.groups import product as groups

_COMPILERS = {"x86_64": "x86_64-linux-gnu-gcc", "aarch64": "aarch64-linux-gnu-gcc", "arm": "arm-linux-gnueabihf-gcc"}


def in_qemu(model, feed, architecture, cpu, folder, steps=None):
    """qemu ends the run at any instruction that `cpu` lacks. It runs a range of `steps`, or else all."""
    emulator, compiler = f"qemu-{architecture}", _COMPILERS[architecture]
    if not (shutil.which(emulator) and shutil.which(compiler)):
        pytest.skip(f"needs {emulator} and {compiler}")
    program = model._whole.program
    with tarfile.open(fileobj=io.BytesIO(libraries.export(program.module, None))) as objects:
        (folder / "model.o").write_bytes(objects.extractfile(objects.getmembers()[0]).read())
    sources = [Path(__file__).with_name("run_object.c"), folder / "model.o", f"-DRELAY={int(compat.HAS_RELAY)}"]
    options = ["-static", "-lm", "-Wl,--unresolved-symbols=ignore-all", "-o", folder / "model"]
    subprocess.run([compiler, *sources, *options], check=True)
    sizes = program.sizes_for(tuple(x.shape for x in feed.values()))
    outputs = [np.zeros(shape, x.dtype) for x, shape in zip(program.outputs, sizes.outputs, strict=True)]
    tensors = [*feed.values(), *outputs, program.constants, np.zeros(sizes.arena, "uint8")]
    steps = steps or range(len(program.steps))
    stream = np.array([steps.start, steps.stop, len(tensors)]).tobytes()
    for x in tensors:
        stream += np.array(["iuf".index(x.dtype.kind), 8 * x.itemsize, x.ndim, *x.shape]).tobytes() + x.tobytes()
    results = io.BytesIO(subprocess.check_output([emulator, "-cpu", cpu, folder / "model"], input=stream))
    return [np.frombuffer(results.read(x.nbytes), x.dtype).reshape(x.shape) for x in tensors][len(feed) :][
        : len(program.results)
    ]


def _vpdpwssd(sums, data, weights):
    return sums + _avx2("int32", "pmadd.wd", *(tir.reinterpret(x, "int16x16") for x in (data, weights)))


def _vpdpbusd(sums, data, weights):
    """The odd bytes, then the even ones, widened to words."""
    data, weights = tir.reinterpret(data, "uint16x16"), tir.reinterpret(weights, "int16x16")
    sums = _vpdpwssd(sums, *(x >> tir.like(8, x) for x in (data, weights)))
    return _vpdpwssd(sums, *((x << tir.like(8, x)) >> tir.like(8, x) for x in (data, weights)))


# What each AVX-512 instruction does to 256 bits. None of them moves data from one half to the other.
_HALVES = {
    "vpdpbusd": _vpdpbusd,
    "vpdpwssd": _vpdpwssd,
    "pmaddw.d": lambda *args: _avx2("int32", "pmadd.wd", *args),
    "pmaddubs.w": lambda *args: _avx2("int16", "pmadd.ub.sw", *args),
    "mask.cvttps2dq": lambda floats, _: _truncated(floats),
    "packssdw": lambda *args: _avx2("int16", "packssdw", *args),
    "packuswb": lambda *args: _avx2("uint8", "packuswb", *args),
}


@contextlib.contextmanager
def as_avx2(haswell):
    """Neither this CPU nor qemu may have AVX-512 or VNNI. Builds keep their kernels, with AVX2 for each intrinsic."""
    intrinsic, describe, stand_in = tir.llvm_intrinsic, machine.describe, machine.describe(haswell)

    def emulate(dtype, name, *args, **options):
        if not name.startswith("llvm.x86.avx512."):
            return intrinsic(dtype, name, *args, **options)
        instruction, _, bits = name.removeprefix("llvm.x86.avx512.").rpartition(".")
        if bits == "256":
            return _HALVES[instruction](*args)
        # A mask of all lanes and a rounding mode are the same for both halves.
        args = [x for x in args if tir.lanes_of(x) > 1]
        halves = [[tir.shuffle([x], half.tolist()) for half in np.split(np.arange(tir.lanes_of(x)), 2)] for x in args]
        low, high = map(_HALVES[instruction], *halves)
        return tir.shuffle([low, high], range(2 * tir.lanes_of(low)))

    def retarget(*args, **options):
        return dataclasses.replace(describe(*args, **options), target=stand_in.target, features=stand_in.features)

    # The functions that layers share are cached, and must not pass between real builds and these.
    with (
        mock.patch.object(tir, "llvm_intrinsic", emulate),
        mock.patch.object(machine, "describe", retarget),
        mock.patch.object(amx, "tile_function", amx.tile_function.__wrapped__),
        mock.patch.object(groups, "tile_function", groups.tile_function.__wrapped__),
    ):
        yield
