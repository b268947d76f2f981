"""Commuting a scale and shift with an op of one input, where that is exact.

Given an affine on one side of the op, `commute` finds the one on the other side that has the same
effect: from input to output going `forward`, else from output to input.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.fold.affine import Affine, Reals, Refusal
from normfold.runtime.graph.channels import MOST_CHANNELS, follow_axis, follow_reshape, part_ranges
from normfold.runtime.graph.inference import Size
from normfold.runtime.graph.ops import RESHAPES
from normfold.runtime.graph.values import constant, extent, is_read, operand
from normfold.runtime.graph.windows import read_window

_RECTIFIERS = {"Abs", "LeakyRelu", "PRelu", "Relu"}
_NO_SHIFT = {*_RECTIFIERS, "ReduceSum"}
_NO_NEGATIVE_SCALE = {*_RECTIFIERS, "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin"}
_AVERAGES = {"AveragePool", "GlobalAveragePool", "ReduceMean", "Resize"}
_COPIES = {*RESHAPES, "Cast", "DepthToSpace", "Gather", "Pad", "Slice", "Transpose"}
COMMUTING = _NO_SHIFT | _NO_NEGATIVE_SCALE | _AVERAGES | _COPIES


def shape_of(value: ir.Value | None) -> Sequence[Size]:
    if value is None or value.shape is None:
        raise Refusal("the shapes on the way are not known")
    return value.shape.dims


def commute(node: ir.Node, affine: Affine, forward: bool) -> Affine:
    """The affine on the other side of a node of one of the `COMMUTING` types."""
    kind = node.op_type
    if kind in _NO_SHIFT and affine.shifts:
        raise Refusal(f"a shift cannot cross {kind}")
    if kind in _NO_NEGATIVE_SCALE and (affine.scale < 0).any():
        raise Refusal(f"a negative scale cannot cross {kind}")
    if (reason := _obstacle(node, affine, forward)) is not None:
        raise Refusal(reason)
    if kind in _RECTIFIERS:
        return affine
    x, y = shape_of(node.inputs[0]), shape_of(node.outputs[0])
    followed = ((axis, follow_axis(node, axis - len(x))) for axis in range(len(x)))
    pairs = [(axis, to + len(y)) for axis, to in followed if to is not None]
    places = dict(pairs) if forward else {to: axis for axis, to in pairs}
    old, new = (x, y) if forward else (y, x)
    if all(axis in places for axis in affine.axes):
        return affine.moved(places, len(new))
    if kind in RESHAPES:
        return _reshape(node, affine, old, new)
    if kind == "DepthToSpace" and not forward and affine.axes == [1]:
        block = node.attributes["blocksize"].as_int() ** 2
        if node.attributes.get_string("mode", "DCR") == "DCR":
            return affine.rearranged(lambda a: np.tile(a, (1, block, 1, 1)))
        return affine.rearranged(lambda a: np.repeat(a, block, axis=1))
    raise Refusal(f"{kind} {'cuts' if kind == 'Slice' else 'mixes'} its channels")


def _obstacle(node: ir.Node, affine: Affine, forward: bool) -> str | None:
    """Why this node is an exception to what its type allows."""
    kind, attributes = node.op_type, node.attributes
    if kind == "MaxPool" and any(map(is_read, node.outputs[1:])):
        return "the indices of the MaxPool are used"
    if affine.shifts and attributes.get_int("count_include_pad") and read_window(node).may_pad:
        return "the AveragePool counts its zero padding, which the shift would not reach"
    if attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize":
        return "the Resize may fill with a constant"
    if kind == "Pad":
        if (pads := constant(node.inputs[1])) is None:
            return "the padding is only known at run time"
        fills = attributes.get_string("mode", "constant") == "constant" and (pads > 0).any()
        fill = np.zeros(1) if operand(node, 2) is None else constant(node.inputs[2])
        if fills and (fill is None or fill.any() or affine.shifts):
            return "Pad fills with a constant, which the scale and shift would not reach"
    if kind == "Cast":
        types = [value.dtype for value in (*node.inputs, *node.outputs) if value and value.dtype]
        limits = [float(t.max) for t in types if t.is_floating_point() and t.itemsize > 1]
        if len(limits) < 2:
            return "a Cast rounds it"
        if forward and limits[1] < limits[0]:
            return "its input might not fit the narrower type of the Cast"
    return None


def _reshape(node: ir.Node, affine: Affine, old: Sequence[Size], new: Sequence[Size]) -> Affine:
    """The axes from the first that varies to the last are followed as one axis of channels."""
    first, last = affine.axes[0], affine.axes[-1] + 1
    span = [  # An unknown size between two varying axes gives 0, which cannot be followed.
        size if isinstance(size, int) else 0 if had == 1 else had
        for had, size in zip(affine.scale.shape[first:last], old[first:last], strict=True)
    ]
    if (index := follow_reshape(old[:first], math.prod(span), old[last:], new)) is None:
        raise Refusal(f"its channels cannot be followed through {node.op_type}")

    def move(array: Reals) -> Reals:
        spread = np.broadcast_to(array.reshape(array.shape[first:last]), span)
        return np.asarray(spread.ravel()[index])

    return affine.rearranged(move)


def part_of(affine: Affine, node: ir.Node, parts: Sequence[ir.Value | None], index: int) -> Affine:
    """An affine on the whole tensor of a Concat or Split, as seen by one of its parts."""
    axis = node.attributes.get_int("axis", 0) % affine.rank
    if axis not in affine.axes:
        return affine
    if not (part := _ranges(parts, axis)[index]):
        return Affine.of(1.0, 0.0, affine.rank)
    return affine.rearranged(lambda a: a.take(part, axis))


def whole_of(affine: Affine, node: ir.Node, parts: Sequence[ir.Value | None], index: int) -> Affine:
    """An affine on one part of a Concat or Split, as one on the whole that spares the others."""
    axis = node.attributes.get_int("axis", 0) % affine.rank
    ranges, shape = _ranges(parts, axis), list(affine.scale.shape)
    shape[axis] = ranges[-1].stop
    if not 0 < math.prod(shape) <= MOST_CHANNELS:
        raise Refusal(f"its channels cannot be followed through {node.op_type}")
    scale, shift = np.ones(shape), np.zeros(shape)
    part = (*[slice(None)] * axis, slice(ranges[index].start, ranges[index].stop))
    scale[part], shift[part] = affine.scale, affine.shift
    return Affine.of(scale, shift, affine.rank)


def _ranges(parts: Sequence[ir.Value | None], axis: int) -> list[range]:
    if (ranges := part_ranges([extent(part, axis) for part in parts])) is None:
        raise Refusal("the sizes of the joined parts are not known")
    return ranges


def for_operand(affine: Affine, value: ir.Value | None) -> Affine:
    """An affine on the result of a broadcasting op, as one on an operand."""
    shape = shape_of(value)
    lacking = affine.rank - len(shape)
    if any(a < lacking or shape[a - lacking] != affine.scale.shape[a] for a in affine.axes):
        raise Refusal("an operand on the way is broadcast over its channels")
    return affine.rearranged(lambda a: a.reshape(a.shape[lacking:]))
