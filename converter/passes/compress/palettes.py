"""Fitting a grid to weights: a scale for each channel, and the few 8-bit codes that all share."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from normfold.runtime.base.types import Array
from normfold.runtime.graph.float16 import SMALLEST_NORMAL

_TOP = 127
_BINS = 2048
_LLOYD_STEPS = 40
_FACTORS = (0.7, 0.8, 0.9, 1.0, 1.12, 1.27, 1.45, 1.7)  # Tried on each channel's first scale.
_FINEST_HALF = 2.0**-20  # Below this, float16's steps are too coarse for a scale.


@dataclass(frozen=True)
class Grid:
    """A weight becomes its channel's `scale` times one of the `codes`, which ascend."""

    scale: Array
    codes: Array

    @cached_property
    def _table(self) -> Array:
        """The nearest code to each half unit: codes are whole, so no boundary lies within one."""
        middles = (np.arange(-2 * _TOP, 2 * _TOP + 1) + 0.5) / 2
        return np.asarray(
            self.codes[np.searchsorted(self.codes[:-1] + self.codes[1:], 2 * middles)]
        )

    def nearest(self, steps: Array) -> Array:
        """For weights that have been divided by their scale."""
        codes: Array = self._table.take((2 * steps + 2 * _TOP).astype(np.int32), mode="clip")
        return codes


def fit_grid(weights: Array, bits: int, by_row: Array, by_column: Array, half: bool) -> Grid:
    """For weights as (channel, rest). An error in one costs `by_row` times `by_column`, which
    broadcast against them. With `half`, the scales are ones that float16 holds."""
    peaks = np.abs(weights).max(axis=1)
    peaks = np.where(peaks > 1e-30, peaks, np.median(peaks) or 1)
    if bits == 8:
        return Grid(_storable(peaks / _TOP, half), np.arange(-_TOP, _TOP + 1, dtype=np.float32))
    # The finer the grid, the more a channel's largest weights should set its scale.
    shares = np.square(weights / peaks[:, None])
    powers = shares * shares if bits > 3 else shares
    scale = peaks * np.maximum(powers.mean(axis=1), 1e-9) ** (0.25 if bits > 3 else 0.5)
    del shares, powers
    grid = _palette(weights, scale, bits, by_row, by_column)
    if len(weights) > 1:
        scale = _best_scales(weights, grid, by_column)
        grid = _palette(weights, scale, bits, by_row, by_column)
    return Grid(_storable(grid.scale, half), grid.codes)


def without_faint_scales(grid: Grid, by_row: Array) -> Grid:
    """A dead channel's scale would keep its layer's weights out of float16. So it is raised, where
    that leaves the channel less noisy than most."""
    usual = np.median(by_row * grid.scale.astype(np.float64) ** 2)
    harmless = by_row * SMALLEST_NORMAL**2 <= usual
    return Grid(np.where(harmless, np.maximum(grid.scale, SMALLEST_NORMAL), grid.scale), grid.codes)


def _best_scales(weights: Array, grid: Grid, by_column: Array) -> Array:
    errors = []
    for factor in _FACTORS:
        steps = weights / (factor * grid.scale[:, None])
        steps -= grid.nearest(steps)
        steps *= steps
        errors.append(factor**2 * np.vecdot(steps, by_column))
    return np.asarray(grid.scale * np.array(_FACTORS, np.float32)[np.argmin(errors, axis=0)])


def _palette(weights: Array, scale: Array, bits: int, by_row: Array, by_column: Array) -> Grid:
    """Lloyd's method on a histogram, from levels as dense as its cube root."""
    steps = weights / scale[:, None]
    reach = float(np.abs(steps).max()) or 1.0
    bins = ((steps + reach) * ((_BINS - 1) / (2 * reach)) + 0.5).astype(np.intp)
    rows = by_row * scale[:, None].astype(np.float64) ** 2
    costs = (rows / rows.mean() + 0.05) * by_column
    mass = np.bincount(bins.ravel(), np.broadcast_to(costs, bins.shape).ravel(), _BINS)
    mass, places = mass / mass.sum() + 1e-15, np.linspace(-reach, reach, _BINS)
    density = np.cumsum(np.cbrt(np.convolve(mass, np.hanning(33), "same")))
    levels = np.interp((np.arange(2**bits) + 0.5) / 2**bits * density[-1], density, places)
    for _ in range(_LLOYD_STEPS):
        cells = np.searchsorted((levels[:-1] + levels[1:]) / 2, places)
        held, moment = (np.bincount(cells, x, len(levels)) for x in (mass, mass * places))
        levels = np.where(held > 1e-11, moment / np.maximum(held, 1e-11), levels)
    unit = np.abs(levels).max() / _TOP or 1.0
    codes = np.unique(np.rint(levels / unit) + 0.0).astype(np.float32)
    return Grid((scale * unit).astype(np.float32), codes)


def _storable(scale: Array, half: bool) -> Array:
    """Rounded up. One beyond float16's range keeps its size, for narrowing to rescale."""
    if not half:
        return scale.astype(np.float32)
    step = np.ldexp(1.0, np.frexp(scale)[1] - 11)
    step = np.where(scale < _FINEST_HALF, step, np.maximum(step, 2.0**-24))
    return np.asarray(np.ceil(scale / step) * step, np.float32)
