"""Retyping a float32 graph to float16, with a Cast wherever the two precisions meet."""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from normfold.converter.passes.half.bounds import fit_constants
from normfold.converter.passes.half.operands import half_inputs, half_outputs, is_float
from normfold.converter.passes.half.report import Repair
from normfold.runtime.graph.array_casts import cast_array
from normfold.runtime.graph.builder import builder_after
from normfold.runtime.graph.edits import alias
from normfold.runtime.graph.values import unique_name
from normfold.runtime.graph.walk import subgraphs, values_of

HALF, SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT
_SUFFIXES = {HALF: "half", SINGLE: "float"}
# Ops whose output type is an attribute.
_TYPE_ATTRIBUTES = {"Cast": "to", "DequantizeLinear": "output_dtype"}


def drop_float_casts(model: ir.Model) -> None:
    """Remove the casts from float32 to float32 that widening a mixed model leaves."""
    for node in list(model.graph.all_nodes()):
        if node.op_type == "Cast" and is_float(x := node.inputs[0]) and is_float(node.outputs[0]):
            assert x is not None
            alias(node.outputs[0], x)


def fit_and_cast(
    model: ir.Model, wide: Collection[ir.Node], interface: Mapping[str | None, ir.DataType]
) -> list[Repair]:
    """`cast_to_half`, once bounds and epsilons have been fitted to float16."""
    nodes = [node for node in model.graph.all_nodes() if node not in wide]
    repairs = [repair for node in nodes for repair in fit_constants(node)]
    cast_to_half(model, wide, interface)
    return repairs


def cast_to_half(
    model: ir.Model, wide: Collection[ir.Node], interface: Mapping[str | None, ir.DataType]
) -> None:
    """Make every node float16 but those in `wide`.

    `interface` gives, by name, the type of each input and output that is not to be float32.
    Tensors keep their names; a second copy in another precision gets a suffix.
    """
    made = {value: interface.get(value.name, SINGLE) for value in model.graph.inputs}
    returned = {value: interface.get(value.name, SINGLE) for value in model.graph.outputs}
    read: dict[tuple[ir.Node, int], ir.DataType] = {}
    for node in model.graph.all_nodes():
        if node in wide or _returns_wide(node, wide):
            continue
        read.update({(node, slot): HALF for slot in half_inputs(node)})
        made.update({node.outputs[slot]: HALF for slot in half_outputs(node)})
        for graph in subgraphs(node):
            made.update({value: HALF for value in graph.inputs if is_float(value)})
            returned.update({value: HALF for value in graph.outputs if is_float(value)})
        attribute = _TYPE_ATTRIBUTES.get(node.op_type)
        if attribute and attribute in node.attributes and is_float(node.outputs[0]):
            node.attributes[attribute] = ir.AttrInt64(attribute, HALF)

    graphs = list(model.graphs())
    values = [(graph, value) for graph in graphs for value in values_of(graph)]
    names = {value.name for _, value in values}
    for graph, value in values:
        if not is_float(value):
            continue
        readers: dict[ir.DataType, list[tuple[ir.Node, int]]] = {}
        for user, slot in value.uses():
            readers.setdefault(read.get((user, slot), SINGLE), []).append((user, slot))
        leaves_as = returned.get(value, SINGLE) if value.is_graph_output() else None
        if value.is_initializer() and not value.is_graph_input():
            _retype_constant(graph, value, readers, leaves_as, names)
        else:
            _retype_result(graph, value, made.get(value, SINGLE), readers, leaves_as, names)


def _returns_wide(node: ir.Node, wide: Collection[ir.Node]) -> bool:
    """A branch hands on a float32 result of its arms as it is."""
    arms = subgraphs(node) if node.op_type == "If" else ()
    return any(is_float(y) and y.producer() in wide for arm in arms for y in arm.outputs)


def _retype_constant(
    graph: ir.Graph,
    value: ir.Value,
    readers: dict[ir.DataType, list[tuple[ir.Node, int]]],
    leaves_as: ir.DataType | None,
    names: set[str | None],
) -> None:
    assert value.const_value is not None
    source = value.const_value
    own = leaves_as or (HALF if HALF in readers else SINGLE)
    for dtype in {own, *readers}:
        copy = value
        if dtype != own:
            copy = ir.Value(name=_twin_name(value, dtype, names), shape=value.shape)
        copy.type = ir.TensorType(dtype)
        # Only comparisons are left with bounds that overflow.
        copy.const_value = ir.tensor(cast_array(source.numpy(), dtype.numpy()), name=copy.name)
        if copy is not value:
            graph.register_initializer(copy)
            for user, slot in readers[dtype]:
                user.replace_input_with(slot, copy)


def _retype_result(
    graph: ir.Graph,
    value: ir.Value,
    own: ir.DataType,
    readers: dict[ir.DataType, list[tuple[ir.Node, int]]],
    leaves_as: ir.DataType | None,
    names: set[str | None],
) -> None:
    value.type = ir.TensorType(own)
    for dtype in sorted({*readers, leaves_as or own} - {own}):
        twin = ir.Value(type=ir.TensorType(dtype), shape=value.shape)
        if dtype == leaves_as and value.producer():  # Users fetch outputs by name.
            twin.name, value.name = value.name, _twin_name(value, own, names)
            twin.metadata_props.update(value.metadata_props)
            twin.doc_string = value.doc_string
        else:
            twin.name = _twin_name(value, dtype, names)
        builder_after(value).node("Cast", [value], [twin], f"{twin.name}.cast", to=int(dtype))
        for user, slot in readers.get(dtype, ()):
            user.replace_input_with(slot, twin)
        if dtype == leaves_as:
            for position, output in enumerate(graph.outputs):
                if output is value:
                    graph.outputs[position] = twin


def _twin_name(value: ir.Value, dtype: ir.DataType, names: set[str | None]) -> str:
    name = unique_name(f"{value.name}.{_SUFFIXES.get(dtype, dtype.name.lower())}", names)
    names.add(name)
    return name
