"""Both codecs against one contract. The GPU's runs on an emulated nvCOMP everywhere, and on the real one if it can."""

import ctypes
import logging
from dataclasses import replace
from unittest.mock import Mock

import jax
import numpy as np
import pytest
import zstandard

from spillway import SpillwayError
from spillway.client import codecs
from spillway.client.codecs import gpu_kernels
from spillway.client.codecs.cpu import CpuCodec
from spillway.client.codecs.gpu import GpuCodec
from spillway.client.codecs.nvcomp import Nvcomp
from spillway.protocol.frames import Frames, check_frames
from spillway.protocol.packing import Packing
from spillway.protocol.schema import Field
from tests.support.emulated_nvcomp import EmulatedNvcomp
from tests.support.trees import assert_identical

CPU = jax.devices("cpu")[0]
REFERENCE = CpuCodec(None)
WIDE = Field.create("x", "float32", (8268,))


@pytest.fixture(params=["cpu", "emulated", "emulated, aligned, sliced", pytest.param("nvcomp", marks=pytest.mark.gpu)])
def place(request):
    if request.param == "nvcomp":
        gpu = request.getfixturevalue("gpu")
        return GpuCodec(gpu, Nvcomp.load(), slice_bytes=50_000), gpu
    if request.param == "cpu":
        return CpuCodec(CPU), CPU
    if request.param == "emulated":
        return GpuCodec(CPU, EmulatedNvcomp()), CPU
    return GpuCodec(CPU, EmulatedNvcomp(decode_alignment=8), slice_bytes=12_000), CPU


def sample(dtype, shape, steps=7, envs=5):
    """From rows of zeros to rows of noise."""
    random = np.random.default_rng(0)
    values = random.integers(0, 200, (steps * envs, *shape))
    values[random.random(values.shape) > np.linspace(0, 1, len(values)).reshape(-1, *[1] * len(shape))] = 0
    return Field.create("x", dtype, shape), values.astype(dtype), values.astype(dtype).reshape(steps, envs, *shape)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        *(("float32", (10, 10, 4)), ("uint8", (3, 333)), ("bool", (601,))),
        *(("bfloat16", (257,)), ("int4", (300,)), ("float8_e4m3fn", (301,))),
    ],
)
def test_frames_are_plain_zstd_in_both_directions(place, dtype, shape):
    codec, device = place
    field, rows, block = sample(dtype, shape)
    frames = codec.encode(field, jax.device_put(block, device), len(rows))()
    check_frames(frames, field.row_bytes, field.name)
    assert [zstandard.decompress(frames[i : i + 1].data) for i in range(len(rows))] == [row.tobytes() for row in rows]
    decoded = codec.decode(field, REFERENCE.encode(field, block, len(rows))()[3:])
    assert decoded.devices() == {device}
    assert_identical(decoded, rows[3:])


def test_narrow_fields_pass_through_uncompressed(place):
    codec, device = place
    field, rows, block = sample("int32", (2,))
    encoded = codec.encode(field, jax.device_put(block, device), len(rows))()
    assert encoded.tobytes() == rows.tobytes()
    assert_identical(codec.decode(field, encoded), rows)


def test_encoding_captures_before_a_donation(place):
    codec, device = place
    field, rows, block = sample("float32", (500,))
    array = jax.device_put(block, device) + 0
    pending = codec.encode(field, array, len(rows))
    jax.jit(lambda x: x * 0, donate_argnums=0)(array).block_until_ready()
    assert array.is_deleted()
    assert_identical(REFERENCE.decode(field, pending()), rows)


def test_a_batch_large_enough_for_several_threads():
    field, rows, block = sample("uint8", (300_001,))
    assert_identical(REFERENCE.decode(field, REFERENCE.encode(field, block, len(rows))()), rows)


def test_a_large_batch_goes_to_nvcomp_in_even_slices():
    nvcomp = EmulatedNvcomp()
    field, rows, block = sample("uint8", (1000,))
    GpuCodec(CPU, nvcomp, slice_bytes=16_000).encode(field, jax.device_put(block, CPU), len(rows))()
    assert sorted(nvcomp.batch_sizes) == [11, 12, 12]


