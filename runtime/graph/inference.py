"""Types and shapes, one node at a time, so that no weight is ever serialised.

Shapes that the file states for inner tensors are not trusted: they are often stale, and size
arithmetic folded on a stale shape gives a wrong model.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.graph.norms import ROLES
from normfold.runtime.graph.ops import CONVOLUTIONS, POOLS, SIZED_BY_INPUT
from normfold.runtime.graph.values import OPSET, constant, fixed_shape, label, op, operand
from normfold.runtime.graph.walk import subgraphs

Size = int | ir.SymbolicDim
KnownSizes = dict[ir.Value, Array]
"""Integer tensors that are partly known, as object arrays of `Size`."""

UNKNOWN = ir.SymbolicDim(None)

_LONGEST_ARGUMENT = 4096
_READ_REAL_ARGUMENTS = {"Resize", "Range", "OneHot"}


class ShapeError(NormfoldError):
    """A network cannot take the sizes that it is given. `cause` is the message less its advice."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(f"{cause} {advice}".strip())
        self.cause = cause


def infer(node: ir.Node, opset: int = OPSET, sizes: KnownSizes | None = None) -> None:
    """Set the type and shape of a node's outputs from those of its inputs."""
    if op(node) == "BatchNormalization":
        _infer_norm(node)
        return
    if op(node) == "If":
        branches = [graph.outputs for graph in subgraphs(node)]
        for value, one, other in zip(node.outputs, *branches, strict=False):
            set_type(value, one.type, common_shape(one.shape, other.shape))
        return
    # Opset 22 wrote down what runtimes always did with ceil_mode: no window starts in the padding.
    schema = _schema(node.domain, node.op_type, max(opset, 22) if op(node) in POOLS else opset)
    if schema is not None:
        _type_inputs(node, schema)
    if schema is None or subgraphs(node) or any(v and v.type is None for v in node.inputs):
        for value in node.outputs:
            value.shape = rank_only(value.shape)
        return
    for value in node.outputs:
        value.shape = None
    for value, inferred in zip(node.outputs, _ask_onnx(node, schema), strict=True):
        if inferred is not None:
            shape = ir.serde.deserialize_type_proto_for_shape(inferred)
            set_type(value, ir.serde.deserialize_type_proto_for_type(inferred), shape)
    if node.op_type == "Resize":
        _scale_sizes(node)
    if fixed_shape(node.outputs[0]) is None:
        _fill_in_shape(node, sizes or {})


def _infer_norm(node: ir.Node) -> None:
    x, *parameters = node.inputs
    assert x is not None
    channels = UNKNOWN if x.shape is None else x.shape[1] if len(x.shape) > 1 else 1
    for role, value in zip(ROLES, parameters, strict=True):
        if (shape := fixed_shape(value)) is None:
            continue
        channels = channels if isinstance(channels, int) else math.prod(shape)
        if shape != (channels,):
            raise NormfoldError(
                f"Norm '{label(node)}' has {channels} channels, but its {role} has the shape "
                f"{list(shape)}. Export the model from a sound checkpoint."
            )
    for value, like in zip(node.outputs, (x, *parameters[2:]), strict=False):
        if like is not None:
            set_type(value, like.type, like.shape)


def _type_inputs(node: ir.Node, schema: onnx.defs.OpSchema) -> None:
    """The result of a custom op may state no type, but it has that of the weights it meets."""
    untyped = [slot for slot, value in enumerate(node.inputs) if value and value.type is None]
    if not untyped or subgraphs(node):
        return
    pairs = list(zip((formal.type_str for formal in schema.inputs), node.inputs, strict=False))
    known = {kind: value.type for kind, value in pairs if value and value.type is not None}
    for kind, value in pairs:
        if value is not None and value.type is None:
            set_type(value, known.get(kind), value.shape)


def rank_only(shape: ir.Shape | None) -> ir.Shape | None:
    return None if shape is None else ir.Shape([None] * len(shape))


def set_type(value: ir.Value, kind: ir.TypeProtocol | None, shape: ir.Shape | None) -> None:
    if kind is not None:  # Setting a dtype edits the type in place, so values must not share one.
        value.type = ir.TensorType(kind.dtype) if isinstance(kind, ir.TensorType) else kind
    value.shape = None if shape is None else shape.copy()


def common_shape(one: ir.Shape | None, other: ir.Shape | None) -> ir.Shape | None:
    if one is None or other is None or len(one) != len(other):
        return None
    return ir.Shape([a if a == b else None for a, b in zip(one, other, strict=True)])


@cache
def _schema(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    known = domain == "" and onnx.defs.has(op_type, opset)
    return onnx.defs.get_schema(op_type, opset) if known else None


def _ask_onnx(node: ir.Node, schema: onnx.defs.OpSchema) -> list[onnx.TypeProto | None]:
    proto = onnx.NodeProto(op_type=node.op_type)
    proto.attribute.extend(ir.serde.serialize_attribute(a) for a in node.attributes.values())
    proto.output.extend(f"y{slot}" if v.name else "" for slot, v in enumerate(node.outputs))
    types, data = {}, {}
    for slot, value in enumerate(node.inputs):
        proto.input.append(name := "" if value is None else f"x{slot}")
        if value is None:
            continue
        assert value.type is not None
        types[name] = onnx.TypeProto()
        ir.serde.serialize_type_into(types[name], value.type)
        if value.shape is not None:
            ir.serde.serialize_shape_into(types[name], value.shape)
        tensor = None if value.is_graph_input() else value.const_value
        if (
            tensor is not None
            and tensor.size <= _LONGEST_ARGUMENT
            and (tensor.dtype.is_integer() or node.op_type in _READ_REAL_ARGUMENTS)
        ):
            data[name] = onnx.numpy_helper.from_array(tensor.numpy())
    version = [onnx.helper.make_opsetid("", schema.since_version)]
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, None, version)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        raise ShapeError(" ".join(str(error).split())) from error
    return [found.get(name) for name in proto.output]


