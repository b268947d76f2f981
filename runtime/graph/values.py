"""Small questions and edits that every pass over an IR graph needs."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from normfold.runtime.base.types import Array

OPSET = 20
"""The canonical opset: the first with Gelu. A newer source keeps its own."""

IR_VERSION = 10
"""The first with metadata on values and nodes."""


def constant(value: ir.Value | None) -> Array | None:
    """The array that a value always holds, in its own dtype. It may be read-only."""
    if value is None or value.is_graph_input():  # A caller can override an input.
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def add_constant(
    graph: ir.Graph, name: str, data: ArrayLike, dtype: ir.DataType | None = None
) -> ir.Value:
    """A new initializer, under a name that no other initializer of the graph has."""
    array = np.asarray(data, None if dtype is None else dtype.numpy(), order="C")
    if name in graph.initializers:
        name = f"{name}.{len(graph.initializers)}"
        while name in graph.initializers:
            name += "_"
    tensor = ir.tensor(array, name=name)
    value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def pads_of_all_axes(rank: int, axes: ArrayLike, pads: ArrayLike) -> Array:
    """For a Pad with no `axes` input, which ONNX Runtime forgets when it moves a Transpose."""
    whole = np.zeros((2, rank), np.int64)
    whole[:, np.asarray(axes, np.int64)] = np.reshape(pads, (2, -1))
    return whole.ravel()


def label(node: ir.Node) -> str:
    """What messages call a node: its name or, where it has none, its first output's."""
    return node.name or node.outputs[0].name or node.op_type


def initializer_to_input(graph: ir.Graph, name: str) -> None:
    """Drop an initializer's data, so that it must be fed."""
    value = graph.initializers.pop(name)
    value.const_value = None
    if not value.is_graph_input():
        graph.inputs.append(value)


def weights(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for graph in model.graphs():
        yield from (v.const_value for v in graph.initializers.values() if v.const_value is not None)
