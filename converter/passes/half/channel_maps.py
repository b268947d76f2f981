"""Ops that a positive factor passes through, f(k x) = k f(x), and where each channel comes out."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.channels import WHOLE, Channels, channels_on, extent, rank
from normfold.converter.passes.half.operands import is_float
from normfold.runtime.base.types import Array
from normfold.runtime.graph.values import constant

BOUNDED = ("Sigmoid", "HardSigmoid", "Tanh", "Softmax", "Softsign", "Erf", "Sin", "Cos")
"""Ops whose results lie between -1 and 1."""

PRODUCTS = ("Mul", "Div", "MatMul")
"""Of two computed operands, one carries the factor and the other must be unscaled."""


@dataclass(frozen=True)
class Link:
    """Channel `sources[i]` of an input becomes channel `targets[i]` of an output.

    Where they are not `paired`, any of the one may end up in any of the other.
    """

    slot: int
    source: ir.Value
    target: ir.Value
    sources: Array
    targets: Array
    paired: bool


# Given a node, its first operand and that one's channels: the channels of each output, and the
# channel of the operand that each comes from. None where the op mixes them.
Route = list[tuple[Channels, Array]] | None


def _in_place(channels: Channels) -> Route:
    return [(channels, np.arange(channels.size))]


def _from_end(axes: Array | int, x: ir.Value) -> list[int] | None:
    listed, dimensions = np.ravel(axes).tolist(), rank(x)
    if dimensions is None:
        return listed if all(axis < 0 for axis in listed) else None
    return [axis % dimensions - dimensions for axis in listed]


def _operand(node: ir.Node, slot: int, default: Array | None = None) -> Array | None:
    absent = slot >= len(node.inputs) or node.inputs[slot] is None
    return default if absent else constant(node.inputs[slot])


def _pool(node: ir.Node, x: ir.Value, channels: Channels) -> Route:
    kernel = node.attributes.get_ints("kernel_shape")
    dimensions = len(kernel) + 2 if kernel else rank(x)
    return _in_place(channels) if dimensions == 1 - channels.axis else None


def _resize(node: ir.Node, x: ir.Value, channels: Channels) -> Route:
    scales = _operand(node, 2)
    if scales is not None and scales.size >= -channels.axis and "axes" not in node.attributes:
        return _in_place(channels) if scales[channels.axis] == 1 else None
    return _in_place(channels) if extent(node.outputs[0], channels.axis) == channels.size else None


def _pad(node: ir.Node, x: ir.Value, channels: Channels) -> Route:
    pads = _operand(node, 1)
    if pads is None or len(node.inputs) > 3 or pads.reshape(2, -1)[:, channels.axis].any():
        return None
    return _in_place(channels)


def _transpose(node: ir.Node, x: ir.Value, channels: Channels) -> Route:
    if not (order := node.attributes.get_ints("perm", ())):
        return None
    axis = list(order).index(channels.axis % len(order)) - len(order)
    return _in_place(Channels(axis, channels.size))


def _reshape(node: ir.Node, x: ir.Value, channels: Channels) -> Route:
    """A channel survives in an axis that spans it and some of the axes after it."""

    def span(value: ir.Value, first: int) -> int:
        return math.prod(extent(value, axis) or 0 for axis in range(first, 0))

    y, wanted = node.outputs[0], span(x, channels.axis)
    for axis in range(-1, -(rank(y) or 0) - 1, -1):
        size = extent(y, axis)
        if wanted and size and span(y, axis) == wanted and size % channels.size == 0:
            return [(Channels(axis, size), np.arange(size) // (size // channels.size))]
    return None


def _reduce(node: ir.Node, x: ir.Value, channels: Channels) -> Route:
    given = _operand(node, 1)
    if given is None or not (axes := _from_end(given, x)) or channels.axis in axes:
        return None
    dropped = 0 if node.attributes.get_int("keepdims", 1) else sum(a > channels.axis for a in axes)
    return _in_place(Channels(channels.axis + dropped, channels.size))


def _slice(node: ir.Node, x: ir.Value, channels: Channels) -> Route:
    starts, ends = _operand(node, 1), _operand(node, 2)
    given = _operand(node, 3, None if starts is None else np.arange(starts.size))
    if given is None or (axes := _from_end(given, x)) is None:
        return None
    if channels.axis not in axes:
        return _in_place(channels)
    steps, at = _operand(node, 4, np.ones(len(axes), int)), axes.index(channels.axis)
    if starts is None or ends is None or steps is None or steps[at] < 0:
        return None
    kept = np.arange(channels.size)[int(starts[at]) : int(ends[at]) : int(steps[at])]
    return [(channels_on(channels.axis, kept.size), kept)] if kept.size else None


def _split(node: ir.Node, x: ir.Value, channels: Channels) -> Route:
    if (axes := _from_end(node.attributes.get_int("axis", 0), x)) is None:
        return None
    if axes != [channels.axis]:
        return [(channels, np.arange(channels.size))] * len(node.outputs)
    sizes = [extent(y, channels.axis) or 0 for y in node.outputs]
    if not all(sizes):
        return None
    parts = np.split(np.arange(channels.size), np.cumsum(sizes)[:-1])
    return [(channels_on(channels.axis, part.size), part) for part in parts]


def _mixed(node: ir.Node, x: ir.Value, channels: Channels) -> Route:
    return None


def _each(
    names: str, route: Callable[[ir.Node, ir.Value, Channels], Route]
) -> dict[str, Callable[[ir.Node, ir.Value, Channels], Route]]:
    return dict.fromkeys(names.split(), route)


_ROUTES = {
    **_each("MaxPool AveragePool LpPool GlobalMaxPool GlobalAveragePool GlobalLpPool", _pool),
    **_each("Reshape Flatten Squeeze Unsqueeze", _reshape),
    **_each("ReduceMean ReduceSum ReduceMax ReduceMin ReduceL1 ReduceL2", _reduce),
    **_each("DepthToSpace SpaceToDepth Tile Gather GatherElements GatherND CumSum", _mixed),
    "Pad": _pad,
    "Resize": _resize,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
}
_FIRST_OPERAND = ("Relu", "LeakyRelu", "PRelu", "Neg", "Abs", "Identity", "Expand")
_EVERY_OPERAND = ("Add", "Sub", "Sum", "Mean", "Max", "Min", "Where", "Clip", "Pad", "Concat")
_SCALAR_OPERANDS = ("Clip", "Pad")


def carried_slots(node: ir.Node) -> list[int]:
    """The operands, constants included, that must all bear a factor for the result to bear it."""
    floats = [slot for slot, value in enumerate(node.inputs) if is_float(value)]
    computed = [slot for slot in floats if constant(node.inputs[slot]) is None]
    if node.domain or not computed or not is_float(node.outputs[0]):
        return []
    if node.op_type in PRODUCTS:
        if len(computed) < 2 or node.inputs[0] is node.inputs[1]:
            return []
        assert node.inputs[0] is not None
        gate = node.inputs[0].producer()
        return [int(node.op_type != "Div" and gate is not None and gate.op_type in BOUNDED)]
    if node.op_type in _EVERY_OPERAND:
        return [] if node.op_type in _SCALAR_OPERANDS and computed != [0] else floats
    if node.attributes.get_float("extrapolation_value", 0.0):
        return []
    return [0] if 0 in computed and node.op_type in (*_FIRST_OPERAND, *_ROUTES) else []


def needs_one_factor(node: ir.Node) -> bool:
    """Whether the op holds a constant that cannot be scaled channel by channel."""
    if node.op_type not in (*_SCALAR_OPERANDS, "Concat"):
        return False
    arrays = (constant(node.inputs[slot]) for slot in carried_slots(node))
    return any(a is not None and (np.isfinite(a) & (a != 0)).any() for a in arrays)


def trace_passage(
    node: ir.Node, known: Mapping[ir.Value, Channels]
) -> tuple[dict[ir.Value, Channels], list[Link]]:
    """The channels of a node's outputs, and its links; both empty if no factor passes it."""
    carried = ((slot, node.inputs[slot]) for slot in carried_slots(node))
    operands = {slot: x for slot, x in carried if x is not None and x in known}
    if not operands:
        return {}, []
    y = node.outputs[0]
    if node.op_type == "Concat" and (joined := _concat(node, operands, known)):
        return joined
    if node.op_type in _ROUTES:
        x = operands[0]
        route = None if known[x] == WHOLE else _ROUTES[node.op_type](node, x, known[x])
        if route is not None:
            outputs = dict(zip(node.outputs, route, strict=False))  # MaxPool also gives indices.
            return {z: found for z, (found, _) in outputs.items()}, [
                Link(0, x, z, origins, np.arange(origins.size), True)
                for z, (_, origins) in outputs.items()
            ]
        found = WHOLE
    elif node.op_type in ("MatMul", "Concat"):
        found = WHOLE
    else:
        found = max((known[x] for x in node.inputs if x and x in known), key=lambda each: each.size)
    results = [z for z in node.outputs if is_float(z)] if node.op_type == "Split" else [y]
    return dict.fromkeys(results, found), [
        Link(slot, x, z, np.arange(known[x].size), np.arange(found.size), known[x] == found)
        for slot, x in operands.items()
        for z in results
    ]


