"""Readings of the MIL ops that sample an image on another grid.

This arithmetic must share no formula with the writer (`converter/targets/coreml`) or with
`graph/windows.py`, which that uses. A saved file is checked by reading it back, and a mistake made
on both sides would cancel.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from normfold.runtime.formats.coreml.builder import (
    Decoder,
    Unreadable,
    choose,
    dtype,
    fixed,
    rank,
    sizes,
)
from normfold.runtime.graph.builder import Tensor

_GRIDS = {
    "DEFAULT": "asymmetric",
    "STRICT_ALIGN_CORNERS": "align_corners",
    "ALIGN_CORNERS": "align_corners",
    "UNALIGN_CORNERS": "half_pixel",
    "OFFSET_CORNERS": "tf_crop_and_resize",
}
# The two nearest-neighbour rules: floor(i * in / out), and floor((i + 0.5) * in / out). Apple's
# definitions state neither; its PyTorch and TensorFlow converters rely on them.
_NEAREST_FLOOR = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
_NEAREST_CENTRE: dict[str, Any] = {
    "coordinate_transformation_mode": "half_pixel",
    "nearest_mode": "round_prefer_ceil",
}


def upsample_nearest_neighbor(
    b: Decoder, x: Tensor, scale_factor_height: float = 1, scale_factor_width: float = 1
) -> Tensor:
    factors = [scale_factor_height, scale_factor_width]
    return _by_factors(b, x, factors, mode="nearest", **_NEAREST_FLOOR)


def upsample_bilinear(
    b: Decoder,
    x: Tensor,
    scale_factor_height: float = 1,
    scale_factor_width: float = 1,
    align_corners: bool = True,
    half_pixel_centers: bool | None = None,
) -> Tensor:
    if align_corners and half_pixel_centers:
        raise Unreadable("with both align_corners and half_pixel_centers")
    unaligned = "asymmetric" if half_pixel_centers is False else "half_pixel"
    grid = "align_corners" if align_corners else unaligned
    factors = [scale_factor_height, scale_factor_width]
    return _by_factors(b, x, factors, mode="linear", coordinate_transformation_mode=grid)


def resize_nearest_neighbor(
    b: Decoder, x: Tensor, target_size_height: int, target_size_width: int
) -> Tensor:
    target = np.array([target_size_height, target_size_width])
    return _to_size(b, x, target, mode="nearest", **_NEAREST_CENTRE)


def resize_bilinear(
    b: Decoder,
    x: Tensor,
    target_size_height: int = 1,
    target_size_width: int = 1,
    sampling_mode: str = "DEFAULT",
) -> Tensor:
    return _linear(b, x, np.array([target_size_height, target_size_width]), sampling_mode)


def resize(
    b: Decoder,
    x: Tensor,
    shape: Tensor,
    resized_dims: int,
    interpolation_mode: str = "LINEAR",
    sampling_mode: str = "DEFAULT",
) -> Tensor:
    """The last `resized_dims` sizes come from `shape`, where 0 keeps a size."""
    shape, own = b.cast(shape, np.int64), b.shape(x, -resized_dims)
    target: Tensor
    if isinstance(shape, np.ndarray) and isinstance(own, np.ndarray):
        target = np.where(shape[-resized_dims:] == 0, own, shape[-resized_dims:])
    else:
        wanted = b.op("Slice", shape, [-resized_dims], fixed(sizes(shape)))
        target = b.op("Where", b.op("Equal", wanted, 0), own, wanted)
    if choose({"LINEAR": True, "NEAREST_NEIGHBOR": False}, interpolation_mode, "interpolation"):
        return _linear(b, x, target, sampling_mode)
    rule = choose({"DEFAULT": _NEAREST_CENTRE}, sampling_mode, "nearest neighbours and sampling")
    return _to_size(b, x, target, mode="nearest", **rule)


def _linear(b: Decoder, x: Tensor, target: Tensor, sampling_mode: str) -> Tensor:
    grid = choose(_GRIDS, sampling_mode, "sampling_mode")
    region = None
    if sampling_mode in ("ALIGN_CORNERS", "OFFSET_CORNERS"):
        if not isinstance(target, np.ndarray):
            raise Unreadable(f"with sampling_mode '{sampling_mode}' and a computed size")
        if sampling_mode == "OFFSET_CORNERS":
            margin = 0.5 / np.maximum(target, 1)
            region = np.concatenate([margin, 1 - margin]).astype(np.float32)
        elif (target == 1).any():  # A lone sample sits at the centre, as it does in a crop.
            grid, region = (
                "tf_crop_and_resize",
                np.repeat(np.array([0, 1], np.float32), target.size),
            )
    return _to_size(b, x, target, region, mode="linear", coordinate_transformation_mode=grid)


def _by_factors(b: Decoder, x: Tensor, factors: Sequence[float], **rule: Any) -> Tensor:
    """With a fractional factor, the grid follows the rounded size and not the factor."""
    if min(factors) <= 0:
        raise ValueError("its scale factors must be positive")
    if all(float(factor).is_integer() for factor in factors):
        return b.op("Resize", x, None, np.array([1] * (rank(x) - 2) + [*factors], "f4"), **rule)
    own, scales = b.cast(b.shape(x, -2), np.float32), np.array(factors, np.float32)
    scaled = own * scales if isinstance(own, np.ndarray) else b.op("Mul", own, scales)
    return _to_size(b, x, scaled, **rule)


def _to_size(
    b: Decoder, x: Tensor, target: Tensor, region: Tensor | None = None, **rule: Any
) -> Tensor:
    (count,) = fixed(sizes(target))
    if isinstance(target, np.ndarray) and target.min() < 1:
        raise ValueError("its target size must be positive")
    axes = list(range(rank(x) - count, rank(x)))
    return b.op("Resize", x, region, None, b.cast(target, np.int64), axes=axes, **rule)


def resample(
    b: Decoder,
    x: Tensor,
    coordinates: Tensor,
    sampling_mode: str,
    padding_mode: str,
    padding_value: float,
    coordinates_mode: str,
    align_corners: bool,
) -> Tensor:
    mode = choose({"bilinear": "linear", "nearest": "nearest"}, sampling_mode, "sampling_mode")
    paddings = {"constant": "zeros", "border": "border"}
    paddings |= dict.fromkeys(["reflection", "symmetric"], "reflection")
    padding = choose(paddings, padding_mode, "padding_mode")
    # Coordinates are rescaled to [-1, 1], for which float16 is too coarse.
    image, grid = b.cast(x, np.float32), b.cast(coordinates, np.float32)
    # ONNX mirrors about the centre of the last pixel if corners are aligned, and else its edge.
    aligned = {"reflection": True, "symmetric": False}.get(padding_mode, align_corners)
    as_in_onnx = coordinates_mode == "normalized_minus_one_to_one" and aligned == align_corners
    if mode == "nearest" or not as_in_onnx:
        at = _in_pixels(b, x, grid, coordinates_mode, align_corners)
        if mode == "nearest":  # Apple's tests take 6.5 to 7, where ONNX would round to even.
            at = b.op("Floor", b.op("Add", at, 0.5))
        aligned = padding_mode == "reflection"
        span = b.op("Max", _extent(b, x, -aligned), 1.0)
        grid = b.op("Div", at if aligned else b.op("Add", at, 0.5), span)
        grid = b.op("Sub", b.op("Mul", grid, 2.0), 1.0)
    offset = padding_value if padding == "zeros" else 0
    image = b.op("Sub", image, offset) if offset else image
    y = b.op("GridSample", image, grid, mode=mode, padding_mode=padding, align_corners=int(aligned))
    return b.cast(b.op("Add", y, offset) if offset else y, dtype(x))


def _in_pixels(b: Decoder, x: Tensor, grid: Tensor, coordinates_mode: str, aligned: bool) -> Tensor:
    if coordinates_mode == "unnormalized":
        return grid
    if coordinates_mode == "normalized_minus_one_to_one":
        grid = b.op("Mul", b.op("Add", grid, 1.0), 0.5)
    elif coordinates_mode != "normalized_zero_to_one":
        raise Unreadable(f"with coordinates_mode '{coordinates_mode}'")
    at = b.op("Mul", grid, _extent(b, x, -aligned))
    return at if aligned else b.op("Sub", at, 0.5)


def _extent(b: Decoder, x: Tensor, change: int) -> Tensor:
    """(width, height) plus `change`."""
    both = b.cast(b.join(b.shape(x, 3), b.shape(x, 2, 3)), np.float32)
    return b.op("Add", both, change)


def affine(
    b: Decoder,
    x: Tensor,
    transform_matrix: Tensor,
    output_height: int,
    output_width: int,
    sampling_mode: str,
    padding_mode: str,
    padding_value: float,
    coordinates_mode: str,
    align_corners: bool,
) -> Tensor:
    choose({"normalized_minus_one_to_one": None}, coordinates_mode, "coordinates_mode")
    matrices = b.reshape(b.cast(transform_matrix, np.float32), [-1, 2, 3])
    matrices = b.op("Expand", matrices, b.join(b.shape(x, 0, 1), [2, 3]))
    size = b.join(b.shape(x, 0, 2), [output_height, output_width])
    grid = b.op("AffineGrid", matrices, size, align_corners=int(align_corners))
    modes = sampling_mode, padding_mode, padding_value, coordinates_mode, align_corners
    return resample(b, x, grid, *modes)
