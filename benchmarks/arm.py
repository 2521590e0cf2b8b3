"""Estimates each kind of kernel's share of an ARM core's peak, with no ARM machine. Nothing here is a timing.

python -m benchmarks.arm [--mca llvm-mca-19] [--cores Cortex-A53 ...] [--only PATTERN] [--listing]

It needs LLVM 19 or later, qemu-aarch64 and aarch64-linux-gnu-gcc. llvm-mca takes every load to hit the first-level
cache, and every branch to be predicted.
"""

from __future__ import annotations

import argparse
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import relayq
from relayq.ir import ops
from relayq.tables import cell, text_table
from tests import kernel_cases, nets

from . import mca


@dataclass(frozen=True)
class Core:
    cpu: str  # The kernels are compiled for this.
    model: str  # llvm-mca uses the scheduling model of this.
    byte_instruction: str  # It multiplies bytes fastest.


# LLVM gives the Cortex-A76 the model of the far older A57. The Neoverse N1 was derived from the A76, and has its own.
CORES = {
    "Cortex-A53": Core("cortex-a53", "cortex-a53", "smlal v{}.8h, v30.8b, v31.8b"),
    "Cortex-A76": Core("cortex-a76", "neoverse-n1", "sdot v{}.4s, v30.16b, v31.16b"),
    "Neoverse V1": Core("neoverse-v1", "neoverse-v1", "smmla v{}.4s, v30.16b, v31.16b"),
}
_INT16_INSTRUCTION, _FLOAT_INSTRUCTION = "smlal v{}.4s, v30.4h, v31.4h", "fmla v{}.4s, v30.4s, v31.4s"
# These are the products in each instruction that multiplies.
_PRODUCTS = {r"smmla": 32, r"sdot": 16, r"s(mull|mlal)2?\sv\d+\.8h": 8, r"(s(mull|mlal)2?|f?mla)\sv\d+\.4s": 4}
_INT16: dict[str, Any] = {"nbit_input": 16, "dtype_input": "int16"}
_LANES = 4


def _layer(channels: int, image: tuple[int, int], outputs: int, size: int, groups: int = 1, **options: Any) -> Any:
    """A convolution and a ReLU, from quantized data to quantized data, as inside a network. `image` is its result's."""
    net = nets.Net()
    x = nets.relu(net.conv(net.input(1, 1, *(side + size - 1 for side in image)), channels, 1))
    y = nets.relu(net.conv(x, outputs, size, "measured", groups, padding=[0]))
    return nets.quantized(net.module(net.conv(y, 1, 1)), **nets.NO_FLOOR, **options)


def _in_groups(bits: int, rows: int) -> Any:
    return kernel_cases.dense_in_groups(1, rows, layers=[(bits, 32, 64, 1, False)])


def _attention() -> Any:
    net = nets.Net()
    x = net.input(1, 64, 8)
    query, key, value = (net.dense(x, 32) for _ in range(3))
    weights = ops.make("nn.softmax", ops.multiply(ops.matmul(query, ops.swap_last_axes(key)), 0.125), axis=2)
    return nets.quantized(net.module(net.dense(ops.matmul(weights, value), 8)), **nets.NO_FLOOR)


@dataclass(frozen=True)
class Case:
    module: Callable[[], Any]
    instruction: str = ""  # Its peak is that of this instruction, or else of the core's for bytes.


