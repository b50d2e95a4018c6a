"""One field of one segment as a file: a Zarr shard, with the segment's record and a checksum after its chunks.

    index | crc32c of the index | frames, in index order | record (JSON) | its length | xxh3 of all before

Zarr readers follow the index and never see what comes after the frames.
"""

import struct

import google_crc32c
import numpy as np
import xxhash

from store_server.protocol.errors import TooLargeError
from store_server.protocol.frames import Frames
from store_server.protocol.message import Buffer

MAX_SHARD_BYTES = 2**31 - 1  # the read path addresses frames with 32-bit offsets
_ABSENT = 2**64 - 1
_CHECKSUM_BYTES = 8


def _index_bytes(chunks: int) -> int:
    return 16 * chunks + 4


def build(frames: Frames, present: np.ndarray, record: bytes, field: str) -> tuple[list[Buffer], str]:
    """The file's parts and its checksum. `present` says which of the shard's chunks the frames are."""
    index = np.full((present.size, 2), _ABSENT, "<u8")
    index[present.reshape(-1)] = np.stack([frames.bounds[:-1] + _index_bytes(present.size), frames.sizes], axis=1)
    encoded = index.tobytes()
    parts: list[Buffer] = [
        encoded,
        struct.pack("<I", google_crc32c.value(encoded)),
        frames.data.data,
        record + struct.pack("<I", len(record)),
    ]
    if sum(map(len, parts)) + _CHECKSUM_BYTES > MAX_SHARD_BYTES:
        raise TooLargeError(f"field {field!r} is over 2 GiB in one segment; send fewer steps at a time", field=field)
    checksum = xxhash.xxh3_64()
    for part in parts:
        checksum.update(part)
    return [*parts, checksum.digest()], checksum.hexdigest()


def stated_checksum(content: memoryview) -> str:
    return content[-_CHECKSUM_BYTES:].hex()


def is_intact(content: memoryview, checksum: str) -> bool:
    return stated_checksum(content) == checksum == xxhash.xxh3_64_hexdigest(content[:-_CHECKSUM_BYTES])


def record_in(content: memoryview) -> bytes:
    end = len(content) - _CHECKSUM_BYTES - 4
    (length,) = struct.unpack_from("<I", content, end)
    return bytes(content[end - length : end])


def chunk_bounds(content: memoryview, chunks: int) -> np.ndarray:
    """Where each chunk starts, and then where the last one ends. An absent chunk is empty."""
    sizes = np.frombuffer(content, "<u8", 2 * chunks)[1::2]
    return np.cumsum(np.concatenate([[_index_bytes(chunks)], np.where(sizes == _ABSENT, 0, sizes).astype(np.int64)]))
