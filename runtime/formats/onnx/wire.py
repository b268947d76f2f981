"""Reading and writing an ONNX file's large weights one at a time.

Protobuf holds a whole message beside its bytes, which is twice the model on top of the model. So
the large weights go round it, at the level of its wire format: a tag, a length and so many bytes.
"""

import io
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import onnx
import onnx_ir as ir

LARGE_BYTES = 1 << 18

Places = dict[str, tuple[int, int]]
"""Where in a file each weight starts and ends."""

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_VARINT, _BYTES, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_PLAIN_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


class _WireField(NamedTuple):
    """Where its tag starts, and where its content starts and ends. Only bytes have a `number`."""

    number: int | None
    tag: int
    start: int
    end: int


def _varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return number
    raise ValueError("not a number")


def _fields(file: BinaryIO, at: int, end: int) -> Iterator[_WireField]:
    while at < end:
        file.seek(at)
        number, kind = divmod(_varint(file), 8)
        if kind not in (_VARINT, _BYTES, *_FIXED_SIZES):
            raise ValueError("not a field")
        size = _FIXED_SIZES.get(kind) or _varint(file) * (kind == _BYTES)
        field = _WireField(number if kind == _BYTES else None, at, file.tell(), file.tell() + size)
        if (at := field.end) > end:
            raise ValueError("truncated")
        yield field


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _header(number: int, size: int) -> bytes:
    digits = [size >> shift & 127 | 128 for shift in range(0, size.bit_length() or 1, 7)]
    return bytes([number * 8 + _BYTES, *digits[:-1], digits[-1] & 127])


def parse_lean(file: BinaryIO) -> tuple[onnx.ModelProto, Places]:
    """The model with no data in the main graph's large weights, and where those lie by name.

    Raises ValueError for what it cannot take apart, which protobuf should then judge.
    """
    parts, places = [], {}
    for outer in _fields(file, 0, file.seek(0, io.SEEK_END)):
        if outer.number != _GRAPH:
            parts.append(_read(file, outer.tag, outer.end))
            continue
        graph = bytearray()
        for field in _fields(file, outer.start, outer.end):
            if field.number != _INITIALIZER or field.end - field.start < LARGE_BYTES:
                graph += _read(file, field.tag, field.end)
                continue
            inner = (f for f in _fields(file, field.start, field.end) if f.number != _RAW_DATA)
            stub = b"".join(_read(file, f.tag, f.end) for f in inner)
            if len(stub) < field.end - field.start:
                places[onnx.TensorProto.FromString(stub).name] = field.start, field.end
            graph += _header(_INITIALIZER, len(stub)) + stub
        parts += [_header(_GRAPH, len(graph)), bytes(graph)]
    model = onnx.ModelProto.FromString(b"".join(parts))
    if len({tensor.name for tensor in model.graph.initializer}) < len(model.graph.initializer):
        raise ValueError("names are repeated")
    return model, places


def read_weight(file: BinaryIO, place: tuple[int, int]) -> ir.TensorProtocol:
    return ir.serde.deserialize_tensor(onnx.TensorProto.FromString(_read(file, *place)))


def write_lean(model: ir.Model, file: BinaryIO) -> None:
    model, large = model.clone(), {}
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        if tensor is not None and tensor.dtype in _PLAIN_TYPES and tensor.nbytes >= LARGE_BYTES:
            large[name] = tensor
            value.const_value = ir.tensor([], tensor.dtype, name)
    proto = ir.to_proto(model)
    for entry in proto.graph.initializer:
        if entry.name in large:
            entry.dims[:] = large[entry.name].shape.numpy()
            entry.ClearField("raw_data")
    names = iter([entry.name for entry in proto.graph.initializer])
    lean = io.BytesIO(proto.SerializeToString())
    del proto

    for outer in _fields(lean, 0, lean.seek(0, io.SEEK_END)):
        if outer.number != _GRAPH:
            file.write(_read(lean, outer.tag, outer.end))
            continue
        parts: list[bytes | ir.TensorProtocol] = []
        for field in _fields(lean, outer.start, outer.end):
            if field.number != _INITIALIZER or (tensor := large.get(next(names))) is None:
                parts.append(_read(lean, field.tag, field.end))
                continue
            stub = _read(lean, field.start, field.end) + _header(_RAW_DATA, tensor.nbytes)
            parts += [_header(_INITIALIZER, len(stub) + tensor.nbytes) + stub, tensor]
        size = sum(len(part) if isinstance(part, bytes) else part.nbytes for part in parts)
        file.write(_header(_GRAPH, size))
        for part in parts:
            file.write(part if isinstance(part, bytes) else part.tobytes())
