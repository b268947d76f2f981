"""Readings of the `constexpr_` ops, which store weights compressed. All are expanded at once."""

import math
from collections.abc import Sequence

import numpy as np

from normfold.runtime.base.limits import check_shape
from normfold.runtime.base.types import Array
from normfold.runtime.formats.coreml.blob import unpack_bits
from normfold.runtime.formats.coreml.builder import Decoder, choose, positive
from normfold.runtime.formats.coreml.mil.elementwise import DTYPES


def cast(b: Decoder, source_val: Array, output_dtype: str) -> Array:
    return source_val.astype(choose(DTYPES, output_dtype, "output_dtype"))


def affine_dequantize(
    b: Decoder, quantized_data: Array, zero_point: Array, scale: Array, axis: int
) -> Array:
    along = [1] * quantized_data.ndim
    along[axis] = -1
    shifted = quantized_data.astype(np.float32) - zero_point.reshape(along)
    return _rounded(shifted * scale.reshape(along), scale)


def blockwise_shift_scale(
    b: Decoder, data: Array, scale: Array, offset: Array | None = None
) -> Array:
    """scale * (data - offset), with one scale and offset for each block of the data."""
    blocks = _in_blocks(data, scale.shape).astype(np.float32)
    spread = [size for count in scale.shape for size in (count, 1)]
    if offset is not None:
        blocks -= offset.reshape(spread)
    return _rounded(blocks * scale.reshape(spread), scale).reshape(data.shape)


def lut_to_dense(
    b: Decoder,
    indices: Array,
    lut: Array,
    shape: list[int] | None = None,
    vector_axis: int | None = None,
) -> Array:
    """Before iOS 18: packed indices, one table and `shape`. Since: a table for each block."""
    if shape is not None:
        bits = (lut.size - 1).bit_length()
        return np.asarray(lut[unpack_bits(indices, bits, math.prod(shape))]).reshape(shape)
    *counts, entries, length = lut.shape
    check_shape("Its result", [indices.size, length])
    table = np.arange(math.prod(counts)).reshape([size for n in counts for size in (n, 1)])
    vectors = lut.reshape(-1, entries, length)[table, _in_blocks(indices, counts)]
    return _spread(vectors.reshape(*indices.shape, length), vector_axis)


def sparse_to_dense(
    b: Decoder, nonzero_data: Array, mask: Array, shape: list[int] | None = None
) -> Array:
    """Before iOS 18 the mask is packed, and `shape` says how to lay it out."""
    if shape is not None:
        mask = unpack_bits(mask, 1, math.prod(shape)).reshape(shape)
    if np.count_nonzero(mask) != nonzero_data.size:
        raise ValueError(f"its mask does not mark {nonzero_data.size} values")
    dense = np.zeros(mask.shape, nonzero_data.dtype)
    dense[mask != 0] = nonzero_data
    return dense


def lut_to_sparse(
    b: Decoder,
    indices_mask: Array,
    indices_nonzero_data: Array,
    lut: Array,
    vector_axis: int | None = None,
) -> Sequence[Array]:
    indices = sparse_to_dense(b, indices_nonzero_data, indices_mask)
    dense = lut_to_dense(b, indices, lut, vector_axis=vector_axis)
    mask = np.repeat(indices_mask, lut.shape[-1], axis=vector_axis or 0)
    return mask, dense[mask != 0]


def sparse_blockwise_shift_scale(
    b: Decoder, data_mask: Array, nonzero_data: Array, scale: Array, offset: Array | None = None
) -> Sequence[Array]:
    dense = blockwise_shift_scale(b, sparse_to_dense(b, nonzero_data, data_mask), scale, offset)
    return data_mask, dense[data_mask != 0]


def _in_blocks(data: Array, counts: Sequence[int]) -> Array:
    """Each axis split in two: which block, and where in it."""
    pairs = zip(counts, data.shape, strict=True)
    return data.reshape([part for count, size in pairs for part in (count, size // count)])


def _spread(vectors: Array, axis: int | None) -> Array:
    """Lay the last axis out along another."""
    *shape, length = vectors.shape
    if axis is None and length > 1:
        raise ValueError("it has a table of vectors but no vector_axis")
    axis = positive(axis or 0, len(shape))
    shape[axis] *= length
    return np.moveaxis(vectors, -1, axis + 1).reshape(shape)


def _rounded(values: Array, like: Array) -> Array:
    with np.errstate(over="ignore"):
        return values.astype(like.dtype)
