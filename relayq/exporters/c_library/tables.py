"""Writes what `library.c` needs to know of one program."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

import numpy as np

from ...compat import HAS_RELAY, llvm
from ...ir import Dim, Node, Symbol, dims, ops
from ...ir.checks import codes
from ...ir.types import symbols_of
from ...runtime import variables
from ...runtime.host import AMX_INT8, SYSTEM
from ...runtime.program import Program
from ...runtime.sizing import symbol_places
from ...runtime.standalone import dlpack_type

_OPS = {
    "+": "ADD",
    "-": "SUBTRACT",
    "*": "MULTIPLY",
    "//": "QUOTIENT",
    "%": "REMAINDER",
    "max": "LARGER",
    "min": "SMALLER",
}
_RELATIONS = {"equal": "EQUAL", "at most": "AT_MOST", "broadcasts to": "BROADCASTS"}
# Linux's word and bit for each feature of an ARM CPU.
_CAPABILITIES = {
    "aarch64": {"dotprod": ("", 20), "sve": ("", 22), "sve2": ("2", 1), "i8mm": ("2", 13)},
    "arm": {"neon": ("", 12), "dotprod": ("", 24)},
}
# Kernels do without AMX if they must. Older compilers can't ask for the other, which every CPU with AVX2 has.
_UNCHECKED = (AMX_INT8, "movbe")


def literal(text: str) -> str:
    """Return a C string literal that is safe in a comment too."""
    escaped = re.sub(rb"[^\w .,:/#()\[\]+-]", lambda byte: b"\\%03o" % byte[0][0], text.encode(errors="replace"))
    return f'"{escaped.decode()}"'


def _row(*fields: object) -> str:
    return f"{{{', '.join(map(str, fields))}}}"


def _table(kind: str, name: str, rows: Iterable[str]) -> str:
    """Write a C array that ends with a row of zeros, so that it is never empty."""
    return "\n  ".join([f"static const {kind} {name}[] = {{", *(f"{row}," for row in rows), "{0}};"])


class _Formulas:
    def __init__(self, program: Program) -> None:
        self.rows, self._numbers, self._places = list[str](), dict[Dim, int](), symbol_places(program.inputs)
        self._variables = program.variables

    def __call__(self, dim: Dim) -> int:
        if dim not in self._numbers:
            if isinstance(dim, dims.Binary):
                row = _row(_OPS[dim.op], self(dim.left), self(dim.right))
            elif dim in self._variables:
                row = _row("VARIABLE", self._variables.index(dim), 0)
            else:
                row = _row("DIMENSION", *self._places[dim]) if isinstance(dim, Symbol) else _row("NUMBER", dim, 0)
            self._numbers[dim] = len(self.rows)
            self.rows.append(row)
        return self._numbers[dim]


def _missing_feature(needs: Sequence[str]) -> str:
    family, features = llvm.family(needs[0]), [x for x in needs[1:] if not x.startswith(SYSTEM) and x not in _UNCHECKED]
    if family in ("x86_64", "i386"):
        tests = {name: f'(__builtin_cpu_init(), __builtin_cpu_supports("{name}"))' for name in features}
    else:
        known = _CAPABILITIES.get(family, {}).items()
        tests = {name: f"(getauxval(AT_HWCAP{word}) >> {bit} & 1)" for name, (word, bit) in known if name in features}
    lines = [f'if (!{test}) return "{name}";' for name, test in tests.items()]
    return "\n  ".join(["static const char* missing_feature(void) {", *lines, "return NULL;\n}"])


def write_tables(program: Program, outputs: Sequence[Node], needs: Sequence[str]) -> str:
    """`outputs` are the program's results, with their names."""
    formula = _Formulas(program)
    blocks = (ops.var("", (size,), "uint8") for size in (len(program.constants), program.arena_size))

    def declared(number: int, x: Node) -> str:
        sizes = np.dtype(x.dtype).itemsize, *dlpack_type(x.dtype, HAS_RELAY), x.rank
        is_delivered = number - len(program.inputs) in program.delivered
        return _row(literal(x.name), literal(x.dtype), *sizes, _row(*map(formula, x.shape or [1])), int(is_delivered))

    tensors = [declared(*x) for x in enumerate((*program.inputs, *outputs, *program.outputs[len(outputs) :], *blocks))]
    requirements, later = (
        [_row(literal(x.node), formula(x.left), formula(x.right), _RELATIONS[x.relation]) for x in own]
        for own in (program.requirements, program.later_requirements)
    )
    slots = (f"{x.name.rpartition('.')[2].upper()} = {number}" for number, x in enumerate(variables.FIXED))
    checks = (_row(literal(x.message), literal(x.after_index), int(x.kind == "index")) for x in program.checks)
    has_last_only = any(variables.LAST_ONLY in symbols_of(x.type) for x in outputs)
    parts = [
        f"enum {{ STEPS = {len(program.steps)}, HAS_STATUS = {int(bool(program.checks))} }};",
        f"enum {{ INDEX_BITS = {codes.INDEX_BITS}, MAX_CHECKS = {codes.MAX_CHECKS} }};",
        f"enum {{ VARIABLES = {len(program.variables)}, DELIVERS = {int(bool(program.delivered))} }};",
        f"enum {{ {', '.join(slots)} }};",
        f"enum {{ CACHES = {len(program.caches)}, HAS_LAST_ONLY = {int(has_last_only)} }};",
        f"enum {{ NEEDS_MEMORY = {variables.NEEDS_MEMORY}, TOO_LARGE = {variables.TOO_LARGE} }};",
        _table("Formula", "formulas", formula.rows),
        _table("Declared", "declared", tensors),
        _table("Requirement", "requirements", requirements),
        _table("Requirement", "later_requirements", later),
        _table("Cache", "caches", (_row(x.output, x.input, x.axis) for x in program.caches)),
        _table("Check", "checks", checks),
        _missing_feature(needs),
    ]
    return "\n".join(parts) + "\n"
