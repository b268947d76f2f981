"""A scale and a shift for each channel: y = scale · x + shift, in float64."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

Reals = NDArray[np.float64]


class Refusal(Exception):
    """Why a scale and shift cannot go somewhere. It names no node, so that like reasons group."""


@dataclass(frozen=True)
class Affine:
    """Both arrays have one shape, of the tensor's rank, with size 1 wherever nothing varies.

    So the shape says which axis holds the channels, and no axis is ever guessed from its size.
    """

    scale: Reals
    shift: Reals

    @staticmethod
    def of(scale: ArrayLike, shift: ArrayLike, rank: int) -> "Affine":
        pair = np.array(np.broadcast_arrays(scale, shift), np.float64)
        pair = pair.reshape(2, *[1] * (rank + 1 - pair.ndim), *pair.shape[1:])
        for axis in range(1, pair.ndim):
            if pair.shape[axis] > 1 and (pair == (first := pair.take([0], axis))).all():
                pair = first
        return Affine(pair[0, ...], pair[1, ...])

    @property
    def rank(self) -> int:
        return self.scale.ndim

    @property
    def axes(self) -> list[int]:
        """The axes along which the scale or the shift varies."""
        return [axis for axis, size in enumerate(self.scale.shape) if size > 1]

    @property
    def scales(self) -> bool:
        return bool((self.scale != 1).any())

    @property
    def shifts(self) -> bool:
        return bool(self.shift.any())

    def then(self, after: "Affine") -> "Affine":
        return Affine.of(
            after.scale * self.scale, after.scale * self.shift + after.shift, self.rank
        )

    def without_shift(self) -> "Affine":
        return Affine.of(self.scale, 0.0, self.rank)

    def rearranged(self, move: Callable[[Reals], Reals]) -> "Affine":
        scale, shift = move(self.scale), move(self.shift)
        return Affine.of(scale, shift, scale.ndim)

    def moved(self, places: Mapping[int, int], rank: int) -> "Affine":
        """The same numbers on a tensor of that rank, with each varying axis at its new place."""
        axes = self.axes

        def move(array: Reals) -> Reals:
            padded = array.reshape([array.shape[axis] for axis in axes] + [1] * (rank - len(axes)))
            return np.moveaxis(padded, range(len(axes)), [places[axis] for axis in axes])

        return Affine(move(self.scale), move(self.shift))

    def along(self, axis: int, channels: int) -> tuple[Reals, Reals]:
        """The scale and shift of each channel of that axis."""
        axis = axis + self.rank if axis < 0 else axis
        if self.axes not in ([], [axis]) or self.scale.size not in (1, channels):
            raise Refusal("the layer's channels lie on another axis")
        ones = np.ones(channels)
        return ones * self.scale.ravel(), ones * self.shift.ravel()


def fits(array: NDArray[np.floating], dtype: ir.DataType | None) -> bool:
    """Whether the numbers stay finite in that type."""
    assert dtype is not None
    return bool(np.abs(array).max(initial=0) <= float(dtype.max))


def require_fit(dtype: ir.DataType | None, *arrays: Reals) -> None:
    if not all(fits(array, dtype) for array in arrays):
        raise too_large(dtype)


def too_large(dtype: ir.DataType | None) -> Refusal:
    assert dtype is not None
    return Refusal(f"the folded parameters do not fit {dtype.numpy()}")
