"""Reads NVIDIA's machine code, and follows one thread through it to count what that executes."""

from __future__ import annotations

import collections
import importlib.util
import operator
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

_WORD = 0xFFFFFFFF
_LINE = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@(\S+)\s+)?([\w.]+)\s*(.*?)\s*;")
_REGISTER, _PREDICATE = re.compile(r"(U?R)(\d+)"), re.compile(r"!?U?P[\dT]")
_COMPARISONS = {name: getattr(operator, name.lower()) for name in ("LT", "LE", "GT", "GE", "EQ", "NE")}
_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}
_SLOW_PATH = 8  # the most instructions before the call of a division's or a root's rare case


@dataclass(frozen=True)
class Instruction:
    guard: str
    op: str
    modifiers: Sequence[str]
    operands: Sequence[str]

    @property
    def bytes(self) -> int:
        return next((_BYTES[x] for x in self.modifiers if x in _BYTES), 4)


@dataclass
class Listing:
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)


@dataclass
class Trace:
    ops: collections.Counter[str] = field(default_factory=collections.Counter)
    global_bytes: int = 0  # that the thread loads and stores


def _nvdisasm() -> str:
    wheels = importlib.util.find_spec("nvidia")
    folders = wheels.submodule_search_locations or [] if wheels else []
    in_wheel = next((str(x) for folder in folders for x in Path(folder).glob("*/bin/nvdisasm")), None)
    if not (found := shutil.which("nvdisasm") or in_wheel):
        raise FileNotFoundError("Reading SASS needs nvdisasm. Run `pip install nvidia-cuda-nvdisasm`.")
    return found


def disassemble(source: str, arch: str) -> dict[str, Listing]:
    """Compiles CUDA C, and returns each kernel's machine code."""
    nvdisasm = _nvdisasm()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.cu").write_text(source)
        subprocess.run(["nvcc", f"-arch={arch}", "-w", "-cubin", "model.cu"], cwd=folder, check=True)
        return parse(subprocess.check_output([nvdisasm, "--print-code", "model.cubin"], cwd=folder, text=True))


def parse(text: str) -> dict[str, Listing]:
    kernels, own = dict[str, Listing](), Listing()
    for line in map(str.strip, text.splitlines()):
        if line.startswith(".text.") and line.endswith(":"):
            own = kernels[line.removeprefix(".text.").removesuffix(":")] = Listing()
        elif line.endswith(":"):
            own.labels[line.removesuffix(":")] = len(own.instructions)
        elif found := _LINE.match(line):
            op, *modifiers = found[2].split(".")
            operands = [x.strip().removesuffix(".reuse") for x in found[3].split(",") if x]
            own.instructions.append(Instruction(found[1] or "PT", op, modifiers, operands))
    return kernels


def _signed(word: int) -> int:
    return word - (word >> 31 << 32)


def _by_table(table: int, a: int, b: int, c: int) -> int:
    """Applies a truth table of three inputs to each bit."""
    rows = (row for row in range(8) if table >> row & 1)
    return sum((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) & _WORD for row in rows)


