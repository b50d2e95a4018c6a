"""Two codecs that make and read the same zstd frames, and the choice between them."""

import logging
import threading
from typing import Any

from trainer.client.codecs.cpu import CpuCodec
from trainer.client.codecs.interface import Codec
from trainer.client.leaves import is_jax_array

log = logging.getLogger("spillway")

_lock = threading.Lock()
_codecs: dict[Any, Codec] = {None: CpuCodec(None)}
_warned = False


def codec_for(device: Any) -> Codec:
    """The fastest codec that works for a JAX device, or for NumPy if `device` is None."""
    with _lock:
        if device not in _codecs:
            _codecs[device] = _choose(device)
        return _codecs[device]


def codec_of(array: Any) -> Codec:
    """The codec for the place where an array is."""
    if not is_jax_array(array):
        return codec_for(None)
    from trainer.client.devices import only_device

    return codec_for(only_device(array))


def _choose(device: Any) -> Codec:
    global _warned
    if device.platform == "cpu":
        return CpuCodec(device)
    try:
        from trainer.client.codecs.gpu import GpuCodec
        from trainer.client.codecs.nvcomp import Nvcomp

        codec = GpuCodec(device, Nvcomp.load())
        codec.check_against(CpuCodec(None))
    except Exception as error:  # whatever went wrong, the CPU gives the same result
        if not _warned:
            log.warning(
                "Spillway is compressing on the CPU, so observations cross PCIe uncompressed and training through "
                "the store is much slower. On an NVIDIA GPU, install Spillway's `cuda` extra or run "
                "`pip install 'nvidia-libnvcomp-cu13>=6,<7'`. nvCOMP was not used because of %s: %s",
                type(error).__name__,
                error,
            )
        _warned = True
        return CpuCodec(device)
    return codec
