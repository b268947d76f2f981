"""Moving the nodes of a branch or a loop's body into the graph around it."""

from collections.abc import Sequence

import onnx_ir as ir

from normfold.runtime.graph.builder import builder_before
from normfold.runtime.graph.edits import supersede
from normfold.runtime.graph.values import unique_name


def hoist_constants(body: ir.Graph, node: ir.Node) -> None:
    """Give a body's initializers to the graph that holds `node`."""
    graph = node.graph
    assert graph is not None
    for slot, value in enumerate(body.outputs):
        if value.is_initializer():  # A graph can return only what is its own.
            body.append(
                copy := ir.node("Identity", [value], outputs=[ir.val(f"{value.name}.copy")])
            )
            body.outputs[slot] = copy.outputs[0]
    for value in list(body.initializers.values()):
        assert value.name is not None
        del body.initializers[value.name]
        value.name = unique_name(value.name, graph.initializers)
        graph.initializers.add(value)


def splice(body: ir.Graph, node: ir.Node, arguments: Sequence[ir.Value] = ()) -> list[ir.Value]:
    """Move the nodes of a body that has no initializers in front of `node`. Returns its results."""
    given = dict(zip(body.inputs, arguments, strict=True))
    results, nodes = [given.get(value, value) for value in body.outputs], list(body)
    body.outputs.clear()
    for parameter, argument in given.items():
        parameter.replace_all_uses_with(argument)
    body.remove(nodes)
    node.prepend(nodes)
    return results


def replace_results(node: ir.Node, results: Sequence[ir.Value]) -> None:
    """Through copies, since one result may serve two outputs."""
    copies = [builder_before(node, str(value.name)).op("Identity", value) for value in results]
    for old, new in list(zip(node.outputs, copies, strict=True)):
        supersede(old, new)
