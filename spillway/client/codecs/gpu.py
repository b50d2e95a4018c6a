"""zstd on an NVIDIA GPU, so that only compressed bytes cross PCIe."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from spillway.client import devices
from spillway.client.buffers import empty_rows
from spillway.client.codecs import gpu_kernels, limits
from spillway.client.codecs.cpu import CpuCodec
from spillway.client.codecs.gpu_kernels import round_up
from spillway.client.codecs.interface import Check, Codec, PendingRows, PendingValues
from spillway.client.codecs.nvcomp import Nvcomp
from spillway.protocol.errors import SpillwayError
from spillway.protocol.frames import Frames, check_frames
from spillway.protocol.schema import Field

_SMALLEST_CAPACITY = 2**16


class GpuCodec(Codec):
    name = "nvcomp"

    def __init__(self, device: devices.Device, nvcomp: Nvcomp, slice_bytes: int = limits.SLICE_BYTES) -> None:
        self._device = device
        self._nvcomp = nvcomp
        self._slice_bytes = slice_bytes
        self._fallback = CpuCodec(device)
        self._last_capacities: dict[tuple[Field, int], int] = {}

    @staticmethod
    def _handles(field: Field, count: int) -> bool:
        return field.wide and devices.is_held_exactly(field.dtype) and limits.suits_nvcomp(count, field.row_bytes)

    def _slices(self, direction: str, field: Field, count: int) -> list[tuple[int, int]]:
        """As few as the limits on bytes and on scratch allow, and of about equal length."""
        pieces = -(-count * field.row_bytes // self._slice_bytes)
        while (length := -(-count // pieces)) > 1:
            if self._nvcomp.scratch_bytes(direction, length, field.row_bytes) <= limits.MOST_SCRATCH_BYTES:
                break
            pieces += 1
        return [(start, min(start + length, count)) for start in range(0, count, length)]

    def encode(self, field: Field, array: Any, count: int, *, owned: bool = False) -> PendingRows:
        if not self._handles(field, count):
            return self._fallback.encode(field, array, count, owned=owned)
        # Dispatching is the capture: XLA runs these before anything that the caller dispatches later.
        slices = [self._start_encoding(field, array, *span) for span in self._slices("Compress", field, count)]
        return lambda: Frames.concatenate([finish() for finish in slices])

    def _start_encoding(self, field: Field, array: jax.Array, start: int, stop: int) -> "partial[Frames]":
        """All is dispatched now, or it would queue behind newer segments. So the room for the frames is a guess."""
        padded, sizes = gpu_kernels.compress(self._nvcomp, array, field.row_bytes, start, stop)
        capacity = self._last_capacities.get((field, stop - start), _SMALLEST_CAPACITY)
        on_host = devices.pin(sizes), devices.pin(gpu_kernels.compact(padded, sizes, capacity))
        return partial(self._finish_encoding, field, padded, sizes, *on_host)

    def _finish_encoding(
        self, field: Field, padded: jax.Array, sizes: jax.Array, pinned_sizes: jax.Array, data: jax.Array
    ) -> Frames:
        known_sizes = np.asarray(pinned_sizes)
        if not known_sizes.all():
            raise SpillwayError(f"nvCOMP could not compress field {field.name!r}", field=field.name)
        total = int(known_sizes.sum(dtype=np.int64))
        capacity = self._last_capacities[field, len(known_sizes)] = _capacity(total + total // 8)
        if total > len(data):
            data = devices.pin(gpu_kernels.compact(padded, sizes, capacity))
        return Frames(known_sizes, np.asarray(data)[:total])

    def stage(self, field: Field, rows: np.ndarray | Frames) -> PendingValues:
        if not isinstance(rows, Frames) or not self._handles(field, len(rows)):
            return self._fallback.stage(field, rows)
        spans = self._slices("Decompress", field, len(rows))
        staged = devices.to_device([self._aligned(rows[start:stop]) for start, stop in spans], self._device)

        def decode(checks: list[Check]) -> jax.Array:
            slices = [gpu_kernels.decompress(self._nvcomp, *one, field.shape, field.dtype) for one in staged]
            for _, is_whole in slices:
                is_whole.copy_to_host_async()  # or the learner's thread would wait for this copy at every check
                checks.append(partial(_require_whole, field, is_whole))
            return jnp.concatenate([values for values, _ in slices]) if len(slices) > 1 else slices[0][0]

        return decode

    def _aligned(self, frames: Frames) -> tuple[np.ndarray, np.ndarray]:
        """The frames at addresses that nvCOMP accepts, and their offsets and sizes."""
        sizes, data = frames.sizes.astype(np.int32), frames.data
        padded = round_up(sizes, self._nvcomp.alignments("Decompress")[0])
        if (padded != sizes).any():
            data = np.insert(data, frames.bounds[1:].repeat(padded - sizes), 0)
        room = empty_rows(1, _capacity(len(data)))[0]
        room[: len(data)] = data
        return room, np.stack([np.cumsum(padded, dtype=np.int32) - padded, sizes])

    def check_against(self, reference: Codec) -> None:
        """Raise unless each codec reads the other's frames, and the store would accept ours."""
        random = np.random.default_rng(0)
        sample = random.integers(0, 256, (64, 1001), np.uint8)  # an odd width, to try the alignments
        sample[random.random(sample.shape) < np.linspace(0, 1, len(sample))[:, None]] = 0  # from noise to all zeros
        field = Field.create("sample", "uint8", sample.shape[1:])
        ours = self.encode(field, devices.to_device(sample, self._device), len(sample))()
        assert isinstance(ours, Frames)
        check_frames(ours, field.row_bytes, field.name)
        theirs = reference.encode(field, sample, len(sample))()
        for decoded in (reference.decode(field, ours), self.decode(field, theirs)):
            if not np.array_equal(decoded, sample):
                raise SpillwayError("a round trip between nvCOMP and the CPU changed the data")


def _capacity(nbytes: int) -> int:
    """A power of two, since each new size is a new compilation."""
    return max(_SMALLEST_CAPACITY, 1 << (nbytes - 1).bit_length())


def _require_whole(field: Field, is_whole: jax.Array) -> None:
    if not is_whole:
        raise SpillwayError(f"nvCOMP could not decode field {field.name!r}", field=field.name)