def _concat(
    node: ir.Node, operands: Mapping[int, ir.Value], known: Mapping[ir.Value, Channels]
) -> tuple[dict[ir.Value, Channels], list[Link]] | None:
    y = node.outputs[0]
    given = node.attributes.get_int("axis", 0)
    axes = next(filter(None, (_from_end(given, v) for v in (y, *operands.values()))), None)
    if axes is None:
        return None
    axis, widest = axes[0], max((known[x] for x in operands.values()), key=lambda each: each.size)
    if widest not in (WHOLE, Channels(axis, widest.size)):  # Joined along another axis.
        spans = dict.fromkeys(operands, np.arange(widest.size))
        found = widest
    else:
        sizes = [
            each.size if each is not None and each != WHOLE and each.axis == axis else None
            for each in (None if x is None else known.get(x) for x in node.inputs)
        ]
        lengths = [size or extent(x, axis) or 0 for size, x in zip(sizes, node.inputs, strict=True)]
        if not all(lengths):
            return None
        parts = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
        spans = {slot: parts[slot] for slot in operands}
        found = channels_on(axis, sum(lengths))
    return {y: found}, [
        Link(slot, x, y, np.arange(known[x].size), spans[slot], paired)
        for slot, x in operands.items()
        for paired in [known[x] == channels_on(found.axis, spans[slot].size)]
    ]