class _Thread:
    """Knows the integers that follow from constants and from the thread's place. Reading another raises KeyError."""

    def __init__(self, block: int) -> None:
        self.known = {"RZ": 0, "URZ": 0, "SRZ": 0, "PT": 1, "UPT": 1, "SR_TID.X": 0, "SR_CTAID.X": block}

    def read(self, operand: str) -> int:
        prefixes: dict[str, Callable[[int], int]] = {"-": operator.neg, "~": operator.invert, "!": operator.not_}
        if prefix := prefixes.get(operand[0]):
            return prefix(self.read(operand[1:])) & _WORD
        return int(operand, 16) if operand.startswith("0x") else self.known[operand]

    def _pair(self, operand: str) -> int:
        low = _REGISTER.fullmatch(operand)
        return self.read(operand) | (self.read(f"{low[1]}{int(low[2]) + 1}") << 32 if low else 0)

    def _results(self, x: Instruction, sources: Sequence[str]) -> list[int]:
        op, has = x.op.removeprefix("U"), set(x.modifiers)
        if op == "HFMA2" and list(sources[:2]) == ["-RZ", "RZ"]:
            # This is how ptxas moves a constant on an idle unit.
            return [int.from_bytes(struct.pack(">2e", *map(float, sources[2:])), "big")]
        if has & {"X", "EX"}:
            return []
        values = list(map(self.read, sources))
        numbers = values if "U32" in has else list(map(_signed, values))
        match op:
            case "MOV" | "S2R" | "S2UR" | "R2UR" | "CS2R":
                return values[:1] * 2
            case "IADD3" | "VIADD":
                return [sum(values)]
            case "IMAD" if has & {"WIDE", "HI"}:
                total = numbers[0] * numbers[1] + self._pair(sources[2])
                return [total >> 32] if "HI" in has else [total, total >> 32]
            case "IMAD":
                return [values[0] * values[1] + values[2]]
            case "LEA" if "HI" in has:
                whole = numbers[0] if "SX32" in has else values[2] << 32 | values[0]
                return [(whole << values[-1] >> 32) + values[1]]
            case "LEA":
                return [(values[0] << values[2]) + values[1]]
            case "SHF":
                whole = (numbers[2] if has & {"S32", "S64"} else values[2]) << 32 | values[0]
                return [(whole << values[1] if "L" in has else whole >> values[1]) >> (32 if "HI" in has else 0)]
            case "LOP3":
                return [_by_table(values[3], *values[:3])]
            case "PLOP3":
                return [_by_table(values[3], *values[:3]) & 1]
            case "SEL":
                return [values[0] if values[2] else values[1]]
            case "IMNMX" | "VIMNMX":
                return [(min if values[2] else max)(numbers[:2])]
            case "VIADDMNMX":
                return [(min if values[3] else max)(numbers[0] + numbers[1], numbers[2])]
            case "ISETP":
                join = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}[x.modifiers[-1]]
                return [join(_COMPARISONS[x.modifiers[0]](*numbers[:2]), values[2])]
        return []

    def execute(self, x: Instruction, is_certain: bool) -> None:
        """The results are the first operand, or a register after a predicate, and the predicates that follow."""
        operands = list(x.operands)
        if not operands or x.op == "BRA":
            return
        flag = operands.pop(0) if x.op.endswith(("LOP3", "SHFL")) and _PREDICATE.fullmatch(operands[0]) else ""
        target, others = (flag, [operands.pop(0)]) if "PLOP3" in x.op else (operands.pop(0), [flag])
        while operands and "PLOP3" not in x.op and _PREDICATE.fullmatch(operands[0]):
            others.append(operands.pop(0))
        try:
            results = self._results(x, operands) if is_certain else []
        except KeyError:
            results = []
        targets = [target] if target != "PR" else [f"P{n}" for n in range(7)]
        if first := _REGISTER.fullmatch(target):
            is_pair = "WIDE" in x.modifiers or x.op == "CS2R"
            count = 4 if x.op in ("IMMA", "HMMA", "LDSM") else 2 if is_pair else max(x.bytes // 4, 1)
            targets = [f"{first[1]}{int(first[2]) + n}" for n in range(count)]
        written = dict(zip(targets, results, strict=False))
        if flag in others and results:
            written[flag] = results[0] != 0
        for name in {*targets, *others} - {"RZ", "URZ", "PT", "UPT"}:
            self.known.pop(name, None)
            if name in written:
                self.known[name] = written[name] & _WORD


def follow(listing: Listing, block: int) -> Trace:
    """Runs the first thread of a block, in a kernel of fixed shapes.

    Where a branch depends on data, the code that it could skip is counted, unless that calls a slow path.
    """
    thread, trace, code, at = _Thread(block), Trace(), listing.instructions, 0
    while True:
        x, at = code[at], at + 1
        trace.ops[x.op] += 1
        conditions = [x.guard, *(x.operands[:-1] if x.op == "BRA" else ())]
        states = [thread.read(name) if name.lstrip("!") in thread.known else None for name in conditions]
        if 0 in states:
            continue
        if x.op == "EXIT" and None not in states:
            return trace
        if x.op == "BRA" and not {"DIV", "CONV"} & set(x.modifiers):
            target = listing.labels[x.operands[-1].strip("`()")]
            if None in states and target < at:
                raise ValueError(f"The length of the loop that ends at instruction {at} is unknown. Fix all shapes.")
            if None not in states or any(y.op == "CALL" for y in code[at:target][:_SLOW_PATH]):
                at = target
        trace.global_bytes += x.bytes * (x.op in ("LDG", "STG", "LDGSTS"))
        thread.execute(x, None not in states)
