"""The widths that weights are packed at, in kernels and in files. Each is one record, with its packer and unpacker."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from .types import Array


class _Bits(Protocol):
    """An array or a kernel's expression, with the operators that move bits."""

    def __lshift__(self: Word, places: Word, /) -> Word: ...
    def __rshift__(self: Word, places: Word, /) -> Word: ...
    def __and__(self: Word, mask: Word, /) -> Word: ...


Word = TypeVar("Word", bound=_Bits)


class Field(NamedTuple):
    """`width` bits of a weight, from its bit `position` up. They lie in word `word` of a block, from bit `start` up."""

    word: int
    start: int
    width: int
    position: int

    @property
    def mask(self) -> int:
        """The field's bits within the weight."""
        return ((1 << self.width) - 1) << self.position


@dataclass(frozen=True)
class WeightType:
    """Integers of `bits` bits, packed in blocks that fill a whole number of bytes.

    `layout` draws a block. Its bytes are set apart by spaces, and each has its lowest bit on the left. A letter marks
    the bits of one weight, lowest first, and the weights are in alphabetical order.

    A kernel unpacks a whole register at a time, so blocks can be interleaved. With words of `word_bytes` bytes, byte
    `i` of every word belongs to block `i`, whose weights are `word_bytes` apart before they are packed.
    """

    bits: int
    layout: str

    @functools.cached_property
    def fields(self) -> list[list[Field]]:
        """The fields of each weight of a block."""
        found: dict[str, list[Field]] = {}
        for word, letters in enumerate(self.layout.split()):
            start = 0
            for letter, run in itertools.groupby(letters):
                earlier, width = found.setdefault(letter, []), len(list(run))
                earlier.append(Field(word, start, width, sum(field.width for field in earlier)))
                start += width
        return [found[letter] for letter in sorted(found)]

    @property
    def block_weights(self) -> int:
        return len(self.fields)

    @property
    def block_words(self) -> int:
        return len(self.layout.split())

    @property
    def is_sub_byte(self) -> bool:
        return self.bits < 8

    @property
    def offset(self) -> int:
        """Adding this to a signed weight makes it unsigned, so that a kernel need not extend its sign."""
        return 1 << self.bits - 1

    def pack(self, values: Array, word_bytes: int = 1) -> Array:
        """Packs the low bits of int8 or uint8 `values` along the last axis, and fills the last block with zeros."""
        outer, step = values.shape[:-1], self.block_weights * word_bytes
        padded = np.pad(values.view("uint8"), [*[(0, 0)] * len(outer), (0, -values.shape[-1] % step)])
        count = padded.shape[-1] // step
        blocks = padded.reshape(*outer, count, self.block_weights, word_bytes)
        words = np.zeros((*outer, count, self.block_words, word_bytes), "uint8")
        for weight, fields in enumerate(self.fields):
            for field in fields:
                words[..., field.word, :] |= (blocks[..., weight, :] & field.mask) >> field.position << field.start
        return words.reshape(*outer, count * self.block_words * word_bytes)

    def unpack(self, packed: Array, dtype: str, word_bytes: int = 1) -> Array:
        """Reverses `pack`, but keeps its padding. `dtype` is int8, which extends the sign, or uint8."""
        outer, count = packed.shape[:-1], packed.shape[-1] // (self.block_words * word_bytes)
        words = packed.reshape(*outer, count, self.block_words, word_bytes)
        blocks = np.zeros((*outer, count, self.block_weights, word_bytes), "uint8")
        for weight, fields in enumerate(self.fields):
            for field in fields:
                blocks[..., weight, :] |= words[..., field.word, :] >> field.start << field.position & field.mask
        values, unused = blocks.reshape(*outer, count * self.block_weights * word_bytes), 8 - self.bits
        return (values << unused).view("int8") >> unused if dtype == "int8" else values

    def extract(self, words: Sequence[Word], weight: int, constant: Callable[[int], Word]) -> Word:
        """Unpacks in a kernel: the result has one weight of a block in each byte, with no sign extension.

        `words` are the block's words, as expressions of 32-bit lanes. `constant` makes an expression of their type.
        """
        if not self.is_sub_byte:
            return words[weight]
        parts = [
            _shifted(words[field.word], field.position - field.start, constant) & constant(field.mask * 0x01010101)
            for field in self.fields[weight]
        ]
        return functools.reduce(operator.or_, parts)


def _shifted(x: Word, places: int, constant: Callable[[int], Word]) -> Word:
    """Shifts left, or right if `places` is negative."""
    if places == 0:
        return x
    return x << constant(places) if places > 0 else x >> constant(-places)


# A field costs a kernel up to three instructions, so most weights lie whole in a byte, and the rest share what is left.
# The layouts of 2 and 4 bits are also ONNX's.
WEIGHT_TYPES = (
    WeightType(2, "aabbccdd"),
    WeightType(3, "aaabbbgg cccdddgh eeefffhh"),
    WeightType(4, "aaaabbbb"),
    WeightType(5, "aaaaafff bbbbbffg cccccggg dddddghh eeeeehhh"),
    WeightType(6, "aaaaaadd bbbbbbdd ccccccdd"),
    WeightType(7, "aaaaaaah bbbbbbbh ccccccch dddddddh eeeeeeeh fffffffh gggggggh"),
    WeightType(8, "aaaaaaaa"),
)


def weight_type(bits: int, longest_block: int = 8) -> WeightType:
    """Returns the narrowest type that holds `bits` bits, in blocks of at most `longest_block` weights."""
    return next(x for x in WEIGHT_TYPES if x.bits >= bits and x.block_weights <= longest_block)


def bits_needed(values: Array) -> int:
    """Returns the width of the narrowest signed integer that holds all of `values`."""
    return max(int(values.max(initial=0)), -1 - int(values.min(initial=0))).bit_length() + 1


def sub_byte_type(values: Array) -> WeightType | None:
    """Returns the narrowest type that holds `values`, if they are int8 and it takes less room than they do."""
    if values.dtype != "int8":
        return None
    found = weight_type(bits_needed(values))
    return found if found.is_sub_byte else None
