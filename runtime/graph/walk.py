"""Walks over a graph: its values, what its nodes read, and what a result depends on."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import onnx_ir as ir


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    graphs: list[ir.Graph] = []
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            graphs.append(attribute.as_graph())
        elif attribute.type == ir.AttributeType.GRAPHS:
            graphs.extend(attribute.as_graphs())
    return graphs


def values_of(graph: ir.Graph) -> list[ir.Value]:
    """The inputs, initializers and node outputs of a graph, each once, but not its subgraphs'."""
    results = (value for node in graph for value in node.outputs)
    return list(dict.fromkeys((*graph.inputs, *graph.initializers.values(), *results)))


def captured(node: ir.Node) -> Iterator[ir.Value]:
    """The outer values that a node's subgraphs read."""
    for body in subgraphs(node):
        used = [*(value for inner in body for value in reads(inner)), *body.outputs]
        yield from (value for value in used if value.graph is not body)


def reads(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and the values that it captures."""
    return [*(value for value in node.inputs if value is not None), *captured(node)]


def backward_slice(
    nodes: Sequence[ir.Node],
    results: Iterable[ir.Value],
    sources: Callable[[ir.Node], Iterable[ir.Value]] = reads,
) -> list[ir.Node]:
    """Those of the sorted nodes that the results depend on, in their order."""
    wanted, kept = set(results), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(sources(node))
            kept.append(node)
    return kept[::-1]