CASES = {
    "1x1, 256 to 48 channels": Case(functools.partial(_layer, 256, (2, 24), 48, 1)),
    "1x1, 32 to 192 channels": Case(functools.partial(_layer, 32, (2, 24), 192, 1)),
    "3x3, 64 to 32 channels": Case(functools.partial(_layer, 64, (1, 28), 32, 3)),
    "1x1, int16": Case(functools.partial(_layer, 256, (1, 24), 32, 1, **_INT16), _INT16_INSTRUCTION),
    "depthwise 3x3": Case(functools.partial(_layer, 64, (4, 28), 64, 3, 64)),
    "depthwise 5x5": Case(functools.partial(_layer, 64, (2, 28), 64, 5, 64)),
    "depthwise 3x3, int16": Case(functools.partial(_layer, 64, (4, 28), 64, 3, 64, **_INT16), _INT16_INSTRUCTION),
    "4-bit groups, 1 row": Case(functools.partial(_in_groups, 4, 1)),
    "4-bit groups, 16 rows": Case(functools.partial(_in_groups, 4, 16)),
    "8-bit groups, 16 rows": Case(functools.partial(_in_groups, 8, 16)),
    "attention, 64 tokens": Case(_attention, _FLOAT_INSTRUCTION),
}


def products(instructions: Sequence[str]) -> int:
    return sum(count for pattern, count in _PRODUCTS.items() for text in instructions if re.match(pattern, text))


def spills(instructions: Sequence[str]) -> int:
    """Count the loads and stores of vector registers on the stack."""
    return sum(bool(re.match(r"(ld|st)\w+\s+[qd]\d.*\[sp", text)) for text in instructions)


def _peak(simulator: mca.Simulator, instruction: str) -> float:
    """Return the products in a cycle of a loop with nothing but `instruction`, on enough accumulators."""
    body = [instruction.format(register) for register in range(24)]
    return products(body) / simulator.loop_cycles(body)


def _row(name: str, mod: Any, core: Core, simulator: mca.Simulator, shows_listing: bool) -> list[str]:
    model = relayq.build(mod, f"llvm -mtriple=aarch64-linux-gnu -mcpu={core.cpu}", threads=1)
    program, [feed] = model._whole.compiled("be traced"), nets.samples(mod, 1)
    macs = [int(step.macs) for step in program.steps]  # type: ignore[arg-type]
    executed = mca.trace(model, feed, number := macs.index(max(macs)))
    peak = _peak(simulator, CASES[name].instruction or core.byte_instruction)
    loops = {body: runs for body, runs in mca.innermost_loops(executed).items() if products(body)}
    cycles = {body: simulator.loop_cycles(body) for body in loops}
    inner, whole = (
        sum(cycles[body] * runs for body, runs in loops.items()),
        simulator.cycles([x.text for x in executed]),
    )
    in_loops = sum(products(body) * runs for body, runs in loops.items())
    for body in loops if shows_listing else ():
        print(f"{name}: {loops[body]} iterations of {cycles[body]:.1f} cycles", *body, sep="\n\t")
    all_spills, loop_spills = spills([x.text for x in executed]), sum(spills(body) * n for body, n in loops.items())
    shares = in_loops / inner / peak if loops else None, macs[number] / whole / peak, max(1 - inner / whole, 0)
    per_thousand = (f"{1000 * count / len(executed):.0f}" for count in (loop_spills, all_spills - loop_spills))
    return [name, f"{peak:.0f}", *(cell(share, ".0%") for share in shares), *per_thousand, f"{whole:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mca", default="llvm-mca", help="the command")
    parser.add_argument("--cores", nargs="+", choices=CORES, default=list(CORES))
    parser.add_argument("--only", default="", help="run the cases whose names match this pattern")
    parser.add_argument("--listing", action="store_true", help="also print each inner loop")
    args = parser.parse_args()
    modules = {name: case.module() for name, case in CASES.items() if re.search(args.only, name)}
    for name in args.cores:
        simulator = mca.Simulator(args.mca, (core := CORES[name]).model)
        rows = [_row(*case, core, simulator, args.listing) for case in modules.items()]
        print(f"\n{name}, estimated on the model of {core.model}. Spills are per 1,000 instructions.")
        header = ["peak products a cycle", "inner loop", "whole kernel", "time outside it", "spills in", "outside"]
        print(text_table(["kernel", *header, "cycles"], rows))


if __name__ == "__main__":
    main()
