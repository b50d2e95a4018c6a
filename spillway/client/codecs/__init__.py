"""Two codecs that make and read the same zstd frames, and the choice between them."""

import logging
import threading
from collections.abc import Iterable
from typing import Any

from spillway.client.codecs.cpu import CpuCodec
from spillway.client.codecs.interface import Codec
from spillway.client.codecs.limits import has_long_rows
from spillway.client.leaves import is_sharding
from spillway.client.processes import PerProcess
from spillway.protocol.schema import Field

log = logging.getLogger("spillway")

_lock = PerProcess(threading.Lock)
_codecs: dict[Any, Codec] = {None: CpuCodec(None)}
_obstacles: dict[Any, str] = {}  # why nvCOMP is not a device's codec
_warned = False


def codec_for(device: Any) -> Codec:
    """The fastest codec that works for a JAX device, or for NumPy if `device` is None."""
    with _lock.get():
        try:
            if device not in _codecs:
                _codecs[device] = _choose(device)
        except MemoryError:  # there may be room at the next call
            return CpuCodec(device)
        return _codecs[device]


def codec_of(fields: Iterable[Field], device: Any) -> Codec:
    """The codec for these fields. Short rows are few bytes, so they neither need nvCOMP nor start it."""
    if is_sharding(device):
        from spillway.client.devices import first_of

        device = first_of(device)
    long = list(filter(has_long_rows, fields))
    if not long:
        return CpuCodec(device)
    codec = codec_for(device)
    if device in _obstacles and not all(field.packing for field in long):  # packed rows lose little without it
        _warn_once(_obstacles[device])
    return codec


def _choose(device: Any) -> Codec:
    if device.platform == "cpu":
        return CpuCodec(device)
    try:
        from spillway.client.codecs.gpu import GpuCodec
        from spillway.client.codecs.nvcomp import Nvcomp

        codec = GpuCodec(device, Nvcomp.load())
        codec.check_against(CpuCodec(None))
    except Exception as error:  # whatever went wrong, the CPU gives the same result
        _obstacles[device] = f"{type(error).__name__}: {error}"
        if "RESOURCE_EXHAUSTED" in str(error):
            raise MemoryError from None
        return CpuCodec(device)
    _obstacles.pop(device, None)
    return codec


def _warn_once(obstacle: str) -> None:
    global _warned
    with _lock.get():
        had_warned, _warned = _warned, True
    if not had_warned:
        log.warning(
            "Spillway is compressing on the CPU, so observations that are not packed cross PCIe uncompressed and "
            "training through the store is much slower. On an NVIDIA GPU, install Spillway's `cuda` extra or run "
            "`pip install 'nvidia-libnvcomp-cu13>=6,<7'`. nvCOMP was not used because of %s",
            obstacle,
        )
