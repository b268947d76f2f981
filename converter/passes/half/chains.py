"""Following a tensor through the ops around it."""

import math
from collections.abc import Collection, Iterable

import onnx_ir as ir

from normfold.converter.passes.half.operands import is_float
from normfold.runtime.graph.ops import GLOBAL_POOLS, MOVES_DATA
from normfold.runtime.graph.values import constant, ints, is_constant, op, operands, sizes

PLAIN = MOVES_DATA | set(
    "Abs Add Cast Ceil Clip Div Floor Max Min Mod Mul Neg Round Sub Sum Where".split()
)
"""Moves of data and simple arithmetic, which hand on whatever precision they are given."""


def computed_floats(node: ir.Node) -> list[ir.Value]:
    return [x for x in operands(node) if is_float(x) and not is_constant(x)]


def upstream(values: Iterable[ir.Value], through: Collection[str]) -> list[ir.Node]:
    """The nodes that make these float tensors, for as long as they are of the given types."""
    found: dict[ir.Node, None] = {}
    stack = list(values)
    while stack:
        node = stack.pop().producer()
        if node is not None and node not in found and op(node) in through:
            found[node] = None
            stack += computed_floats(node)
    return list(found)


def scalar(value: ir.Value | None) -> float | None:
    """The number that a constant of one element holds."""
    array = constant(value)
    return float(array.item()) if array is not None and array.size == 1 else None


def squared(node: ir.Node | None) -> ir.Value | None:
    """The tensor that a node squares."""
    if node is not None and op(node) == "Mul" and node.inputs[0] is node.inputs[1]:
        return node.inputs[0]
    return node.inputs[0] if node and op(node) == "Pow" and scalar(node.inputs[1]) == 2 else None


def summed_axes(node: ir.Node) -> tuple[int, ...] | None:
    """Those along which a reduction, a global pool or a running sum works, from the front."""
    if (shape := sizes(node.inputs[0])) is None:
        return None
    if op(node) in GLOBAL_POOLS:
        return tuple(range(2, len(shape)))
    if (axes := ints(node, 1)) is None or not shape:
        return None
    if not axes and not node.attributes.get_int("noop_with_empty_axes", 0):
        return tuple(range(len(shape)))
    return tuple(sorted({axis % len(shape) for axis in axes}))


def summed_count(node: ir.Node) -> int | None:
    """How many numbers go into each of its results, where that is fixed."""
    axes, shape = summed_axes(node), sizes(node.inputs[0]) or ()
    return None if axes is None else math.prod(shape[axis] or 0 for axis in axes) or None
