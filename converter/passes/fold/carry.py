"""Carrying a scale and shift across an op with one tensor in and one out, where that is exact.

Each rule takes an affine on one side of the op and gives the one on the other side that has the
same effect: from input to output going `forward`, else from output to input.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.fold.affine import Affine, Reals, Refusal
from normfold.runtime.graph.edits import is_read, operand
from normfold.runtime.graph.inference import Size, quotient
from normfold.runtime.graph.values import constant
from normfold.runtime.graph.windows import read_window

Carry = Callable[[ir.Node, Affine, bool], Affine]

_LARGEST = 1 << 22


def shape_of(value: ir.Value | None) -> Sequence[Size]:
    if value is None or value.shape is None:
        raise Refusal("the shapes on the way are not known")
    return value.shape.dims


def _sides(node: ir.Node, forward: bool) -> tuple[Sequence[Size], Sequence[Size]]:
    x, y = shape_of(node.inputs[0]), shape_of(node.outputs[0])
    return (x, y) if forward else (y, x)


def _axes(node: ir.Node, slot: int, rank: int) -> list[int] | None:
    """The axes that an input lists; None if it is left out."""
    if (value := operand(node, slot)) is None:
        return None
    if (axes := constant(value)) is None:
        raise Refusal(f"the axes of the {node.op_type} are only known at run time")
    return [int(axis) % rank for axis in axes.flat]


def _require_no_shift(node: ir.Node, affine: Affine) -> None:
    if affine.shifts:
        raise Refusal(f"a shift cannot cross {node.op_type}")


def _require_no_negative(node: ir.Node, affine: Affine) -> None:
    if (affine.scale < 0).any():
        raise Refusal(f"a negative scale cannot cross {node.op_type}")


def _transpose(node: ir.Node, affine: Affine, forward: bool) -> Affine:
    order = node.attributes.get_ints("perm") or range(affine.rank)[::-1]
    return affine.rearranged(lambda a: a.transpose(order if forward else np.argsort(order)))


def _reshape(node: ir.Node, affine: Affine, forward: bool) -> Affine:
    """Follow the varying axes by their place in memory, counted from whichever end is known."""
    old, new = _sides(node, forward)
    if not affine.axes:
        return affine.rearranged(lambda a: a.reshape([1] * len(new)))
    first, last = affine.axes[0], affine.axes[-1] + 1
    span = [  # An unknown size between two varying axes gives 0, which is refused below.
        size if isinstance(size, int) else 0 if had == 1 else had
        for had, size in zip(affine.scale.shape[first:last], old[first:last], strict=True)
    ]
    period = math.prod(span)
    found = _from_back(old[last:], period, new) or _from_front(old[:first], period, new)
    if found is None:
        raise Refusal(f"its channels cannot be followed through {node.op_type}")
    index, shape = found

    def move(array: Reals) -> Reals:
        spread = np.broadcast_to(array.reshape(array.shape[first:last]), span)
        return spread.ravel()[index].reshape(shape)

    return affine.rearranged(move)


Placing = tuple[np.ndarray, list[int]]
"""For each element of the new affine, its place in the old one; and the new one's shape."""


