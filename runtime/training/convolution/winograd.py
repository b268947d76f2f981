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
from normfold.runtime.training.convolution.kernels import ROWS, Coefficients
from normfold.runtime.training.convolution.script import Script, offsets
from normfold.runtime.training.convolution.workshop import (
    Needs,
    Result,
    Stage,
    Workshop,
    cut,
    length,
)
from normfold.runtime.training.rules.windows import Geometry

_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # And infinity. They round better than whole numbers do.
_TILE, _SPAN = 4, 6
_TILES = 200
"""Of the samples that are taken together."""

_BLOCK = 8 * ROWS
"""Tiles that go through all steps while they are in the cache, where the weights are small."""

_SMALL_WEIGHTS, _MOST_WEIGHTS = 1 << 14, 1 << 17
"""For each tap. The most then take 19 MB for each worker, if they are held whole."""


def _evaluation(terms: int) -> Array:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _matrix(array: Array) -> Coefficients:
    return tuple(map(tuple, array.round(12).tolist()))


_INTERPOLATION = np.linalg.inv(_evaluation(_SPAN)).T
_SCALES = np.r_[_INTERPOLATION[:-1, -2], 1][:, None]  # Moved to G, they give each row of Bᵀ a 1.
_A, _BT, _G = _evaluation(_TILE), _INTERPOLATION / _SCALES, _evaluation(3) * _SCALES
_DATA, _RESULT, _RESULT_GRADIENT = _matrix(_BT), _matrix(_A.T), _matrix(_A)
_WEIGHTS, _FLIPPED_WEIGHTS, _WEIGHT_GRADIENT = _matrix(_G), _matrix(_G[:, ::-1]), _matrix(_G.T)


