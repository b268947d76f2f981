"""Convolutions and their transposes, over one to three axes."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil, stored
from normfold.converter.targets.coreml.mil import Unsupported, Var, mb
from normfold.converter.targets.coreml.ops.windows import checked_window, pad_arguments, padded
from normfold.converter.targets.coreml.sizes import fixed_size, known, reshape, size, sliced
from normfold.runtime.graph.windows import Pads, Window


def _kernel(weight: Var) -> list[int]:
    return [fixed_size(weight, axis) for axis in range(2, weight.rank)]


def _constant_weights(weight: Var, kind: str) -> Var:
    if (found := stored.as_stored(weight)) is None:
        raise Unsupported(f"the weights of {kind} convolution must be constant")
    return found


def with_bias(op: str, x: Var, bias: Var, **arguments: Any) -> Var:
    if bias is None or bias.val is not None:
        return getattr(mb, op)(x=x, bias=bias, **arguments)
    return mb.add(x=getattr(mb, op)(x=x, **arguments), y=reshape(bias, [-1] + [1] * (x.rank - 2)))


def conv(node: ir.Node, x: Var, weight: Var, bias: Var = None) -> Var:
    window = checked_window(node, _kernel(weight))
    if x.rank == 5 or max(window.dilations) > 1:
        weight = _constant_weights(weight, "a 3-D or dilated")
    pads = window.padding(known(x)[2:])
    return with_bias(
        "conv", x, bias, weight=weight, strides=window.strides, dilations=window.dilations,
        groups=node.attributes.get_int("group", 1), **pad_arguments(window, pads),
    )  # fmt: skip


def conv_transpose(node: ir.Node, x: Var, weight: Var, bias: Var = None) -> Var:
    """Only even padding is left to Core ML, as in Apple's converters; the rest is cropped after."""
    weight = _constant_weights(weight, "a transposed")
    window = checked_window(node, _kernel(weight))
    crops = _transposed_crops(node, x, window)
    even = all(before == after >= 0 for before, after in crops)
    if not even:
        # Past the last window there is only the bias, which more zeros of input bring about.
        more = [max(0, -(after // s)) for (_, after), s in zip(crops, window.strides, strict=True)]
        x = padded(x, [(0, count) for count in more])
        crops = [(b, a + n * s) for (b, a), n, s in zip(crops, more, window.strides, strict=True)]
    pads = crops if even else [(0, 0)] * len(crops)
    groups = node.attributes.get_int("group", 1)
    shape = None
    if None not in known(x):
        shape = [x.shape[0], weight.shape[1] * groups, *window.spread(x.shape[2:], pads)]
    y = with_bias(
        "conv_transpose", x, bias, weight=weight, strides=window.strides, groups=groups,
        dilations=window.dilations, output_shape=shape, **pad_arguments(window, pads),
    )  # fmt: skip
    if even:
        return y
    return sliced(y, {2 + i: slice(b or None, -a or None) for i, (b, a) in enumerate(crops)})


def _transposed_crops(node: ir.Node, x: Var, window: Window) -> Pads:
    """What to cut from each end of the full output; a negative cut lengthens it."""
    count = len(window.kernel)
    extras = node.attributes.get_ints("output_padding", [0] * count)
    wanted = node.attributes.get_ints("output_shape")
    crops = []
    for axis, (before, after) in enumerate(window.pads):
        span, stride = window.spans[axis] + extras[axis], window.strides[axis]
        if wanted is not None or window.is_same:
            total = max(span - stride, 0)  # Runtimes never lengthen for SAME alone.
            if wanted is not None:
                total = span + stride * (fixed_size(x, 2 + axis) - 1) - wanted[axis - count]
            before, after = window.halves(total) if total > 0 else (0, total)
        crops.append((before, after - extras[axis]))
    return crops


def col2im(node: ir.Node, x: Var, image: Var, block: Var) -> Var:
    """A transposed convolution whose filters each put one column at one place of the block."""
    kernel, spatial = mil.integers(block), mil.integers(image)
    window, area = checked_window(node, kernel), math.prod(kernel)
    axes = zip(spatial, window.pads, window.spans, window.strides, strict=True)
    counts = [(length + sum(pad) - span) // stride + 1 for length, pad, span, stride in axes]
    weight = np.eye(area).reshape(area, 1, *kernel)
    columns, shape = reshape(x, [-1, area, *counts]), None
    if None not in known(columns):
        shape = [columns.shape[0], 1, *window.spread(counts, [(0, 0)] * len(counts))]
    y = mb.conv_transpose(
        x=columns, weight=weight, strides=window.strides, dilations=window.dilations,
        output_shape=shape,
    )  # fmt: skip
    ends = [before + length for (before, _), length in zip(window.pads, spatial, strict=True)]
    y = padded(y, [(0, max(0, end - had)) for end, had in zip(ends, y.shape[2:], strict=True)])
    y = sliced(y, {2 + i: slice(end - spatial[i], end) for i, end in enumerate(ends)})
    return reshape(y, [size(x, 0), fixed_size(x, 1) // area, *spatial])
