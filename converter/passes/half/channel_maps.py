"""Ops that a positive factor passes through, f(k x) = k f(x), and where each channel comes out."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.channel_axis import WHOLE, ChannelAxis, channels_on
from normfold.converter.passes.half.operands import is_float
from normfold.runtime.base.types import Array
from normfold.runtime.graph import ops
from normfold.runtime.graph.channels import (
    follow_axis,
    follow_reshape,
    from_end,
    part_ranges,
    sliced_axes,
)
from normfold.runtime.graph.values import constant, extent, ints, is_constant, maker, op, rank

BOUNDED = ("Sigmoid", "HardSigmoid", "Tanh", "Softmax", "Softsign", "Erf", "Sin", "Cos")
"""Ops whose results lie between -1 and 1."""

PRODUCTS = ("Mul", "Div", "MatMul")
"""Of two computed operands, one carries the factor and the other must be unscaled."""


@dataclass(frozen=True)
class ChannelMap:
    """Channel `sources[i]` of an input becomes channel `targets[i]` of an output.

    Where they are not `paired`, any of the one may end up in any of the other.
    """

    slot: int
    source: ir.Value
    target: ir.Value
    sources: Array
    targets: Array
    paired: bool


_REARRANGING = {
    *(ops.SELECTIONS - {"Expand", "Identity"}),
    *ops.POOLS,
    *ops.GLOBAL_POOLS,
    *("CumSum", "Pad", "Resize"),
    *("ReduceL1", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"),
}
"""Ops that may move the channels of their first operand to another axis, or mix them."""

_FIRST_OPERAND = {*_REARRANGING, "Abs", "Expand", "Identity", "LeakyRelu", "Neg", "PRelu", "Relu"}
_EVERY_OPERAND = ("Add", "Sub", "Sum", "Mean", "Max", "Min", "Where", "Clip", "Pad", "Concat")
_SCALAR_OPERANDS = ("Clip", "Pad")


def scaled_slots(node: ir.Node) -> list[int]:
    """The operands, constants included, that must all bear a factor for the result to bear it."""
    floats = [slot for slot, value in enumerate(node.inputs) if is_float(value)]
    computed = [slot for slot in floats if not is_constant(node.inputs[slot])]
    if node.domain or not computed or not is_float(node.outputs[0]):
        return []
    if node.op_type in PRODUCTS:
        if len(computed) < 2 or node.inputs[0] is node.inputs[1]:
            return []
        return [1] if node.op_type != "Div" and op(maker(node.inputs[0])) in BOUNDED else [0]
    if node.op_type in _EVERY_OPERAND:
        return [] if node.op_type in _SCALAR_OPERANDS and computed != [0] else floats
    if node.attributes.get_float("extrapolation_value", 0.0):
        return []
    return [0] if 0 in computed and node.op_type in _FIRST_OPERAND else []


def needs_one_factor(node: ir.Node) -> bool:
    """Whether the op holds a constant that cannot be scaled channel by channel."""
    if node.op_type not in (*_SCALAR_OPERANDS, "Concat"):
        return False
    arrays = (constant(node.inputs[slot]) for slot in scaled_slots(node))
    return any(a is not None and (np.isfinite(a) & (a != 0)).any() for a in arrays)


def map_channels(
    node: ir.Node, known: Mapping[ir.Value, ChannelAxis]
) -> tuple[dict[ir.Value, ChannelAxis], list[ChannelMap]]:
    """The channels of a node's outputs, and its channel maps; both empty if no factor passes it."""
    scaled = ((slot, node.inputs[slot]) for slot in scaled_slots(node))
    operands = {slot: x for slot, x in scaled if x is not None and x in known}
    if not operands:
        return {}, []
    if node.op_type == "Concat" and (joined := _concat(node, operands, known)):
        return joined
    results = [z for z in node.outputs if is_float(z)]  # A MaxPool also gives indices.
    if node.op_type in _REARRANGING and (followed := _follow(node, x := operands[0], known[x])):
        outputs = list(zip(results, followed, strict=False))
        return {z: channels_on(axis, origins.size) for z, (axis, origins) in outputs}, [
            ChannelMap(0, x, z, origins, np.arange(origins.size), True)
            for z, (_, origins) in outputs
        ]
    if node.op_type in _REARRANGING or node.op_type in ("MatMul", "Concat"):
        found = WHOLE
    else:
        found = max((known[x] for x in node.inputs if x and x in known), key=lambda each: each.size)
    return dict.fromkeys(results, found), [
        ChannelMap(slot, x, z, np.arange(known[x].size), np.arange(found.size), known[x] == found)
        for slot, x in operands.items()
        for z in results
    ]


def _follow(node: ir.Node, x: ir.Value, channels: ChannelAxis) -> list[tuple[int, Array]] | None:
    """For each output, its axis of channels and the channel of x that each of those comes from."""
    (axis, size), y = channels, node.outputs[0]
    if channels == WHOLE:
        return None
    if (moved := follow_axis(node, axis)) is not None:
        return [(moved, np.arange(size))] * len(node.outputs)
    if node.op_type in ops.RESHAPES and x.shape is not None and y.shape is not None:
        index = follow_reshape(x.shape[:axis], size, x.shape[axis:][1:], y.shape.dims)
        if index is not None and index.size in index.shape:  # They still lie along one axis.
            return [(index.shape.index(index.size) - index.ndim, index.ravel())]
    elif node.op_type == "Slice" and (axes := sliced_axes(node)):
        starts, ends, steps = ints(node, 1), ints(node, 2), ints(node, 4, [1] * len(axes))
        if starts and ends and steps and steps[at := axes.index(axis)] > 0:
            kept = np.arange(size)[starts[at] : ends[at] : steps[at]]
            return [(axis, kept)] if kept.size else None
    elif node.op_type == "Split" and from_end([node.attributes.get_int("axis", 0)], rank(x)):
        parts = part_ranges([extent(z, axis) or None for z in node.outputs])
        return None if parts is None else [(axis, np.array(part)) for part in parts]
    return None


def _concat(
    node: ir.Node, operands: Mapping[int, ir.Value], known: Mapping[ir.Value, ChannelAxis]
) -> tuple[dict[ir.Value, ChannelAxis], list[ChannelMap]] | None:
    y = node.outputs[0]
    given = node.attributes.get_int("axis", 0)
    axes = next(filter(None, (from_end([given], rank(v)) for v in (y, *operands.values()))), None)
    if axes is None:
        return None
    axis, widest = axes[0], max((known[x] for x in operands.values()), key=lambda each: each.size)
    if widest not in (WHOLE, ChannelAxis(axis, widest.size)):  # Joined along another axis.
        spans = dict.fromkeys(operands, np.arange(widest.size))
        found = widest
    else:
        counted = {
            x: known[x].size
            for x in operands.values()
            if known[x] != WHOLE and known[x].axis == axis
        }
        lengths = [counted.get(x) or extent(x, axis) or None for x in node.inputs if x]
        if (parts := part_ranges(lengths)) is None:
            return None
        spans = {slot: np.array(parts[slot]) for slot in operands}
        found = channels_on(axis, parts[-1].stop)
    paired = {k: known[x] == channels_on(found.axis, spans[k].size) for k, x in operands.items()}
    return {y: found}, [
        ChannelMap(slot, x, y, np.arange(known[x].size), spans[slot], paired[slot])
        for slot, x in operands.items()
    ]
