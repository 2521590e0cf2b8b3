"""GPUs in software, under apache-tvm's real CUDA runtime. They run the very source that nvcc would compile."""

import ctypes
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

_HERE = Path(__file__).parent
_COMPILE = ["g++", "-std=c++17", "-shared", "-fPIC", "-w"]


class Emulator:
    def __init__(self):
        """Must come before TVM is imported."""
        self._keeper = tempfile.TemporaryDirectory()
        self._folder = folder = Path(self._keeper.name)
        runtime = Path(importlib.util.find_spec("tvm").origin).parent / "lib" / "libtvm_runtime_cuda.so"
        symbols = subprocess.check_output(["nm", "-D", "--undefined-only", runtime], text=True)
        driver = (_HERE / "driver.cc").read_text()
        unused = [name for name in re.findall(r" (cu\w+)", symbols) if not re.search(rf"\b{name}[(,]", driver)]
        (folder / "unused.cc").write_text("".join(f'extern "C" int {x}() {{ __builtin_trap(); }}\n' for x in unused))
        (folder / "versions").write_text("libcudart.so.13 { global: cu*; emulated*; *Idx; local: *; };")
        for command in [
            ["-O3", "-march=native", "-U_FORTIFY_SOURCE", "-c", _HERE / "threads.cc"],
            [
                "threads.o",
                _HERE / "driver.cc",
                "unused.cc",
                "-Wl,--version-script=versions",
                *_named("libcudart.so.13"),
            ],
            ["-Wl,--no-as-needed", "libcudart.so.13", *_named("libcuda.so.1")],
        ]:
            subprocess.run([*_COMPILE, *command], cwd=folder, check=True)
        self._driver = ctypes.CDLL(folder / "libcudart.so.13", ctypes.RTLD_GLOBAL)
        ctypes.CDLL(folder / "libcuda.so.1", ctypes.RTLD_GLOBAL)
        (folder / "nvcc").write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "{_HERE / "nvcc.py"}" "{folder}" "$@"\n')
        (folder / "nvcc").chmod(0o755)

    @property
    def environment(self):
        """What makes this process compile for the emulator, and a new one run on it too."""
        path = f"{self._folder}{os.pathsep}{os.environ['PATH']}"
        return {"PATH": path, "LD_LIBRARY_PATH": str(self._folder), "TVM_CUDA_COMPILE_MODE": "nvcc"}

    def variable(self, name):
        """A setting or a count of driver.cc, such as `capability` or `launches`."""
        return ctypes.c_int.in_dll(self._driver, f"emulated_{name}")

    def counted(self, run, *names):
        """What `run` adds to some counts."""
        before = [self.variable(name).value for name in names]
        run()
        return tuple(self.variable(name).value - old for name, old in zip(names, before, strict=True))

    def become(self, capability):
        self.variable("capability").value = capability


def _named(name):
    return [f"-Wl,-soname,{name}", "-o", name]
