"""Resize in all its modes.

A resize is separable: along one axis each output is a weighted sum of a few inputs, its taps.
Where the taps are those of one of Core ML's own ops, that op is written. Otherwise they become a
matrix product or gathers, which are right for any mode.

This arithmetic must share no formula with the reader's (`runtime/formats/coreml/mil/resizing.py`):
a mistake made on both sides would cancel when the saved file is checked.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil, sizes
from normfold.converter.targets.coreml.mil import Unsupported, Var, mb
from normfold.converter.targets.coreml.sizes import MilSize, known
from normfold.runtime.base.types import Array
from normfold.runtime.graph import values

_MAX_MATRIX_ELEMENTS = 2**20
_PROBE = 12
"""A size that stands in for a flexible one, when a whole scale makes the size irrelevant."""


@dataclass(frozen=True)
class Axis:
    """One resized axis. `scale` is None where it is simply the ratio of the two sizes."""

    index: int
    old: MilSize
    new: MilSize
    scale: float | None
    roi: tuple[float, float] = (0.0, 1.0)

    @property
    def fixed(self) -> bool:
        return isinstance(self.old, int) and isinstance(self.new, int)


def resize(node: ir.Node, x: Var, roi: Var = None, scales: Var = None, target: Var = None) -> Var:
    axes = _axes(node, x, roi, scales, target)
    nearest = node.attributes.get_string("mode", "nearest") == "nearest"
    if not mil.is_float(x) and not nearest:
        raise Unsupported("it interpolates integers")
    # Core ML resizes the last two axes, so channels-last and 3-D resizes move theirs there.
    for pair in (axes[max(0, end - 2) : end] for end in range(len(axes), 0, -2)):
        if (y := _native(node, x, pair)) is None:
            y = functools.reduce(lambda y, axis: _by_taps(node, y, axis), pair, x)
        x = y
    return x


def _axes(node: ir.Node, x: Var, roi: Var, scales: Var, target: Var) -> list[Axis]:
    chosen = [axis % x.rank for axis in node.attributes.get_ints("axes", range(x.rank))]
    seen = values.sizes(node.inputs[0]) or known(x)
    old = [seen[axis] or sizes.size(x, axis) for axis in chosen]
    factors: list[Any] = [None] * len(chosen)
    new: list[MilSize]
    if target is None or known(target) == [0]:
        factors = mil.wide(scales).tolist()
        new = [_scaled(size, factor) for size, factor in zip(old, factors, strict=True)]
    else:
        new = sizes.elements(target)
        policy = node.attributes.get_string("keep_aspect_ratio_policy", "stretch")
        if policy != "stretch":
            if not all(isinstance(size, int) for size in old + new):
                raise Unsupported("it keeps the aspect ratio of flexible sizes")
            factor = (min if policy == "not_larger" else max)(np.divide(new, old).tolist())
            factors, new = [factor] * len(old), [int(size * factor + 0.5) for size in old]
    axes = [Axis(*facts) for facts in zip(chosen, old, new, factors, strict=True)]
    if _transform(node) == "tf_crop_and_resize":
        ends = mil.wide(roi).reshape(2, -1).T.tolist()
        axes = [replace(axis, roi=tuple(end)) for axis, end in zip(axes, ends, strict=True)]
    changed = [axis for axis in axes if axis.roi != (0, 1) or not _is_unchanged(x, axis)]
    return sorted(changed, key=lambda axis: axis.index)


def _scaled(size: MilSize, factor: float) -> MilSize:
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(factor))  # In float32, as ONNX Runtime does.
    return mil.cast(mb.floor(x=mb.mul(x=mil.cast(size, np.float32), y=factor)), np.int32)


def _is_unchanged(x: Var, axis: Axis) -> bool:
    if axis.scale is not None:
        return axis.scale == 1
    if isinstance(axis.new, int):
        return isinstance(axis.old, int) and axis.old == axis.new
    # Exporters copy the batch and the channels from the input's own shape.
    symbols = axis.new.sym_val
    return symbols is not None and bool(symbols[0] == x.shape[axis.index])


def _transform(node: ir.Node) -> str:
    return node.attributes.get_string("coordinate_transformation_mode", "half_pixel")


def _coordinates(transform: str, i: Any, old: Any, new: Any, scale: Any, roi: Any) -> Any:
    """Where in the input each output `i` lies; the arguments are arrays or `_Computed`."""
    several = _at_most(new - 1, 1)  # 0 where there is one output, else 1.
    gaps = new - several  # As new - 1, but never 0.
    match transform:
        case "asymmetric":
            return i / scale
        case "tf_half_pixel_for_nn":
            return (i + 0.5) / scale
        case "half_pixel":
            return (i + 0.5) / scale - 0.5
        case "pytorch_half_pixel":
            return ((i + 0.5) / scale - 0.5) * several
        case "half_pixel_symmetric":
            return (old - new / scale) / 2 + (i + 0.5) / scale - 0.5
        case "align_corners":
            return i * (old - 1) / gaps
        case "tf_crop_and_resize":
            share = i / gaps + (several - 1) * -0.5
            return (share * (roi[1] - roi[0]) + roi[0]) * (old - 1)
    raise Unsupported(f"its coordinate_transformation_mode is '{transform}'")


class _Computed:
    """A float32 MIL variable under Python's operators, so that one formula serves both kinds."""

    def __init__(self, var: Var) -> None:
        self.var = var

    def apply(self, op: str, other: Any) -> "_Computed":
        y = other.var if isinstance(other, _Computed) else float(other)
        return _Computed(getattr(mb, op)(x=self.var, y=y))

    __add__ = functools.partialmethod(apply, "add")
    __sub__ = functools.partialmethod(apply, "sub")
    __mul__ = functools.partialmethod(apply, "mul")
    __truediv__ = functools.partialmethod(apply, "real_div")


