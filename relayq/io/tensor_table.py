"""The tensors of a saved model's graph. Each is stored once, and read only when it is needed."""

from __future__ import annotations

import functools
import hashlib
import zlib
from collections.abc import Mapping

import numpy as np

from ..aliases import Array, Json
from ..ir import Node, TensorType
from ..ir.node import Constant
from ..runtime.program import Program

IN_PROGRAM, OWN = "constants.npy", "tensors.bin"


def _digest(content: Array) -> bytes:
    return hashlib.sha256(content.data).digest()


def _fits_4_bits(constant: Node) -> bool:
    scheme, values = constant.quantization, constant.value
    is_narrow = scheme is not None and scheme.bits <= 4 and constant.dtype == "int8"
    return is_narrow and -8 <= values.min(initial=0) <= values.max(initial=0) <= 7


def _two_to_a_byte(content: Array) -> Array:
    """The first of each pair is in the low half, as in ONNX."""
    pairs = np.pad(content & 0xF, (0, content.size % 2))
    return pairs[::2] | pairs[1::2] << 4


def _one_to_a_byte(packed: Array) -> Array:
    return np.stack([packed << 4, packed], -1).view("int8").ravel() >> 4


class TableWriter:
    def __init__(self, program: Program | None) -> None:
        self.content = bytearray()
        self._places: dict[bytes, Json] = {}
        if program:
            for offset, size in program.sections:
                place = {"member": IN_PROGRAM, "offset": offset, "size": size}
                self._places[_digest(program.constants[offset : offset + size])] = place

    def store(self, constant: Node) -> Json:
        content = np.ascontiguousarray(constant.value).reshape(-1).view("uint8")
        if (key := _digest(content)) not in self._places:
            bits = {"bits": 4} if _fits_4_bits(constant) else {}
            stored = zlib.compress((_two_to_a_byte(content) if bits else content).data, 1)
            self._places[key] = {"member": OWN, "offset": len(self.content), "size": len(stored), "zlib": True, **bits}
            self.content += stored
        return {"dtype": constant.dtype, "shape": constant.dims, **self._places[key]}


def load(entry: Json, members: Mapping[str, Array]) -> Constant:
    """`members` has the bytes of each that an entry may point into."""
    stored = members[entry["member"]][entry["offset"] :][: entry["size"]]
    declared = TensorType(tuple(entry["shape"]), entry["dtype"])

    @functools.cache
    def fetch() -> Array:
        content = np.frombuffer(zlib.decompress(stored.data), "uint8") if entry.get("zlib") else stored
        if entry.get("bits") == 4:
            content = _one_to_a_byte(content)[: np.prod(entry["shape"], dtype=int) * np.dtype(entry["dtype"]).itemsize]
        return content.view(entry["dtype"]).reshape(entry["shape"])

    return Constant((), declared=declared, fetch=fetch)
