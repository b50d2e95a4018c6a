"""Packing in plain JAX, with static shapes. It makes the same bytes as `spillway.protocol.packing`.

All work is on bit patterns, since a device may change a NaN's payload in any operation on floats. Ranks and
dtypes are matched explicitly, since the user's script may have told JAX to refuse implicit promotion.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import bitcast_convert_type

from spillway.client.shardings import looked_up
from spillway.protocol.packing import WORD, Packing

_HALF = 16  # bits of a uint32


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedArray:
    """Stands for an array of `[..., *packing.shape]`."""

    packing: Packing = field(metadata={"static": True})
    rows: jax.Array
    """uint32 `[..., packing.row_bytes / 4]`."""
    misfit_index: jax.Array | None = None
    """`[...]`: each row's place in `misfits`, or -1 if it fits. None if all do."""
    misfits: jax.Array | None = None
    """Whole rows, as `patterns_of` gives them."""

    def select(self, choose: Callable[[jax.Array], jax.Array]) -> "PackedArray":
        """The rows that `choose` takes from the leading axes."""
        return replace(self, rows=choose(self.rows), misfit_index=jax.tree.map(choose, self.misfit_index))

    def unpacked(self) -> jax.Array:
        patterns = _unpack(self.packing, self.rows.reshape(-1, self.rows.shape[-1]))
        if self.misfit_index is not None and self.misfits is not None:
            index = self.misfit_index.reshape(-1)
            patterns = jnp.where(index[:, None] < 0, patterns, looked_up(self.misfits, index))
        return values_of(self.packing, patterns).reshape(*self.rows.shape[:-1], *self.packing.shape)


def is_packed(node: Any) -> bool:
    return isinstance(node, PackedArray)


def unpacked(tree: Any) -> Any:
    return jax.tree.map(lambda node: node.unpacked() if is_packed(node) else node, tree, is_leaf=is_packed)


unpack = jax.jit(unpacked)


def padded(rows: np.ndarray) -> np.ndarray:
    """With zeros up to a power of two, since each new length is a new compilation."""
    room = np.zeros((room_for(len(rows)), *rows.shape[1:]), rows.dtype)
    room[: len(rows)] = rows
    return room


def room_for(count: int) -> int:
    return 1 << (count - 1).bit_length()


def patterns_at(packing: Packing, array: jax.Array, positions: np.ndarray) -> jax.Array:
    """The whole rows at these flat positions, as `patterns_of` gives them, and then filler as in `padded`."""
    return _take_patterns(packing, array, padded(positions.astype(np.int32)))


@partial(jax.jit, static_argnums=0)
def _take_patterns(packing: Packing, array: jax.Array, positions: jax.Array) -> jax.Array:
    return patterns_of(packing, array)[positions]


