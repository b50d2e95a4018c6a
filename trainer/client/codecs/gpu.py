"""zstd on an NVIDIA GPU, so that only compressed bytes cross PCIe."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from store_server.protocol.errors import SpillwayError
from store_server.protocol.frames import Frames, check_frames
from store_server.protocol.schema import Field
from trainer.client import devices
from trainer.client.codecs import gpu_kernels
from trainer.client.codecs.cpu import CpuCodec
from trainer.client.codecs.gpu_kernels import round_up
from trainer.client.codecs.interface import Codec, PendingRows
from trainer.client.codecs.nvcomp import Nvcomp

_LARGEST_ROW = 2**24  # nvCOMP's limit
_SLICE_BYTES = 2**29  # nvCOMP's scratch is several times what it works on, and offsets within a call are 32-bit
_SMALLEST_CAPACITY = 2**16


class GpuCodec:
    name = "nvcomp"

    def __init__(self, device: devices.Device, nvcomp: Nvcomp, slice_bytes: int = _SLICE_BYTES) -> None:
        self._device = device
        self._nvcomp = nvcomp
        self._slice_bytes = slice_bytes
        self._fallback = CpuCodec(device)

    @staticmethod
    def _handles(field: Field) -> bool:
        # JAX packs dtypes of less than a byte, and narrows 64-bit ones, so their device bytes are not the stored ones.
        dtype = np.dtype(field.dtype)
        if field.stored_shape != field.shape:
            return False
        same_bytes = jax.dtypes.canonicalize_dtype(dtype) == dtype and jax.dtypes.itemsize_bits(dtype) >= 8
        return field.wide and field.row_bytes <= _LARGEST_ROW and same_bytes

    def _slices(self, field: Field, count: int) -> list[tuple[int, int]]:
        """Of about equal length, since nvCOMP is slow on a few rows."""
        length = -(-count // -(-count * field.row_bytes // self._slice_bytes))
        return [(start, min(start + length, count)) for start in range(0, count, length)]

    def encode(self, field: Field, array: Any, count: int) -> PendingRows:
        if not self._handles(field):
            return self._fallback.encode(field, array, count)
        # Dispatching is the capture: XLA runs these before anything that the caller dispatches later.
        slices = [
            gpu_kernels.compress(self._nvcomp, array, field.row_bytes, start, stop)
            for start, stop in self._slices(field, count)
        ]
        return lambda: Frames.concatenate([_fetch(field, *compressed) for compressed in slices])

    def decode(self, field: Field, rows: np.ndarray | Frames) -> jax.Array:
        if not isinstance(rows, Frames) or not len(rows) or not self._handles(field):
            return self._fallback.decode(field, rows)
        slices = [self._start_decoding(field, rows[start:stop]) for start, stop in self._slices(field, len(rows))]
        if not all(whole for _, whole in slices):
            raise SpillwayError(f"nvCOMP could not decode field {field.name!r}", field=field.name)
        return jnp.concatenate([values for values, _ in slices]) if len(slices) > 1 else slices[0][0]

    def _start_decoding(self, field: Field, frames: Frames) -> tuple[jax.Array, jax.Array]:
        sizes, data = frames.sizes.astype(np.int32), frames.data
        padded = round_up(sizes, self._nvcomp.alignments("Decompress")[0])
        if (padded != sizes).any():
            data = np.insert(data, frames.bounds[1:].repeat(padded - sizes), 0)
        packed = np.zeros(_capacity(len(data)), np.uint8)
        packed[: len(data)] = data
        spans = np.stack([np.cumsum(padded, dtype=np.int32) - padded, sizes])
        on_device = [devices.through_pinned(array, self._device) for array in (packed, spans)]
        return gpu_kernels.decompress(self._nvcomp, *on_device, field.shape, field.dtype)

    def check_against(self, reference: Codec) -> None:
        """Raise unless each codec reads the other's frames, and the store would accept ours."""
        random = np.random.default_rng(0)
        sample = random.integers(0, 256, (64, 1001), np.uint8)  # an odd width, to try the alignments
        sample[random.random(sample.shape) < np.linspace(0, 1, len(sample))[:, None]] = 0  # from noise to all zeros
        field = Field.create("sample", "uint8", sample.shape[1:])
        ours = self.encode(field, devices.through_pinned(sample, self._device), len(sample))()
        assert isinstance(ours, Frames)
        check_frames(ours, field.row_bytes, field.name)
        theirs = reference.encode(field, sample, len(sample))()
        for decoded in (reference.decode(field, ours), self.decode(field, theirs)):
            if not np.array_equal(decoded, sample):
                raise SpillwayError("a round trip between nvCOMP and the CPU changed the data")


def _capacity(nbytes: int) -> int:
    """A power of two, since each new size is a new compilation."""
    return max(_SMALLEST_CAPACITY, 1 << (nbytes - 1).bit_length())


def _fetch(field: Field, frames: jax.Array, sizes: jax.Array) -> Frames:
    known_sizes = np.asarray(devices.pin(sizes))
    if not known_sizes.all():
        raise SpillwayError(f"nvCOMP could not compress field {field.name!r}", field=field.name)
    total = int(known_sizes.sum(dtype=np.int64))
    return Frames(known_sizes, np.asarray(devices.pin(gpu_kernels.pack(frames, sizes, _capacity(total))))[:total])
