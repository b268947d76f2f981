"""Reading an ONNX file into the IR, with its weights as arrays and its external data mapped."""

import contextlib
import os
import warnings
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.file_kinds import check_file, file_kind, parsing, unreadable
from normfold.runtime.base.limits import MAX_INPUT_ELEMENTS, check_shape
from normfold.runtime.base.types import Array
from normfold.runtime.formats.onnx.palettes import read_palettes
from normfold.runtime.formats.onnx.structure import check_structure, is_too_old, with_runnable_opset
from normfold.runtime.formats.onnx.wire import Places, parse_lean, read_weight
from normfold.runtime.graph.expansion import check_expansions

_WANTED = ("an ONNX model", "onnx")
_CHECKPOINT_KINDS = ("safetensors", "hdf5", "zip", "pickle")
_DATA_FILES = "normfold.data_files"
_PROTOBUF_BYTES = 2**31
_MAP_FROM_BYTES = 2**20


def read_onnx(path: str | os.PathLike[str]) -> ir.Model:
    """The model in a file, checked for what truncation and damage leave behind.

    Initializers that the file also lists as inputs become constants, and negative sizes dynamic.
    """
    path = Path(path)
    check_file(path)
    if path.suffix.lower() != ".onnx" and file_kind(path) in _CHECKPOINT_KINDS:
        raise NormfoldError(
            f"'{path}' is not an ONNX or Core ML model. If it is a checkpoint, which has no graph, "
            "or a PyTorch program, make a model of it with `normfold convert` first."
        )
    if path.stat().st_size >= _PROTOBUF_BYTES:
        if file_kind(path) != "onnx":
            raise unreadable(path, *_WANTED)
        raise NormfoldError(
            f"'{path}' is over 2 GB, which no ONNX file can be; export it with external data."
        )
    with parsing(path, *_WANTED), path.open("rb") as file:
        proto, places = _parse(file)
        # Protobuf is lenient: a prefix of a model, or another format, often parses.
        if not (proto.ir_version > 0 and proto.opset_import and proto.HasField("graph")):
            raise unreadable(path, *_WANTED)
        check_structure(proto, path)
        proto = with_runnable_opset(proto, path)
        # onnx only warns of a garbled "offset", and then reads another tensor's bytes.
        with warnings.catch_warnings(action="error", category=UserWarning):
            model = ir.serde.deserialize_model(proto)
        model.meta[_DATA_FILES] = {}
        graphs = [model.graph, *(function.graph for function in model.functions.values())]
        for graph in graphs:
            if "ai.onnx" in graph.opset_imports:
                graph.opset_imports[""] = graph.opset_imports.pop("ai.onnx")
            for each in (graph, *graph.subgraphs()):
                left_out = places if each is model.graph else {}
                _detach_tensors(each, path, model.meta[_DATA_FILES], file, left_out)
                _free_negative_sizes(each)
    for graph in graphs:
        _sort(graph, path)
        check_expansions(graph)
    model.graph.inputs[:] = [value for value in model.graph.inputs if not value.is_initializer()]
    if model.producer_name == "normfold":
        read_palettes(model.graph)
    for value in model.graph.inputs:
        shape = () if value.shape is None else value.shape.dims
        check_shape(f"Input '{value.name}' of '{path}'", shape, MAX_INPUT_ELEMENTS)
    return model


def _parse(file: BinaryIO) -> tuple[onnx.ModelProto, Places]:
    with contextlib.suppress(ValueError):
        proto, places = parse_lean(file)
        if not is_too_old(proto):  # Raising the opset needs the weights.
            return proto, places
    file.seek(0)
    return onnx.ModelProto.FromString(file.read()), {}


def data_files(model: ir.Model) -> list[Path]:
    """The external data files that `read_onnx` found a model's weights in."""
    return list(model.meta.get(_DATA_FILES, {}).values())


