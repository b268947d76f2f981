"""Pad in all its modes.

Core ML's runtime reflects and repeats only on the last two axes, by less than their size, and
only floats. coremltools does not check the first of these, so the model would fail on a Mac.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil, sizes
from normfold.converter.targets.coreml.mil import Unsupported, Var, integers, mb
from normfold.converter.targets.coreml.ops.elementwise import floor_mod
from normfold.converter.targets.coreml.sizes import MilSize, known, sliced

_MIL_MODES = {"reflect": "reflect", "edge": "replicate"}


def pad(node: ir.Node, x: Var, pads: Var, value: Var = None, axes: Var = None) -> Var:
    mode, flat = node.attributes.get_string("mode", "constant"), sizes.elements(pads)
    if mode not in ("constant", *_MIL_MODES, "wrap"):
        raise Unsupported(f"its mode is '{mode}'")
    filler = mil.scalar(0 if value is None or not np.size(value.val) else np.ravel(value.val)[0], x)
    chosen = range(x.rank) if axes is None else [axis % x.rank for axis in integers(axes)]
    given = {}
    for axis, before, after in zip(chosen, flat[: len(chosen)], flat[len(chosen) :], strict=True):
        if isinstance(before, int) and isinstance(after, int):
            given[axis] = before, after
        else:
            x = _by_computed_amounts(x, axis, (before, after), mode, filler)
    crops = {
        axis: slice(-before if before < 0 else None, after if after < 0 else None)
        for axis, (before, after) in given.items()
    }
    amounts = {axis: (max(b, 0), max(a, 0)) for axis, (b, a) in given.items() if max(b, a) > 0}
    if mode == "constant":
        return sliced(_constant(x, amounts, filler), crops)
    x = sliced(x, crops)
    native = {axis: pair for axis, pair in amounts.items() if _is_native(x, axis, pair, mode)}
    if last_two := {axis: pair for axis, pair in native.items() if axis >= x.rank - 2}:
        x = _mil_pad(x, last_two, _MIL_MODES[mode])
    for axis, pair in amounts.items():
        if axis not in native:
            x = _pad_with_copies(x, axis, pair, mode)
        elif axis not in last_two:
            y = _mil_pad(sizes.swap(x, axis, -1), {x.rank - 1: pair}, _MIL_MODES[mode])
            x = sizes.swap(y, axis, -1)
    return x


def _is_native(x: Var, axis: int, pair: tuple[int, int], mode: str) -> bool:
    length = known(x)[axis]
    return mode in _MIL_MODES and mil.is_float(x) and (length is None or max(pair) < length)


def _mil_pad(x: Var, amounts: dict[int, tuple[int, int]], mode: str, value: Any = 0.0) -> Var:
    flat = [count for axis in range(x.rank) for count in amounts.get(axis, (0, 0))]
    return mb.pad(x=x, pad=flat, mode=mode, constant_val=value)


def _constant(x: Var, amounts: dict[int, tuple[int, int]], value: Any) -> Var:
    if amounts and mil.is_float(x):
        return _mil_pad(x, amounts, "constant", value)
    for axis, pair in amounts.items():
        shape = sizes.sizes(x)
        before, after = (
            [mb.fill(shape=sizes.vector([*shape[:axis], count, *shape[axis + 1 :]]), value=value)]
            if count
            else []
            for count in pair
        )
        x = mb.concat(values=[*before, x, *after], axis=axis)
    return x


def _pad_with_copies(x: Var, axis: int, pair: tuple[int, int], mode: Any) -> Var:
    length, (before, after) = known(x)[axis], pair
    if mode == "wrap" and (length is None or max(pair) <= length):
        head = [sliced(x, {axis: slice(-before, None)})] if before else []
        tail = [sliced(x, {axis: slice(None, after)})] if after else []
        return mb.concat(values=[*head, x, *tail], axis=axis)
    indices = np.pad(np.arange(sizes.fixed_size(x, axis), dtype=np.int32), pair, mode)
    return sizes.take(x, indices, axis)


def _by_computed_amounts(
    x: Var, axis: int, pair: tuple[MilSize, MilSize], mode: str, filler: Any
) -> Var:
    """A gather, since MIL's pad takes computed amounts but then fails on a Mac above rank 1."""
    before, after, length = (sizes.vector([size]) for size in (*pair, sizes.size(x, axis)))
    # A negative amount crops first. Positions count from the start of what is left.
    cropped = mb.minimum(x=before, y=0)
    end = mb.add(x=length, y=cropped)
    at = sizes.span(mb.sub(x=cropped, y=before), mb.add(x=end, y=after))
    left = mb.add(x=end, y=mb.minimum(x=after, y=0))
    last = mb.sub(x=left, y=1)

    def take(positions: Var) -> Var:
        return sizes.take(x, mb.sub(x=positions, y=cropped), axis)

    if mode == "wrap":
        return take(floor_mod(at, left))
    if mode == "reflect":
        period = mb.maximum(x=mb.mul(x=last, y=2), y=1)
        at = floor_mod(at, period)
        return take(mb.minimum(x=at, y=mb.sub(x=period, y=at)))
    nearest = mb.minimum(x=mb.maximum(x=at, y=0), y=last)
    y = take(nearest)
    if mode == "edge":
        return y
    inside = sizes.unsqueeze(mb.equal(x=at, y=nearest), range(1, x.rank - axis))
    return mb.select(cond=inside, a=y, b=filler)
