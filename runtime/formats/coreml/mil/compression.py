"""Readings of the `constexpr_` ops, which store weights compressed.

Bytes with a scale for the tensor or for each channel are read as a DequantizeLinear, so that they
stay small when converted again. So is a palette of such numbers. The others are expanded at once.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.limits import check_shape
from normfold.runtime.base.types import Array
from normfold.runtime.formats.coreml.blob import unpack_bits
from normfold.runtime.formats.coreml.builder import Decoder, choose, positive
from normfold.runtime.formats.coreml.mil.elementwise import DTYPES
from normfold.runtime.graph.builder import Tensor
from normfold.runtime.graph.edits import discard
from normfold.runtime.graph.palettes import want_palettes, whole_multiples
from normfold.runtime.graph.quantised import BYTES, expanded, read_quantised, transpose_codes
from normfold.runtime.graph.values import op


def as_array(x: Tensor) -> Tensor:
    """Quantised weights, expanded for a reading that needs their numbers; else `x` itself."""
    node = x.producer() if isinstance(x, ir.Value) else None
    array = expanded(node) if node is not None and op(node) == "DequantizeLinear" else None
    return x if array is None else array


def settle_weights(graph: ir.Graph) -> None:
    """Store quantised weights as their layers read them, and drop those that were expanded."""
    for node in list(graph.all_nodes()):
        if op(node) == "Transpose":
            transpose_codes(node)
    discard([node.outputs[0] for node in graph.all_nodes() if op(node) == "DequantizeLinear"])


def _dequantised(b: Decoder, codes: Array, scale: Array, zero: Array, axis: int) -> Tensor:
    if scale.size == zero.size == 1:
        return b.op("DequantizeLinear", codes, scale.reshape(()), zero.reshape(()))
    grid = (np.broadcast_to(x.ravel(), codes.shape[axis]) for x in (scale, zero))
    return b.op("DequantizeLinear", codes, *grid, axis=axis)


def cast(b: Decoder, source_val: Array, output_dtype: str) -> Array:
    return source_val.astype(choose(DTYPES, output_dtype, "output_dtype"))


def affine_dequantize(
    b: Decoder, quantized_data: Array, zero_point: Array, scale: Array, axis: int
) -> Tensor:
    if quantized_data.dtype in BYTES and zero_point.dtype == quantized_data.dtype:
        axis = positive(axis, quantized_data.ndim)
        return _dequantised(b, quantized_data, scale, zero_point, axis)
    along = [1] * quantized_data.ndim
    along[axis] = -1
    shifted = quantized_data.astype(np.float32) - zero_point.reshape(along)
    return _rounded(shifted * scale.reshape(along), scale)


def blockwise_shift_scale(
    b: Decoder, data: Tensor, scale: Array, offset: Array | None = None
) -> Tensor:
    """scale * (data - offset), with one scale and offset for each block of the data."""
    inner = read_quantised(data) if isinstance(data, ir.Value) else None
    if inner is not None and inner.axis is None and not inner.zero and offset is None:
        joint = scale * inner.scale
        if (joint == scale.astype(np.float64) * inner.scale.astype(np.float64)).all():
            data, scale = inner.codes, joint
    if isinstance(data := as_array(data), ir.Value):
        raise ValueError("its data is not constant")
    zero = np.zeros(scale.shape, data.dtype) if offset is None else offset
    axis = int(np.argmax(scale.shape or [1]))
    by_channel = scale.ndim == data.ndim > 0 and scale.size == scale.shape[axis] == data.shape[axis]
    if data.dtype in BYTES and zero.dtype == data.dtype and (by_channel or scale.size == 1):
        return _dequantised(b, data, scale, zero, axis)
    return _shifted_and_scaled(data, scale, offset)


def _shifted_and_scaled(data: Array, scale: Array, offset: Array | None) -> Array:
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
) -> Tensor:
    """Before iOS 18: packed indices, one table and `shape`. Since: a table for each block."""
    single = lut.dtype.kind == "f" and lut.ndim > 0 and lut.size == lut.shape[-2:][0] <= 64
    if not single or (whole := whole_multiples(lut)) is None or not lut.dtype.type(whole[1]):
        return _looked_up(indices, lut, shape, vector_axis)
    want_palettes(b.graph)
    codes = _looked_up(indices, whole[0], shape, vector_axis)
    return b.op("DequantizeLinear", codes, np.array(whole[1], lut.dtype))


def _looked_up(
    indices: Array, lut: Array, shape: list[int] | None, vector_axis: int | None
) -> Array:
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
    dense = _looked_up(indices, lut, None, vector_axis)
    mask = np.repeat(indices_mask, lut.shape[-1], axis=vector_axis or 0)
    return mask, dense[mask != 0]


def sparse_blockwise_shift_scale(
    b: Decoder, data_mask: Array, nonzero_data: Array, scale: Array, offset: Array | None = None
) -> Sequence[Array]:
    dense = _shifted_and_scaled(sparse_to_dense(b, nonzero_data, data_mask), scale, offset)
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
