"""These are AMX's instructions, which work on eight tile registers that the caller numbers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

from ....compat import tir
from ....compat.tir import Buffer, Builder, Expr
from ....runtime.host import AMX_REQUEST

MOST_ROWS, ROW_BYTES = 16, 64  # A tile register holds at most these.
ACCUMULATORS, DATA, WEIGHTS = ((0, 1), (2, 3)), (4, 5), (6, 7)  # These multiply two by two registers.
_CONFIGURATION_BYTES = 64


def _emit(b: Builder, name: str, *operands: Expr) -> None:
    b.emit(tir.tir.Evaluate(tir.llvm_intrinsic("void", f"llvm.x86.{name}", *operands, pure=False)))


def _register(number: int) -> Expr:
    return tir.constant(number, "int8")


def request(b: Builder) -> Expr:
    """Return whether Linux lets this process use AMX. Without its leave, the first use is an illegal instruction.

    Code has nowhere to keep the answer, so each layer asks. Once it has said yes, Linux only tests a bit.
    """
    return tir.tir.EQ(b.let(tir.tir.call_extern("int64", "syscall", *map(tir.index, AMX_REQUEST))), tir.index(0))


@contextlib.contextmanager
def configured(b: Builder, shapes: Mapping[int, tuple[Expr | int, int]], condition: Expr) -> Iterator[None]:
    """Configure the registers for the code inside, if `condition` holds. `shapes` has their rows and bytes in a row.

    Each thread has a configuration of its own, which other libraries may change, or rely on, between our calls.
    """
    block = b.local("uint8", _CONFIGURATION_BYTES)
    b.store(block, 0, tir.constant(0, "uint8", _CONFIGURATION_BYTES))
    b.store(block, 0, tir.constant(1, "uint8"))  # This selects the palette of eight registers.
    for number, (rows, row_bytes) in shapes.items():
        b.store(block, 16 + 2 * number, tir.constant(row_bytes, "uint8"))
        b.store(block, 48 + number, tir.cast(tir.as_index(rows), "uint8"))
    earlier = b.local("uint8", _CONFIGURATION_BYTES)
    with b.when(condition):
        _emit(b, "sttilecfg", tir.address(earlier, 0))
        _emit(b, "ldtilecfg", tir.address(block, 0))
    yield
    with b.when(condition):
        # Registers that stay in use slow every context switch, and keep the core from its deepest sleep.
        _emit(b, "tilerelease")
        with b.when(tir.load(earlier, 0) > tir.constant(0, "uint8")):
            _emit(b, "ldtilecfg", tir.address(earlier, 0))


def zero(b: Builder, register: int) -> None:
    _emit(b, "tilezero", _register(register))


def load(b: Builder, register: int, buffer: Buffer, position: Expr, stride_bytes: Expr | int) -> None:
    _emit(b, "tileloadd64", _register(register), tir.address(buffer, position), tir.as_index(stride_bytes))


def store(b: Builder, register: int, buffer: Buffer, position: Expr, stride_bytes: Expr | int) -> None:
    _emit(b, "tilestored64", _register(register), tir.address(buffer, position), tir.as_index(stride_bytes))


def multiply_add(b: Builder, accumulator: int, data: int, weights: int) -> None:
    """Multiply uint8 by int8, exactly. A row of `weights` has four bytes for each column of `accumulator`."""
    _emit(b, "tdpbusd", *map(_register, (accumulator, data, weights)))


def multiply_add_bfloat16(b: Builder, accumulator: int, data: int, weights: int) -> None:
    """Multiply bfloat16 into float32. A row of `weights` has two values for each column of `accumulator`."""
    _emit(b, "tdpbf16ps", *map(_register, (accumulator, data, weights)))