def _detach_tensors(
    graph: ir.Graph, path: Path, files: dict[str, Path], file: BinaryIO, left_out: Places
) -> None:
    """Replace every tensor that points into the parsed file.

    One such tensor would keep the whole file in memory, and copy its data at every use.
    """

    def detach(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        what = f"Tensor '{tensor.name}' of '{path}'"
        check_shape(what, tensor.shape.dims)
        if isinstance(tensor, ir.ExternalTensor):
            location = os.fspath(tensor.location)
            if location not in files:
                files[location] = _locate(location, path)
            return _mapped(tensor, files[location], what)
        if isinstance(tensor, ir.serde.TensorProtoTensor):
            return ir.Tensor(_inline(tensor, what), tensor.dtype, name=tensor.name)
        return tensor

    for name, value in graph.initializers.items():
        assert value.const_value is not None
        stored = read_weight(file, left_out[name]) if name in left_out else value.const_value
        value.const_value = tensor = detach(stored)
        value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
    for node in graph:
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                node.attributes[name] = ir.AttrTensor(name, detach(attribute.as_tensor()))


def _inline(tensor: ir.serde.TensorProtoTensor, what: str) -> Array:
    proto = tensor.raw
    fields = (proto.float_data, proto.int32_data, proto.int64_data, proto.double_data)
    # The IR would read a tensor without data as zeros.
    if tensor.size and not (proto.HasField("raw_data") or any(fields) or proto.uint64_data):
        raise NormfoldError(f"{what} has no data; export the model again, with its weights.")
    try:
        return tensor.numpy()
    except ValueError as error:
        raise NormfoldError(f"{what} is damaged: its data does not fit its shape.") from error


def _locate(location: str, path: Path) -> Path:
    file = (path.parent / location).resolve()
    # A download cache keeps a model and its data as two links into one store.
    inside = file.is_relative_to(path.parent.resolve()) or file.parent == path.resolve().parent
    if not inside or Path(location).is_absolute() or ".." in Path(os.path.normpath(location)).parts:
        raise NormfoldError(
            f"'{path}' keeps weights in '{location}', which is outside its folder; "
            "external data must lie beside the model."
        )
    if not file.is_file():
        raise NormfoldError(
            f"'{path}' keeps weights in '{location}', which is missing; "
            "put that file beside the model."
        )
    if file.stat().st_size:  # A tensor with no elements may have an empty file to itself.
        check_file(file)
    return file


def _mapped(tensor: ir.ExternalTensor, file: Path, what: str) -> ir.TensorProtocol:
    """A tensor that is mapped only while its array is in use.

    The IR's own external tensors keep their pages and a file descriptor each, for good.
    """
    offset, nbytes, dtype, shape = tensor.offset or 0, tensor.nbytes, tensor.dtype, tensor.shape
    if offset < 0 or tensor.length not in (None, 0, nbytes):
        raise NormfoldError(f"{what} is damaged: its data does not fit its shape.")
    if offset + nbytes > (size := file.stat().st_size):
        raise NormfoldError(
            f"{what} ends at byte {offset + nbytes:,} of '{file.name}', which has {size:,}: "
            "the external data is truncated."
        )

    def load() -> ir.TensorProtocol:
        if nbytes < _MAP_FROM_BYTES:
            data = np.fromfile(file, np.uint8, nbytes, offset=offset)
        else:
            data = np.asarray(np.memmap(file, np.uint8, "r", offset, nbytes))
        if dtype.bitwidth < 8:
            return ir.PackedTensor(data, dtype, shape=shape, name=tensor.name)
        return ir.Tensor(data.view(dtype.numpy()).reshape(shape.numpy()), dtype, name=tensor.name)

    if nbytes < _MAP_FROM_BYTES:
        return load()
    return ir.LazyTensor(load, dtype, shape, cache=False, name=tensor.name)


def _free_negative_sizes(graph: ir.Graph) -> None:
    """Paddle writes -1 for a dynamic size."""
    for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
        if value.shape is not None and any(isinstance(n, int) and n < 0 for n in value.shape):
            value.shape = ir.Shape(
                [None if isinstance(n, int) and n < 0 else n for n in value.shape]
            )


def _sort(graph: ir.Graph, path: Path) -> None:
    try:
        graph.sort()
    except ValueError as error:
        raise NormfoldError(
            f"'{path}' is not a valid ONNX model: its graph has a cycle."
        ) from error
