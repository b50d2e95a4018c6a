"""Which fields gain from packing, and with which packing, judged by some of their real rows."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import default_rng

from spillway.client.leaves import is_jax_array
from spillway.protocol.errors import InvalidInputError
from spillway.protocol.frames import as_bytes
from spillway.protocol.packing import Packing, codes_for
from spillway.protocol.schema import WIDE_ROW_BYTES, Field, select_names

Pack = bool | str | Sequence[str]

log = logging.getLogger("spillway")

_LEAST_ROW_BYTES = 64  # a smaller field is packed only if it is named
_LEAST_GAIN = 2
_MOST_ODD_WORDS = 6
_SHARE_THAT_MUST_FIT = 0.9
_GLANCE_ROWS = 16  # enough to rule out pixels and sensors
_SAMPLE_ROWS, _SAMPLE_BYTES = 1024, 2**25
_ASSUMED_SPARE = 3
_MOST_NARROW_BYTES = 2**27  # the store reads narrow fields through a cache, which a shuffled rollout must fit


def candidates(fields: Sequence[Field], pack: Pack, ignored: Sequence[str] = ()) -> list[Field]:
    """The fields that `pack` asks about. It may also name those in `ignored`, to no effect."""
    if isinstance(pack, bool | np.bool_):
        large = (field for field in fields if field.row_bytes >= _LEAST_ROW_BYTES and not field.per_segment)
        return [field for field in large if pack and not field.key_impl]
    names = [pack] if isinstance(pack, str) else pack
    if not isinstance(names, list | tuple | set | frozenset) or not all(isinstance(name, str) for name in names):
        raise InvalidInputError(f"pack must be True, False or the names of fields, not {pack!r}")
    chosen = select_names([*(field.name for field in fields), *ignored], names)
    return [field for field in fields if field.name in chosen and not field.key_impl]


def survey(arrays: Sequence[tuple[Field, Any]], pack: Pack) -> dict[str, Packing]:
    """The packing of each field that gains. An array has any leading axes before its field's shape."""
    asked, packings = candidates([field for field, _ in arrays], pack), {}
    for field, array in arrays:
        if field not in asked:
            continue
        if packing := best_packing(field, array):
            packings[field.name] = packing
        elif not isinstance(pack, bool | np.bool_):
            log.warning("Field %r is not packed, since that would not halve the size of its rows.", field.name)
    return packings


def best_packing(field: Field, array: Any) -> Packing | None:
    """The smallest that nearly all rows fit with room to spare, if it at least halves them."""
    if not field.row_bytes:
        return None
    glance = _sample(field, array, _GLANCE_ROWS)
    options = [Packing(field.dtype, field.shape, bits, signed) for bits, signed in codes_for(field.dtype)]
    options = [packing for packing in options if np.median(packing.odd_words(glance)) <= _most_odd_words(packing)]
    rows, best = _sample(field, array, _SAMPLE_ROWS) if options else glance, None
    for packing in options:
        if best and best.row_bytes <= packing.row_bytes:
            break
        odd_words = packing.odd_words(rows)
        usual = odd_words[odd_words <= _MOST_ODD_WORDS]
        if len(usual) >= _SHARE_THAT_MUST_FIT * len(rows):
            packing = _with_spare(field, packing, odd_words)
            if gains(field, packing) and (best is None or packing.row_bytes < best.row_bytes):
                best = packing
    return best


def assumed_packing(field: Field) -> Packing | None:
    """For values that cannot be seen: 0 and 1, and as many spare words as still gain."""
    options = (Packing(field.dtype, field.shape, spare=spare) for spare in range(_ASSUMED_SPARE, -1, -1))
    return next((one for one in options if codes_for(field.dtype) and gains(field, one)), None)


def packed_field(field: Field, packing: Packing | None, rows_read_together: int = 0) -> Field:
    """The field as a dataset stores it. Small packed rows compress far better together than one by one."""
    if packing is None:
        return field
    wide = packing.row_bytes >= WIDE_ROW_BYTES or rows_read_together * packing.row_bytes > _MOST_NARROW_BYTES
    return replace(field, packing=packing, wide=wide)


def gains(field: Field, packing: Packing) -> bool:
    return 0 < _LEAST_GAIN * packing.row_bytes <= field.row_bytes


def _with_spare(field: Field, packing: Packing, odd_words: np.ndarray) -> Packing:
    """Room for half as many odd words again as were seen, because an agent meets new values as it learns.

    A row too short for that gets what still gains, down to what most rows need.
    """
    seen = int(odd_words[odd_words <= _MOST_ODD_WORDS].max())
    needed = int(np.quantile(odd_words, _SHARE_THAT_MUST_FIT, method="inverted_cdf"))
    wanted = min(seen + math.ceil(seen / 2) + (packing.bits in (2, 4)), packing.words)  # counts outgrow a few bits
    options = [replace(packing, spare=spare) for spare in range(wanted, needed - 1, -1)]
    return next((one for one in options if gains(field, one)), options[-1])


def _most_odd_words(packing: Packing) -> int:
    return min(_MOST_ODD_WORDS, packing.words // _LEAST_GAIN)


def _sample(field: Field, array: Any, most: int) -> np.ndarray:
    """Rows from all over the array, as bytes."""
    leading = array.shape[: array.ndim - len(field.shape)]
    if is_jax_array(array) and len(array.devices()) > 1:
        return _sample_of_shards(field, array, most)
    count = math.prod(leading)
    size = min(count, most, max(1, _SAMPLE_BYTES // field.row_bytes))
    chosen = np.sort(default_rng(0).choice(count, size, replace=False))
    return as_bytes(np.asarray(array[np.unravel_index(chosen, leading)]), size)


def _sample_of_shards(field: Field, array: Any, most: int) -> np.ndarray:
    from spillway.client.shardings import one_device_at_a_time, shards_of_rows

    parts: list[Any] = [part for _, part in shards_of_rows(array, array.ndim - len(field.shape))] or [np.asarray(array)]
    with one_device_at_a_time():
        return np.concatenate([_sample(field, part, max(1, most // len(parts))) for part in parts])
