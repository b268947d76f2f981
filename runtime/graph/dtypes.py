"""The element types in a model, and changing them throughout."""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from normfold.runtime.graph.array_casts import cast_array
from normfold.runtime.graph.walk import values_of

HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
TO_FLOAT32 = dict.fromkeys((*HALVES, ir.DataType.DOUBLE), ir.DataType.FLOAT)

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision")


def _scopes(model: ir.Model) -> Iterator[ir.Graph]:
    yield from model.graphs()
    for function in model.functions.values():
        yield function.graph
        yield from function.subgraphs()


def dtypes(model: ir.Model) -> set[ir.DataType]:
    """Every type that the model declares, stores or casts to."""
    found: set[ir.DataType] = set()
    for graph in _scopes(model):
        found.update(value.dtype for value in values_of(graph) if value.dtype is not None)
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
            lambda: ir.tensor(cast_array(tensor.numpy(), wanted.numpy())),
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
        for value in values_of(graph):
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
