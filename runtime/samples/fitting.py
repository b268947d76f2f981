"""Making an array of samples fit a model input: its axes, its scaling and its dtype."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.graph.interface import TensorSpec, format_shape, shape_fits
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.rows import Indices, LazyRows, as_one_row, with_row_shape

_SCANNED_VALUES = 1 << 20  # At a time, so that memory does not grow with the samples.


def fit_array(rows: LazyRows, spec: TensorSpec, images: ImageOptions, what: str) -> LazyRows:
    """`what` names the array in messages."""
    if rows.dtype.hasobject:
        raise NormfoldError(
            f"{what} holds Python objects, which could run code when loaded; save a plain array."
        )
    if spec.dtype.kind != "O" and not np.can_cast(rows.dtype, np.float64, "same_kind"):
        raise NormfoldError(f"{what} holds {rows.dtype} values, but the model takes {spec}.")
    if rows.shape[:1] == (0,) and not (spec.shape and spec.shape[0] == 0):
        raise NormfoldError(f"{what} holds no samples.")
    rows = _fit_axes(rows, spec, what)
    if images.resize is not None or images.bgr:
        raise NormfoldError(f"--resize and --bgr are for image files, and {what} is an array.")
    if images.normalises:
        rows = normalised(rows, spec, images, default_scale=1.0)
    elif is_picture(spec) and spec.image is None and _holds_bytes(rows):
        raise NormfoldError(
            f"{what} holds bytes from 0 to 255, but the model takes {spec.dtype}. Say how it was "
            "trained: --scale 1/255 for values from 0 to 1, or --scale 1 for the bytes as they are."
        )
    return typed(rows, spec, what)


def is_picture(spec: TensorSpec) -> bool:
    """Whether an input could take pixels, rather than, say, their size or a mask."""
    return spec.dtype.kind == "f" and (spec.shape is None or len(spec.shape) >= 3)


def _holds_bytes(rows: LazyRows) -> bool:
    """Whether these are pixels from 0 to 255. A wider type with only 0 and 1 is a mask."""
    if rows.dtype.kind not in "iu" or rows.dtype == np.uint8:
        return rows.dtype == np.uint8
    step, highest = max(_SCANNED_VALUES // max(math.prod(rows.shape[1:]), 1), 1), 0
    for start in range(0, len(rows), step):
        values = rows.fetch(np.arange(start, min(start + step, len(rows))))
        highest = max(highest, int(values.max(initial=0)))
        if highest > 255 or values.min(initial=0) < 0:
            return False
    return highest > 1


def _fit_axes(rows: LazyRows, spec: TensorSpec, what: str) -> LazyRows:
    if spec.shape is None:
        return rows
    shape, wanted = rows.shape, spec.shape
    same_rank = len(shape) == len(wanted) and shape_fits(shape[1:], wanted[1:])
    if same_rank or (shape and shape_fits(shape[1:], wanted)):
        return rows
    if wanted and shape_fits(shape, wanted[1:]):
        return as_one_row(rows)
    if len(wanted) == 4 and len(shape) >= 2 and 1 in (wanted[1], wanted[3]):
        # Grey images come without a channel axis, or with it on the other side.
        grey = as_one_row(rows) if len(shape) == 2 else rows
        sides = grey.shape[1:3] if grey.shape[3:] == (1,) else grey.shape[1:]
        row_shape = (1, *sides) if wanted[1] == 1 else (*sides, 1)
        if shape_fits(row_shape, wanted[1:]):
            return with_row_shape(grey, row_shape)
    raise NormfoldError(
        f"{what} has shape {format_shape(shape)}, but the model takes {spec}."
        + _channel_order_advice(shape, wanted)
    )


def _channel_order_advice(shape: tuple[int, ...], wanted: Sequence[int | str | None]) -> str:
    for sample in (wanted[1:], wanted):
        if not 2 <= len(sample) <= len(shape) <= len(sample) + 1:
            continue
        found, axis = shape[-len(sample) :], len(shape) - len(sample)
        if shape_fits((found[-1], *found[:-1]), sample):
            return (
                " The array is channels-last and the model channels-first: "
                f"save numpy.moveaxis(array, -1, {axis})."
            )
        if shape_fits((*found[1:], found[0]), sample):
            return (
                " The array is channels-first and the model channels-last: "
                f"save numpy.moveaxis(array, {axis}, -1)."
            )
    return ""


def channel_axis(spec: TensorSpec) -> int:
    """Where an image input has its channels, counted from the end: -3 or -1."""
    if spec.image is not None or spec.shape is None or len(spec.shape) < 3:
        return -3
    first, last = spec.shape[-3], spec.shape[-1]
    for channels in (3, 1, 4):  # The likeliest first, in case a side is as small.
        if channels in (first, last):
            return -3 if first == channels else -1
    return -3


def normalised(
    rows: LazyRows, spec: TensorSpec, images: ImageOptions, default_scale: float
) -> LazyRows:
    """(rows * scale - mean) / std"""
    if spec.image is not None:
        raise NormfoldError(
            f"Input '{spec.name}' takes pixels and scales them inside the model; "
            "leave out --scale, --mean and --std."
        )
    rank = len(spec.shape or rows.shape)
    axis = channel_axis(spec) if rank > 2 else -1  # A matrix has a channel in each column.
    batched = rank == 3 and axis == -3 and (spec.shape or [None])[0] not in (3, 4)
    channels = 1 if batched or rank < 2 else rows.shape[axis]

    def by_channel(flag: str, values: Sequence[float]) -> Array:
        if len(values) not in (1, channels):
            raise NormfoldError(
                f"{flag} has {len(values)} values, but the model takes {spec}; "
                "give one value, or one for each channel."
            )
        return np.reshape(values, (-1, *[1] * (-axis - 1)) if channels > 1 else ())

    scale = default_scale if images.scale is None else images.scale
    mean, std = by_channel("--mean", images.mean or [0.0]), by_channel("--std", images.std or [1.0])
    factor, offset = scale / std, -mean / std

    def fetch(picked: Indices) -> Array:
        result: Array = rows.fetch(picked) * factor
        result += offset
        return result

    return replace(rows, dtype=np.dtype(np.float64), fetch=fetch)


def typed(rows: LazyRows, spec: TensorSpec, what: str) -> LazyRows:
    """The rows in the input's dtype. One that the dtype cannot hold is refused when it is read."""

    def refuse(picked: Indices, faulty: Array, fault: str) -> None:
        if faulty.any():
            row = int(picked[faulty.reshape(len(picked), -1).any(axis=1).argmax()])
            sample = f"'{rows.names[row]}'" if rows.names else f"Sample {row}"
            raise NormfoldError(f"{sample} of {what} holds {fault}.")

    def cast(picked: Indices) -> Array:
        stored = rows.fetch(picked)
        with np.errstate(invalid="ignore", over="ignore"):
            result = stored.astype(spec.dtype, copy=False)
        if spec.dtype.kind in "biu":
            if result is not stored:
                refuse(picked, result != stored, f"values that {spec.dtype} cannot represent")
        elif spec.dtype.kind != "O" and not np.isfinite(result).all():
            refuse(picked, np.isnan(stored), "NaN")
            refuse(picked, stored == np.inf, "infinity")  # Its negative is a usual mask value.
            refuse(picked, np.isinf(result) & ~np.isinf(stored), f"values beyond {spec.dtype}")
        return result

    return replace(rows, dtype=spec.dtype, fetch=cast)
