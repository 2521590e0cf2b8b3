"""A GPU in software, under apache-tvm's real CUDA runtime. It runs the very source that nvcc would compile."""

import ctypes
import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path

_HERE = Path(__file__).parent
_COMPILE = ["g++", "-std=c++17", "-shared", "-fPIC", "-w"]
# A GPU traps on a misaligned vector, and may fuse any plain multiply into an add.
_LIKE_A_GPU = ["-O1", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-fwrapv", "-march=native", "-ffp-contract=fast"]
_CHECKS = ["-fexpensive-optimizations", "-fsanitize=alignment,bounds", "-fno-sanitize-recover"]


def _as_call(asm):
    """`asm("op {%0, ...};" : "r"(x), ...)` as a call of the function that emulates `op`."""
    instruction, places, constraints = asm.groups()
    operands = re.findall(r'"\+?r"\(([^()]*)\)', constraints)
    return f"{instruction.replace('.', '_')}({', '.join(operands[int(n)] for n in re.findall('%([0-9]+)', places))});"


class Emulator:
    def __init__(self):
        """Must come before TVM is imported."""
        self._folder = tempfile.TemporaryDirectory()
        self.alter = lambda source: source  # lets a test plant a fault
        runtime = Path(importlib.util.find_spec("tvm").origin).parent / "lib" / "libtvm_runtime_cuda.so"
        symbols = subprocess.check_output(["nm", "-D", "--undefined-only", runtime], text=True)
        driver = (_HERE / "driver.cc").read_text()
        unused = [name for name in re.findall(r" (cu\w+)", symbols) if f" {name}(" not in driver]
        driver += "".join(f'extern "C" int {name}() {{ abort(); }}\n' for name in unused)
        versions = Path(self._folder.name, "versions")
        versions.write_text("libcudart.so.13 { global: cu*; emulated*; local: *; };")
        options = [f"-Wl,--version-script={versions}", "-Wl,-soname,libcudart.so.13"]
        self._driver = ctypes.CDLL(self._library(driver, options), ctypes.RTLD_GLOBAL)
        ctypes.CDLL(self._library("", ["-Wl,-soname,libcuda.so.1"]), ctypes.RTLD_GLOBAL)

        import tvm

        tvm.register_global_func("tvm_callback_cuda_compile", self._compile, override=True)

    def _library(self, source, options):
        path = Path(tempfile.mkdtemp(dir=self._folder.name), "library.so")
        subprocess.run([*_COMPILE, *options, "-o", path, "-x", "c++", "-"], input=source, text=True, check=True)
        return str(path)

    def _compile(self, source):
        source = re.sub(
            r"#include <.*>|alignas\(\d+\)",
            lambda m: "" if "#" in m[0] else "__attribute__((aligned(16)))",
            self.alter(str(source)),
        )
        source = re.sub(r'asm\("(\S+) (.*?);"(.*?)\);', _as_call, source, flags=re.DOTALL)
        launchers = "".join(f"EMULATE({name})\n" for name in set(re.findall(r"\) (\w+_kernel\w*)\(", source)))
        whole = f'#include "{_HERE / "device.h"}"\n{source}\n{launchers}'
        return bytearray(self._library(whole, [*_LIKE_A_GPU, *_CHECKS]).encode() + b"\0")

    def become(self, capability):
        ctypes.c_int.in_dll(self._driver, "emulated_capability").value = capability
