"""Lossless packing of rows whose values are mostly small whole numbers, in NumPy. docs/format.md has the layout.

A row is cut into words of 32 values, and each value becomes a code of a few bits. A value that has no code is *odd*.
Up to `spare` words with odd values are kept whole as well. A row that has more does not fit.
"""

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the names of bfloat16 and its kin)
import numpy as np

from spillway.protocol.caching import cached_property

WORD = 32
CODE_BITS = (1, 2, 4, 8)
MOST_SPARE = 16

_PARTS_OF_COMPLEX = {"complex64": "float32", "complex128": "float64"}
_WITHOUT_0_AND_1 = ("float8_e8m0fnu", "int1")
_WITHOUT_BIT_PATTERNS = ("float128", "complex256")  # wider than any integer
_WITH_EVERY_CODE = (
    *("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("bfloat16", "float16", "float32", "float64", *_PARTS_OF_COMPLEX),
)


def codes_for(dtype: str) -> list[tuple[int, bool]]:
    """The widths and signs of the codes that a dtype can be packed with."""
    if dtype in _WITHOUT_0_AND_1 + _WITHOUT_BIT_PATTERNS:
        return []
    widths = [bits for bits in CODE_BITS[1:] if dtype in _WITH_EVERY_CODE and bits < 8 * np.dtype(dtype).itemsize]
    signs = (False,) if dtype.startswith("uint") else (False, True)
    return [(1, False), *((bits, signed) for bits in widths for signed in signs)]


@dataclass(frozen=True)
class Packing:
    """How rows of one dtype and shape are packed. Values are compared by their bits, so -0.0 is odd."""

    dtype: str
    shape: tuple[int, ...]
    bits: int = 1
    signed: bool = False
    spare: int = 0

    def to_json(self) -> dict[str, Any]:
        return {"bits": self.bits, "signed": self.signed, "spare": self.spare}

    @cached_property
    def value_dtype(self) -> np.dtype:
        """A complex number counts as two values."""
        return np.dtype(_PARTS_OF_COMPLEX.get(self.dtype, self.dtype))

    @cached_property
    def pattern_dtype(self) -> np.dtype:
        """The unsigned integer that holds a value's bits."""
        return np.dtype(f"<u{self.value_dtype.itemsize}")

    @cached_property
    def values(self) -> int:
        return math.prod(self.shape) * (2 if self.dtype in _PARTS_OF_COMPLEX else 1)

    @cached_property
    def words(self) -> int:
        return math.ceil(self.values / WORD)

    @cached_property
    def code_bytes(self) -> int:
        return self.words * WORD * self.bits // 8

    @cached_property
    def row_bytes(self) -> int:
        """Of a packed row: the codes, the number of each spare word, and those words."""
        return self.code_bytes + self.spare * (4 + WORD * self.value_dtype.itemsize)

    @cached_property
    def patterns(self) -> np.ndarray:
        """The bits of the value that each code stands for. Signed codes are in two's complement."""
        numbers = np.arange(2**self.bits)
        if self.signed:
            numbers[len(numbers) // 2 :] -= len(numbers)
        return numbers.astype(self.value_dtype).view(self.pattern_dtype)

    def odd_words(self, rows: np.ndarray) -> np.ndarray:
        """How many spare words each of `[count, bytes]` whole rows would need."""
        return self._classify(self._as_words(rows))[1].sum(axis=1)

    def pack(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whole rows as packed ones, both `[count, bytes]`, and which of them fit. The others are left blank."""
        words = self._as_words(rows)
        codes, is_odd = self._classify(words)
        fits = is_odd.sum(axis=1) <= self.spare
        packed = np.zeros((len(rows), self.row_bytes), np.uint8)
        code_bytes, numbers, spare_words = self._parts(packed)
        code_bytes[...] = self._join(codes).reshape(code_bytes.shape)
        row, word = np.nonzero(is_odd & fits[:, None])
        slot = is_odd.cumsum(axis=1)[row, word] - 1
        numbers[row, slot], spare_words[row, slot] = word + 1, words[row, word]
        packed[~fits] = 0
        return packed, fits

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        """Packed rows as whole ones, both `[count, bytes]`."""
        code_bytes, numbers, spare_words = self._parts(packed)
        words = self._patterns_by_byte.take(code_bytes, axis=0).reshape(len(packed), self.words, WORD)
        row, slot = np.nonzero(numbers)
        words[row, numbers[row, slot] - 1] = spare_words[row, slot]
        return np.ascontiguousarray(words.reshape(len(packed), self.words * WORD)[:, : self.values]).view(np.uint8)

    def is_well_formed(self, packed: np.ndarray) -> np.ndarray:
        """Which packed rows are just what `pack` makes of their values, so that equal values have equal digests."""
        code_bytes, numbers, spare_words = self._parts(packed)
        # NumPy is slow over short last axes, so codes are compared four bytes at a time, and slots are the first axis.
        codes = code_bytes.view(np.uint32).reshape(len(packed), self.words, self.bits)
        is_padding = np.arange(WORD) > (self.values - 1) % WORD
        padding_bits = self._join(is_padding * np.uint8(2**self.bits - 1)).view(np.uint32)
        is_padded_with_zeros = np.asarray(~(codes[:, -1] & padding_bits).any(axis=1))
        if not self.spare:
            return is_padded_with_zeros

        numbers, spare_words = numbers.T.copy(), spare_words.swapaxes(0, 1).copy()
        is_used = numbers > 0
        is_good_slot = numbers <= self.words
        is_good_slot[1:] &= ~is_used[1:] | (is_used[:-1] & (numbers[1:] > numbers[:-1]))
        own_codes, is_odd = self._classify(spare_words)
        in_row = codes[np.arange(len(packed)), np.clip(numbers, 1, self.words) - 1]
        expected = in_row * is_used[..., None]  # an unused slot is all zeros
        is_good_slot &= (is_odd == is_used) & (self._join(own_codes).view(np.uint32) == expected).all(axis=-1)
        is_good_slot &= (numbers != self.words) | ~_any_in_word((spare_words != 0) & is_padding)
        return is_padded_with_zeros & is_good_slot.all(axis=0)

    def _parts(self, packed: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Views of the codes, of the spare words' numbers (from 1, and 0 if unused), and of those words."""
        codes, numbers, words = np.split(packed, [self.code_bytes, self.code_bytes + 4 * self.spare], axis=1)
        return codes, numbers.view("<u4"), words.view(self.pattern_dtype).reshape(len(packed), self.spare, WORD)

    def _as_words(self, rows: np.ndarray) -> np.ndarray:
        words = np.zeros((len(rows), self.words * WORD), self.pattern_dtype)
        words[:, : self.values] = rows.view(self.pattern_dtype)
        return words.reshape(len(rows), self.words, WORD)

    def _classify(self, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each value's code, which is 0 if it is odd, and whether each word has an odd value."""
        if self.bits == 1:
            is_one = words == self.patterns[1]
            return is_one.view(np.uint8), _any_in_word((words != 0) ^ is_one)
        with np.errstate(invalid="ignore"):  # whatever NaN turns into, the comparison finds it odd
            codes = words.view(self.value_dtype).astype(np.int32).astype(np.uint8) & np.uint8(2**self.bits - 1)
        is_odd = self.patterns[codes] != words
        return codes * ~is_odd, _any_in_word(is_odd)

    def _join(self, codes: np.ndarray) -> np.ndarray:
        """Codes `[..., WORD]` as bytes, each with its first code in the lowest bits."""
        joined_shape = (*codes.shape[:-1], WORD * self.bits // 8)
        if self.bits == 1:
            return np.packbits(codes.reshape(-1), bitorder="little").reshape(joined_shape)
        by_byte = codes.reshape(*joined_shape, 8 // self.bits)
        return np.bitwise_or.reduce(by_byte << np.arange(0, 8, self.bits, dtype=np.uint8), axis=-1)

    @cached_property
    def _patterns_by_byte(self) -> np.ndarray:
        """For each of the 256 bytes, the values that its codes stand for."""
        return self.patterns[np.arange(256)[:, None] >> np.arange(0, 8, self.bits) & 2**self.bits - 1]


def _any_in_word(flags: np.ndarray) -> np.ndarray:
    """`flags.any(-1)`, which NumPy is several times slower at over an axis this short."""
    return np.packbits(flags.reshape(-1)).view(np.uint32).reshape(flags.shape[:-1]) != 0
