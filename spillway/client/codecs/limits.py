"""The sizes of the calls that nvCOMP is given. The codec keeps to them, and plans count on them."""

from spillway.protocol.schema import WIDE_ROW_BYTES, Field

SLICE_BYTES = 2**29  # offsets within a call are 32-bit
MOST_SCRATCH_BYTES = 2**31

_ROWS_A_CALL = 8192  # it works on rows side by side, so its speed follows their number
_CALLS_A_DEVICE = 32  # with its scratch and the rows around it, a call needs about six times its own size
_LARGEST_ROW = 2**24  # its own limit
_FEW_ROWS, _LARGE_ROW = 256, 2**16


def has_long_rows(field: Field) -> bool:
    """Each row takes kilobytes of scratch, so short packed rows are left to the CPU even if each is a frame."""
    return field.wide and (not field.packing or field.stored_row_bytes >= WIDE_ROW_BYTES)


def rows_a_call(row_bytes: int, device_memory: int) -> int:
    """How many rows it is worth gathering for one call, memory allowing."""
    return min(_ROWS_A_CALL, min(device_memory // _CALLS_A_DEVICE, SLICE_BYTES) // max(row_bytes, 1))


def suits_nvcomp(count: int, row_bytes: int) -> bool:
    """It takes as long as its longest row does, so a few large rows are done sooner on the CPU."""
    return count > 0 and row_bytes <= _LARGEST_ROW and (count >= _FEW_ROWS or row_bytes < _LARGE_ROW)


def expected_scratch(direction: str, count: int, row_bytes: int) -> int:
    """What nvCOMP 6 asks for to "Compress" or "Decompress", for plans that are made without it."""
    return (2**29 if direction == "Compress" else 6940 * count) + 3 * count * row_bytes
