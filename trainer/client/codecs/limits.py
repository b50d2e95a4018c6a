"""The sizes of the calls that nvCOMP is given. The codec keeps to them, and plans count on them."""

ROWS_A_CALL = 8192  # it works on rows side by side, and fewer leave most of an H100 idle
SLICE_BYTES = 2**29  # offsets within a call are 32-bit
MOST_SCRATCH_BYTES = 2**31

_LARGEST_ROW = 2**24  # its own limit
_FEW_ROWS, _LARGE_ROW = 256, 2**16


def suits_nvcomp(count: int, row_bytes: int) -> bool:
    """It takes as long as its longest row does, so a few large rows are done sooner on the CPU."""
    return count > 0 and row_bytes <= _LARGEST_ROW and (count >= _FEW_ROWS or row_bytes < _LARGE_ROW)


def expected_scratch(direction: str, count: int, row_bytes: int) -> int:
    """What nvCOMP 6 asks for to "Compress" or "Decompress", for plans that are made without it."""
    return (2**29 if direction == "Compress" else 6940 * count) + 3 * count * row_bytes
