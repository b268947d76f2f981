"""Reading a node's operands and a value's contents, sizes and uses."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from normfold.runtime.base.types import Array

OPSET = 20
"""The canonical opset: the first with Gelu. A newer source keeps its own."""

IR_VERSION = 10
"""The first with metadata on values and nodes."""


def op(node: ir.Node | None) -> str | None:
    """The type of a standard op; None for a custom one, which may share its name."""
    return node.op_type if node is not None and node.domain == "" else None


def operand(node: ir.Node, slot: int) -> ir.Value | None:
    return node.inputs[slot] if slot < len(node.inputs) else None


def maker(value: ir.Value | None) -> ir.Node | None:
    return None if value is None else value.producer()


def operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that are present."""
    return [value for value in node.inputs if value is not None]


def attribute(node: ir.Node, name: str, default: Any) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def use_count(value: ir.Value) -> int:
    """How many node inputs read a value.

    The public `uses()` copies them all, which is quadratic for a constant that thousands of nodes
    share. This is the one place that reads onnx-ir's private field; its version is capped for it.
    """
    return len(value._uses)


def is_read(value: ir.Value) -> bool:
    return use_count(value) > 0 or value.is_graph_output()


def rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def sizes(value: ir.Value | None) -> tuple[int | None, ...] | None:
    """The shape, with None for each size that is not fixed; None if even the rank is unknown."""
    if value is None or value.shape is None:
        return None
    return tuple(size if isinstance(size, int) and size >= 0 else None for size in value.shape)


def fixed_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    """The shape, if every size is a number."""
    shape = None if value is None else value.shape
    return shape.numpy() if shape is not None and shape.is_static() else None


def extent(value: ir.Value | None, axis: int) -> int | None:
    """The size of an axis, where it exists and is fixed."""
    shape = sizes(value) or ()
    return shape[axis] if -len(shape) <= axis < len(shape) else None


def origin(value: ir.Value | None, through: Collection[str]) -> ir.Value | None:
    """The value behind a chain of the ops `through`, following each one's first input."""
    while (node := maker(value)) is not None and op(node) in through:
        value = node.inputs[0]
    return value


def is_constant(value: ir.Value | None) -> bool:
    """Whether `constant` has an array for a value. No weight is loaded to find out."""
    return _tensor(value) is not None


def _tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    if value is None or value.is_graph_input():  # A caller can override an input.
        return None
    return ir.convenience.get_const_tensor(value)


def constant(value: ir.Value | None) -> Array | None:
    """The array that a value always holds, in its own dtype. It may be read-only."""
    tensor = _tensor(value)
    return None if tensor is None else tensor.numpy()


def ints(node: ir.Node, slot: int, default: Iterable[int] = ()) -> list[int] | None:
    """The integers that an input lists: `default` if it is left out, None if it is computed."""
    if (value := operand(node, slot)) is None:
        return list(default)
    array = constant(value)
    return None if array is None else [int(number) for number in array.flat]


def unique_name(name: str, taken: Collection[str | None]) -> str:
    """`name` or, if that is empty or taken, one that starts with it."""
    if name and name not in taken:
        return name
    name = f"{name}.{len(taken)}"
    while name in taken:
        name += "_"
    return name


def add_constant(
    graph: ir.Graph, name: str, data: ArrayLike, dtype: ir.DataType | None = None
) -> ir.Value:
    """A new initializer, under a name that no other initializer of the graph has."""
    array = np.asarray(data, None if dtype is None else dtype.numpy(), order="C")
    name = unique_name(name, graph.initializers)
    tensor = ir.tensor(array, name=name)
    value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def pads_of_all_axes(rank: int, axes: ArrayLike, pads: ArrayLike) -> Array:
    """Pads that need no `axes` input, which ONNX Runtime forgets when it moves a Transpose."""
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
