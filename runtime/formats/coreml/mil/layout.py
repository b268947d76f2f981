"""Readings of the MIL ops that make tensors or move their elements by a fixed rule."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.types import Array
from normfold.runtime.formats.coreml.builder import (
    Decoder,
    choose,
    dtype,
    fixed,
    positive,
    rank,
    sizes,
)
from normfold.runtime.graph.builder import Tensor

_IOS_17 = 7


def identity(b: Decoder, x: Tensor) -> Tensor:
    return b.op("Identity", x)


def shape(b: Decoder, x: Tensor) -> Tensor:
    return b.cast(b.shape(x), np.int32)


def reshape(b: Decoder, x: Tensor, shape: Tensor) -> Tensor:
    """A 0 copies a size of x, with the two shapes aligned on the right; ONNX aligns the left."""
    (count,) = fixed(sizes(shape))
    if count == rank(x) or (isinstance(shape, np.ndarray) and shape.all()):
        return b.reshape(x, shape)
    if b.opset < _IOS_17:
        if isinstance(shape, np.ndarray):
            raise ValueError("before iOS 17, a 0 in the shape needs the rank to stay the same")
        return b.reshape(x, shape)
    own = b.join([1] * max(count - rank(x), 0), b.shape(x, max(rank(x) - count, 0)))
    shape = b.cast(shape, np.int64)
    if isinstance(shape, np.ndarray) and isinstance(own, np.ndarray):
        return b.reshape(x, np.where(shape == 0, own, shape))
    return b.reshape(x, b.op("Where", b.op("Equal", shape, 0), own, shape))


def reshape_like(
    b: Decoder,
    x: Tensor,
    ref_tensors: list[Tensor],
    begins: list[int],
    ends: list[int],
    end_masks: list[int],
) -> Tensor:
    parts = zip(ref_tensors, begins, ends, end_masks, strict=True)
    return b.reshape(x, b.join(*(b.shape(t, i, None if rest else j) for t, i, j, rest in parts)))


def flatten2d(b: Decoder, x: Tensor, axis: int = 1) -> Tensor:
    return b.op("Flatten", x, axis=axis)


def transpose(b: Decoder, x: Tensor, perm: list[int]) -> Tensor:
    return b.transpose(x, perm)


def expand_dims(b: Decoder, x: Tensor, axes: list[int]) -> Tensor:
    return b.unsqueeze(x, axes)


def squeeze(b: Decoder, x: Tensor, axes: list[int] | None = None) -> Tensor:
    """As in PyTorch, an axis that is not of size 1 stays. So does a flexible one."""
    named = range(rank(x)) if axes is None else axes
    return b.squeeze(x, [axis for axis in named if sizes(x)[axis] == 1])


def concat(b: Decoder, values: list[Tensor], axis: int, interleave: bool = False) -> Tensor:
    values = [b.unsqueeze(x, [0]) if rank(x) == 0 else x for x in values]
    axis = positive(axis, rank(values[0]))
    if not interleave:
        return b.op("Concat", *values, axis=axis)
    target = b.join([0] * axis + [-1], b.shape(values[0], axis + 1))
    return b.reshape(stack(b, values, axis + 1), target)


def stack(b: Decoder, values: list[Tensor], axis: int) -> Tensor:
    axis = positive(axis, rank(values[0]) + 1)
    return b.op("Concat", *(b.unsqueeze(x, [axis]) for x in values), axis=axis)


def split(
    b: Decoder, x: Tensor, axis: int, num_splits: int = 0, split_sizes: Tensor | None = None
) -> Sequence[Tensor]:
    axis = positive(axis, rank(x))
    size = sizes(x)[axis]
    if split_sizes is not None:
        (count,) = fixed(sizes(split_sizes))
        return b.ops("Split", count, x, b.cast(split_sizes, np.int64), axis=axis)
    if not 0 < num_splits <= 2**16 or (size or 0) % num_splits:
        raise ValueError(f"an axis of {size} does not split into {num_splits} equal parts")
    return b.ops("Split", num_splits, x, axis=axis, num_outputs=num_splits)


def tile(b: Decoder, x: Tensor, reps: Tensor) -> Tensor:
    return b.op("Tile", x, b.cast(reps, np.int64))


def reverse(b: Decoder, x: Tensor, axes: list[int] | None = None) -> Tensor:
    axes = [positive(axis, rank(x)) for axis in (range(rank(x)) if axes is None else axes)]
    count = len(axes)
    return b.op("Slice", x, [-1] * count, [-(2**62)] * count, axes, [-1] * count) if axes else x


def pad(
    b: Decoder, x: Tensor, pad: Tensor, mode: str = "constant", constant_val: float = 0.0
) -> Tensor:
    """`pad` has a pair for each of the last axes; ONNX wants all the starts, then the ends."""
    modes = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}
    (count,) = fixed(sizes(pad))
    pairs = b.reshape(b.join([0] * (2 * rank(x) - count), pad), [rank(x), 2])
    amounts = b.reshape(b.transpose(pairs, [1, 0]), [2 * rank(x)])
    if isinstance(amounts, np.ndarray) and amounts.min() < 0:
        raise ValueError("Core ML allows no negative padding")
    filler = constant_val if mode == "constant" and constant_val != 0 else None
    return b.op("Pad", x, amounts, filler, mode=choose(modes, mode, "mode"))


def crop(b: Decoder, x: Tensor, crop_height: list[int], crop_width: list[int]) -> Tensor:
    (top, bottom), (left, right) = crop_height, crop_width
    ends = [-amount if amount else 2**62 for amount in (bottom, right)]
    return b.op("Slice", x, [top, left], ends, [rank(x) - 2, rank(x) - 1])


def depth_to_space(b: Decoder, x: Tensor, block_size: int) -> Tensor:
    return b.op("DepthToSpace", x, blocksize=block_size, mode="DCR")


def pixel_shuffle(b: Decoder, x: Tensor, upscale_factor: int) -> Tensor:
    return b.op("DepthToSpace", x, blocksize=upscale_factor, mode="CRD")


def space_to_depth(b: Decoder, x: Tensor, block_size: int) -> Tensor:
    return b.op("SpaceToDepth", x, blocksize=block_size)


def pixel_unshuffle(b: Decoder, x: Tensor, downscale_factor: int) -> Tensor:
    """`space_to_depth`, but with each channel's block kept together."""
    y = space_to_depth(b, x, downscale_factor)
    (channels,) = fixed(sizes(y)[1:2])
    order = np.arange(channels).reshape(downscale_factor**2, -1).T.ravel()
    return b.op("Gather", y, order, axis=1)