def is_faster(
    shop: Workshop, window: Geometry, samples: int, filters: int, channels: int, result: Result
) -> bool:
    """It must halve the products at least, and have tiles enough to repay its larger weights."""
    plain = window.kernel.tolist() == [3, 3] and (window.strides * window.dilations == 1).all()
    if not plain or max(*window.before, *window.after) > 2 or min(filters, channels) < 2 * LANES:
        return False
    tiles = int((-(-window.narrow // _TILE)).prod())
    if 9 * window.narrow.prod() < 2 * _SPAN**2 * tiles or samples * tiles < _BLOCK:
        return False
    if result != "dw" and _by_panel(shop, filters, channels):
        return True
    return samples * tiles >= max(filters, channels) / 2 and filters * channels <= _MOST_WEIGHTS


def _by_panel(shop: Workshop, filters: int, channels: int) -> bool:
    """Whether workers share out the filters, whose weights are large, rather than the samples."""
    enough = min(filters, channels) >= shop.width * shop.workers.count
    return enough and filters * channels > _SMALL_WEIGHTS


class Winograd:
    """It takes what `Direct` does. Transformed tiles and weights are called spectra."""

    def __init__(
        self, shop: Workshop, window: Geometry, samples: int, filters: int, channels: int
    ) -> None:
        self._shop, self._window, self._samples = shop, window, samples
        self._filters, self._channels = filters, channels
        self._depth = -(-channels // LANES) * LANES
        rows, columns = (-(-window.narrow // _TILE)).tolist()
        self._tiles, self._made = rows * columns, (_TILE * rows, _TILE * columns)
        self._read = _TILE * rows + 2, _TILE * columns + 2
        self._groups = shop.groups(samples, _TILES // self._tiles)
        self._rounds = cut(samples, max(4 * _TILES // 3 // self._tiles, 1))
        self._terms = offsets(np.arange(channels), np.arange(channels) * shop.width)
        self._weights = offsets(np.arange(channels) * 9 * shop.width, self._terms[:, 1])

    def needs(self, result: Result) -> Needs:
        if result == "dx":
            return self._transposed.needs("y")
        shop, panels = self._shop, len(self._shop.panels(self._filters))
        spectra = _SPAN**2 * (self._channels + 1) * shop.width
        crew, samples = shop.crew(self._groups), length(self._groups[0])
        tiles, weights, readers = samples * self._tiles, (crew, panels * spectra), crew
        made = math.prod(self._made) * shop.width
        if result == "y" and _by_panel(shop, self._filters, self._channels):
            crew, samples, readers = shop.workers.count, length(self._rounds[0]), 1
            tiles, weights = samples * self._tiles, (crew, spectra)
        elif result == "y":
            tiles, weights, made = min(tiles, self._block), (1, panels * spectra), panels * made
        return {
            "weights": weights,
            "taps": (min(shop.workers.count, panels), self._channels * 9 * shop.width),
            "input": (readers, samples * math.prod(self._read) * self._depth),
            "data": (readers, _SPAN**2 * (tiles + 1) * self._depth),
            "products": (crew, _SPAN**2 * (tiles + 1) * shop.width),
            "output": (crew, samples * made),
        }

    @property
    def _block(self) -> int:
        return _BLOCK if self._filters * self._channels <= _SMALL_WEIGHTS else _TILES

    def forward(self, x: Array, w: Array, bias: Array | None, y: Array) -> list[Stage]:
        return self._convolve(x, w.transpose(1, 0, 2), _WEIGHTS, bias, y)

    def input_gradient(self, dy: Array, w: Array, dx: Array) -> list[Stage]:
        return self._transposed._convolve(dy, w, _FLIPPED_WEIGHTS, None, dx)

    @cached_property
    def _transposed(self) -> "Winograd":
        g = self._window
        window = replace(g, wide=g.narrow, narrow=g.wide, before=2 - g.before)
        return Winograd(self._shop, window, self._samples, self._channels, self._filters)

    def _convolve(
        self, x: Array, weights: Array, matrix: Coefficients, bias: Array | None, y: Array
    ) -> list[Stage]:
        """`weights` are [input channel, output channel, tap]."""
        shop, groups, panels = self._shop, self._groups, self._shop.panels(self._filters)

        def pack(script: Script, panel: slice, spectra: Array) -> None:
            taps = shop.scratch("taps", script.worker, self._channels, 9, shop.width)
            script.transpose(weights[:, panel], script.filled(taps, panel))
            script.transform(matrix, _square(taps[0]), _square(spectra[:, 0]), self._weights)

        def finish(script: Script, planes: Array, group: slice, panel: slice) -> None:
            if bias is not None:
                script.copy(bias[panel], planes[..., : length(panel)], add=True)
            for rows, plane in _paired(y[group, panel], self._window.narrow, planes):
                script.transpose(plane, rows)

        def by_sample(script: Script, task: int) -> None:
            group, worker = groups[task], script.worker
            pixels = shop.scratch("input", worker, length(group), *self._read, self._depth)
            self._lay_out(script, x[group], pixels, task == worker)
            planes = shop.scratch(
                "output", worker, len(panels), len(pixels), *self._made, shop.width
            )
            for block in cut(len(pixels) * self._tiles, self._block):
                data = self._spectra("data", worker, length(block), self._depth)
                self._transform_data(script, pixels, block, data)
                for spectra, plane in zip(
                    self._weight_spectra(0, len(panels)), planes, strict=True
                ):
                    self._multiply(script, data, spectra, block, plane)
            for panel, plane in zip(panels, planes, strict=True):
                finish(script, plane, group, panel)

        def by_panel(group: slice) -> list[Stage]:
            pixels = shop.scratch("input", 0, length(group), *self._read, self._depth)
            every = slice(0, len(pixels) * self._tiles)
            data = self._spectra("data", 0, every.stop, self._depth)

            def read(script: Script, n: int) -> None:
                self._lay_out(script, x[group][n, None], pixels[n, None], True)
                tiles = slice(n * self._tiles, (n + 1) * self._tiles)
                self._transform_data(script, pixels, tiles, data[:, tiles])

            def make(script: Script, index: int) -> None:
                [spectra] = self._weight_spectra(script.worker, 1)
                planes = shop.scratch("output", script.worker, len(pixels), *self._made, shop.width)
                pack(script, panels[index], spectra)
                self._multiply(script, data, spectra, every, planes)
                finish(script, planes, group, panels[index])

            return [shop.stage(len(pixels), read), shop.stage(len(panels), make)]

        if _by_panel(shop, self._filters, self._channels):
            return [stage for group in self._rounds for stage in by_panel(group)]
        whole = self._weight_spectra(0, len(panels))
        packing = shop.stage(len(panels), lambda script, i: pack(script, panels[i], whole[i]))
        return [packing, shop.stage(len(groups), by_sample)]

    def weight_gradient(self, x: Array, dy: Array, dw: Array) -> list[Stage]:
        """dg = Gᵀ [Σ (Bᵀ d B) ⊙ (A dy Aᵀ)] G, summed over the tiles."""
        shop, groups, panels = self._shop, self._groups, self._shop.panels(self._filters)
        totals = [self._weight_spectra(worker, len(panels)) for worker in range(shop.crew(groups))]

        def work(script: Script, task: int) -> None:
            group, worker, first = groups[task], script.worker, task == script.worker
            pixels = shop.scratch("input", worker, length(group), *self._read, self._depth)
            planes = shop.scratch("output", worker, len(pixels), *self._made, shop.width)
            every = slice(0, count := len(pixels) * self._tiles)
            data = self._spectra("data", worker, count, self._depth)
            factors = self._spectra("products", worker, count, shop.width)
            self._lay_out(script, x[group], pixels, first)
            self._transform_data(script, pixels, every, data)
            if first and (self._window.narrow % _TILE).any():
                script.clear(planes)
            tiles = offsets(self._corners(every, planes), np.arange(count) * shop.width)
            terms = offsets(np.arange(count) * self._depth, tiles[:, 1])
            for panel, sums in zip(panels, totals[worker], strict=True):
                lanes = script.filled(planes, panel)
                for rows, plane in _paired(dy[group, panel], self._window.narrow, lanes):
                    script.transpose(rows, plane)
                script.transform(_RESULT_GRADIENT, planes[0], _square(factors[:, 0]), tiles)
                start = shop.zeros if first else None
                script.multiply(data, factors, sums, self._terms, terms, start)

        def gather(script: Script, index: int) -> None:
            taps = shop.scratch("taps", script.worker, self._channels, 9, shop.width)
            rows = taps.reshape(1, -1, shop.width)[..., : length(panels[index])]
            target, places = dw.reshape(1, self._filters, -1), self._weights[:, ::-1].copy()
            for turn, total in enumerate(totals):
                spectra = _square(total[index, :, 0])
                script.transform(_WEIGHT_GRADIENT, spectra, _square(taps[0]), places)
                script.transpose(rows, target[:, panels[index]], add=turn > 0)

        return [shop.stage(len(groups), work), shop.stage(len(panels), gather)]

    def _weight_spectra(self, worker: int, panels: int) -> Array:
        """[panel, 36, channel, filter], with a spare channel that spreads it over the cache."""
        sizes = panels, _SPAN**2, self._channels + 1, self._shop.width
        return self._shop.scratch("weights", worker, *sizes)

    def _spectra(self, role: str, worker: int, tiles: int, channels: int) -> Array:
        """[36, tile, channel], likewise."""
        return self._shop.scratch(role, worker, _SPAN**2, tiles | 1, channels)

    def _corners(self, tiles: slice, planes: Array) -> Array:
        """Where these tiles start, in planes that are [sample, row, column, channel]."""
        sample, tile = np.divmod(np.arange(tiles.start, tiles.stop), self._tiles)
        row, column = np.divmod(tile, self._made[1] // _TILE)
        return np.ravel_multi_index((sample, row * _TILE, column * _TILE, 0), planes.shape)

    def _lay_out(self, script: Script, x: Array, pixels: Array, clear: bool) -> None:
        """Copy samples with their channels last, and zeros around them."""
        top, left = self._window.before
        if clear:
            script.clear(pixels)
        for rows, plane in _paired(x, self._window.wide, pixels[:, top:, left:]):
            script.transpose(rows, plane)

    def _transform_data(self, script: Script, pixels: Array, tiles: slice, data: Array) -> None:
        places = offsets(self._corners(tiles, pixels), np.arange(length(tiles)) * self._depth)
        script.transform(_DATA, pixels[0], _square(data[:, 0]), places)

    def _multiply(
        self, script: Script, data: Array, weights: Array, tiles: slice, planes: Array
    ) -> None:
        """From the spectra of some tiles and of one panel, to those tiles of the result."""
        shop, numbers = self._shop, np.arange(length(tiles))
        products = self._spectra("products", script.worker, len(numbers), shop.width)
        rows = offsets(numbers * self._depth, numbers * shop.width)
        script.multiply(data, weights, products, rows, self._terms, shop.zeros)
        places = offsets(rows[:, 1], self._corners(tiles, planes))
        script.transform(_RESULT, _square(products[:, 0]), planes[0], places)


def _square(rows: Array) -> Array:
    """A view of [n², channel] as [n, n, channel]."""
    side = math.isqrt(len(rows))
    return rows.reshape(side, side, -1, copy=False)


def _paired(tensor: Array, sizes: Array, planes: Array) -> Iterator[tuple[Array, Array]]:
    """Each sample as [row, channel, column], and its place in planes with channels last."""
    height, width = sizes.tolist()
    rows = tensor.reshape(*tensor.shape[:2], height, width, copy=False).transpose(0, 2, 1, 3)
    return zip(rows, planes[:, :height, :width, : tensor.shape[1]], strict=True)
