"""Packing gives back every bit, and NumPy and JAX make the same bytes."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spillway.client.devices import is_held_exactly
from spillway.client.packed_array import PackedArray, pack, unpack
from spillway.protocol.packing import Packing, codes_for
from spillway.protocol.rows import converted, whole_rows
from spillway.protocol.schema import STORED_DTYPES, Field

DTYPES = [dtype for dtype in STORED_DTYPES if codes_for(dtype)]
ROWS = 12


@st.composite
def cases(draw, dtype):
    """A packing, and rows that run from only codes to nothing but odd values."""
    bits, signed = draw(st.sampled_from(codes_for(dtype)))
    shape = draw(st.sampled_from([(1,), (31,), (32,), (33,), (3, 37), (2, 5, 26)]))
    packing = Packing(dtype, shape, bits, signed, draw(st.integers(0, 3)))
    random, unsigned = np.random.default_rng(draw(st.integers(0, 2**32))), packing.pattern_dtype
    patterns = random.choice(packing.patterns, (ROWS, packing.values))
    if dtype != "bool":
        top = np.iinfo(unsigned).max
        awkward = np.array([top // 2 + 1, top, top // 2, top - 1, 1], unsigned)  # as floats: -0.0, NaNs, a subnormal
        any_bits = random.integers(0, top, patterns.shape, unsigned, endpoint=True)
        odd = np.where(random.random(patterns.shape) < 0.5, random.choice(awkward, patterns.shape), any_bits)
        share = np.linspace(0, 1, ROWS)[:, None] ** 6
        patterns = np.where(random.random(patterns.shape) < share, odd, patterns)
    return packing, patterns.view(np.uint8)


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=25)
@given(data=st.data(), wide=st.booleans())
def test_any_rows_come_back_bit_for_bit(dtype, data, wide):
    packing, rows = data.draw(cases(dtype))
    plain = Field("x", dtype, packing.shape, ("x",), wide)
    field = Field("x", dtype, packing.shape, ("x",), wide, packing=packing)
    packed = converted(plain, rows, field)
    assert whole_rows(field, packed).tobytes() == rows.tobytes()
    assert whole_rows(field, packed[5:11]).tobytes() == rows[5:11].tobytes()
    assert packed.misfits.tolist() == np.flatnonzero(packing.odd_words(rows) > packing.spare).tolist()
    assert packing.is_well_formed(packing.pack(rows)[0]).all()


@pytest.mark.parametrize(
    "dtype", [dtype for dtype in DTYPES if "64" in dtype or "128" in dtype or is_held_exactly(dtype)]
)
@settings(max_examples=3)
@given(data=st.data())
def test_jax_packs_as_numpy_does(dtype, data):
    packing, rows = data.draw(cases(dtype))
    expected, expected_fits = packing.pack(rows)
    with jax.enable_x64(not is_held_exactly(dtype)):
        packed, fits = pack(packing, jax.device_put(rows.view(dtype).reshape(3, 4, *packing.shape)))
        assert (np.asarray(packed).tobytes(), np.ravel(fits).tolist()) == (expected.tobytes(), expected_fits.tolist())
        index = np.where(expected_fits, -1, np.arange(ROWS)).reshape(3, 4)
        restored = unpack(PackedArray(packing, packed, index, rows.view(packing.pattern_dtype)))
        assert (restored.dtype, np.asarray(restored).tobytes()) == (np.dtype(dtype), rows.tobytes())


@pytest.mark.parametrize(("bits", "width"), [(1, 7), (1, 64), (1, 81), (2, 33), (4, 63), (8, 70)])
def test_jax_finds_an_odd_value_at_any_place_of_any_word(bits, width):
    packing = Packing("float32", (width,), bits, spare=1)
    values = np.full((width + 1, width), 2**bits - 1, np.float32)
    np.fill_diagonal(values, 0.5)
    values[-1, :32] = 0.5
    packed, fits = pack(packing, values)
    assert fits.all()
    assert np.asarray(packed).tobytes() == packing.pack(values.view(np.uint8))[0].tobytes()


def test_packing_needs_far_less_scratch_than_a_byte_a_value():
    segment = jax.ShapeDtypeStruct((128, 64, 400), np.float32)
    sizes = pack.lower(Packing("float32", (400,)), segment).compile().memory_analysis()
    assert sizes.temp_size_in_bytes < segment.size / 3


@given(data=st.data(), dtype=st.sampled_from(["float32", "uint8", "int16", "bool"]))
def test_only_what_pack_makes_is_well_formed(data, dtype):
    packing, rows = data.draw(cases(dtype))
    packed = packing.pack(rows)[0]
    random = np.random.default_rng(data.draw(st.integers(0, 2**32)))
    packed[np.arange(ROWS), random.integers(0, packing.row_bytes, ROWS)] ^= 1 << random.integers(0, 8, ROWS, np.uint8)
    accepted = packed[packing.is_well_formed(packed)]
    assert packing.pack(packing.unpack(accepted))[0].tobytes() == accepted.tobytes()


def test_the_layout_is_the_documented_one():
    row = np.zeros(40, np.float32)
    row[[0, 9, 32]], row[33] = 1, 0.5
    packed = Packing("float32", (40,), spare=2).pack(row.view(np.uint8)[None])[0].tobytes()
    second_word = np.pad(row[32:], (0, 24)).tobytes()
    assert packed == np.array([1 + 2**9, 1, 2, 0], "<u4").tobytes() + second_word + bytes(128)
