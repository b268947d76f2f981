"""Where an axis of a tensor, such as its channels or its samples, goes through an op.

This is geometry alone. Whether a factor or a shift may cross the op is for each pass to judge.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.types import Array
from normfold.runtime.graph import ops
from normfold.runtime.graph.inference import Size, quotient
from normfold.runtime.graph.values import constant, extent, ints, op, operand, rank

MOST_CHANNELS = 1 << 22
"""Channels are followed one by one, so beyond this many it would take too much memory."""


def follow_axis(node: ir.Node, axis: int) -> int | None:
    """The axis of the outputs at which an axis of the first input arrives whole.

    Slice i along the one then depends on no other slice of that input than slice i along the other.
    None if the op mixes, cuts or drops the axis, or if that cannot be told. Both axes count from
    the end, as in broadcasting, so that a rank is needed only where the op counts from the front.
    """
    rule = _RULES.get(op(node))
    return None if rule is None else rule(node, axis)


def from_end(axes: Sequence[int] | None, dimensions: int | None) -> list[int] | None:
    """The axes as negative numbers; None if they, or a rank that they need, are unknown."""
    if axes is None:
        return None
    if not dimensions:
        return list(axes) if all(axis < 0 for axis in axes) else None
    return [axis % dimensions - dimensions for axis in axes]


def sliced_axes(node: ir.Node) -> list[int] | None:
    """The axes that a Slice cuts, from the end."""
    if operand(node, 3) is not None:
        return from_end(ints(node, 3), rank(node.inputs[0]))
    count = extent(node.inputs[1], 0)
    return None if count is None else from_end(range(count), rank(node.inputs[0]))


def _unless_among(axis: int, touched: Sequence[int] | None) -> int | None:
    return None if touched is None or axis in touched else axis


def _leading(count: int) -> Callable[[ir.Node, int], int | None]:
    """For an op that works on all but the first `count` axes."""

    def rule(node: ir.Node, axis: int) -> int | None:
        kernel = node.attributes.get_ints("kernel_shape")
        dimensions = len(kernel) + 2 if kernel else rank(node.inputs[0])
        return axis if dimensions is not None and axis + dimensions < count else None

    return rule


def _along(default: int) -> Callable[[ir.Node, int], int | None]:
    """For an op that works along the one axis that its attribute names."""

    def rule(node: ir.Node, axis: int) -> int | None:
        named = node.attributes.get_int("axis", default)
        return _unless_among(axis, from_end([named], rank(node.inputs[0])))

    return rule


def _layer_norm(node: ir.Node, axis: int) -> int | None:
    first = from_end([node.attributes.get_int("axis", -1)], rank(node.inputs[0]))
    return axis if first and axis < first[0] else None


def _transpose(node: ir.Node, axis: int) -> int | None:
    order = node.attributes.get_ints("perm") or range(rank(node.inputs[0]) or 0)[::-1]
    return list(order).index(axis % len(order)) - len(order) if order else None


def _without(axis: int, removed: Sequence[int] | None) -> int | None:
    if removed is None or axis in removed:
        return None
    return axis + sum(other > axis for other in removed)


def _reduce(node: ir.Node, axis: int) -> int | None:
    axes = from_end(ints(node, 1), rank(node.inputs[0]))
    if axes == []:
        return axis if node.attributes.get_int("noop_with_empty_axes", 0) else None
    keeps = node.attributes.get_int("keepdims", 1)
    return _unless_among(axis, axes) if keeps else _without(axis, axes)


def _squeeze(node: ir.Node, axis: int) -> int | None:
    return _without(axis, from_end(ints(node, 1) or None, rank(node.inputs[0])))


def _unsqueeze(node: ir.Node, axis: int) -> int | None:
    if (added := from_end(ints(node, 1), rank(node.outputs[0]))) is None:
        return None
    return [place for place in range(axis - len(added), 0) if place not in added][axis]


def _gather(node: ir.Node, axis: int) -> int | None:
    """The axes of the indices replace the gathered one."""
    gathered = from_end([node.attributes.get_int("axis", 0)], rank(node.inputs[0]))
    if gathered is None or axis == gathered[0] or (added := rank(node.inputs[1])) is None:
        return None
    return axis if axis > gathered[0] else axis + 1 - added


def _pad(node: ir.Node, axis: int) -> int | None:
    if (pads := ints(node, 1)) is None:
        return None
    count = len(pads) // 2
    if (axes := from_end(ints(node, 3, range(-count, 0)), rank(node.inputs[0]))) is None:
        return None
    return _unless_among(axis, [a for k, a in enumerate(axes) if pads[k] or pads[count + k]])


def _resize(node: ir.Node, axis: int) -> int | None:
    x, attributes = node.inputs[0], node.attributes
    if attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    if operand(node, 2) is None:
        size = extent(x, axis)
        return axis if size is not None and size == extent(node.outputs[0], axis) else None
    if (scales := constant(node.inputs[2])) is None:
        return None
    if (axes := from_end(attributes.get_ints("axes", range(-scales.size, 0)), rank(x))) is None:
        return None
    # A scale of 1.1 may keep a size, but not the values.
    return _unless_among(axis, [a for a, scale in zip(axes, scales, strict=True) if scale != 1])


_RULES: dict[str | None, Callable[[ir.Node, int], int | None]] = {
    **dict.fromkeys(ops.ELEMENTWISE, lambda node, axis: axis),
    **dict.fromkeys(ops.POOLS | ops.GLOBAL_POOLS, _leading(2)),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), _leading(2)),
    **dict.fromkeys((*ops.CONVOLUTIONS, "DepthToSpace", "SpaceToDepth"), _leading(1)),
    **dict.fromkeys(ops.REDUCTIONS, _reduce),
    **dict.fromkeys(("LogSoftmax", "Softmax"), _along(-1)),
    **dict.fromkeys(("Concat", "Split"), _along(0)),
    "Gather": _gather,
    "LayerNormalization": _layer_norm,
    "Pad": _pad,
    "Resize": _resize,
    "Slice": lambda node, axis: _unless_among(axis, sliced_axes(node)),
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}


def follow_reshape(
    before: Sequence[Size], channels: int, after: Sequence[Size], new: Sequence[Size]
) -> Array | None:
    """The channel of each element, once a tensor shaped (*before, channels, *after) is reshaped.

    The result has the rank of `new`, and size 1 along the axes where the channel does not change.
    Places in memory are counted from whichever end has known sizes; None if neither has.
    """
    index = _from_back(after, channels, new) if channels else None
    return _from_front(before, channels, new) if channels and index is None else index


def _from_back(after: Sequence[Size], channels: int, new: Sequence[Size]) -> Array | None:
    run = quotient(after, [])  # This many neighbours in memory share a channel.
    if not isinstance(run, int) or run == 0:
        return None
    shape, stride, count = [1] * len(new), 1, 1
    for axis in reversed(range(len(new))):
        if not isinstance(size := new[axis], int) or size <= 0:
            return None
        if count == 1 and run % (stride * size) == 0:
            stride *= size
        else:
            shape[axis], count = size, count * size
        if count > MOST_CHANNELS:
            return None
        if stride * count % (run * channels) == 0:
            return (np.arange(count) * stride // run % channels).reshape(shape)
    return None


def _from_front(before: Sequence[Size], channels: int, new: Sequence[Size]) -> Array | None:
    start = next((k for k in range(len(new)) if quotient(before, new[:k]) == 1), len(new))
    shape = [1] * len(new)
    for axis in range(start, len(new)):
        if not isinstance(size := new[axis], int):
            return None
        shape[axis] = size
        if not 0 < (count := math.prod(shape)) <= MOST_CHANNELS:
            return None
        if count % channels == 0:
            return (np.arange(count) // (count // channels)).reshape(shape)
    return None


def part_ranges(lengths: Sequence[int | None]) -> list[range] | None:
    """Where each part of a Concat or Split lies along the whole; None if a length is unknown."""
    ranges = [range(0)]
    for length in lengths:
        if length is None:
            return None
        ranges.append(range(ranges[-1].stop, ranges[-1].stop + length))
    return ranges[1:]
