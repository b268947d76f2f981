"""Pools over one to three axes."""

import functools
import itertools
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil
from normfold.converter.targets.coreml.mil import Unsupported, Var, mb
from normfold.converter.targets.coreml.ops.windows import (
    checked_window,
    pad_arguments,
    padded,
    taps,
)
from normfold.converter.targets.coreml.sizes import (
    along,
    fixed_size,
    known,
    reshape,
    sliced,
    unsqueeze,
)
from normfold.runtime.graph.values import is_read
from normfold.runtime.graph.windows import Pads, Window


def _with_overhang(window: Window, x: Var, pads: Pads) -> Pads:
    """The padding with which rounding down gives what `ceil_mode` asks for.

    MIL's own `ceil_mode` lacks 3-D and uneven padding, and is silent on what an average counts.
    """
    overhang = window.overhang(known(x)[2:])
    return [(before, after + more) for (before, after), more in zip(pads, overhang, strict=True)]


def _pool(op: str, x: Var, window: Window, pads: Pads | None, **arguments: bool) -> Var:
    if pads is None and window.auto_pad == "SAME_LOWER" and x.rank == 3:
        # Apple's own tests record wrong results for this padding in 1-D, but not in 2-D.
        flat = Window([1, *window.kernel], [1, *window.strides], [1, 1], window.auto_pad, [])
        return mb.squeeze(x=_pool(op, unsqueeze(x, [2]), flat, None, **arguments), axes=[2])
    return getattr(mb, op)(
        x=x,
        kernel_sizes=window.kernel,
        strides=window.strides,
        **pad_arguments(window, pads),
        **arguments,
    )


def _dilated(op: str, x: Var, window: Window) -> Var:
    """Combine the taps of a window, axis by axis. MIL's pools have no dilation."""
    for axis in range(len(window.kernel)):
        parts = [sliced(x, {2 + axis: cut}) for cut in taps(window, axis)]
        x = functools.reduce(lambda a, b: getattr(mb, op)(x=a, y=b), parts)
    return x


def max_pool(node: ir.Node, given: Var) -> list[Var]:
    x = given if mil.is_float(given) else mil.cast(given, np.float32)  # From 8-bit integers.
    window, lowest = checked_window(node), float(np.finfo(mil.dtype(x)).min)
    if (pads := window.padding(known(x)[2:])) is not None:
        pads = _with_overhang(window, x, pads)
    if window.spans == window.kernel:
        y = _pool("max_pool", x, window, pads)
    else:
        y = _dilated("maximum", padded(x, _require_fixed(pads), lowest), window)
    results = [mil.cast(y, mil.dtype(given))]
    if any(map(is_read, node.outputs[1:])):
        results.append(_first_maxima(node, x, y, window, _require_fixed(pads)))
    return results


def _require_fixed(pads: Pads | None) -> Pads:
    if pads is None:
        raise Unsupported("this form of pool needs fixed sizes when its padding is SAME")
    return pads


def _first_maxima(node: ir.Node, x: Var, maxima: Var, window: Window, pads: Pads) -> Var:
    """Where in the flattened x each window first holds its maximum."""
    shape = [fixed_size(x, axis) for axis in range(x.rank)]
    plane = math.prod(shape[2:])
    order: Any = "F" if node.attributes.get_int("storage_order", 0) else "C"
    places = np.arange(plane, dtype=np.int32).reshape(shape[2:], order=order)
    places = np.pad(places, pads, "edge")
    framed, found = (
        padded(x, pads, float(np.finfo(mil.dtype(x)).min)),
        mil.const(np.array(0, np.int32)),
    )
    every_tap = itertools.product(*(taps(window, axis) for axis in range(len(pads))))
    for cuts in reversed(list(every_tap)):
        hit = mb.equal(x=sliced(framed, dict(enumerate(cuts, 2))), y=maxima)
        step = mb.mul(x=mil.cast(hit, np.int32), y=mb.sub(x=places[cuts], y=found))
        found = mb.add(x=found, y=step)
    starts = np.arange(shape[0] * shape[1], dtype=np.int32) * plane
    return mb.add(x=found, y=starts.reshape(shape[:2] + [1] * len(pads)))


def max_unpool(node: ir.Node, x: Var, indices: Var, target: Var = None) -> Var:
    window, shape = checked_window(node), [fixed_size(x, axis) for axis in range(x.rank)]
    shape[2:] = window.spread(shape[2:], window.pads)
    if target is not None and mil.integers(target) != shape:
        raise Unsupported("runtimes disagree on an output_shape that its windows do not imply")
    zeros = np.zeros(math.prod(shape), mil.dtype(x))
    y = mb.scatter(
        data=zeros, indices=reshape(indices, [-1]), updates=reshape(x, [-1]), mode="update"
    )
    return reshape(y, shape)


def average_pool(node: ir.Node, x: Var) -> Var:
    window = checked_window(node)
    count_pads = bool(node.attributes.get_int("count_include_pad", 0))
    pads = window.padding(known(x)[2:])
    overhang = window.overhang(known(x)[2:])
    if pads is not None and any(overhang):  # It never counts, even where the padding does.
        if count_pads and window.spans != window.kernel:
            raise Unsupported("runtimes disagree on dilations with ceil_mode and count_include_pad")
        if count_pads:
            x, pads, count_pads = padded(x, pads), [(0, more) for more in overhang], False
        else:
            pads = _with_overhang(window, x, pads)
    if window.spans == window.kernel:
        return _pool("avg_pool", x, window, pads, exclude_padding_from_average=not count_pads)
    pads, total = _require_fixed(pads), math.prod(window.kernel)
    y = _dilated("add", padded(mb.mul(x=x, y=1 / total), pads), window)
    for axis, pad in enumerate(pads):
        if any(pad) and not count_pads:
            inside = np.pad(np.ones(fixed_size(x, 2 + axis)), pad)
            windows = np.lib.stride_tricks.sliding_window_view(inside, window.spans[axis])
            share = windows[:: window.strides[axis], :: window.dilations[axis]].mean(axis=1)
            y = mb.mul(x=y, y=along(1 / share, 2 + axis, x.rank))
    return y


def lp_pool(node: ir.Node, x: Var) -> Var:
    window, p = checked_window(node), float(node.attributes.get_int("p", 2))
    pads = _require_fixed(window.padding(known(x)[2:]))
    pads = _with_overhang(window, x, pads)
    powers = mb.pow(x=mb.abs(x=x), y=p)
    if window.spans == window.kernel:
        mean = _pool("avg_pool", powers, window, pads, exclude_padding_from_average=False)
        return mb.mul(x=mb.pow(x=mean, y=1 / p), y=math.prod(window.kernel) ** (1 / p))
    return mb.pow(x=_dilated("add", padded(powers, pads), window), y=1 / p)
