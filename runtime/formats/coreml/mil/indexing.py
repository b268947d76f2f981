"""Readings of the MIL ops that pick or place elements by index."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.types import Array
from normfold.runtime.formats.coreml.builder import Decoder, choose, positive, rank, sizes
from normfold.runtime.formats.coreml.mil.elementwise import DTYPES
from normfold.runtime.graph.builder import Tensor

_IOS_17 = 7
_FAR = 2**62  # Past the end of any axis.
_SCATTER_MODES = {
    "update": "none", "add": "add", "sub": "add", "mul": "mul", "div": "mul",
    "max": "max", "min": "min",
}  # fmt: skip


def slice_by_index(
    b: Decoder,
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    stride: list[int] | None = None,
    begin_mask: list[int] | None = None,
    end_mask: list[int] | None = None,
    squeeze_mask: list[int] | None = None,
) -> Tensor:
    """A masked bound is left open. A squeezed axis keeps the one element at its `begin`."""
    squeezed, open_begin, open_end = (
        np.array(mask or [False] * rank(x), bool) for mask in (squeeze_mask, begin_mask, end_mask)
    )
    steps = np.where(squeezed, 1, stride or [1] * rank(x))
    starts = _where(b, open_begin, np.where(steps > 0, 0, -1), b.cast(begin, np.int64))
    ends = _where(b, open_end | squeezed, np.where(steps > 0, _FAR, -_FAR), b.cast(end, np.int64))
    if isinstance(starts, np.ndarray):
        ends = _where(b, squeezed & (starts != -1), starts + 1, ends)
    else:
        steps = np.where(squeezed, 2**31 - 1, steps)
    y = _slice(b, x, starts, ends, steps)
    return b.squeeze(y, np.flatnonzero(squeezed).tolist())


def slice_by_size(b: Decoder, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    begin, size = b.cast(begin, np.int64), b.cast(size, np.int64)
    ends: Tensor
    if isinstance(begin, np.ndarray) and isinstance(size, np.ndarray):
        ends = np.where((size == -1) | ((begin < 0) & (begin + size >= 0)), _FAR, begin + size)
    else:
        wrapped = b.op("Where", b.op("Less", begin, 0), b.op("Add", begin, b.shape(x)), begin)
        ends = b.op("Where", b.op("Equal", size, -1), _FAR, b.op("Add", wrapped, size))
    return _slice(b, x, begin, ends, np.ones(rank(x), np.int64))


def slice_update(
    b: Decoder,
    x: Tensor,
    update: Tensor,
    begin: Tensor,
    end: Tensor,
    stride: list[int] | None = None,
    begin_mask: list[int] | None = None,
    end_mask: list[int] | None = None,
    squeeze_mask: list[int] | None = None,
) -> Tensor:
    """Slices a tensor of flat positions to learn where the update goes."""
    count = b.op("ReduceProd", b.shape(x), keepdims=0)
    positions = b.reshape(b.op("Range", 0, count, 1), b.shape(x))
    picked = slice_by_index(b, positions, begin, end, stride, begin_mask, end_mask, squeeze_mask)
    flat = (b.reshape(tensor, [-1]) for tensor in (x, picked, update))
    return b.reshape(b.op("ScatterElements", *flat), b.shape(x))


def _where(b: Decoder, mask: Array, chosen: Array, other: Tensor) -> Tensor:
    if isinstance(other, np.ndarray):
        return np.where(mask, chosen, other)
    return b.op("Where", mask, chosen.astype(np.int64), other) if mask.any() else other


def _slice(b: Decoder, x: Tensor, starts: Tensor, ends: Tensor, steps: Array) -> Tensor:
    if {sizes(starts), sizes(ends), steps.shape} != {(rank(x),)}:
        raise ValueError(f"its bounds are not one for each of {rank(x)} axes")
    if not (isinstance(starts, np.ndarray) and isinstance(ends, np.ndarray)):
        y = b.op("Slice", x, starts, ends, list(range(rank(x))), steps.tolist())
        y.shape = ir.Shape([None] * rank(x))
        return y
    whole = (starts == 0) & (ends >= [size or _FAR for size in sizes(x)]) & (steps == 1)
    axes = np.flatnonzero(~whole)
    if not axes.size:
        return x
    return b.op("Slice", x, *(v.tolist() for v in (starts[axes], ends[axes], axes, steps[axes])))


def _indices(b: Decoder, indices: Tensor) -> Tensor:
    if b.opset >= _IOS_17 and isinstance(indices, np.ndarray) and (indices < 0).any():
        raise ValueError("from iOS 17 on, a negative index is out of bounds")
    return b.cast(indices, np.int64)


def gather(
    b: Decoder,
    x: Tensor,
    indices: Tensor,
    axis: int = 0,
    batch_dims: int = 0,
    validate_indices: bool = False,
) -> Tensor:
    axis, indices = positive(axis, rank(x)), _indices(b, indices)
    if batch_dims == 0:
        return b.op("Gather", x, indices, axis=axis)
    # GatherND indexes the axis that follows the batch axes, and puts the indices' axes there.
    between, picked = axis - batch_dims, rank(indices) - batch_dims
    x = b.transpose(x, _swapped(rank(x), batch_dims, between, 1))
    y = b.op("GatherND", x, b.unsqueeze(indices, [-1]), batch_dims=batch_dims)
    return b.transpose(y, _swapped(rank(y), batch_dims, picked, between))


def _swapped(count: int, start: int, first: int, second: int) -> list[int]:
    """The order of axes in which two neighbouring runs, of the given lengths, change places."""
    middle, end = start + first, start + first + second
    return [*range(start), *range(middle, end), *range(start, middle), *range(end, count)]


def gather_along_axis(
    b: Decoder, x: Tensor, indices: Tensor, axis: int = 0, validate_indices: bool = False
) -> Tensor:
    return b.op("GatherElements", x, _indices(b, indices), axis=positive(axis, rank(x)))


def gather_nd(
    b: Decoder, x: Tensor, indices: Tensor, batch_dims: int = 0, validate_indices: bool = False
) -> Tensor:
    return b.op("GatherND", x, _indices(b, indices), batch_dims=batch_dims)


def scatter(
    b: Decoder,
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int = 0,
    mode: str = "add",
    validate_indices: bool = False,
) -> Tensor:
    axis = positive(axis, rank(data))
    front = b.transpose(data, _swapped(rank(data), 0, axis, 1))
    updates = b.transpose(updates, _swapped(rank(updates), 0, axis, rank(indices)))
    y = scatter_nd(b, front, b.unsqueeze(indices, [-1]), updates, mode)
    return b.transpose(y, _swapped(rank(data), 0, 1, axis))


def scatter_along_axis(
    b: Decoder,
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int = 0,
    mode: str = "add",
    validate_indices: bool = False,
) -> Tensor:
    reduction = choose(_SCATTER_MODES, mode, "mode")
    operands = data, _indices(b, indices), _inverted(b, updates, mode)
    return b.op("ScatterElements", *operands, axis=positive(axis, rank(data)), reduction=reduction)


def scatter_nd(
    b: Decoder,
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    mode: str = "add",
    validate_indices: bool = False,
) -> Tensor:
    reduction = choose(_SCATTER_MODES, mode, "mode")
    operands = data, _indices(b, indices), _inverted(b, updates, mode)
    return b.op("ScatterND", *operands, reduction=reduction)


def _inverted(b: Decoder, updates: Tensor, mode: str) -> Tensor:
    """ONNX scatters can add and multiply, but not subtract or divide."""
    inverse = {"sub": "Neg", "div": "Reciprocal"}.get(mode)
    return updates if inverse is None else b.op(inverse, updates)


def sliding_windows(b: Decoder, x: Tensor, axis: int, size: int, stride: int = 1) -> Tensor:
    axis = positive(axis, rank(x))
    if min(size, stride) < 1:
        raise ValueError("its size and stride must be positive")
    length = b.reshape(b.shape(x, axis, axis + 1), [])
    end = length - size + 1 if isinstance(length, np.ndarray) else b.op("Sub", length, size - 1)
    zero = np.zeros((), np.int64)
    starts = b.op("Range", zero, end if isinstance(end, ir.Value) else int(end), stride)
    windows = b.op("Add", b.unsqueeze(starts, [1]), b.op("Range", zero, size, 1))
    return b.op("Gather", x, windows, axis=axis)


def topk(
    b: Decoder,
    x: Tensor,
    k: Tensor | None = None,
    axis: int = -1,
    ascending: bool = False,
    sort: bool = True,
    return_indices: bool = True,
    output_indices_dtype: str = "int32",
) -> Sequence[Tensor]:
    """Always sorted, which is one of the orders that `sort=False` allows."""
    count = [1] if k is None else b.cast(b.reshape(k, [1]), np.int64)
    axis = positive(axis, rank(x))
    values, indices = b.ops("TopK", 2, x, count, axis=axis, largest=int(not ascending))
    kind = choose(DTYPES, output_indices_dtype, "output_indices_dtype")
    return [values, b.cast(indices, kind)] if return_indices else [values]


def argsort(b: Decoder, x: Tensor, axis: int = -1, ascending: bool = False) -> Tensor:
    axis = positive(axis, rank(x))
    return topk(b, x, b.shape(x, axis, axis + 1), axis, ascending)[1]


def non_zero(b: Decoder, x: Tensor) -> Tensor:
    return b.cast(b.transpose(b.op("NonZero", x), [1, 0]), np.int32)


def one_hot(
    b: Decoder,
    indices: Tensor,
    one_hot_vector_size: Tensor,
    axis: int = -1,
    on_value: Array | None = None,
    off_value: Array | None = None,
) -> Tensor:
    on = np.ones((), np.int32) if on_value is None else on_value
    off = np.zeros((), on.dtype) if off_value is None else off_value
    axis = positive(axis, rank(indices) + 1)
    classes = b.op("Range", 0, b.cast(b.reshape(one_hot_vector_size, []), np.int64), 1)
    along = b.unsqueeze(classes, list(range(1, rank(indices) + 1 - axis)))
    hot = b.op("Equal", b.unsqueeze(b.cast(indices, np.int64), [axis]), along)
    return b.op("Where", hot, on, off)