@partial(jax.jit, static_argnums=0)
def pack(packing: Packing, array: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The packed rows of `[..., *packing.shape]`, and which of them fit. The others are left blank."""
    leading = array.shape[: array.ndim - len(packing.shape)]
    patterns = patterns_of(packing, array)
    stream, is_odd_word = _encode(packing, patterns)
    odd_so_far = jnp.cumsum(is_odd_word, axis=1, dtype=jnp.int32) if packing.spare else None
    fits = ~is_odd_word.any(axis=1) if odd_so_far is None else odd_so_far[:, -1] <= packing.spare
    parts = [stream]
    if odd_so_far is not None:
        parts += _spare_words(packing, patterns, odd_so_far)
    rows = jnp.where(fits[:, None], jnp.concatenate(parts, axis=1), 0)
    return rows.reshape(*leading, -1), fits.reshape(leading)


def patterns_of(packing: Packing, array: Any) -> jax.Array:
    """`[..., *packing.shape]` as `[count, packing.values]` unsigned integers with the same bits."""
    if jnp.iscomplexobj(array):
        parts = [bitcast_convert_type(part, packing.pattern_dtype) for part in (array.real, array.imag)]
        patterns = jnp.stack(parts, axis=-1)
    elif array.dtype == bool:
        patterns = array.astype(jnp.uint8)
    else:
        patterns = bitcast_convert_type(array, packing.pattern_dtype)
    return patterns.reshape(-1, packing.values)


def values_of(packing: Packing, patterns: jax.Array) -> jax.Array:
    if packing.dtype == "bool":
        return patterns != 0
    values = bitcast_convert_type(patterns, packing.value_dtype)
    return jax.lax.complex(values[:, 0::2], values[:, 1::2]) if np.dtype(packing.dtype).kind == "c" else values


def _decode(packing: Packing, codes: jax.Array) -> jax.Array:
    """The pattern of the value that each code stands for."""
    if packing.bits == 1:
        return jnp.where(codes == 0, packing.patterns[0], packing.patterns[1])
    numbers = codes.astype(jnp.int32)
    if packing.signed:
        numbers -= (numbers >> packing.bits - 1) << packing.bits
    return bitcast_convert_type(numbers.astype(packing.value_dtype), packing.pattern_dtype)


def _encode(packing: Packing, patterns: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The codes as a stream of bits, the first lowest and 0 for an odd value, and which words have an odd value."""
    # The short last word goes by itself, since padding whole rows takes a CPU several times as long.
    full_words, rest = jnp.split(patterns, [packing.values // WORD * WORD], axis=1)
    last_word = jnp.pad(rest, ((0, 0), (0, -packing.values % WORD)))
    streams, are_odd = zip(_encode_words(packing, full_words), _encode_words(packing, last_word), strict=True)
    return jnp.concatenate(streams, axis=1), jnp.concatenate(are_odd, axis=1)


def _encode_words(packing: Packing, patterns: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each run of values is summed into one uint32, with their codes in its low half and a count of odd ones above.

    With one sum for both, XLA reads each value once and needs no scratch for it.
    """
    count, words, run_length = len(patterns), patterns.shape[1] // WORD, _HALF // packing.bits
    runs = patterns.reshape(count, words * WORD // run_length, run_length)
    codes = _codes_of(packing, runs)
    is_odd = _decode(packing, codes) != runs
    sums = jnp.where(is_odd, 2**_HALF, codes << _shifts(packing, run_length)).sum(axis=-1, dtype=jnp.uint32)
    first, second = sums[:, 0::2], sums[:, 1::2]
    stream = (first & 2**_HALF - 1) | (second << _HALF)
    odd_counts = (first | second) >> _HALF
    return stream, odd_counts.reshape(count, words, packing.bits).any(axis=-1)


def _shifts(packing: Packing, count: int) -> jax.Array:
    """`[1, 1, count]`. Computed, since JAX 0.10 is five times slower on a CPU if it reads them from a constant."""
    return jnp.arange(count, dtype=jnp.uint32)[None, None] * packing.bits


def _codes_of(packing: Packing, patterns: jax.Array) -> jax.Array:
    """An odd value gets a code too, which stands for another value."""
    if packing.bits == 1:
        return (patterns == packing.patterns[1]).astype(jnp.uint32)
    numbers = bitcast_convert_type(patterns, packing.value_dtype).astype(jnp.int32)
    return (numbers & 2**packing.bits - 1).astype(jnp.uint32)


def _spare_words(packing: Packing, patterns: jax.Array, odd_so_far: jax.Array) -> list[jax.Array]:
    """The numbers of each row's first odd words, and those words, as uint32."""
    slots, places = (jnp.arange(count, dtype=jnp.int32) for count in (packing.spare, WORD))
    words = (odd_so_far[:, None, :] <= slots[None, :, None]).sum(axis=-1, dtype=jnp.int32)
    columns = (words[..., None] * WORD + places[None, None]).reshape(len(patterns), -1)
    whole = jnp.take_along_axis(patterns, columns, axis=1, mode="fill", fill_value=0)  # past the row's end
    return [jnp.where(words < packing.words, words + 1, 0).astype(jnp.uint32), whole.view(jnp.uint32)]


def _unpack(packing: Packing, rows: jax.Array) -> jax.Array:
    """Packed `[count, ...]` rows as `[count, packing.values]` patterns."""
    count, code_end = len(rows), packing.code_bytes // 4
    stream, numbers, spare = jnp.split(rows, [code_end, code_end + packing.spare], axis=1)
    codes = stream[..., None] >> _shifts(packing, 32 // packing.bits) & 2**packing.bits - 1
    words = _decode(packing, codes).reshape(count, packing.words, WORD)
    for slot in range(packing.spare):
        word = spare.view(packing.pattern_dtype)[:, None, slot * WORD : (slot + 1) * WORD]
        is_here = numbers[:, slot, None] == np.arange(1, packing.words + 1, dtype=np.uint32)[None]
        words = jnp.where(is_here[..., None], word, words)
    return words.reshape(count, -1)[:, : packing.values]
