"""Weights that a package stores compressed, as a `constexpr_` op.

Core ML takes such an op's result wherever it wants a constant, but the variable has no `.val`.
A new kind of compression needs a row in `_TRANSPOSED`, and an op that lowers to it.
"""

from collections.abc import Callable, Sequence

import numpy as np

from normfold.converter.targets.coreml import mil
from normfold.converter.targets.coreml.mil import Var
from normfold.runtime.base.types import Array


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


_TRANSPOSED: dict[str, Callable[[Var, list[int]], Var]] = {
    "constexpr_affine_dequantize": _affine_transposed,
}


def transposed(x: Var, order: Sequence[int]) -> Var:
    """Compressed weights with their axes in another order, and still compressed."""
    return _TRANSPOSED[x.op.op_type](x, list(order))
