"""A layer's weights, which may be stored as float32, float16, or quantised to 1 to 8 bits."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from normfold.runtime.base.types import Array
from normfold.runtime.formats.coreml.blob import unpack_bits
from normfold.runtime.formats.coreml.builder import Unreadable


def weights(stored: Any, shape: Sequence[int] = (-1,), channel_axis: int = 0) -> Array:
    """The float32 array of a `WeightParams`. Linear quantisation is per index of `channel_axis`."""
    if stored.floatValue:
        values = np.array(stored.floatValue, np.float32)
    elif stored.float16Value:
        values = np.frombuffer(stored.float16Value, "<f2").astype(np.float32)
    elif stored.rawValue or stored.int8RawValue:
        return _dequantised(stored, shape, channel_axis)
    else:
        raise ValueError("some of its weights are missing")
    if -1 not in shape and values.size != math.prod(shape):
        raise ValueError(f"it stores {values.size} weights where {list(shape)} are needed")
    return values.reshape(shape)


def _dequantised(stored: Any, shape: Sequence[int], channel_axis: int) -> Array:
    method = stored.quantization
    bits = method.numberOfBits
    if not 1 <= bits <= 8:
        raise Unreadable(f"with weights of {bits} bits")
    if stored.int8RawValue:
        codes = np.frombuffer(stored.int8RawValue, np.int8).reshape(shape)
    else:
        packed = np.frombuffer(stored.rawValue, np.uint8)
        count = packed.size * 8 // bits if -1 in shape else math.prod(shape)
        codes = unpack_bits(packed, bits, count, big_endian=True).reshape(shape)
    if method.HasField("lookupTableQuantization"):
        return np.asarray(np.array(method.lookupTableQuantization.floatValue, np.float32)[codes])
    along = [1] * codes.ndim
    along[channel_axis] = -1
    linear = method.linearQuantization
    scale, bias = (
        np.array(v, np.float32).reshape(along) for v in (linear.scale, linear.bias or [0])
    )
    if {scale.size, bias.size} - {1, codes.shape[channel_axis]}:
        raise ValueError(f"it has {scale.size} scales for {codes.shape[channel_axis]} channels")
    return codes * scale + bias
