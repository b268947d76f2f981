"""A matrix as codes and scales, with the correction of its layers' biases."""

from dataclasses import dataclass

import numpy as np

from normfold.converter.passes.compress.matrices import Matrix, shift_bias, takes_mean
from normfold.converter.passes.compress.moments import PatchMoments
from normfold.runtime.base.types import Array


@dataclass(frozen=True)
class Rounded:
    """A matrix in one width. `shifts` are what each of its layers must add to keep its mean."""

    codes: Array
    scale: Array
    shifts: list[Array]

    def write(self, matrix: Matrix) -> None:
        for layer, shift in zip(matrix.layers, self.shifts, strict=True):
            if takes_mean(layer) and shift.any():
                shift_bias(layer, shift)
        matrix.write(self.codes, self.scale)


def mean_shifts(matrix: Matrix, moments: PatchMoments, errors: Array) -> list[Array]:
    """What errors in the weights, as (group, row, column), take from each layer's mean result."""
    return [
        (errors @ moments.mean(layer)[..., None].astype(np.float32))
        .reshape(layer.outputs, -1)
        .sum(axis=1)
        for layer in matrix.layers
    ]
