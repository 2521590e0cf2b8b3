"""Every weight type's packer and unpackers agree with each other and with its layout."""

import numpy as np
import pytest

from relayq.ir.weight_types import WEIGHT_TYPES, bits_needed, weight_type

each_type = pytest.mark.parametrize("kind", WEIGHT_TYPES, ids=lambda kind: f"int{kind.bits}")


def signed_values(kind, *shape):
    return np.random.default_rng(0).integers(-kind.offset, kind.offset, shape, "int8")


@each_type
def test_a_layout_wastes_no_bit(kind):
    assert {len(byte) for byte in kind.layout.split()} == {8}
    assert {sum(field.width for field in fields) for fields in kind.fields} == {kind.bits}
    assert weight_type(kind.bits) is kind


@each_type
@pytest.mark.parametrize("word_bytes", [1, 4, 32])
def test_unpacking_undoes_packing(kind, word_bytes):
    values = signed_values(kind, 3, 1001)
    unpacked = kind.unpack(kind.pack(values, word_bytes), "int8", word_bytes)
    np.testing.assert_array_equal(unpacked[:, :1001], values)
    assert not unpacked[:, 1001:].any()


@each_type
def test_a_kernel_extracts_four_weights_from_each_word(kind):
    values = signed_values(kind, 50, kind.block_weights * 4).view("uint8") + np.uint8(kind.offset)
    words = kind.pack(values, 4).view("int32").T
    quads = np.stack([kind.extract(words, weight, int) for weight in range(kind.block_weights)], 1)
    np.testing.assert_array_equal(np.ascontiguousarray(quads).view("uint8"), values)


def test_the_bytes_are_those_that_the_layout_draws():
    assert weight_type(4).pack(np.array([1, -2, 3], "int8")).tolist() == [0xE1, 0x03]
    assert weight_type(6).pack(np.array([1, 2, 63, 0b100111], "uint8")).tolist() == [0xC1, 0x42, 0xBF]


def test_a_width_whose_block_is_too_long_gets_the_next():
    assert [weight_type(bits, longest_block=4).bits for bits in range(1, 9)] == [2, 2, 4, 4, 6, 6, 8, 8]


@pytest.mark.parametrize(("values", "bits"), [([], 1), ([-8, 7], 4), ([8], 5), ([-9], 5), ([-128, 127], 8)])
def test_bits_needed(values, bits):
    assert bits_needed(np.array(values, "int8")) == bits