def _at_most(x: Any, limit: Any) -> Any:
    return x.apply("minimum", limit) if isinstance(x, _Computed) else np.minimum(x, limit)


def _nearest(node: ir.Node, at: Any, floor: Callable[[Any], Any]) -> Any:
    mode = node.attributes.get_string("nearest_mode", "round_prefer_floor")
    half = 0.5 if mode.startswith("round") else 0.0
    if mode in ("floor", "round_prefer_ceil"):
        return floor(at + half)
    return floor(at * -1 + half) * -1


def _taps(node: ir.Node, axis: Axis) -> tuple[Array, Array, Array]:
    """Indices and weights, both [tap, output], and which outputs lie outside the input."""
    # Float32 decides ties between two neighbours as ONNX Runtime and PyTorch do.
    mode = node.attributes.get_string("mode", "nearest")
    old, new = np.array([axis.old, axis.new], np.float32)
    scale = new / old if axis.scale is None else np.float32(axis.scale)
    i = np.arange(axis.new, dtype=np.float32 if mode == "nearest" else np.float64)
    at = _coordinates(_transform(node), i, old, new, scale, axis.roi)
    outside = ((at < 0) | (at > old - 1)) & (_transform(node) == "tf_crop_and_resize")
    if mode == "nearest":
        indices, weights = _nearest(node, at, np.floor)[None], np.ones((1, axis.new))
    else:
        stretch = max(1, 1 / float(scale)) if node.attributes.get_int("antialias", 0) else 1
        reach = int(np.ceil(stretch * (1 if mode == "linear" else 2)))
        indices = np.floor(at) + np.arange(1 - reach, reach + 1)[:, None]
        distance = abs(indices - at) / stretch
        a = node.attributes.get_float("cubic_coeff_a", -0.75)
        weights = (1 - distance).clip(0) if mode == "linear" else _cubic(distance, a)
        if node.attributes.get_int("exclude_outside", 0):
            weights = weights * (outside | ((indices >= 0) & (indices < old)))
        weights = weights / weights.sum(axis=0)
    return indices.clip(0, axis.old - 1).astype(np.int32), weights * ~outside, outside


