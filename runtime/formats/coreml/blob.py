"""The weight file of an ML Program, read and written without Apple's native libraries.

The file is little-endian: a header, then a record and its data for each array, all aligned to
64 bytes. A model refers to an array by the offset of its record.
"""

import math
import struct
from pathlib import Path
from types import TracebackType
from typing import Self

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array

_ALIGNMENT = 64
_VERSION = 2
_SENTINEL = 0xDEADBEEF
_HEADER = struct.Struct("<II56x")  # count, version
_RECORD = struct.Struct("<IIQQQ32x")  # sentinel, type, bytes, offset of the data, unused bits

# The code of each type, by the name that MIL's protobuf gives it.
_CODES = {
    "FLOAT16": 1, "FLOAT32": 2, "UINT8": 3, "INT8": 4, "INT16": 6, "UINT16": 7, "INT4": 8,
    "UINT1": 9, "UINT2": 10, "UINT4": 11, "UINT3": 12, "UINT6": 13, "INT32": 14, "UINT32": 15,
}  # fmt: skip
SUB_BYTE_BITS = {"INT4": 4, "UINT1": 1, "UINT2": 2, "UINT3": 3, "UINT4": 4, "UINT6": 6}


def unpack_bits(packed: Array, bits: int, count: int, *, big_endian: bool = False) -> Array:
    """`count` unsigned numbers of `bits` bits each, from a stream of bytes."""
    if packed.size != (count * bits + 7) // 8:
        raise NormfoldError(f"{packed.size} bytes do not hold {count} values of {bits} bits.")
    if bits == 8:
        return packed
    if big_endian:
        digits = np.unpackbits(packed, count=count * bits).reshape(count, bits)
        return np.packbits(digits, axis=1).ravel() >> (8 - bits)
    digits = np.unpackbits(packed, count=count * bits, bitorder="little").reshape(count, bits)
    return np.packbits(digits, axis=1, bitorder="little").ravel()


def pack_bits(values: Array, bits: int) -> Array:
    """The low bits of each byte, as one stream with the lowest first."""
    digits = np.unpackbits(values.reshape(-1, 1).view(np.uint8), 1, bits, "little")
    return np.packbits(digits, bitorder="little")


def decode(data: Array, kind: str, shape: tuple[int, ...]) -> Array:
    """The array that bytes of a MIL type stand for. Sub-byte numbers get a byte each."""
    count = math.prod(shape)
    if kind in SUB_BYTE_BITS:
        values = unpack_bits(data, SUB_BYTE_BITS[kind], count).reshape(shape)
        return (values << 4).view(np.int8) >> 4 if kind == "INT4" else values
    dtype = np.dtype(kind.lower()).newbyteorder("<")
    if data.size != count * dtype.itemsize:
        raise NormfoldError(f"{data.size} bytes do not hold {count} values of {dtype.name}.")
    return data.view(dtype).reshape(shape)


class BlobReader:
    """Arrays are read-only views of the mapped file, so weights cost no memory until used."""

    def __init__(self, path: Path) -> None:
        self._name = path.name
        if path.stat().st_size < _HEADER.size:
            raise NormfoldError(f"The weight file '{self._name}' is truncated.")
        self._bytes = np.asarray(np.memmap(path, np.uint8, mode="r"))
        _, version = _HEADER.unpack_from(self._bytes.data)
        if version != _VERSION:
            raise NormfoldError(
                f"The weight file '{self._name}' has version {version}; {_VERSION} was expected."
            )

    def read(self, offset: int, kind: str, shape: tuple[int, ...]) -> Array:
        """The array whose record is at `offset`; `kind` is a MIL type name such as "FLOAT16"."""
        if kind not in _CODES:
            raise NormfoldError(f"Weights of type {kind} are not supported.")
        if offset + _RECORD.size > self._bytes.size:
            raise NormfoldError(f"The weight file '{self._name}' is truncated.")
        sentinel, code, size, start, _ = _RECORD.unpack_from(self._bytes.data, offset)
        if sentinel != _SENTINEL or code != _CODES[kind]:
            raise NormfoldError(
                f"The weight file '{self._name}' holds no {kind} array at offset {offset}."
            )
        if start + size > self._bytes.size:
            raise NormfoldError(f"The weight file '{self._name}' is truncated.")
        return decode(self._bytes[start : start + size], kind, shape)


class BlobWriter:
    """Streams arrays to a new weight file, which is complete once the `with` block ends."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb")
        self._file.write(_HEADER.pack(0, _VERSION))
        self._count = 0

    def write(self, array: Array, kind: str | None = None) -> int:
        """Append an array, as its own type or a sub-byte `kind`, and return its offset."""
        code, unused = _CODES[kind or array.dtype.name.upper()], 0
        data = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
        if bits := SUB_BYTE_BITS.get(kind or ""):
            data, unused = pack_bits(data, bits), -array.size * bits % 8
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        offset = self._file.tell()
        self._file.write(_RECORD.pack(_SENTINEL, code, data.nbytes, offset + _RECORD.size, unused))
        self._file.write(data.reshape(-1).view(np.uint8).data)
        self._count += 1
        return offset

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._file:
            self._file.seek(0)
            self._file.write(_HEADER.pack(self._count, _VERSION))
