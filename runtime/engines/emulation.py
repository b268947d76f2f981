"""Running float16 graphs in float32, with float16's rounding and range where that is wanted.

ONNX Runtime's own float16 path computes whole stretches in float32, which hides overflow. Here
every float16 result is rounded through a pair of Casts instead.
"""

from collections.abc import Iterator, Mapping

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass, ShapeInferencePass

HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision")

# These return some of the numbers that they are given, so there is nothing to round.
_EXACT = frozenset(
    "Abs Concat Constant DepthToSpace Expand Flatten Gather GlobalMaxPool Identity Max MaxPool Min "
    "Neg Pad Relu Reshape Slice SpaceToDepth Split Squeeze Tile Transpose Unsqueeze Where".split()
)


def _scopes(model: ir.Model) -> Iterator[ir.Graph]:
    yield from model.graphs()
    for function in model.functions.values():
        yield function.graph
        yield from function.subgraphs()


def _values(graph: ir.Graph) -> Iterator[ir.Value]:
    yield from graph.inputs
    yield from graph.initializers.values()
    for node in graph:
        yield from node.outputs


def dtypes(model: ir.Model) -> set[ir.DataType]:
    """Every type that the model declares, stores or casts to."""
    found: set[ir.DataType] = set()
    for graph in _scopes(model):
        found.update(value.dtype for value in _values(graph) if value.dtype is not None)
        for node in graph:
            found.update(filter(None, map(_type_in, node.attributes.values())))
    return found


def uses_half(model: ir.Model) -> bool:
    return not dtypes(model).isdisjoint(HALVES)


def _type_in(attribute: ir.Attr) -> ir.DataType | None:
    if attribute.is_ref():
        return None
    if attribute.type == ir.AttributeType.TENSOR:
        return attribute.as_tensor().dtype
    if attribute.type == ir.AttributeType.INT and attribute.name in _TYPE_ATTRIBUTES:
        return next((kind for kind in ir.DataType if kind == attribute.as_int()), None)
    return None


def retype(model: ir.Model, changes: Mapping[ir.DataType, ir.DataType]) -> None:
    """Replace types throughout, inputs and outputs included."""

    def cast(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        wanted = changes[tensor.dtype]
        shape = ir.Shape(tensor.shape.numpy())
        # Lazy, so that a second copy of all the weights is never held at once.
        return ir.LazyTensor(
            lambda: ir.tensor(tensor.numpy().astype(wanted.numpy())),
            wanted,
            shape,
            name=tensor.name,
        )

    def changed(kind: ir.TypeProtocol) -> ir.TypeProtocol:
        if isinstance(kind, ir.SequenceType | ir.OptionalType):
            return type(kind)(changed(kind.elem_type))
        assert kind.dtype is not None
        return ir.TensorType(changes[kind.dtype])

    for graph in _scopes(model):
        for value in _values(graph):
            if value.const_value is not None and value.const_value.dtype in changes:
                value.const_value = cast(value.const_value)
            if value.type is not None and value.dtype in changes:
                value.type = changed(value.type)  # A new object: clones share the old one.
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if (kind := _type_in(attribute)) is None or kind not in changes:
                    continue
                if attribute.type == ir.AttributeType.TENSOR:
                    node.attributes[name] = ir.AttrTensor(name, cast(attribute.as_tensor()))
                else:
                    node.attributes[name] = ir.AttrInt64(name, changes[kind])


def widen(model: ir.Model, rounding: bool = False) -> None:
    """Turn float16 and bfloat16 into float32; with `rounding`, keep their effect on each result."""
    if not uses_half(model):
        return
    narrow: list[tuple[ir.Value, ir.DataType]] = []
    if rounding:
        InlinePass()(model)
        if any(v.dtype is None and v.name for g in model.graphs() for v in _values(g)):
            ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
        for graph in model.graphs():
            narrow += _rounded_values(graph)
    retype(model, dict.fromkeys(HALVES, ir.DataType.FLOAT))
    for value, kind in narrow:
        _round(value, kind)
    if narrow:
        NameFixPass()(model)


def _rounded_values(graph: ir.Graph) -> Iterator[tuple[ir.Value, ir.DataType]]:
    for node in graph:
        for value in node.outputs:
            if value.type is None and node.domain and node.inputs and node.inputs[0] is not None:
                value.type = node.inputs[0].type  # Inference knows nothing of a custom op.
            if not value.name or node.op_type in _EXACT:
                continue
            if isinstance(value.type, ir.TensorType) and value.type.dtype in HALVES:
                yield value, value.type.dtype


def _round(value: ir.Value, kind: ir.DataType) -> None:
    """The rounded value takes the name, so that it is the one a caller fetches."""
    node, name = value.producer(), value.name
    assert node is not None and node.graph is not None
    down = ir.node("Cast", [None], {"to": int(kind)})
    up = ir.node("Cast", down.outputs, {"to": int(ir.DataType.FLOAT)})
    rounded = up.outputs[0]
    rounded.type, rounded.shape = value.type, value.shape
    value.name, down.outputs[0].name, rounded.name = f"{name}#exact", f"{name}#half", name
    value.replace_all_uses_with(rounded, replace_graph_outputs=True)
    down.replace_input_with(0, value)
    node.graph.insert_after(node, [down, up])
