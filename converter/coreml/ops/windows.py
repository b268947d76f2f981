"""Convolutions and pools: the ops that slide a window over one to three axes."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.converter.coreml import mil
from normfold.converter.coreml.mil import Unsupported, Var, mb
from normfold.converter.coreml.sizes import along, fixed_size, known, reshape, sliced

Pads = list[tuple[int, int]]


@dataclass(frozen=True)
class Window:
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    auto_pad: str
    pads: Pads

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    def halves(self, total: int) -> tuple[int, int]:
        before = total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2
        return before, total - before

    def padding(self, x: Var) -> Pads | None:
        """None where SAME padding depends on a flexible size."""
        if not self.auto_pad.startswith("SAME"):
            return self.pads
        pads = []
        for size, span, stride in zip(known(x)[2:], self.spans, self.strides, strict=True):
            if size is None and stride > 1:
                return None
            pads.append(self.halves(max(0, span - ((size or 1) % stride or stride))))
        return pads

    def arguments(self, pads: Pads | None) -> dict[str, Any]:
        if pads is None:
            if self.auto_pad == "SAME_LOWER" and mil.version() < mil.IOS16:
                raise Unsupported("SAME_LOWER padding of a flexible size needs --minimum-os iOS16")
            return {"pad_type": "same" if self.auto_pad == "SAME_UPPER" else "same_lower"}
        return {"pad_type": "custom" if np.any(pads) else "valid", "pad": np.ravel(pads).tolist()}


def _window(node: ir.Node, x: Var, weight: Var = None) -> Window:
    count = x.rank - 2
    if not 1 <= count <= 3:
        raise Unsupported(f"it has {count} spatial axes, and Core ML takes 1 to 3")
    get = node.attributes.get_ints
    auto_pad = node.attributes.get_string("auto_pad", "NOTSET")
    pads = get("pads", [0] * 2 * count) if auto_pad in ("NOTSET", "") else [0] * 2 * count
    if min(pads) < 0:
        raise Unsupported("its padding is negative")
    if weight is None:
        kernel = list(node.attributes["kernel_shape"].as_ints())
    else:
        kernel = [fixed_size(weight, axis) for axis in range(2, weight.rank)]
    strides, dilations = list(get("strides", [1] * count)), list(get("dilations", [1] * count))
    pairs = list(zip(pads[:count], pads[count:], strict=True))
    return Window(kernel, strides, dilations, auto_pad, pairs)


def _with_bias(op: str, x: Var, bias: Var, **arguments: Any) -> Var:
    if bias is None or bias.val is not None:
        return getattr(mb, op)(x=x, bias=bias, **arguments)
    return mb.add(x=getattr(mb, op)(x=x, **arguments), y=reshape(bias, [-1] + [1] * (x.rank - 2)))


def _padded(x: Var, pads: Pads, value: float = 0.0) -> Var:
    if not np.any(pads):
        return x
    return mb.pad(x=x, pad=[0] * 4 + np.ravel(pads).tolist(), mode="constant", constant_val=value)


def conv(node: ir.Node, x: Var, weight: Var, bias: Var = None) -> Var:
    window = _window(node, x, weight)
    if weight.val is None and (x.rank == 5 or max(window.dilations) > 1):
        raise Unsupported("the weights of a 3-D or dilated convolution must be constant")
    return _with_bias(
        "conv", x, bias, weight=weight, strides=window.strides, dilations=window.dilations,
        groups=node.attributes.get_int("group", 1), **window.arguments(window.padding(x)),
    )  # fmt: skip


def conv_transpose(node: ir.Node, x: Var, weight: Var, bias: Var = None) -> Var:
    """Only even padding is left to Core ML, as in Apple's converters; the rest is cropped after."""
    window = _window(node, x, weight)
    crops = _transposed_crops(node, x, window)
    even = all(before == after >= 0 for before, after in crops)
    if not even:
        # Past the last window there is only the bias, which more zeros of input bring about.
        more = [max(0, -(after // s)) for (_, after), s in zip(crops, window.strides, strict=True)]
        x = _padded(x, [(0, count) for count in more])
        crops = [(b, a + n * s) for (b, a), n, s in zip(crops, more, window.strides, strict=True)]
    pads = crops if even else [(0, 0)] * len(crops)
    groups = node.attributes.get_int("group", 1)
    shape = None
    if None not in known(x):
        axes = zip(x.shape[2:], window.strides, window.spans, pads, strict=True)
        spatial = [(size - 1) * stride + span - sum(pad) for size, stride, span, pad in axes]
        shape = [x.shape[0], weight.shape[1] * groups, *spatial]
    y = _with_bias(
        "conv_transpose", x, bias, weight=weight, strides=window.strides, groups=groups,
        dilations=window.dilations, output_shape=shape, **window.arguments(pads),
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
        if wanted is not None or window.auto_pad.startswith("SAME"):
            total = span - stride
            if wanted is not None:
                total += stride * fixed_size(x, 2 + axis) - wanted[axis - count]
            before, after = window.halves(total) if total > 0 else (0, total)
        crops.append((before, after - extras[axis]))
    return crops


def _overhang(node: ir.Node, x: Var, window: Window, pads: Pads) -> list[int]:
    """The further padding at each end with which rounding down gives what `ceil_mode` asks for.

    MIL's own `ceil_mode` lacks 3-D and uneven padding, and is silent on what an average counts.
    """
    if not node.attributes.get_int("ceil_mode", 0) or window.auto_pad.startswith("SAME"):
        return [0] * len(pads)
    result = []
    for size, span, stride, pad in zip(
        known(x)[2:], window.spans, window.strides, pads, strict=True
    ):
        more = max(0, min(stride - 1, span - 1 - pad[1]))  # No window starts past the input.
        if size is not None:
            more = max(0, more - (size + sum(pad) + more - span) % stride)
        result.append(more)
    return result


def _extended(pads: Pads, overhang: list[int]) -> Pads:
    return [(before, after + more) for (before, after), more in zip(pads, overhang, strict=True)]


def _pool(op: str, x: Var, window: Window, pads: Pads | None, **arguments: bool) -> Var:
    return getattr(mb, op)(
        x=x,
        kernel_sizes=window.kernel,
        strides=window.strides,
        **window.arguments(pads),
        **arguments,
    )


def _dilated(op: str, x: Var, window: Window) -> Var:
    """Combine the taps of a window, axis by axis. MIL's pools have no dilation."""
    for axis, span in enumerate(window.spans):
        taps = [
            sliced(x, {2 + axis: slice(tap or None, tap + 1 - span or None, window.strides[axis])})
            for tap in range(0, span, window.dilations[axis])
        ]
        x = functools.reduce(lambda a, b: getattr(mb, op)(x=a, y=b), taps)
    return x


def max_pool(node: ir.Node, x: Var) -> Var:
    if len(node.outputs) > 1 and (node.outputs[1].uses() or node.outputs[1].is_graph_output()):
        raise Unsupported("Core ML's pools do not give the indices of their maxima")
    if not mil.is_float(x):  # Only 8-bit integers can come here.
        return mil.cast(max_pool(node, mil.cast(x, np.float32)), np.int32)
    window = _window(node, x)
    if (pads := window.padding(x)) is not None:
        pads = _extended(pads, _overhang(node, x, window, pads))
    if window.spans == window.kernel:
        return _pool("max_pool", x, window, pads)
    if pads is None:
        raise Unsupported("a dilated pool with SAME padding needs fixed sizes")
    return _dilated("maximum", _padded(x, pads, float(np.finfo(mil.dtype(x)).min)), window)


def average_pool(node: ir.Node, x: Var) -> Var:
    window = _window(node, x)
    count_pads = bool(node.attributes.get_int("count_include_pad", 0))
    pads = window.padding(x)
    overhang = [] if pads is None else _overhang(node, x, window, pads)
    if pads is not None and any(overhang):  # It never counts, even where the padding does.
        if count_pads and window.spans != window.kernel:
            raise Unsupported("runtimes disagree on dilations with ceil_mode and count_include_pad")
        if count_pads:
            x, pads, count_pads = _padded(x, pads), [(0, 0)] * len(pads), False
        pads = _extended(pads, overhang)
    if window.spans == window.kernel:
        return _pool("avg_pool", x, window, pads, exclude_padding_from_average=not count_pads)
    if pads is None:
        raise Unsupported("a dilated pool with SAME padding needs fixed sizes")
    total = math.prod(window.kernel)
    y = _dilated("add", _padded(mb.mul(x=x, y=1 / total), pads), window)
    for axis, pad in enumerate(pads):
        if any(pad) and not count_pads:
            inside = np.pad(np.ones(fixed_size(x, 2 + axis)), pad)
            taps = np.lib.stride_tricks.sliding_window_view(inside, window.spans[axis])
            share = taps[:: window.strides[axis], :: window.dilations[axis]].mean(axis=1)
            y = mb.mul(x=y, y=along(1 / share, 2 + axis, x.rank))
    return y


def lp_pool(node: ir.Node, x: Var) -> Var:
    window, p = _window(node, x), float(node.attributes.get_int("p", 2))
    if (pads := window.padding(x)) is None:
        raise Unsupported("with SAME padding it needs fixed sizes")
    pads = _extended(pads, _overhang(node, x, window, pads))
    powers = mb.pow(x=mb.abs(x=x), y=p)
    if window.spans == window.kernel:
        mean = _pool("avg_pool", powers, window, pads, exclude_padding_from_average=False)
        return mb.mul(x=mb.pow(x=mean, y=1 / p), y=math.prod(window.kernel) ** (1 / p))
    return mb.pow(x=_dilated("add", _padded(powers, pads), window), y=1 / p)
