"""The size of a difference in each slice of a tensor.

Channels may lie along any axis, and a spoilt border or token is a slice too, so every axis is cut.
"""

import math
from dataclasses import dataclass

import numpy as np

from normfold.runtime.base.types import Array

_AS_GOOD_AS_INFINITE = 1e4


def slice_norms(array: Array) -> Array:
    """‖·‖₂ of the whole array, then of each slice along each axis, over the finite elements."""
    array = array.squeeze()
    sums = _sums_of_squares(array if array.dtype.kind == "f" else array.astype(np.float64))
    if not 1e-24 < sums[0] < 1e36 and array.any():  # Float32 cannot hold these squares.
        sums = _sums_of_squares(np.where(np.isfinite(array), array, 0).astype(np.float64))
    return np.asarray(np.sqrt(sums))


def _sums_of_squares(array: Array) -> Array:
    if array.ndim < 2:
        squares = np.square(array, dtype=np.float64).ravel()
        return np.concatenate([[squares.sum()], squares[: squares.size * array.ndim]])
    # Two passes over a matrix leave two small arrays, which hold the sums for all axes.
    middle = array.ndim // 2
    matrix = array.reshape(math.prod(array.shape[:middle]), -1)
    halves = (
        np.einsum("ij,ij->i", matrix, matrix).reshape(array.shape[:middle]),
        np.einsum("ij,ij->j", matrix, matrix).reshape(array.shape[middle:]),
    )
    sums = [
        half.sum(tuple(other for other in range(half.ndim) if other != axis), np.float64)
        for half in halves
        for axis in range(half.ndim)
    ]
    return np.concatenate([[sums[0].sum()], *sums])


def difference(a: Array, b: Array) -> Array:
    floats = a.dtype.kind == b.dtype.kind == "f"
    return np.asarray(a - b if floats else np.subtract(a, b, dtype=np.float64))


@dataclass(frozen=True)
class Gap:
    """The `slice_norms` of a difference and of the reference's tensor. `usual` is what each of the
    latter would be if all of the tensor's elements were of one size."""

    error: Array
    size: Array
    usual: Array
    shape: tuple[int, ...]
    whole_numbers: bool
    finite: bool
    """Whether the reference's tensor is, or else the candidate's is infinite in the same places."""

    @property
    def is_blank(self) -> bool:
        """Whether the reference's tensor holds floats that are all zero."""
        return not (self.whole_numbers or self.size[0])

    @property
    def relative(self) -> float:
        return float(self.error[0] / (self.size[0] or 1.0))


def measure(seen: Array, expected: Array, lenient: bool) -> Gap:
    """An element that is finite in only one of the two is infinitely far off, unless `lenient`."""
    size, apart, finite = slice_norms(expected), difference(seen, expected), True
    error = slice_norms(apart)
    if not math.isfinite(apart.sum()):
        beyond = np.isinf(expected) & (seen * np.sign(expected) >= _AS_GOOD_AS_INFINITE)
        finite = bool((np.isfinite(apart) | beyond).all())
        if not lenient and not (np.isfinite(apart) | beyond | np.isnan(expected)).all():
            error = np.full_like(error, np.inf)
    axes = expected.squeeze().shape
    shares = np.repeat([1.0, *(1 / max(length, 1) for length in axes)], [1, *axes])
    whole = expected.dtype.kind != "f"
    return Gap(error, size, size[0] * np.sqrt(shares), expected.shape, whole, finite)
