"""Takes nvcc's command line. Its image names the GPU, whether there is PTX, and a library of emulated kernels."""

import os
import re
import subprocess
import sys

# A GPU traps on a misaligned vector, and may fuse any plain multiply into an add.
LIKE_A_GPU = ["-O1", "-fno-strict-aliasing", "-fwrapv", "-march=native", "-ffp-contract=fast"]
CHECKS = ["-fexpensive-optimizations", "-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]


def as_call(asm):
    """`asm("op {%0, ...};" : "r"(x), ...)` as a call of the function that emulates `op`."""
    instruction, places, constraints = asm.groups()
    operands = re.findall(r'"[+=]?[rlnf]"\(([^()]*)\)', constraints)
    return f"{instruction.replace('.', '_')}({', '.join(operands[int(n)] for n in re.findall('%([0-9]+)', places))});"


def for_a_cpu(source):
    source = re.sub(r"extern __shared__ .*?(\w+) (\w+)\[\];", r"\1* \2 = (\1*)dynamic_shared;", source)
    source = re.sub(r"alignas\(\d+\)", "__attribute__((aligned(16)))", re.sub(r"#include <.*>", "", source))
    source = re.sub(r'asm(?: volatile)?\("([\w.]+)(.*?);"(.*?)\);', as_call, source, flags=re.DOTALL)
    kernels = "".join(f"EMULATE({name})\n" for name in set(re.findall(r"\) (\w+_kernel\w*)\(", source)))
    return f'#include "{os.path.dirname(os.path.abspath(__file__))}/device.h"\n{source}\n{kernels}'


def main(folder, *arguments):
    library, line = f"{folder}/{os.urandom(8).hex()}.so", " ".join(arguments)
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-w", *LIKE_A_GPU, *CHECKS, "-o", library]
    command += [f"{folder}/libcudart.so.13", "-x", "c++", "-"]
    with open(arguments[-1]) as file:
        source = for_a_cpu(file.read())
    subprocess.run(command + ["-DFAST_MATH"] * ("--use_fast_math" in arguments), input=source, text=True, check=True)
    capability, has_ptx = re.search(r"sm_(\d+)", line)[1], "--fatbin" in arguments and "-arch=sm_" in line
    with open(arguments[arguments.index("-o") + 1], "w") as image:
        image.write(f"sm_{capability} {has_ptx:d} {library}\0")


if __name__ == "__main__":
    main(*sys.argv[1:])
