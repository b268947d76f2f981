"""Gradients of the ops that slide a window: convolution, its transpose, and pooling.

A window relates a *wide* tensor to a *narrow* one: along each axis, tap k of narrow position p
lies at wide position p·stride + k·dilation − before. Conv goes from wide to narrow and
ConvTranspose back, so each is the other's input gradient and they share a weight gradient.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.types import Array
from normfold.runtime.graph.builder import Tensor
from normfold.runtime.graph.values import attribute, operands
from normfold.runtime.graph.windows import read_window
from normfold.runtime.training.tape import Grads, Tape, shape

_LONG_SUM = 128  # Positions enough for a product of each sample's own.


@dataclass(frozen=True)
class Geometry:
    """A window on tensors of known sizes, with one entry for each spatial axis."""

    wide: Array
    narrow: Array
    kernel: Array
    strides: Array
    dilations: Array
    before: Array

    @property
    def reach(self) -> Array:
        """From the first tap to the last."""
        return np.asarray((self.kernel - 1) * self.dilations)

    @property
    def after(self) -> Array:
        """The padding that the last window reads; negative where it stops short of the end."""
        return np.asarray(
            (self.narrow - 1) * self.strides + self.reach + 1 - self.wide - self.before
        )

    def taps(self, axis: int) -> Array:
        """The wide position of each [narrow position, tap], counted from the padding's start."""
        starts = np.arange(self.narrow[axis]) * self.strides[axis]
        taps: Array = np.add.outer(starts, np.arange(self.kernel[axis]) * self.dilations[axis])
        return taps


def read_geometry(
    node: ir.Node, wide: ir.Value, narrow: ir.Value, kernel: Sequence[int]
) -> Geometry:
    window = read_window(node, kernel)
    lists = shape(wide)[2:], shape(narrow)[2:], kernel, window.strides, window.dilations
    geometry = Geometry(*map(np.array, (*lists, [before for before, _ in window.pads])))
    if not window.is_same and "output_shape" not in node.attributes:
        return geometry
    totals = geometry.before + geometry.after + attribute(node, "output_padding", 0)
    return replace(geometry, before=np.array([window.halves(max(n, 0))[0] for n in totals]))


