"""Calling nodes and tensors by the names that the user's model has.

A pass names what it makes or changes by adding a suffix to the name of what it stands for, as in
`y.scaled` or `norm.Mul`. Reports must take that off again: the user cannot look such a name up.
"""

import onnx_ir as ir

from normfold.runtime.graph.values import label
from normfold.runtime.graph.walk import values_of

_META = "normfold.source_names"


def remember_names(model: ir.Model) -> None:
    """Take the present names for the source's, unless that has been done before.

    A node with no name gets its first output's, so that `label` survives a renaming of that.
    """
    if _META in model.graph.meta:
        return
    graphs = list(model.graphs())
    names = {node.name for graph in graphs for node in graph}
    for node in (node for graph in graphs for node in graph):
        if not node.name and label(node) not in names:
            node.name = label(node)
            names.add(node.name)
    names.update(value.name for graph in graphs for value in values_of(graph))
    for graph in graphs:
        graph.meta[_META] = names


def source_name(item: ir.Node | ir.Value) -> str:
    """The name of the source's node or tensor that this one stands for."""
    name = stem = label(item) if isinstance(item, ir.Node) else str(item.name)
    names = () if item.graph is None else item.graph.meta.get(_META, ())
    while stem and stem not in names:
        stem = stem.rpartition(".")[0]
    return stem or name