def space_to_batch(b: Decoder, x: Tensor, block_shape: list[int], paddings: list[int]) -> Tensor:
    (down, across), padded = block_shape, pad(b, x, np.array(paddings))
    channels, height, width = fixed(sizes(padded)[1:])
    y = b.reshape(padded, [-1, channels, height // down, down, width // across, across])
    y = b.transpose(y, [3, 5, 0, 1, 2, 4])
    return b.reshape(y, [-1, channels, height // down, width // across])


def batch_to_space(b: Decoder, x: Tensor, block_shape: list[int], crops: list[int]) -> Tensor:
    (down, across), (channels, height, width) = block_shape, fixed(sizes(x)[1:])
    y = b.transpose(b.reshape(x, [down, across, -1, channels, height, width]), [2, 3, 4, 0, 5, 1])
    y = b.reshape(y, [-1, channels, height * down, width * across])
    return crop(b, y, crops[:2], crops[2:])


def fill(b: Decoder, shape: Tensor, value: Array | None = None) -> Tensor:
    value = np.zeros((), np.float32) if value is None else value
    filler = ir.tensor(value.reshape(1))
    y = b.op("ConstantOfShape", b.cast(shape, np.int64), value=filler)
    y.shape = y.shape or ir.Shape([None] * fixed(sizes(shape))[0])
    return y


def fill_like(b: Decoder, ref_tensor: Tensor, value: Array | None = None) -> Tensor:
    return fill(b, b.shape(ref_tensor), value)


def range_1d(b: Decoder, start: Tensor, end: Tensor, step: Tensor) -> Tensor:
    kind = np.float32 if dtype(start).kind == "f" else np.int32  # ONNX has no float16 Range.
    bounds = (b.cast(b.reshape(x, []), kind) for x in (start, end, step))
    return b.cast(b.op("Range", *bounds), dtype(start))


def band_part(b: Decoder, x: Tensor, lower: int = -1, upper: int = -1) -> Tensor:
    if lower >= 0:
        x = b.op("Trilu", x, np.array(-lower, np.int64), upper=1)
    return b.op("Trilu", x, np.array(upper, np.int64), upper=0) if upper >= 0 else x
