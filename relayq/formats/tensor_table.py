"""The tensors of a saved model's graph. Each is stored once, and read only when it is needed."""

from __future__ import annotations

import functools
import hashlib
import zlib
from collections.abc import Callable, Mapping

import numpy as np

from ..aliases import Array, Json
from ..ir import Node, TensorType, nibbles
from ..ir.node import Constant
from ..runtime.program import PackedWeights, Packing, Program
from . import packed_weights

IN_PROGRAM, OWN = "constants.npy", "tensors.bin"
_WORTH_UNPACKING = 512  # elements. Fewer take less room than their places.


def _bytes(value: Array) -> Array:
    return np.ascontiguousarray(value).reshape(-1).view("uint8")


def _digest(value: Array) -> bytes:
    return hashlib.sha256(_bytes(value).data).digest()


def _compressed(content: Array) -> bytes:
    """Where most bytes are zero, looking only for runs is both smaller and quicker."""
    is_sparse = np.count_nonzero(content) < content.size // 8
    compressor = zlib.compressobj(1, strategy=zlib.Z_RLE if is_sparse else zlib.Z_DEFAULT_STRATEGY)
    return compressor.compress(content.data) + compressor.flush()


def _place(member: str, offset: int, size: int) -> Json:
    return {"member": member, "offset": offset, "size": size}


def _fits_4_bits(constant: Node) -> bool:
    scheme, values = constant.quantization, constant.value
    is_narrow = scheme is not None and scheme.bits <= 4 and constant.dtype == "int8"
    return is_narrow and -8 <= values.min(initial=0) <= values.max(initial=0) <= 7


def _widened(arranged: Array, entry: Json) -> Array:
    """A byte for each weight, with no bias."""
    if "narrowed" not in entry:
        return arranged
    bits, bias = entry["narrowed"]
    return (nibbles.unpack(arranged, "uint8") if bits == 4 else arranged) - np.uint8(bias)


class TableWriter:
    def __init__(self, program: Program | None) -> None:
        self.content, self.derived = bytearray(), list[Json]()
        self._places: dict[bytes, Json] = {}
        self._packed: dict[tuple[bytes, str], Callable[[], Json]] = {}
        # The front of the program's constants. The rest is derived.
        self.constants = np.zeros(0, "uint8")
        if program:
            self._add(program)

    def _add(self, program: Program) -> None:
        end = min((x.offset for x in program.weights or () if x.is_derived), default=None)
        self.constants = program.constants[:end]
        for offset, size in program.sections:
            if offset < len(self.constants):
                self._places[_digest(program.constants[offset:][:size])] = _place(IN_PROGRAM, offset, size)
        for weights in program.weights or ():
            packing, section = weights.packing, program.constants[weights.offset :][: weights.size]
            place = _place(IN_PROGRAM, weights.offset, weights.size)
            found = self._derive(weights, section) if weights.is_derived else (section, place)
            for each in filter(None, (packing, packing and packing.twin)):
                if found and each.source.size >= _WORTH_UNPACKING:
                    key = _digest(each.source.value), each.source.dtype
                    self._packed[key] = functools.partial(self._unpacking, each, *found)

    def _derive(self, weights: PackedWeights, section: Array) -> tuple[Array, Json] | None:
        """The arranged weights that the section is derived from, and their place."""
        entry, packing = {"offset": weights.offset, "size": weights.size}, weights.packing
        if not (packing and (found := packed_weights.narrowed(packing, section))):
            self.derived.append({**entry, "dtype": "uint8", "from": self._entry(section), "matrix": None})
            return None
        (narrow, dtype), matrix = found, None if packing.matrix is None else self._entry(packing.matrix)
        source = {"dtype": narrow.dtype.name, "shape": narrow.shape, **(place := self._append(narrow.tobytes()))}
        self.derived.append({**entry, "dtype": dtype, "from": source, "matrix": matrix})
        return narrow, place

    def _unpacking(self, packing: Packing, arranged: Array, place: Json) -> Json:
        weights, places = packing.source.value.ravel(), packed_weights.places(packing)
        narrowing = {"narrowed": [packing.bits, packing.bias]} if packing.bias else {}
        elements = _widened(_bytes(arranged), narrowing).view(weights.dtype)
        found = _bytes(packed_weights.unpacked(elements, *places))
        # An instruction set that could saturate leaves a few weights out.
        difference = found ^ _bytes(weights)
        fixes = {"xor": self._entry(difference)} if difference.any() else {}
        return {**place, "element": weights.dtype.name, "places": list(map(self._entry, places)), **narrowing, **fixes}

    def _append(self, stored: bytes) -> Json:
        self.content += stored
        return _place(OWN, len(self.content) - len(stored), len(stored))

    def _entry(self, value: Array, has_4_bits: bool = False) -> Json:
        key = _digest(content := _bytes(value))
        if key not in self._places and (unpacking := self._packed.pop((key, value.dtype.name), None)):
            self._places[key] = unpacking()
        elif key not in self._places:
            stored = _compressed(nibbles.pack(content) if has_4_bits else content)
            self._places[key] = {**self._append(stored), "zlib": True, **({"bits": 4} if has_4_bits else {})}
        return {"dtype": value.dtype.name, "shape": value.shape, **self._places[key]}

    def store(self, constant: Node) -> Json:
        return self._entry(constant.value, _fits_4_bits(constant))


def _read(entry: Json, members: Mapping[str, Array]) -> Array:
    content = members[entry["member"]][entry["offset"] :][: entry["size"]]
    if entry.get("zlib"):
        content = np.frombuffer(zlib.decompress(content.data), "uint8")
    if entry.get("bits") == 4:
        content = nibbles.unpack(content, "int8")[
            : np.prod(entry["shape"], dtype=int) * np.dtype(entry["dtype"]).itemsize
        ]
    if "places" in entry:
        places = (_read(x, members) for x in entry["places"])
        content = _bytes(packed_weights.unpacked(_widened(content, entry).view(entry["element"]), *places))
    if "xor" in entry:
        content = content ^ _read(entry["xor"], members)
    return content.view(entry["dtype"]).reshape(entry["shape"])


def load(entry: Json, members: Mapping[str, Array]) -> Constant:
    """`members` has the bytes of each that an entry may point into."""
    fetch = functools.cache(functools.partial(_read, entry, members))
    return Constant((), declared=TensorType(tuple(entry["shape"]), entry["dtype"]), fetch=fetch)


def derive(entry: Json, members: Mapping[str, Array]) -> None:
    """Fills one section of the program's constants."""
    target = members[IN_PROGRAM][entry["offset"] :][: entry["size"]].view(entry["dtype"])
    packed_weights.widen(_read(entry["from"], members), entry["matrix"] and _read(entry["matrix"], members), target)