@pytest.mark.parametrize("library", ["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def test_rows_of_several_zstd_blocks(request, library):
    device, nvcomp = (
        (CPU, EmulatedNvcomp()) if library == "emulated" else (request.getfixturevalue("gpu"), Nvcomp.load())
    )
    field, rows, block = sample("uint8", (2**17 + 9001,), steps=16, envs=16)
    codec = GpuCodec(device, nvcomp)
    codec._fallback = None  # so that only nvCOMP can have done it
    frames = codec.encode(field, jax.device_put(block, device), len(rows))()
    check_frames(frames, field.row_bytes, field.name)
    assert_identical(REFERENCE.decode(field, frames), rows)
    assert_identical(codec.decode(field, REFERENCE.encode(field, block, len(rows))()), rows)


def test_a_few_large_rows_go_to_the_cpu():
    nvcomp = EmulatedNvcomp()
    codec, (field, rows, block) = GpuCodec(CPU, nvcomp), sample("uint8", (70_000,))
    assert_identical(codec.decode(field, codec.encode(field, jax.device_put(block, CPU), len(rows))()), rows)
    assert nvcomp.batch_sizes == []


def test_slices_keep_to_the_scratch_that_nvcomp_asks_for():
    nvcomp = EmulatedNvcomp()
    nvcomp.scratch_bytes = lambda direction, count, row_bytes: count * (6936 + 3 * row_bytes)
    slices = GpuCodec(CPU, nvcomp)._slices("Decompress", Field.create("x", "uint8", (256,)), 2**20)
    assert [stop - start for start, stop in slices] == [2**18] * 4


def test_frames_are_compacted_again_only_if_they_outgrow_the_last_ones(monkeypatch):
    calls, compact = [], gpu_kernels.compact
    monkeypatch.setattr(gpu_kernels, "compact", lambda *given: calls.append(given[2]) or compact(*given))
    codec, (field, rows, block) = GpuCodec(CPU, EmulatedNvcomp()), sample("uint8", (9000,))
    for late_calls in (1, 0):
        finish = codec.encode(field, jax.device_put(block, CPU), len(rows))
        calls.clear()
        assert_identical(REFERENCE.decode(field, finish()), rows)
        assert len(calls) == late_calls


def test_small_minibatches_share_a_call_to_the_codec(dataset, monkeypatch):
    _, rows, block = sample("float32", (300,))
    with dataset.writer() as writer:
        writer.add(block)
    nvcomp = EmulatedNvcomp()
    monkeypatch.setitem(codecs._codecs, CPU, GpuCodec(CPU, nvcomp))
    batches = list(dataset.minibatches(4, device=CPU))
    for batch in batches:
        assert_identical(batch.data, rows[batch.rows])
    assert (len(batches), nvcomp.batch_sizes) == (9, [35])


def test_nvcomps_failure_is_an_error_and_not_wrong_rows():
    short = zstandard.compress(bytes(299))
    frames = Frames(np.array([len(short)], np.uint32), np.frombuffer(short, np.uint8))
    with pytest.raises(SpillwayError, match="could not decode field 'x'"):
        GpuCodec(CPU, EmulatedNvcomp()).decode(Field.create("x", "uint8", (300,)), frames)


@pytest.fixture
def choose(monkeypatch):
    """The start-up choice, for a device that claims to be a GPU and computes on the CPU."""
    for name, fresh in {"_codecs": {}, "_obstacles": {}, "_warned": False}.items():
        monkeypatch.setattr(codecs, name, fresh)
    original = GpuCodec.__init__
    monkeypatch.setattr(GpuCodec, "__init__", lambda self, _, nvcomp: original(self, CPU, nvcomp))

    def choose(load, field=WIDE):
        monkeypatch.setattr(Nvcomp, "load", load)
        return codecs.codec_of([field], Mock(spec=["platform"], platform="gpu")).name

    return choose


def test_nvcomp_is_chosen_if_it_passes_the_round_trip(choose, caplog):
    assert (choose(EmulatedNvcomp), caplog.text) == ("nvcomp", "")


def test_nvcomp_is_not_chosen_if_it_changes_data(choose, caplog):
    faulty = EmulatedNvcomp()
    faulty.damage = lambda row: row[::-1]
    assert choose(lambda: faulty) == "cpu"
    assert "changed the data" in caplog.text


def test_nvcomp_is_tried_again_after_a_lack_of_memory(choose, monkeypatch):
    def no_room():
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    device, names = Mock(platform="gpu"), []
    for load in (no_room, EmulatedNvcomp):
        monkeypatch.setattr(Nvcomp, "load", load)
        names.append(codecs.codec_for(device).name)
    assert names == ["cpu", "nvcomp"]


def test_a_missing_nvcomp_is_reported_once_with_the_remedy(choose, caplog):
    assert [choose(lambda: ctypes.CDLL("libnvcomp-is-missing.so")) for _ in range(2)] == ["cpu", "cpu"]
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert all(part in record.getMessage() for part in ("PCIe", "pip install", "libnvcomp-is-missing"))


def test_packed_rows_do_without_nvcomp_in_silence(choose, caplog):
    packed = replace(WIDE, packing=Packing(WIDE.dtype, WIDE.shape))
    assert (choose(lambda: ctypes.CDLL("libnvcomp-is-missing.so"), packed), caplog.text) == ("cpu", "")


def test_short_packed_rows_do_not_start_nvcomp(choose):
    short = Field.create("x", "float32", (400,))
    assert choose(EmulatedNvcomp, replace(short, packing=Packing(short.dtype, short.shape), wide=True)) == "cpu"
    assert choose(EmulatedNvcomp, short) == "nvcomp"


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_nvcomp_decodes_many_packed_rows_and_leaves_a_few_to_the_cpu(dataset, monkeypatch, request, is_real):
    device, nvcomp = (request.getfixturevalue("gpu"), Nvcomp.load()) if is_real else (CPU, EmulatedNvcomp())
    monkeypatch.setitem(codecs._codecs, device, GpuCodec(device, nvcomp))
    monkeypatch.setattr(gpu_kernels, "decompress", calls := Mock(wraps=gpu_kernels.decompress))
    rows = (np.random.default_rng(0).random((2, 1100, 8268)) < 0.02).astype(np.float32)
    rows[1, 7] = np.arange(8268)  # a misfit
    with dataset.writer(pack=True) as writer:
        ids = np.concatenate([writer.add(step[None]).rows().ravel() for step in rows])
    assert dataset.codec(device) == "nvcomp"
    for chosen, by_nvcomp in ((np.arange(1100, 1200), 0), (np.arange(2200) % 1100, 1), (np.arange(2200)[::-1], 1)):
        calls.reset_mock()
        assert_identical(dataset.gather(ids[chosen], device=device).data, rows.reshape(2200, -1)[chosen])
        assert calls.call_count == by_nvcomp


@pytest.mark.gpu
def test_the_real_gpu_gets_nvcomp_and_round_trips_through_a_store(gpu, dataset):
    assert codecs.codec_for(gpu).name == "nvcomp"
    _, rows, block = sample("float32", (8268,), steps=8, envs=512)
    with dataset.writer() as writer:
        writer.add(jax.device_put(block, gpu))
    for batch in dataset.minibatches(1500, device=gpu):
        assert batch.data.devices() == {gpu}
        assert_identical(batch.data, rows[batch.rows])
