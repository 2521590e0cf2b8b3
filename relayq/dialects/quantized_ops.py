"""Holds quantized ops whole in a module. docs/formats.md describes the form.

An op's body is written inline, as ordinary ops, since Relay's graph executor, its tuners and `mod["main"]` all fail
on calls of functions. The body's result is labelled with the op's name, and an attribute of the function has the rest.
A pass of TVM's may change a body. Its digest then differs, and it is read as the ordinary ops that it is.
"""

from __future__ import annotations

import functools
import hashlib
import io
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..aliases import Json, Untyped
from ..compat import Expr, Module, tensor
from ..ir import Array, Node, ops, quantized
from ..ir.attributes import Decoder, encoded
from ..ir.node import QuantizedOp

ATTRIBUTE = "relayq_ops"
_LABEL = re.compile(r"(.*)\|(relayq\.\w+#\d+)", re.DOTALL)

# It takes an expression apart: into text for its op and attributes, or a constant's values, and its operands.
Parts = Callable[[Expr], tuple[str | Array, Sequence[Expr]]]
Path = Sequence[int]  # the operand to follow at each step, from a body's result


def without_label(name: str) -> str:
    return found[1] if (found := _LABEL.fullmatch(name)) else name


def head(op: str, attrs: Mapping[str, object]) -> str:
    """Returns text for an op and its plain attributes. Unset ones are left out, as a later TVM may add some."""
    return f"{op} {sorted((key, str(value)) for key, value in attrs.items() if value is not None)}"


def _walk(result: Expr, operands: Sequence[Expr], parts: Parts, limit: float) -> tuple[dict[Expr, Path], str]:
    """Returns a path to each expression of a body, and the body's digest. It gives up beyond `limit` expressions."""
    paths: dict[Expr, Path] = {result: ()}
    numbers, order, digest = {result: 0}, [result], hashlib.sha256()
    for expr in order:
        if len(order) > limit:
            break
        if (position := next((n for n, x in enumerate(operands) if x.same_as(expr)), None)) is not None:
            digest.update(f"operand {position}".encode())
            continue
        own, children = parts(expr)
        for index, child in enumerate(children):
            if child not in numbers:
                numbers[child], paths[child] = len(order), (*paths[expr], index)
                order.append(child)
        content = own.encode() if isinstance(own, str) else f"{own.dtype}{own.shape}".encode() + own.tobytes()
        digest.update(content + str([numbers[x] for x in children]).encode())
    return paths, digest.hexdigest()[:16]


@dataclass(frozen=True)
class _Written:
    op: QuantizedOp
    result: Expr
    operands: Sequence[Expr]
    transposed: bool


class OpWriter:
    """Collects the quantized ops of one function, while that is written."""

    def __init__(self) -> None:
        self.body = quantized.Lowerer().body
        self._written: list[_Written] = []

    def next_label(self, op: QuantizedOp) -> str:
        return f"{op.name}|{op.op}#{len(self._written)}"

    def add(self, op: QuantizedOp, result: Expr, operands: Sequence[Expr], transposed: bool = False) -> None:
        """`result` has the next label. With `transposed`, the last operand is the transpose of the op's weights."""
        self._written.append(_Written(op, result, operands, transposed))

    def attributes(self, given: Mapping[str, object], parts: Parts) -> dict[str, object]:
        """Returns the function's `given` attributes, with these ops in place of any earlier ones."""
        arrays: dict[str, Untyped] = {}
        stored: dict[int, str] = {}

        def store(array: Array) -> str:
            arrays[key := stored.setdefault(id(array), str(len(stored)))] = array
            return key

        entries = {}
        for number, written in enumerate(self._written):
            op, (paths, digest) = written.op, _walk(written.result, written.operands, parts, np.inf)
            # A constant operand may have been folded into the body.
            if all(x in paths for x in written.operands):
                entries[f"{op.op}#{number}"] = {
                    "name": op.name,
                    "attrs": {key: encoded(value, store) for key, value in op.attrs.items()},
                    "operands": [paths[x] for x in written.operands],
                    "types": [encoded(x.quantization, store) if x.is_const else None for x in op.inputs],
                    "transposed": written.transposed,
                    "size": len(paths),
                    "digest": digest,
                }
        others = {key: value for key, value in given.items() if key != ATTRIBUTE}
        if not entries:
            return others
        np.savez(archive := io.BytesIO(), ops=np.frombuffer(json.dumps(entries).encode(), "uint8"), **arrays)
        return {**others, ATTRIBUTE: tensor(np.frombuffer(archive.getvalue(), "uint8"))}


def _followed(expr: Expr, path: Path, parts: Parts) -> Expr | None:
    for index in path:
        if index >= len(children := parts(expr)[1]):
            return None
        expr = children[index]
    return expr


class OpReader:
    """Reads the quantized ops of a module's functions."""

    def __init__(self, mod: Module) -> None:
        self._mod = mod
        self._constants: dict[Node, Node] = {}

    @functools.cached_property
    def _tables(self) -> list[tuple[Json, Decoder]]:
        attributes = (getattr(function, "attrs", None) or {} for function in self._mod.functions.values())
        archives = (np.load(io.BytesIO(x[ATTRIBUTE].numpy().tobytes())) for x in attributes if ATTRIBUTE in x)
        return [(json.loads(x["ops"].tobytes()), Decoder(functools.cache(x.__getitem__))) for x in archives]

    def _candidates(self, key: str, name: str) -> Iterable[tuple[Json, Decoder]]:
        return ((table[key], decoder) for table, decoder in self._tables if table.get(key, {}).get("name") == name)

    def _typed(self, constant: Node, type_: Json, is_transposed: bool, decoder: Decoder) -> Node:
        """Layers that share their weights go on sharing one node."""
        if constant not in self._constants:
            node = ops.swap_last_axes(constant) if is_transposed else constant
            self._constants[constant] = node.quantized(decoder(type_)) if isinstance(node, ops.Constant) else node
        return self._constants[constant]

    def read(self, label: str, result: Expr, parts: Parts, node_of: Callable[[Expr], Untyped]) -> Node | None:
        """Returns the op whose body ends in `result`, or None if `label` names none, or that body has changed."""
        if not (found := _LABEL.fullmatch(label)):
            return None
        parts = functools.cache(parts)
        for entry, decoder in self._candidates(key := found[2], name := found[1]):
            operands = [_followed(result, path, parts) for path in entry["operands"]]
            if any(x is None for x in operands) or _walk(result, operands, parts, entry["size"])[1] != entry["digest"]:
                continue
            inputs, types = list(map(node_of, operands)), entry["types"]
            if all(x.is_const for x, type_ in zip(inputs, types, strict=True) if type_):
                typed = (
                    self._typed(x, type_, entry["transposed"], decoder) if type_ else x
                    for x, type_ in zip(inputs, types, strict=True)
                )
                return ops.make(key.partition("#")[0], *typed, name=name, **decoder.fields(entry["attrs"]))
        return None