def _cubic_parts(d: Any, a: float) -> tuple[Any, Any]:
    """Keys' kernel up to a distance of 1, and from there to 2."""
    return (d * (a + 2) - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a


def _cubic(d: Array, a: float) -> Array:
    near, far = _cubic_parts(d, a)
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


# Core ML's own samplings, as the attributes of the Resize that each one equals.
_NEAREST = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
_SAMPLINGS = {
    "UNALIGN_CORNERS": "half_pixel",
    "STRICT_ALIGN_CORNERS": "align_corners",
    "DEFAULT": "asymmetric",
}


def _acts_as(node: ir.Node, axis: Axis, **attributes: str) -> bool:
    if not axis.fixed:
        if axis.scale is None or not axis.scale.is_integer():
            return False
        axis = replace(axis, old=_PROBE, new=_PROBE * int(axis.scale))
    other = ir.node("Resize", [], attributes)
    ours, theirs = _taps(node, axis), _taps(other, Axis(axis.index, axis.old, axis.new, None))
    if ours[0].shape != theirs[0].shape or ours[2].any():
        return False
    # Rounding can move a tap by a whole place, so compare the positions that taps stand for.
    here, there = ((indices * weights).sum(axis=0) for indices, weights, _ in (ours, theirs))
    return bool(np.allclose(here, there, rtol=5e-7, atol=1e-6))


def _native(node: ir.Node, x: Var, pair: list[Axis]) -> Var | None:
    mode = node.attributes.get_string("mode", "nearest")
    if not mil.is_float(x) or x.rank < 3 or mode == "cubic":
        return None
    if [axis.index for axis in pair] == [x.rank - 2]:  # Only the height changes.
        width = sizes.size(x, -1)
        pair = [*pair, Axis(x.rank - 1, width, width, 1.0)]
    others = [axis for axis in range(x.rank) if axis not in [one.index for one in pair]]
    order = others + [axis.index for axis in pair]
    ratios = [axis.new / axis.old if axis.fixed else axis.scale for axis in pair]
    whole = [int(ratio) for ratio in ratios if ratio is not None and ratio.is_integer()]
    factors = None
    if len(whole) == len(pair):
        factors = dict(
            zip(("scale_factor_height", "scale_factor_width"), [1, *whole][-2:], strict=True)
        )
    moved = sizes.transpose(x, order)
    target = [*known(moved)[-2 : -len(pair)], *(axis.new for axis in pair)]
    sampling = next(
        (
            name
            for name, transform in _SAMPLINGS.items()
            if mode == "linear"
            and all(
                _acts_as(node, axis, mode=mode, coordinate_transformation_mode=transform)
                for axis in pair
            )
        ),
        None,
    )
    # Apple documents how nearest neighbours are picked only for whole factors.
    if mode == "nearest" and factors and all(_acts_as(node, axis, **_NEAREST) for axis in pair):
        y = mb.upsample_nearest_neighbor(x=moved, **factors)
    elif factors and sampling in ("UNALIGN_CORNERS", "STRICT_ALIGN_CORNERS"):
        y = mb.upsample_bilinear(x=moved, align_corners=sampling != "UNALIGN_CORNERS", **factors)
    elif sampling and all(isinstance(size, int) and size > 1 for size in target):
        y = mb.resize_bilinear(
            x=moved,
            target_size_height=target[0],
            target_size_width=target[1],
            sampling_mode=sampling,
        )
    else:
        return None
    return sizes.transpose(y, np.argsort(order).tolist())


def _by_taps(node: ir.Node, x: Var, axis: Axis) -> Var:
    if not axis.fixed:
        return _by_computed_taps(node, x, axis)
    indices, weights, outside = _taps(node, axis)
    if len(indices) == 1 and not outside.any():
        return sizes.take(x, indices[0], axis.index)
    if axis.old * axis.new <= _MAX_MATRIX_ELEMENTS and x.rank > 1:
        matrix = np.zeros((axis.old, axis.new))
        np.add.at(matrix, (indices, np.arange(axis.new)), weights)
        y = sizes.swap(mb.matmul(x=sizes.swap(x, axis.index, -1), y=matrix), axis.index, -1)
    else:
        terms = [
            mb.mul(
                x=mb.gather(x=x, indices=tap, axis=axis.index), y=sizes.along(w, axis.index, x.rank)
            )
            for tap, w in zip(indices, weights, strict=True)
        ]
        y = functools.reduce(lambda a, b: mb.add(x=a, y=b), terms)
    if outside.any():
        filler = outside * node.attributes.get_float("extrapolation_value", 0.0)
        y = mb.add(x=y, y=sizes.along(filler, axis.index, x.rank))
    return y


def _by_computed_taps(node: ir.Node, x: Var, axis: Axis) -> Var:
    """For flexible sizes the program works out its own taps, in float32."""
    mode, transform = node.attributes.get_string("mode", "nearest"), _transform(node)
    antialias = node.attributes.get_int("antialias", 0) and mode != "nearest"
    if transform == "tf_crop_and_resize" or (antialias and axis.scale is None):
        raise Unsupported(
            "a cropping resize, or an antialiased one without scales, needs fixed sizes"
        )
    old, new = (_Computed(mil.cast(sizes.vector([n]), np.float32)) for n in (axis.old, axis.new))
    i = _Computed(mil.cast(sizes.span(0, axis.new), np.float32))
    scale = new / old if axis.scale is None else axis.scale
    at = _coordinates(transform, i, old, new, scale, axis.roi)
    if mode == "cubic" or antialias:
        stretch = max(1, 1 / axis.scale) if antialias and axis.scale else 1
        return _by_kernel(node, x, axis.index, at.var, (old - 1).var, stretch)
    at = _at_most(at, old - 1).apply("maximum", 0)

    def floor(value: _Computed) -> _Computed:
        return _Computed(mb.floor(x=value.var))

    def taken(position: _Computed) -> Var:
        return sizes.take(x, mil.cast(position.var, np.int32), axis.index)

    if mode == "nearest":
        return taken(_nearest(node, at, floor))
    below = floor(at)
    low, high = taken(below), taken(_at_most(below + 1, old - 1))
    share = sizes.reshape((at - below).var, [-1] + [1] * (x.rank - 1 - axis.index))
    return mb.add(x=low, y=mb.mul(x=mb.sub(x=high, y=low), y=mil.cast(share, mil.dtype(x))))


def _by_kernel(node: ir.Node, x: Var, axis: int, at: Var, last: Var, stretch: float) -> Var:
    """The taps of `_taps`, around places `at` that are computed. `last` is the highest index."""
    cubic = node.attributes.get_string("mode") == "cubic"
    reach = int(np.ceil(stretch * (2 if cubic else 1)))
    places = mb.add(x=mb.floor(x=at), y=np.arange(1.0 - reach, reach + 1)[:, None])
    d = _Computed(mb.abs(x=mb.sub(x=places, y=at))) / stretch
    if cubic:
        near, far = _cubic_parts(_at_most(d, 2), node.attributes.get_float("cubic_coeff_a", -0.75))
        weights = mb.select(cond=mb.less_equal(x=d.var, y=1.0), a=near.var, b=far.var)
    else:
        weights = mb.relu(x=mb.sub(x=1.0, y=d.var))
    inside = mb.minimum(x=mb.maximum(x=places, y=0.0), y=last)
    if node.attributes.get_int("exclude_outside", 0):
        weights = mb.select(cond=mb.equal(x=inside, y=places), a=weights, b=0.0)
    weights = mb.real_div(x=weights, y=mb.reduce_sum(x=weights, axes=[0], keep_dims=True))
    indices, weights = mil.cast(inside, np.int32), mil.cast(weights, mil.dtype(x))
    along = [-1] + [1] * (x.rank - 1 - axis)
    terms = (
        mb.mul(
            x=sizes.take(x, sizes.pick(indices, 0, tap), axis),
            y=sizes.reshape(sizes.pick(weights, 0, tap), along),
        )
        for tap in range(2 * reach)
    )
    return functools.reduce(lambda a, b: mb.add(x=a, y=b), terms)
