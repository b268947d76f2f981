"""A 3×3 convolution of stride 1, and both its gradients, with a quarter of the products.

Winograd's F(4×4, 3×3) makes each 4×4 tile of the result from a 6×6 tile d and the weights g as

    Aᵀ [Σ (G g Gᵀ) ⊙ (Bᵀ d B)] A,    summed over the input's channels.

G and A evaluate polynomials at six points, and B interpolates. The sum is 36 matrix products.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from normfold.runtime.base.types import Array
from normfold.runtime.layer.kernels.cpu.formulas import LANES
from normfold.runtime.training.convolution.kernels import (
    Matrix,
    multiply,
    offsets,
    transform,
    transpose,
)
from normfold.runtime.training.convolution.workshop import Needs, Result, Workshop, filled, length
from normfold.runtime.training.rules.windows import Geometry

_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # And infinity. They round better than whole numbers do.
_TILE, _SPAN = 4, 6
_TILES = 200  # At a time: fewer read the weights more often, and more leave the cache.
_MOST_WEIGHTS = 1 << 17  # For each tap. They then take 19 MB for each worker.


def _evaluation(terms: int) -> Array:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _matrix(array: Array) -> Matrix:
    return tuple(map(tuple, array.round(12).tolist()))


_INTERPOLATION = np.linalg.inv(_evaluation(_SPAN)).T
_SCALES = np.r_[_INTERPOLATION[:-1, -2], 1][:, None]  # Moved to G, they give each row of Bᵀ a 1.
_A, _BT, _G = _evaluation(_TILE), _INTERPOLATION / _SCALES, _evaluation(3) * _SCALES
_DATA, _RESULT, _RESULT_GRADIENT = _matrix(_BT), _matrix(_A.T), _matrix(_A)
_WEIGHTS, _FLIPPED_WEIGHTS, _WEIGHT_GRADIENT = _matrix(_G), _matrix(_G[:, ::-1]), _matrix(_G.T)


def applies(window: Geometry) -> bool:
    plain = window.kernel.tolist() == [3, 3] and (window.strides * window.dilations == 1).all()
    return bool(plain and max(*window.before, *window.after) <= 2)


def is_faster(window: Geometry, samples: int, filters: int, channels: int) -> bool:
    """It must halve the products at least, and have tiles enough to repay its larger weights."""
    tiles = int((-(-window.narrow // _TILE)).prod())
    halves = 9 * int(window.narrow.prod()) >= 2 * _SPAN**2 * tiles
    repays = samples * tiles >= max(filters, channels) / 2 and filters * channels <= _MOST_WEIGHTS
    return applies(window) and halves and repays and min(filters, channels) >= 2 * LANES


class Winograd:
    """It takes what `Direct` does."""

    def __init__(
        self, shop: Workshop, window: Geometry, samples: int, filters: int, channels: int
    ) -> None:
        self._shop, self._window, self._samples = shop, window, samples
        self._filters, self._channels = filters, channels
        self._counts = rows, columns = (-(-window.narrow // _TILE)).tolist()
        self._groups = shop.groups(samples, _TILES // (rows * columns))
        self._depth = -(-channels // LANES) * LANES
        self._pixels = _TILE * rows + 2, _TILE * columns + 2
        sample, row, column = np.indices((length(self._groups[0]), rows, columns)).reshape(3, -1)
        tiles, width = np.arange(len(sample)), shop.width

        def corners(height: int, across: int) -> Array:
            return np.asarray((sample * height + row * _TILE) * across + column * _TILE)

        # Each tile's 36 rows of channels lie together, and a vector apart from the next tile's.
        self._steps = [_SPAN**2 * size + LANES for size in (self._depth, width)]
        self._inputs = offsets(corners(*self._pixels) * self._depth, tiles * self._steps[0])
        self._outputs = offsets(
            tiles * self._steps[1], corners(_TILE * rows, _TILE * columns) * width
        )
        self._tiles = offsets(*(tiles * step for step in self._steps))
        self._terms = offsets(np.arange(channels), np.arange(channels) * width)
        self._weights = offsets(np.arange(channels) * 9 * width, np.arange(channels) * width)

    def needs(self, result: Result) -> Needs:
        if result == "dx":
            return self._transposed.needs("y")
        shop, crew, tiles = self._shop, self._shop.crew(self._groups), len(self._tiles)
        panels, pixels = len(shop.panels(self._filters)), math.prod(self._pixels)
        weights = panels * _SPAN**2 * (self._channels + 1) * shop.width
        return {
            "weights": (crew if result == "dw" else 1, weights),
            "taps": (min(shop.workers.count, panels), self._channels * 9 * shop.width),
            "input": (crew, length(self._groups[0]) * pixels * self._depth),
            "data": (crew, tiles * self._steps[0]),
            "products": (crew, tiles * self._steps[1]),
            "output": (crew, tiles * _TILE**2 * shop.width),
        }

    def forward(self, x: Array, w: Array, bias: Array | None, y: Array) -> None:
        self._convolve(x, w.transpose(1, 0, 2), _WEIGHTS, bias, y)

    def input_gradient(self, dy: Array, w: Array, dx: Array) -> None:
        self._transposed._convolve(dy, w, _FLIPPED_WEIGHTS, None, dx)

    @cached_property
    def _transposed(self) -> "Winograd":
        g = self._window
        window = replace(g, wide=g.narrow, narrow=g.wide, before=2 - g.before)
        return Winograd(self._shop, window, self._samples, self._channels, self._filters)

    def _convolve(
        self, x: Array, weights: Array, matrix: Matrix, bias: Array | None, y: Array
    ) -> None:
        """`weights` are [input channel, output channel, tap]."""
        shop, groups, panels = self._shop, self._groups, self._shop.panels(self._filters)
        spectra = self._weight_spectra(0)

        def pack(worker: int, index: int) -> None:
            taps = shop.scratch("taps", worker, self._channels, 9, shop.width)
            transpose(weights[:, panels[index]], filled(taps, panels[index]))
            transform(matrix, _square(taps[0]), _square(spectra[index, :, 0]), self._weights)

        def work(worker: int, task: int) -> None:
            group = groups[task]
            data, count = self._data_spectra(x[group], worker, task == worker)
            products, planes = self._result_scratch(worker, length(group))
            for panel, factors in zip(panels, spectra, strict=True):
                multiply(data, factors, products, self._tiles[:count], self._terms, shop.zeros)
                transform(_RESULT, _square(products), planes[0], self._outputs[:count])
                for rows, plane in _paired(y[group, panel], self._window.narrow, planes):
                    transpose(plane, rows)
            if bias is not None:
                y[group] += bias[:, None]

        shop.workers.run(len(panels), pack)
        shop.workers.run(len(groups), work)

    def weight_gradient(self, x: Array, dy: Array, dw: Array) -> None:
        """dg = Gᵀ [Σ (Bᵀ d B) ⊙ (A dy Aᵀ)] G, summed over the tiles."""
        shop, groups, panels = self._shop, self._groups, self._shop.panels(self._filters)
        totals = [self._weight_spectra(n) for n in range(shop.crew(groups))]
        outputs, weights = (table[:, ::-1].copy() for table in (self._outputs, self._weights))

        def work(worker: int, task: int) -> None:
            group, first = groups[task], task == worker
            data, count = self._data_spectra(x[group], worker, first)
            factors, planes = self._result_scratch(worker, length(group))
            if first and (self._window.narrow % _TILE).any():
                planes.fill(0)
            for panel, sums in zip(panels, totals[worker], strict=True):
                for rows, plane in _paired(
                    dy[group, panel], self._window.narrow, filled(planes, panel)
                ):
                    transpose(rows, plane)
                transform(_RESULT_GRADIENT, planes[0], _square(factors), outputs[:count])
                start = shop.zeros if first else None
                multiply(data, factors, sums, self._terms, self._tiles[:count], start)

        def gather(worker: int, index: int) -> None:
            taps = shop.scratch("taps", worker, self._channels, 9, shop.width)
            target = dw.reshape(1, self._filters, -1)[:, panels[index]]
            for turn, total in enumerate(totals):
                transform(_WEIGHT_GRADIENT, _square(total[index, :, 0]), _square(taps[0]), weights)
                rows = taps.reshape(1, -1, shop.width)[..., : length(panels[index])]
                transpose(rows, target, add=turn > 0)

        shop.workers.run(len(groups), work)
        shop.workers.run(len(panels), gather)

    def _weight_spectra(self, worker: int) -> Array:
        """[panel, 36, channel, filter], with a spare channel that spreads it over the cache."""
        shop, sizes = self._shop, (_SPAN**2, self._channels + 1, self._shop.width)
        return shop.scratch("weights", worker, len(shop.panels(self._filters)), *sizes)

    def _data_spectra(self, x: Array, worker: int, first: bool) -> tuple[Array, int]:
        """The first tile's [36, channel], and how many follow on from it."""
        shop, (top, left) = self._shop, self._window.before
        planes = shop.scratch("input", worker, len(x), *self._pixels, self._depth)
        if first:
            planes.fill(0)
        for rows, plane in _paired(x, self._window.wide, planes[:, top:, left:]):
            transpose(rows, plane)
        count = len(x) * self._counts[0] * self._counts[1]
        data = shop.scratch("data", worker, count, self._steps[0])[0, :-LANES].reshape(_SPAN**2, -1)
        transform(_DATA, planes[0], _square(data), self._inputs[:count])
        return data, count

    def _result_scratch(self, worker: int, samples: int) -> tuple[Array, Array]:
        """For one panel: the first tile's [36, filter], and the planes with channels last."""
        shop, (rows, columns) = self._shop, self._counts
        products = shop.scratch("products", worker, samples * rows * columns, self._steps[1])
        planes = shop.scratch("output", worker, samples, _TILE * rows, _TILE * columns, shop.width)
        return products[0, :-LANES].reshape(_SPAN**2, -1), planes


def _square(rows: Array) -> Array:
    """A view of [n², channel] as [n, n, channel]."""
    side = round(len(rows) ** 0.5)
    return rows.reshape(side, side, -1, copy=False)


def _paired(tensor: Array, sizes: Array, planes: Array) -> Iterator[tuple[Array, Array]]:
    """Each sample as [row, channel, column], and its place in planes with channels last."""
    height, width = sizes.tolist()
    rows = tensor.reshape(*tensor.shape[:2], height, width, copy=False).transpose(0, 2, 1, 3)
    return zip(rows, planes[:, :height, :width, : tensor.shape[1]], strict=True)
