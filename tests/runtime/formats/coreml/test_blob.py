import struct

import numpy as np
import pytest
from tools import need

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.formats.coreml import apple
from normfold.runtime.formats.coreml.blob import SUB_BYTE_BITS, BlobReader, BlobWriter

WHOLE = ["float16", "float32", "int8", "uint8", "int16", "uint16", "int32", "uint32"]
APPLE_NAMES = {"float16": "fp16", "float32": "float"}


@pytest.fixture
def storage():
    apple.coremltools()
    return need("coremltools.libmilstoragepython")


def arrays():
    rng = np.random.default_rng(0)
    return {kind: rng.uniform(0, 100, (3, 7 + i)).astype(kind) for i, kind in enumerate(WHOLE)}


def as_apple(array):
    return array.ravel().view(np.uint16) if array.dtype == np.float16 else array.ravel()


def test_written_bytes_are_those_of_apples_writer(storage, tmp_path):
    theirs = storage._BlobStorageWriter(str(tmp_path / "theirs.bin"))
    with BlobWriter(tmp_path / "ours.bin") as ours:
        for kind, array in arrays().items():
            write = getattr(theirs, f"write_{APPLE_NAMES.get(kind, kind)}_data")
            assert ours.write(array) == write(as_apple(array))
    del theirs, write
    assert (tmp_path / "ours.bin").read_bytes() == (tmp_path / "theirs.bin").read_bytes()


def test_both_readers_read_what_we_write(storage, tmp_path):
    path = tmp_path / "weight.bin"
    with BlobWriter(path) as writer:
        offsets = {kind: writer.write(array.T) for kind, array in arrays().items()}
    ours, theirs = BlobReader(path), storage._BlobStorageReader(str(path))
    for kind, array in arrays().items():
        read = getattr(theirs, f"read_{APPLE_NAMES.get(kind, kind)}_data")
        np.testing.assert_array_equal(read(offsets[kind]), as_apple(array.T))
        np.testing.assert_array_equal(
            ours.read(offsets[kind], kind.upper(), array.T.shape), array.T
        )


@pytest.mark.parametrize("kind", SUB_BYTE_BITS)
def test_sub_byte_arrays_are_read_and_written_as_apple_writes_them(storage, tmp_path, kind):
    values = np.random.default_rng(0).integers(0, 2 ** SUB_BYTE_BITS[kind], 35, np.uint8)
    values = values.astype(np.int8) - 8 if kind == "INT4" else values
    writer = storage._BlobStorageWriter(str(tmp_path / "w.bin"))
    offset = getattr(writer, f"write_{kind.lower()}_data")(values)
    del writer
    read = BlobReader(tmp_path / "w.bin").read(offset, kind, (5, 7))
    np.testing.assert_array_equal(read, values.reshape(5, 7), strict=True)
    with BlobWriter(tmp_path / "ours.bin") as ours:
        ours.write(values, kind)
    assert (tmp_path / "ours.bin").read_bytes() == (tmp_path / "w.bin").read_bytes()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:10], "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:4] + b"\3" + data[5:], "version 3"),
        (lambda data: data[:64] + b"junk" + data[68:], "holds no FLOAT32 array"),
        (lambda data: data[:72] + struct.pack("<Q", 2**60) + data[80:], "truncated"),
        (lambda data: data[:72] + struct.pack("<Q", 8) + data[80:], "do not hold 12 values"),
    ],
)
def test_damage_is_refused(tmp_path, damage, message):
    path = tmp_path / "weight.bin"
    with BlobWriter(path) as writer:
        offset = writer.write(np.ones(12, np.float32))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(NormfoldError, match=message):
        BlobReader(path).read(offset, "FLOAT32", (12,))
