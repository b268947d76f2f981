"""Reading and replacing the float constants of a node."""

import onnx_ir as ir

from normfold.converter.passes.half.operands import half_inputs
from normfold.runtime.base.types import Array
from normfold.runtime.graph.edits import discard
from normfold.runtime.graph.values import add_constant, constant


def set_input(node: ir.Node, slot: int, value: ir.Value) -> None:
    old = node.inputs[slot]
    node.replace_input_with(slot, value)
    discard([old])


def replace_constant(node: ir.Node, slot: int, array: Array) -> None:
    """Give a node new float32 numbers for an operand, which others may share."""
    old = node.inputs[slot]
    assert old is not None and node.graph is not None
    set_input(node, slot, add_constant(node.graph, f"{old.name}.safe", array, old.dtype))


def float_constants(node: ir.Node) -> list[tuple[int, Array]]:
    arrays = ((slot, constant(node.inputs[slot])) for slot in half_inputs(node))
    return [(slot, array) for slot, array in arrays if array is not None and array.size]