def _scale_sizes(node: ir.Node) -> None:
    """Runtimes multiply in float32, where 10 × 0.7 is 7; in onnx's float64 it is below."""
    x, y, scales = node.inputs[0], node.outputs[0], constant(operand(node, 2))
    if x is None or x.shape is None or y.shape is None or scales is None:
        return
    for axis, scale in zip(
        node.attributes.get_ints("axes", range(len(x.shape))), scales.flat, strict=False
    ):
        if scale == 1:
            y.shape[axis] = x.shape[axis]
        elif isinstance(size := x.shape[axis], int) and 0 < scale < 2**31:
            y.shape[axis] = int(np.float32(size) * scale)


def _fill_in_shape(node: ir.Node, sizes: KnownSizes) -> None:
    """What onnx leaves unknown, though a rank or a channel count follows from the node."""
    x, y = node.inputs[0] if node.inputs else None, node.outputs[0]
    if node.op_type in CONVOLUTIONS:
        weight = node.inputs[1]
        if y.shape is None and weight is not None and weight.shape is not None:
            y.shape = ir.Shape([None] * len(weight.shape))
            if node.op_type == "Conv":
                y.shape[1] = weight.shape[0]
            elif isinstance(per_group := weight.shape[1], int):
                y.shape[1] = per_group * node.attributes.get_int("group", 1)
    elif node.op_type == "Gemm" and y.shape is None:
        weight, axis = node.inputs[1], 0 if node.attributes.get_int("transB", 0) else 1
        y.shape = ir.Shape([None, weight.shape[axis] if weight and weight.shape else None])
    elif node.op_type == "Flatten":
        y.shape = y.shape or ir.Shape([None, None])
        if x is not None and x.shape and node.attributes.get_int("axis", 1) == 1:
            y.shape[0] = x.shape[0]
    elif node.op_type in SIZED_BY_INPUT:
        wanted = partly_known(operand(node, SIZED_BY_INPUT[node.op_type]), sizes)
        if wanted is not None and wanted.ndim == 1:
            _size_from(node, list(wanted))


def _size_from(node: ir.Node, wanted: list[Size]) -> None:
    x, y = node.inputs[0], node.outputs[0]
    given = None if x is None or x.shape is None else list(x.shape)
    if node.op_type == "Reshape":
        y.shape = ir.Shape(_reshaped(given, wanted, node.attributes.get_int("allowzero", 0)))
    elif node.op_type == "Expand":
        if given is not None:
            rank = max(len(given), len(wanted))
            pairs = zip(*([1] * (rank - len(s)) + s for s in (given, wanted)), strict=True)
            y.shape = ir.Shape([_broadcast(a, b) for a, b in pairs])
    elif "axes" not in node.attributes and (
        node.attributes.get_string("keep_aspect_ratio_policy", "stretch") == "stretch"
    ):
        y.shape = ir.Shape(wanted)


def _broadcast(a: Size, b: Size) -> Size:
    if a == 1 or b == 1 or a == b:
        return b if a == 1 else a
    return a if isinstance(a, int) else b if isinstance(b, int) else UNKNOWN


def _reshaped(given: Sequence[Size] | None, wanted: list[Size], allow_zero: int) -> list[Size]:
    shape = [
        (given[axis] if given and axis < len(given) else UNKNOWN)
        if size == 0 and not allow_zero
        else size
        for axis, size in enumerate(wanted)
    ]
    if -1 not in shape:
        return shape
    others = [size for size in shape if size != -1]
    shape[shape.index(-1)] = UNKNOWN if given is None else quotient(given, others)
    return shape


def quotient(whole: Sequence[Size], part: Sequence[Size]) -> Size:
    """The product of `whole` over that of `part`, where named sizes cancel."""
    left = [size for size in whole if not isinstance(size, int)]
    if UNKNOWN in left or len(set(left)) < len(left):  # Some tools give all sizes one name.
        return UNKNOWN
    for size in part:
        if not isinstance(size, int):
            if size not in left:
                return UNKNOWN
            left.remove(size)
    above, below = (math.prod(s for s in group if isinstance(s, int)) for group in (whole, part))
    if below == 0 or above % below:
        return UNKNOWN
    if not left:
        return above // below
    return left[0] if len(left) == 1 and above == below else UNKNOWN


def partly_known(value: ir.Value | None, sizes: KnownSizes) -> Array | None:
    """An integer scalar or vector as an array of `Size`, if at least its length is known."""
    if value is None or value in sizes:
        return None if value is None else sizes[value]
    if value.dtype not in (ir.DataType.INT64, ir.DataType.INT32):
        return None
    if (shape := fixed_shape(value)) is None or len(shape) > 1 or math.prod(shape) > 64:
        return None
    known: Any = constant(value)
    return np.full(shape, UNKNOWN, object) if known is None else known.astype(object)
