"""The tensors of a saved model's graph. Each is stored once, and read only when it is needed."""

from __future__ import annotations

import functools
import hashlib
import math
import zlib
from collections.abc import Callable, Mapping

import numpy as np

from ..aliases import Array, Json
from ..ir import Node, TensorType
from ..ir.node import Constant
from ..ir.weight_types import WeightType, sub_byte_type
from ..runtime.program import PackedWeights, Packing, Program
from . import packed_weights

IN_PROGRAM, OWN = "constants.npy", "tensors.bin"
_WORTH_UNPACKING = 512  # elements. Fewer take less room than their places.
_EARLIER_LAYOUTS = {4: "aaaabbbb", 8: "aaaaaaaa"}  # for entries that state none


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


def _at_own_width(values: Array, kind: WeightType | None) -> tuple[Array, Json]:
    """Returns the bytes to store, and the keys of an entry that say how they are packed."""
    if kind is None:
        return _bytes(values), {}
    return kind.pack(_bytes(values)), {"bits": kind.bits, "layout": kind.layout}


def _stored_type(bits: int, entry: Json) -> WeightType:
    return WeightType(bits, entry.get("layout") or _EARLIER_LAYOUTS[bits])


def _narrowing(packing: Packing) -> Json:
    """Returns the keys of an entry that say how a kernel packs its weights, for `_widened` to undo."""
    if packing.keeps_high_half:
        return {"high_half": True}
    if not ((kind := packing.weight_type) and (kind.is_sub_byte or packing.bias)):
        return {}
    return {"narrowed": [kind.bits, packing.bias], "layout": kind.layout, "word_bytes": packing.word_bytes}


def _widened(arranged: Array, entry: Json) -> Array:
    """Returns the bytes of a kernel's weights at their full width, with no bias."""
    if entry.get("high_half"):
        return _bytes(arranged.view("uint16").astype("uint32") << 16)
    if "narrowed" not in entry:
        return arranged
    bits, bias = entry["narrowed"]
    return _stored_type(bits, entry).unpack(arranged, "uint8", entry.get("word_bytes", 1)) - np.uint8(bias)


class TableWriter:
    """Collects a graph's tensors in `content`, leaving out those that follow from the constants of `program`."""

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
            for each in packed_weights.of_each_source(packing) if packing else ():
                if found and each.source.size >= _WORTH_UNPACKING:
                    key = _digest(each.source.value), each.source.dtype
                    self._packed[key] = functools.partial(self._unpacking, each, *found)

    def _derive(self, weights: PackedWeights, section: Array) -> tuple[Array, Json] | None:
        """Stores what the section is derived from. If that is arranged weights, this returns them and their place."""
        entry, packing = {"offset": weights.offset, "size": weights.size}, weights.packing
        if not (packing and (found := packed_weights.narrowed(packing, section))):
            self.derived.append({**entry, "dtype": "uint8", "from": self._entry(section), "matrix": None})
            return None
        (narrow, dtype), matrix = found, None if packing.matrix is None else self._entry(packing.matrix)
        stored, keys = _at_own_width(narrow, sub_byte_type(narrow.view("int8")))
        place = {**self._append(stored.tobytes()), **keys}
        source = {"dtype": narrow.dtype.name, "shape": narrow.shape, **place}
        self.derived.append({**entry, "dtype": dtype, "from": source, "matrix": matrix})
        return narrow, place

    def _unpacking(self, packing: Packing, arranged: Array, place: Json) -> Json:
        weights, places = packing.source.value.ravel(), packed_weights.places(packing)
        narrowing = _narrowing(packing)
        elements = _widened(_bytes(arranged), narrowing).view(weights.dtype)
        found = _bytes(packed_weights.unpacked(elements, *places))
        # An instruction set that could saturate leaves a few weights out.
        difference = found ^ _bytes(weights)
        fixes = {"xor": self._entry(difference)} if difference.any() else {}
        return {**place, "element": weights.dtype.name, "places": list(map(self._entry, places)), **narrowing, **fixes}

    def _append(self, stored: bytes) -> Json:
        self.content += stored
        return _place(OWN, len(self.content) - len(stored), len(stored))

    def _entry(self, value: Array, may_pack: bool = False) -> Json:
        key = _digest(value)
        if key not in self._places and (unpacking := self._packed.pop((key, value.dtype.name), None)):
            self._places[key] = unpacking()
        elif key not in self._places:
            stored, keys = _at_own_width(value, sub_byte_type(value) if may_pack else None)
            self._places[key] = {**self._append(_compressed(stored)), "zlib": True, **keys}
        return {"dtype": value.dtype.name, "shape": value.shape, **self._places[key]}

    def store(self, constant: Node) -> Json:
        """Returns the entry from which `load` reads the constant."""
        return self._entry(constant.value, may_pack=True)


def _read(entry: Json, members: Mapping[str, Array]) -> Array:
    content = members[entry["member"]][entry["offset"] :][: entry["size"]]
    if entry.get("zlib"):
        content = np.frombuffer(zlib.decompress(content.data), "uint8")
    if "bits" in entry:
        content = _stored_type(entry["bits"], entry).unpack(content, "int8").view("uint8")
    if "places" in entry:
        places = (_read(x, members) for x in entry["places"])
        content = _bytes(packed_weights.unpacked(_widened(content, entry).view(entry["element"]), *places))
    if "xor" in entry:
        content = content ^ _read(entry["xor"], members)
    return content.view(entry["dtype"])[: math.prod(entry["shape"])].reshape(entry["shape"])


def load(entry: Json, members: Mapping[str, Array]) -> Constant:
    """Returns a constant that is read at its first use. `members` has the bytes that an entry may point into."""
    fetch = functools.cache(functools.partial(_read, entry, members))
    return Constant((), declared=TensorType(tuple(entry["shape"]), entry["dtype"]), fetch=fetch)


def derive(entry: Json, members: Mapping[str, Array]) -> None:
    """Fills one section of the program's constants."""
    target = members[IN_PROGRAM][entry["offset"] :][: entry["size"]].view(entry["dtype"])
    packed_weights.widen(_read(entry["from"], members), entry["matrix"] and _read(entry["matrix"], members), target)