def _from_back(inner: Sequence[Size], period: int, new: Sequence[Size]) -> Placing | None:
    run = quotient(inner, [])  # This many neighbours in memory share a scale.
    if not isinstance(run, int) or run * period == 0:
        return None
    shape, stride, count = [1] * len(new), 1, 1
    for axis in reversed(range(len(new))):
        size = new[axis]
        if not isinstance(size, int) or not count * size > 0:
            return None
        if count == 1 and run % (stride * size) == 0:
            stride *= size
        else:
            shape[axis], count = size, count * size
        if stride * count % (run * period) == 0:
            return None if count > _LARGEST else (np.arange(count) * stride // run % period, shape)
    return None


def _from_front(outer: Sequence[Size], period: int, new: Sequence[Size]) -> Placing | None:
    start = next((k for k in range(len(new)) if quotient(outer, new[:k]) == 1), None)
    if start is None or period == 0:
        return None
    shape, count = [1] * len(new), 1
    for axis in range(start, len(new)):
        if not isinstance(size := new[axis], int) or not 0 < count * size <= _LARGEST:
            return None
        shape[axis], count = size, count * size
        if count % period == 0:
            return np.arange(count) // (count // period), shape
    return None


def _squeeze(node: ir.Node, affine: Affine, forward: bool) -> Affine:
    old, new = _sides(node, forward)
    if (axes := _axes(node, 1, max(len(old), len(new)))) is None:
        return _reshape(node, affine, forward)
    return _change_rank(affine, axes, grow=len(new) > len(old))


def _change_rank(affine: Affine, axes: Sequence[int], grow: bool) -> Affine:
    return affine.rearranged(lambda a: (np.expand_dims if grow else np.squeeze)(a, tuple(axes)))


def _max_pool(node: ir.Node, affine: Affine, forward: bool) -> Affine:
    if any(map(is_read, node.outputs[1:])):
        raise Refusal("the indices of the MaxPool are used")
    affine.require_uniform(range(2, affine.rank), node.op_type)
    _require_no_negative(node, affine)
    return affine


def _average_pool(node: ir.Node, affine: Affine, forward: bool) -> Affine:
    affine.require_uniform(range(2, affine.rank), node.op_type)
    counts_padding = node.attributes.get_int("count_include_pad", 0) and read_window(node).may_pad
    if affine.shifts and counts_padding:
        raise Refusal("the AveragePool counts its zero padding, which the shift would not reach")
    return affine


def _reduce(node: ir.Node, affine: Affine, forward: bool) -> Affine:
    rank = len(shape_of(node.inputs[0]))
    axes = _axes(node, 1, rank)
    if not axes and node.attributes.get_int("noop_with_empty_axes", 0) != 0:
        return affine
    axes, dropped = axes or list(range(rank)), not node.attributes.get_int("keepdims", 1)
    if node.op_type == "ReduceSum":
        _require_no_shift(node, affine)
    elif node.op_type != "ReduceMean":
        _require_no_negative(node, affine)
    if forward:
        affine.require_uniform(axes, node.op_type)
    return _change_rank(affine, axes, grow=not forward) if dropped else affine


def _rectifier(node: ir.Node, affine: Affine, forward: bool) -> Affine:
    """f(s x) = s f(x) for s ≥ 0."""
    _require_no_shift(node, affine)
    _require_no_negative(node, affine)
    return affine


def _pad(node: ir.Node, affine: Affine, forward: bool) -> Affine:
    pads, axes = constant(node.inputs[1]), _axes(node, 3, affine.rank) or range(affine.rank)
    if pads is None:
        raise Refusal("the padding is only known at run time")
    pairs = pads.reshape(2, -1).T
    affine.require_uniform([a for a, pair in zip(axes, pairs, strict=True) if pair.any()], "Pad")
    if node.attributes.get_string("mode", "constant") == "constant" and (pads > 0).any():
        fill = np.zeros(1) if operand(node, 2) is None else constant(node.inputs[2])
        if fill is None or fill.any() or affine.shifts:
            raise Refusal("Pad fills with a constant, which the scale and shift would not reach")
    return affine


def _slice(node: ir.Node, affine: Affine, forward: bool) -> Affine:
    axes = _axes(node, 3, affine.rank)
    if axes is None and isinstance(count := shape_of(node.inputs[1])[0], int):
        axes = list(range(count))
    if any(axis in (axes or affine.axes) for axis in affine.axes):
        raise Refusal("Slice cuts its channels")
    return affine


def _gather(node: ir.Node, affine: Affine, forward: bool) -> Affine:
    """As when a transformer picks its class token. The index axes replace the gathered one."""
    axis = node.attributes.get_int("axis", 0) % len(shape_of(node.inputs[0]))
    count = len(shape_of(node.inputs[1]))
    old, new = (1, count) if forward else (count, 1)
    affine.require_uniform(range(axis, axis + old), "Gather")
    shape = affine.scale.shape
    return affine.rearranged(lambda a: a.reshape(shape[:axis] + (1,) * new + shape[axis + old :]))


def _resize(node: ir.Node, affine: Affine, forward: bool) -> Affine:
    """Every mode takes a weighted mean of the input, unless it extrapolates."""
    old, new = _sides(node, forward)
    if node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Refusal("the Resize may fill with a constant")
    changed = {axis for axis in affine.axes if old[axis] != new[axis] or old[axis] is None}
    if (given := operand(node, 2)) is not None:  # A scale of 1.1 may keep a size, not its values.
        axes = [a % affine.rank for a in node.attributes.get_ints("axes", range(affine.rank))]
        scales = constant(given)
        changed = {a for k, a in enumerate(axes) if scales is None or scales[k] != 1}
    elif any(not isinstance(new[axis], int) for axis in affine.axes):
        changed = set(affine.axes)
    affine.require_uniform(changed, "Resize")
    return affine


def _depth_to_space(node: ir.Node, affine: Affine, forward: bool) -> Affine:
    if forward or affine.axes not in ([], [1]):
        affine.require_uniform(range(affine.rank), "DepthToSpace")
        return affine
    block = node.attributes["blocksize"].as_int() ** 2 if affine.axes else 1
    if node.attributes.get_string("mode", "DCR") == "DCR":
        return affine.rearranged(lambda a: np.tile(a, (1, block, 1, 1)))
    return affine.rearranged(lambda a: np.repeat(a, block, axis=1))


def _cast(node: ir.Node, affine: Affine, forward: bool) -> Affine:
    x, y = node.inputs[0], node.outputs[0]
    assert x is not None
    if not all(v.dtype and v.dtype.is_floating_point() and v.dtype.itemsize > 1 for v in (x, y)):
        raise Refusal("a Cast rounds it")
    assert x.dtype is not None and y.dtype is not None
    if forward and float(y.dtype.max) < float(x.dtype.max):
        raise Refusal("its input might not fit the narrower type of the Cast")
    return affine


CARRIES: dict[str | None, Carry] = {
    **dict.fromkeys(("Abs", "LeakyRelu", "PRelu", "Relu"), _rectifier),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool"), _average_pool),
    **dict.fromkeys(("Flatten", "Reshape"), _reshape),
    **dict.fromkeys(("GlobalMaxPool", "MaxPool"), _max_pool),
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"), _reduce),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), _squeeze),
    "Cast": _cast,
    "DepthToSpace": _depth_to_space,
    "Gather": _gather,
    "Pad": _pad,
    "Resize": _resize,
    "Slice": _slice,
    "Transpose": _transpose,
}


def part_of(affine: Affine, node: ir.Node, parts: Sequence[ir.Value | None], index: int) -> Affine:
    """An affine on the whole tensor of a Concat or Split, as seen by one of its parts."""
    axis = node.attributes.get_int("axis", 0) % affine.rank
    if axis not in affine.axes:
        return affine
    bounds = _bounds(parts, axis)
    if bounds[index] == bounds[index + 1]:
        return Affine.of(1.0, 0.0, affine.rank)
    return affine.rearranged(lambda a: a.take(range(bounds[index], bounds[index + 1]), axis))


def whole_of(affine: Affine, node: ir.Node, parts: Sequence[ir.Value | None], index: int) -> Affine:
    """An affine on one part of a Concat or Split, as one on the whole that spares the others."""
    axis = node.attributes.get_int("axis", 0) % affine.rank
    bounds = _bounds(parts, axis)
    shape = list(affine.scale.shape)
    shape[axis] = bounds[-1]
    if not 0 < math.prod(shape) <= _LARGEST:
        raise Refusal(f"its channels cannot be followed through {node.op_type}")
    scale, shift = np.ones(shape), np.zeros(shape)
    part = (*[slice(None)] * axis, slice(bounds[index], bounds[index + 1]))
    scale[part], shift[part] = affine.scale, affine.shift
    return Affine.of(scale, shift, affine.rank)


def _bounds(parts: Sequence[ir.Value | None], axis: int) -> list[int]:
    bounds = [0]
    for part in parts:
        if not isinstance(size := shape_of(part)[axis], int):
            raise Refusal("the sizes of the joined parts are not known")
        bounds.append(bounds[-1] + size)
    return bounds


def for_operand(affine: Affine, value: ir.Value | None) -> Affine:
    """An affine on the result of a broadcasting op, as one on an operand."""
    shape = shape_of(value)
    lacking = affine.rank - len(shape)
    if any(a < lacking or shape[a - lacking] != affine.scale.shape[a] for a in affine.axes):
        raise Refusal("an operand on the way is broadcast over its channels")
    return affine.rearranged(lambda a: a.reshape(a.shape[lacking:]))
