"""The types and constants of MIL's protobuf, as NumPy's."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from normfold.runtime.base.limits import check_shape
from normfold.runtime.base.types import Array
from normfold.runtime.formats.coreml import blob, package
from normfold.runtime.formats.coreml.builder import Extents, Unreadable, choose, fixed
from normfold.runtime.formats.coreml.features import enum_name

_PLAIN = "BOOL FLOAT16 FLOAT32 FLOAT64 INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64"
_DTYPES: dict[str, np.dtype[Any]] = {
    **{kind: np.dtype(kind.lower()) for kind in _PLAIN.split()},
    **{kind: np.dtype(np.int8 if kind == "INT4" else np.uint8) for kind in blob.SUB_BYTE_BITS},
    "STRING": np.dtype(np.object_),
}


def tensor_type(value_type: Any) -> tuple[np.dtype[Any], Extents]:
    if (kind := value_type.WhichOneof("type")) != "tensorType":
        raise Unreadable(f"on a {str(kind).removesuffix('Type')}")
    tensor = value_type.tensorType
    if tensor.rank < 0 or any(size.unknown.variadic for size in tensor.dimensions):
        raise Unreadable("on a tensor of unknown rank")
    shape = tuple(
        size.constant.size if size.HasField("constant") else None for size in tensor.dimensions
    )
    check_shape("Its tensor", shape)
    return choose(_DTYPES, enum_name(tensor, "dataType"), "type"), shape


class Constants:
    """Loads constants from the protobuf and from the weight files of the model at `path`."""

    def __init__(self, path: Path) -> None:
        self._blob = functools.cache(lambda name: blob.BlobReader(package.weight_file(path, name)))

    def load(self, value: Any) -> Array:
        if value.immediateValue.WhichOneof("value") == "list":
            return np.array([self.load(item).item() for item in value.immediateValue.list.values])
        dtype, sizes = tensor_type(value.type)
        kind, shape = enum_name(value.type.tensorType, "dataType"), tuple(fixed(sizes))
        if value.HasField("blobFileValue"):
            place = value.blobFileValue
            return self._blob(place.fileName).read(place.offset, kind, shape)
        tensor = value.immediateValue.tensor
        if (field := tensor.WhichOneof("value")) is None:
            raise ValueError("a constant has no value")
        data = getattr(tensor, field).values
        if field == "bytes":
            return blob.decode(np.frombuffer(data, np.uint8), kind, shape)
        return np.array(data, dtype).reshape(shape)