def conv(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    x, w = operands(node)[:2]
    y, groups = node.outputs[0], attribute(node, "group", 1)
    window = read_geometry(node, x, y, shape(w)[2:])
    dx = _widen(t, dy, w, shape(w), groups, window) if t.wants(x) else None
    dw = _correlate(t, x, dy, shape(x)[0], shape(w), groups, window) if t.wants(w) else None
    return dx, dw, _bias(t, dy, shape(y))


def conv_transpose(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    x, w = operands(node)[:2]
    y, groups = node.outputs[0], attribute(node, "group", 1)
    window = read_geometry(node, y, x, shape(w)[2:])
    steps = {"strides": window.strides.tolist(), "dilations": window.dilations.tolist()}
    dx = t.op("Conv", _pad(t, dy, window.before, window.after), w, group=groups, **steps)
    dw = _correlate(t, dy, x, shape(x)[0], shape(w), groups, window) if t.wants(w) else None
    return dx, dw, _bias(t, dy, shape(y))


def _bias(t: Tape, dy: ir.Value, sizes: Sequence[int]) -> ir.Value:
    planes = t.reshape(dy, [*sizes[:2], -1])
    return t.reshape(t.sum(t.sum(planes, [2]), [0]), [-1])


def _pad(t: Tape, x: ir.Value, before: Array, after: Array) -> ir.Value:
    """Pad the spatial axes with zeros; a negative amount crops."""
    if not before.any() and not after.any():
        return x
    return t.op("Pad", x, [0, 0, *before, 0, 0, *after])


def _widen(
    t: Tape, narrow: ir.Value, w: Tensor, sizes: Sequence[int], groups: int, window: Geometry
) -> ir.Value:
    """The transposed convolution with a weight of the given sizes."""
    dilations, rank = window.dilations.tolist(), len(window.kernel)
    pads = np.concatenate([window.reach - window.before, window.reach - window.after])
    if (window.strides == 1).all() and (pads >= 0).all():
        # A Conv with the kernel reversed, which ONNX Runtime runs up to twice as fast.
        taps = t.reshape(w, [groups, sizes[0] // groups, sizes[1], -1])
        taps = t.op("Slice", t.transpose(taps, [0, 2, 1, 3]), [-1], [-(2**62)], [3], [-1])
        w = t.reshape(taps, [groups * sizes[1], -1, *sizes[2:]])
        return t.op("Conv", narrow, w, group=groups, dilations=dilations, pads=pads.tolist())
    # Zeros after the last window come free while they are fewer than the stride.
    free = np.clip(-window.after, 0, window.strides - 1)
    wide = t.op(
        "ConvTranspose",
        narrow,
        w,
        group=groups,
        strides=window.strides.tolist(),
        dilations=dilations,
        pads=[*window.before.tolist(), *np.maximum(window.after, 0).tolist()],
        output_padding=free.tolist(),
    )
    return _pad(t, wide, np.zeros(rank, int), np.maximum(-window.after, 0) - free)


def _correlate(
    t: Tape,
    wide: ir.Value,
    narrow: ir.Value,
    n: int,
    sizes: Sequence[int],
    groups: int,
    window: Geometry,
) -> ir.Value:
    """dW[m, c, k] = Σ narrow[n, m, p]·wide[n, c, tap k of p], as one matrix product a group.

    With channels last, one Gather lays out every window, copying whole runs of channels.
    """
    filters, depth, rank = sizes[0] // groups, sizes[1], len(window.kernel)
    after = np.maximum(window.after, 0)
    padded = window.wide + window.before + after
    offsets = reduce(
        np.add.outer, (window.taps(axis) * padded[axis + 1 :].prod() for axis in range(rank))
    )
    offsets = offsets.transpose([*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)])
    offsets = offsets.reshape(window.narrow.prod(), -1).astype(np.int32)
    wide, taps = _pad(t, wide, window.before, after), offsets.shape[1]

    if filters == depth == 1:  # Depthwise: its products would be too thin to run well.
        pixels = t.transpose(t.reshape(wide, [n, groups, -1]), [0, 2, 1])
        patches = t.reshape(t.op("Gather", pixels, offsets, axis=1), [-1, taps, groups])
        rows = t.transpose(t.reshape(narrow, [n, groups, -1]), [0, 2, 1])
        total = t.sum(t.product(patches, t.reshape(rows, [-1, 1, groups])), [0])
        return t.reshape(t.transpose(total, [0, 2, 1]), sizes)

    pointwise = np.array_equal(offsets.ravel(), np.arange(padded.prod()))
    planes = t.reshape(wide, [n, groups, depth, -1])
    if pointwise and taps == 1 and len(offsets) >= _LONG_SUM:
        # ONNX Runtime reads a matrix transposed, but would copy for any other order of axes.
        rows = t.reshape(narrow, [n, groups, filters, -1])
        total = t.op("MatMul", rows, t.transpose(planes, [0, 1, 3, 2]))
        return t.reshape(t.sum(total, [0] if n > 1 else []), sizes)

    pixels = t.transpose(planes, [1, 0, 3, 2])
    if not pointwise:
        pixels = t.op("Gather", pixels, offsets, axis=2)
    rows = t.transpose(t.reshape(narrow, [n, groups, filters, -1]), [1, 2, 0, 3])
    rows = t.reshape(rows, [groups, filters, -1])
    total = t.op("MatMul", rows, t.reshape(pixels, [groups, -1, taps * depth]))
    return t.reshape(t.transpose(t.reshape(total, [-1, taps, depth]), [0, 2, 1]), sizes)


def average_pool(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    """Divide by each window's count, then spread with a kernel of ones."""
    x, kernel = operands(node)[0], attribute(node, "kernel_shape", ())
    window, rank = read_geometry(node, x, node.outputs[0], kernel), len(kernel)
    first, last = window.before, window.before + window.wide
    if attribute(node, "count_include_pad", 0):
        # What ceil_mode lets a window overhang is never counted.
        explicit = attribute(node, "auto_pad", "NOTSET") == "NOTSET"
        after = attribute(node, "pads", [0] * 2 * rank)[rank:] if explicit else window.after.clip(0)
        first, last = 0 * first, last + after
    taps = map(window.taps, range(rank))
    counts = [((a <= k) & (k < b)).sum(1) for k, a, b in zip(taps, first, last, strict=True)]
    shares = 1 / np.maximum(reduce(np.multiply.outer, counts), 1)
    sizes = [shape(x)[1], 1, *kernel]
    ones = np.ones(sizes, np.float32)
    return (_widen(t, t.product(dy, shares.astype(np.float32)), ones, sizes, sizes[0], window),)


def max_pool(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    """The forward node is made to record its winners, so that its input need not be kept."""
    sizes = shape(node.inputs[0])
    if len(node.outputs) < 2 or not node.outputs[1].uses():
        node.resize_outputs(2)
        node.attributes.pop("storage_order", None)
        winners = node.outputs[1]
        winners.name, winners.shape = t.unique(t.scope), node.outputs[0].shape
        winners.dtype = ir.DataType.INT64
    else:
        attributes = {k: v.value for k, v in node.attributes.items() if k != "storage_order"}
        maxima, winners = (ir.Value(name=t.unique(t.scope)) for _ in range(2))
        t.node("MaxPool", node.inputs, [maxima, winners], None, **attributes)
    zeros, indices = t.zeros([math.prod(sizes)]), t.reshape(winners, [-1])
    dx = t.op("ScatterElements", zeros, indices, t.reshape(dy, [-1]), reduction="add")
    return (t.reshape(dx, sizes),)
