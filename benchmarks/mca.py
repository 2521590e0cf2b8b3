"""Records the instructions that an AArch64 build runs under qemu, and times them on llvm-mca's model of a core."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import relayq
from tests.compiler.cpu.other_cpus import in_qemu

from .common import Feed

_BRANCH = re.compile(r"(b|b\.\w+|cbn?z|tbn?z)\s")
# llvm-mca takes a call to last 100 cycles, though the trace goes on with the callee's own instructions.
_CALL = re.compile(r"^bl(r?)\s")
_REPEATS = 50


class Instruction(NamedTuple):
    address: int
    text: str

    @property
    def is_branch(self) -> bool:
        return bool(_BRANCH.match(self.text))


def _disassembled(program: Path) -> dict[int, str]:
    """Return the instruction at each address. llvm-mca follows no branch, so each gets the same target."""
    listing = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", "--no-show-raw-insn", program], text=True)
    result = {}
    for address, line in re.findall(r"^ +([0-9a-f]+):\t(.*)$", listing, re.MULTILINE):
        text = re.sub(r"[0-9a-f]+ <.*>", "target", line.partition("//")[0].strip())
        result[int(address, 16)] = _CALL.sub(r"b\1 ", text)
    return result


def trace(model: relayq.Model, feed: Feed, step: int) -> list[Instruction]:
    """Return what the kernel of one step executes. No kernel of a layer branches on its data."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # qemu 8.1 renamed the option that logs each instruction apart.
        options = {"QEMU_SINGLESTEP": "1", "QEMU_ONE_INSN_PER_TB": "1", "QEMU_LOG": "exec,nochain"}
        with mock.patch.dict(os.environ, options, QEMU_LOG_FILENAME=str(folder / "log")):
            in_qemu(model, feed, "aarch64", "max", folder, range(step, step + 1))
        texts = _disassembled(folder / "model")
        executed = re.findall(r"\[\w+/(\w+)/\w+/\w+\] (?:relayq_|kernel)", (folder / "log").read_text())
    return [Instruction(address, texts[address]) for address in (int(x, 16) for x in executed)]


def innermost_loops(executed: Sequence[Instruction]) -> dict[tuple[str, ...], int]:
    """Return the body of each loop that has no branch inside, and how often it ran."""
    blocks, start = list[Sequence[Instruction]](), 0
    for end, instruction in enumerate(executed, 1):
        if instruction.is_branch:
            blocks.append(executed[start:end])
            start = end
    bodies, runs = dict[int, tuple[str, ...]](), dict[int, int]()
    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        branch = block[-1].address
        runs[branch] = runs.get(branch, 0) + 1
        if following and following[-1].address == branch and branch not in bodies:
            bodies[branch] = tuple(x.text for x in following)
    loops = dict.fromkeys(bodies.values(), 0)
    for branch, body in bodies.items():
        loops[body] += runs[branch]
    return loops


@dataclass(frozen=True)
class Simulator:
    command: str
    cpu: str  # This names the scheduling model.

    def cycles(self, instructions: Sequence[str], repeats: int = 1) -> float:
        options = [f"-mcpu={self.cpu}", f"-iterations={repeats}", "-all-views=false", "-summary-view"]
        source = "\n".join(["target:", *instructions, ""])
        done = subprocess.run(
            [self.command, "-mtriple=aarch64", *options], input=source, capture_output=True, text=True
        )
        if "not a recognized processor" in done.stderr or not (
            found := re.search(r"Total Cycles: +(\d+)", done.stdout)
        ):
            raise SystemExit(f"{self.command} can't simulate {self.cpu}; use LLVM 19 or later. {done.stderr[:300]}")
        return int(found[1])

    def loop_cycles(self, body: Sequence[str]) -> float:
        """Return the cycles of one iteration, once the pipeline is full."""
        return (self.cycles(body, 2 * _REPEATS) - self.cycles(body, _REPEATS)) / _REPEATS
