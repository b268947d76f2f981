"""Sampling an image at computed places: spatial transformers, optical flow and box heads."""

import math

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil, sizes
from normfold.converter.targets.coreml.mil import Unsupported, Var, integers, mb
from normfold.converter.targets.coreml.ops.convolutions import with_bias
from normfold.converter.targets.coreml.ops.elementwise import round_to_even
from normfold.converter.targets.coreml.ops.windows import checked_window
from normfold.converter.targets.coreml.sizes import fixed_size, sliced


def grid_sample(node: ir.Node, x: Var, grid: Var) -> Var:
    mode = node.attributes.get_string("mode", "linear")
    aligned = bool(node.attributes.get_int("align_corners", 0))
    if x.rank != 4 or mode not in ("linear", "bilinear", "nearest"):
        raise Unsupported("Core ML samples only 2-D images, linearly or by nearest neighbour")
    paddings = {
        "zeros": "constant",
        "border": "border",
        "reflection": "reflection" if aligned else "symmetric",
    }
    if nearest := mode == "nearest":
        grid = _nearest_pixels(x, grid, aligned)
    return mb.resample(
        x=x,
        coordinates=grid if mil.version() >= mil.IOS16 else mil.cast(grid, np.float32),
        sampling_mode="nearest" if nearest else "bilinear",
        padding_mode=paddings[node.attributes.get_string("padding_mode", "zeros")],
        padding_value=0.0,
        coordinates_mode="unnormalized" if nearest else "normalized_minus_one_to_one",
        align_corners=aligned or nearest,
    )


def _nearest_pixels(x: Var, grid: Var, aligned: bool) -> Var:
    """Whole columns and rows. At a tie ONNX takes the even one, and Core ML does not."""
    extent = mil.cast(sizes.vector([sizes.size(x, 3), sizes.size(x, 2)]), np.float32)
    doubled = mb.add(x=mil.cast(grid, np.float32), y=1.0)
    if aligned:
        doubled = mb.mul(x=doubled, y=mb.sub(x=extent, y=1.0))
    else:
        doubled = mb.sub(x=mb.mul(x=doubled, y=extent), y=1.0)
    return round_to_even(mb.mul(x=doubled, y=0.5))


def deform_conv(
    node: ir.Node, x: Var, weight: Var, offset: Var, bias: Var = None, mask: Var = None
) -> Var:
    """Each tap of the kernel is sampled into channels of its own, which a 1 × 1 convolution sums.

    The places are float32: at column 600, float16 has only every half pixel.
    """
    if x.rank != 4:
        raise Unsupported("Core ML samples only 2-D images")
    filters, channels, *kernel = (fixed_size(weight, axis) for axis in range(4))
    window, taps = checked_window(node, kernel), math.prod(kernel)
    groups = node.attributes.get_int("offset_group", 1)
    batch, _, *result = sizes.sizes(offset)
    images, depth = sizes.product([batch, groups]), fixed_size(x, 1)
    shifts = sizes.reshape(mil.cast(offset, np.float32), [images, taps, 2, *result])
    places = []
    for axis, tap in enumerate(np.indices(kernel).reshape(2, taps, 1, 1)):
        start = tap * window.dilations[axis] - window.pads[axis][0]
        steps = mb.mul(x=sizes.span(0, result[axis]), y=window.strides[axis])
        usual = mb.add(x=sizes.unsqueeze(steps, [1 - axis]), y=start.astype(np.int32))
        moved = mb.add(x=sizes.pick(shifts, 2, axis), y=mil.cast(usual, np.float32))
        places.append(sizes.unsqueeze(moved, [4]))
    grid = [sizes.product([taps, result[0]]), result[1]]
    y = mb.resample(
        x=sizes.reshape(x, [images, depth // groups, *sizes.sizes(x)[2:]]),
        coordinates=sizes.reshape(mb.concat(values=places[::-1], axis=4), [images, *grid, 2]),
        sampling_mode="bilinear",
        padding_mode="constant",
        padding_value=0.0,
        coordinates_mode="unnormalized",
        align_corners=True,
    )
    if mask is not None:
        y = mb.mul(x=y, y=sizes.reshape(mask, [images, 1, *grid]))
    return with_bias(
        "conv",
        sizes.reshape(y, [batch, depth * taps, *result]),
        bias,
        weight=sizes.reshape(weight, [filters, channels * taps, 1, 1]),
        groups=node.attributes.get_int("group", 1),
    )


def affine_grid(node: ir.Node, theta: Var, size: Var) -> Var:
    """Each point of an even grid from -1 to 1, with a 1 appended, times the matrices."""
    spatial = integers(size)[2:]
    aligned = node.attributes.get_int("align_corners", 0)
    steps = [np.linspace(-1, 1, n) * (1 if aligned else (n - 1) / n) for n in spatial]
    points = np.stack([*np.meshgrid(*steps, indexing="ij")[::-1], np.ones(spatial)])
    y = mb.matmul(x=theta, y=points.reshape(len(points), -1))
    return sizes.reshape(sizes.swap(y, 1, 2), [sizes.size(theta, 0), *spatial, len(spatial)])


def roi_align(node: ir.Node, x: Var, boxes: Var, images: Var) -> Var:
    """Bilinear sampling is separable, so each box is `rows @ image @ columnsᵀ`."""
    get = node.attributes.get_int
    if node.attributes.get_string("mode", "avg") != "avg" or get("sampling_ratio", 0) < 1:
        raise Unsupported("it takes maxima, or its sampling_ratio depends on each box")
    if sizes.known(x)[0] != 1:
        x = sizes.take(x, images, 0)
    shifted = node.attributes.get_string("coordinate_transformation_mode") != "output_half_pixel"
    scale = node.attributes.get_float("spatial_scale", 1.0)
    corners = mb.sub(x=mb.mul(x=mil.cast(boxes, np.float32), y=scale), y=0.5 * shifted)

    def weights(corner: int, bins: int, length: int) -> Var:
        """[box, 1, bin, position]"""
        start, end = (sliced(corners, {1: slice(i, i + 1)}) for i in (corner, corner + 2))
        extent = mb.sub(x=end, y=start)
        extent = extent if shifted else mb.maximum(x=extent, y=1.0)
        count = bins * get("sampling_ratio", 0)
        at = mb.add(x=start, y=mb.mul(x=extent, y=(np.arange(count) + 0.5) / count))
        at = sizes.reshape(at, [-1, bins, count // bins, 1])
        near = mb.less_equal(x=mb.abs(x=mb.sub(x=at, y=(length - 1) / 2)), y=(length + 1) / 2)
        at = mb.minimum(x=mb.maximum(x=at, y=0.0), y=length - 1.0)
        distance = mb.abs(x=mb.sub(x=at, y=np.arange(length, dtype=np.float32)))
        shares = mb.mul(x=mb.relu(x=mb.sub(x=1.0, y=distance)), y=mil.cast(near, np.float32))
        means = mb.reduce_mean(x=shares, axes=[2], keep_dims=False)
        return mil.cast(sizes.unsqueeze(means, [1]), mil.dtype(x))

    rows = weights(1, get("output_height", 1), fixed_size(x, 2))
    columns = weights(0, get("output_width", 1), fixed_size(x, 3))
    return mb.matmul(x=mb.matmul(x=rows, y=x), y=columns, transpose_y=True)
