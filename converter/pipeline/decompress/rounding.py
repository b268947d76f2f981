"""Whether one matrix is another, rounded or pruned.

A grid explains an error of about its own gaps, which does not grow with the weights as a wrong
factor's would. Pruning explains zeros in the places of the smaller weights.
"""

from dataclasses import dataclass

import numpy as np

from normfold.converter.pipeline.decompress.stored import Levels
from normfold.runtime.base.types import Array

# In units of rounding to the nearest value. Error feedback moves weights further than that.
_MARGIN, _ROW_MARGIN = 3.0, 5.0
_SLOPE, _CHANCE = 0.02, 6.0
_LEAST_REACH = 0.15  # A grid may leave out the largest weights, but must reach this share of them.
_FEWEST_PRUNED, _PRUNED_SIZE = 0.02, 0.9
_HALF = 2.0**-10
_FITTING_ROUNDS = 8


@dataclass(frozen=True)
class Compressing:
    """How a matrix was compressed: to so many `levels` if any, and with a share `pruned`."""

    levels: int | None
    pruned: float


def is_same(stored: Array, original: Array) -> bool:
    """But for float16."""
    return bool((np.abs(stored - original) <= _HALF * np.abs(original) + 2.0**-24).all())


def explain(stored: Array, levels: Levels | None, original: Array) -> Compressing | None:
    """A matrix that shows no grid gets one of 8 bits a row, which short rows could not show."""
    count = None if levels is None else levels.count
    if levels is None:
        reach = np.abs(original).max(axis=1, keepdims=True)
        levels = Levels(np.broadcast_to(reach / 127, stored.shape), -reach, reach, 256)
    least = _LEAST_REACH * np.abs(original).max(axis=1, keepdims=True)
    within = np.clip(original, np.minimum(levels.low, -least), np.maximum(levels.high, least))
    gaps = levels.gap + 2 * _HALF * np.abs(within)
    if _is_rounding(stored, within, gaps):
        return Compressing(count, 0.0)
    sizes, kept = np.abs(original), stored != 0
    lost, left = (sizes[places & (sizes > levels.gap)] for places in (~kept, kept))
    if lost.size < _FEWEST_PRUNED * sizes.size or not left.size:
        return None
    if lost.mean() < _PRUNED_SIZE * left.mean() and _is_rounding(
        stored, within * kept, gaps * kept
    ):
        return Compressing(count, 1 - float(kept.mean()))
    return None


def _is_rounding(stored: Array, original: Array, gaps: Array) -> bool:
    error = stored - original
    errors, noise, sizes, along = (
        np.einsum("rc,rc->r", a, b, dtype=np.float64)
        for a, b in ((error, error), (gaps, gaps / 12), (original, original), (error, original))
    )
    if errors.sum() > _MARGIN**2 * noise.sum() or (errors > _ROW_MARGIN**2 * noise).any():
        return False
    # Levels that are means of their weights shrink them by the noise's share.
    chance = _CHANCE * np.sqrt(np.maximum(noise, errors) * sizes / stored.shape[1])
    return bool((np.abs(along) <= _SLOPE * sizes + 2 * noise + chance).all())


def rescaled_to_fit(stored: Array, original: Array, groups: int, inputs: int) -> Array:
    """The original with the factor on each output and input that brings it nearest.

    `inputs` are those of one group. Zeros may have been pruned, so they do not count.
    """
    shape = (groups, len(stored) // groups, inputs, -1)
    ours, theirs = (x.reshape(shape).astype(np.float64) for x in (original, stored))
    kept = ours * (theirs != 0)
    cross, power = (np.einsum("goik,goik->goi", kept, x) for x in (theirs, kept))
    trust = 1 / np.maximum(np.square(theirs).max(axis=(2, 3))[..., None], 1e-60)

    def ratio(above: Array, below: Array, axis: int) -> Array:
        total = below.sum(axis, keepdims=True)
        return np.asarray(above.sum(axis, keepdims=True) / np.where(total > 0, total, np.inf))

    by_input = np.ones((groups, 1, inputs))
    for _ in range(_FITTING_ROUNDS):
        by_output = ratio(cross * by_input, power * by_input**2, 2)
        by_input = ratio(trust * cross * by_output, trust * power * by_output**2, 1)
    return np.asarray((ours * (by_output * by_input)[..., None]).reshape(stored.shape), np.float32)
