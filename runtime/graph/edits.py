"""Graph surgery that leaves no dead node or weight behind."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from normfold.runtime.graph.builder import builder_before
from normfold.runtime.graph.lineage import takes_over
from normfold.runtime.graph.values import is_read, op, unique_name
from normfold.runtime.graph.walk import subgraphs


def set_inputs(node: ir.Node, inputs: Sequence[ir.Value | None]) -> None:
    old = node.inputs
    node.resize_inputs(len(inputs))
    for slot, value in enumerate(inputs):
        node.replace_input_with(slot, value)
    discard(old)


def discard(values: Iterable[ir.Value | None]) -> None:
    """Remove those of the values that nothing reads, then whatever only they needed."""
    stack = list(values)
    while stack:
        value = stack.pop()
        if value is None or value.graph is None or is_read(value) or value.is_graph_input():
            continue
        if (node := value.producer()) is None:
            assert value.name is not None
            del value.graph.initializers[value.name]
            value.const_value = None  # Frees the weights now, not at the next garbage collection.
        elif not any(map(is_read, node.outputs)):
            stack.extend(node.inputs)
            for inner in (n for graph in subgraphs(node) for n in graph.all_nodes()):
                stack.extend(inner.inputs)
                inner.resize_inputs(0)
            value.graph.remove(node, safe=True)


def reconciled(inferred: ir.Shape | None, stated: ir.Shape | None) -> ir.Shape | None:
    """An output's shape: what inference found, filled in from what the model states."""
    if stated is None or (inferred is not None and len(inferred) != len(stated)):
        return inferred
    sizes = []
    for axis, said in enumerate(stated):
        found = ir.SymbolicDim(None) if inferred is None else inferred[axis]
        if isinstance(said, int):
            vague = not isinstance(found, int) and found.value is None
            sizes.append(said if vague and said >= 0 else found)
        else:
            sizes.append(found if isinstance(found, int) or said.value is None else said)
    return ir.Shape(sizes)


def supersede(old: ir.Value, new: ir.Value) -> None:
    """Put a value that now holds what `old` held in its place, under its name."""
    takes_over(new, old)
    new.metadata_props.update(old.metadata_props)
    if old.is_graph_output():
        new.shape, new.doc_string = reconciled(new.shape, old.shape), old.doc_string
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    discard([old])


def alias(old: ir.Value, same: ir.Value) -> None:
    """Read `same` wherever the equal `old` is read. An output keeps its name and a producer."""
    node = old.producer()
    assert node is not None
    for reader, slot in old.uses():
        reader.replace_input_with(slot, same)
    if not old.is_graph_output():
        discard([old])
    elif same.producer() is not None and same.graph is old.graph and not same.is_graph_output():
        supersede(old, same)
    elif op(node) != "Identity" or node.inputs[0] is not same:
        copy = builder_before(node).op("Identity", same, name=f"{old.name}.copy")
        copy.type = old.type
        supersede(old, copy)


def make_names_unique(model: ir.Model) -> None:
    """Rename later duplicates, never to a name in use. Omitted outputs stay nameless.

    onnx_ir's NameFixPass names those, which makes a norm compute them, and may hand one source
    tensor's name to another, which would pair the wrong layers.
    """
    graphs = list(model.graphs())
    nodes = [node for graph in graphs for node in graph]
    values = [*model.graph.inputs, *model.graph.outputs]
    values += [value for node in nodes for value in node.outputs]
    values += [v for graph in graphs for v in (*graph.inputs, *graph.initializers.values())]
    groups: list[Sequence[ir.Node | ir.Value]] = [nodes, list(dict.fromkeys(values))]
    for group in groups:
        taken, seen = {item.name for item in group}, set()
        for item in group:
            if item.name and item.name in seen:
                item.name = unique_name(item.name, taken)
                taken.add(item.name)
            seen.add(item.name)
