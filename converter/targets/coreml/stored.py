"""Weights that a package stores compressed, as a `constexpr_` op.

Core ML takes such an op's result wherever it wants a constant, but the variable has no `.val`.
A new kind of compression needs a row in `_TRANSPOSED`, and an op that lowers to it.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from normfold.converter.targets.coreml import mil
from normfold.converter.targets.coreml.mil import Var
from normfold.converter.targets.coreml.palettes import OLD_WIDTHS
from normfold.runtime.base.types import Array
from normfold.runtime.formats.coreml.blob import pack_bits, unpack_bits
from normfold.runtime.graph.palettes import find_palette
from normfold.runtime.graph.quantised import Quantised

_UNIT = 128  # A palette's entries are below 1, so that its scales stay clear of underflow.


def is_compressed(x: Var) -> bool:
    return x.op is not None and bool(x.op.op_type.startswith("constexpr_"))


def is_stored(x: Var) -> bool:
    """Whether a variable may stand where Core ML wants a constant."""
    return x.val is not None or is_compressed(x)


def as_stored(x: Var) -> Var | None:
    """A variable for an op that takes only constants; None if it is computed from an input.

    Compressed weights behind a cast are no constant to Core ML, so they are expanded.
    """
    if is_stored(x):
        return x
    if x.op is None or x.op.op_type != "cast" or not is_compressed(x.op.x):
        return None
    return mil.const(np.asarray(x.op.x.op.materialized_val_inference(), mil.dtype(x)))


def quantised(weights: Quantised) -> Var:
    """8-bit weights, as a palette where they use few codes and the OS allows."""
    scale, real = weights.spread(weights.scale), weights.scale.dtype
    if mil.version() < mil.IOS18:
        palette = find_palette(weights, OLD_WIDTHS) if weights.axis is None else None
        if palette is not None:
            return _old_palette(palette.indices, (palette.entries * weights.scale).astype(real))
    elif (palette := find_palette(weights)) is not None:
        unit = _UNIT if np.abs(scale).max() < np.finfo(real).max / _UNIT else 1
        table = (palette.entries / unit).astype(real).reshape(*[1] * scale.ndim, -1, 1)
        return _scaled(_palette(palette.indices, table), scale * real.type(unit))
    return affine(weights.codes, weights.scale, weights.zero, weights.axis or 0)


def _old_palette(indices: Array, entries: Array) -> Var:
    packed = pack_bits(np.ascontiguousarray(indices), len(entries).bit_length() - 1)
    shape = np.array(indices.shape, np.uint32)
    return mil.language().Builder.constexpr_lut_to_dense(indices=packed, lut=entries, shape=shape)


def _palette(indices: Array, table: Array) -> Var:
    types = mil.language().types
    kind = types.string_to_builtin(f"uint{table.shape[-2].bit_length() - 1}")
    indices = np.ascontiguousarray(indices).view(types.nptype_from_builtin(kind))
    return mil.language().Builder.constexpr_lut_to_dense(indices=indices, lut=table)


def _scaled(data: Var, scale: Array) -> Var:
    return mil.language().Builder.constexpr_blockwise_shift_scale(data=data, scale=scale)


def affine(codes: Array, scale: Array, zero: Array, axis: int) -> Var:
    """(codes − zero) · scale for 8-bit codes, with one scale or one for each index of `axis`."""
    return mil.language().Builder.constexpr_affine_dequantize(
        quantized_data=np.ascontiguousarray(codes),
        scale=scale if np.ndim(scale) else np.asarray(scale)[()],
        zero_point=zero if np.ndim(zero) else np.asarray(zero)[()],
        axis=axis,
    )


def _affine_transposed(x: Var, order: list[int]) -> Var:
    op = x.op
    codes, axis = op.quantized_data.val.transpose(order), order.index(op.axis.val)
    return affine(codes, op.scale.val, op.zero_point.val, axis)


def _palette_transposed(x: Var, order: list[int]) -> Var:
    indices, table = x.op.indices.val, x.op.lut.val
    if table.ndim > 1:
        return _palette(indices.transpose(order), table)
    indices = unpack_bits(indices, len(table).bit_length() - 1, math.prod(x.shape))
    return _old_palette(indices.reshape(x.shape).transpose(order), table)


def _scaled_transposed(x: Var, order: list[int]) -> Var:
    scale = np.ascontiguousarray(x.op.scale.val.transpose(order))
    return _scaled(transposed(x.op.data, order), scale)


_TRANSPOSED: dict[str, Callable[[Var, list[int]], Var]] = {
    "constexpr_affine_dequantize": _affine_transposed,
    "constexpr_blockwise_shift_scale": _scaled_transposed,
    "constexpr_lut_to_dense": _palette_transposed,
}


def transposed(x: Var, order: Sequence[int]) -> Var:
    """Compressed weights with their axes in another order, and still compressed."""
    return _TRANSPOSED[x.op.op_type](x, list(order))
