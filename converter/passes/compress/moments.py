"""The mean and covariance of the patches that layers sum over, one run at a time."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.compress.matrices import Matrix, takes_mean
from normfold.converter.passes.compress.runners import watching_runner
from normfold.runtime.base.types import Array
from normfold.runtime.graph.linear import Linear
from normfold.runtime.graph.values import op
from normfold.runtime.graph.windows import read_window
from normfold.runtime.samples.batching import Batch

_WIDEST = 2304  # Columns in one covariance. A wider layer is taken in stretches.
_PATCHES_A_COLUMN, _FEWEST_PATCHES = 3, 4096
_BAND = 384
_HELD = 1024  # Patches that are multiplied together: fewer would wait on memory.
_NUMBERS_A_PASS = 200_000_000  # Of covariance. A larger model runs over the samples again.


def stretches(columns: int) -> list[slice]:
    """Interleaved, so that all taps of a channel stay together."""
    count = -(-columns // _WIDEST)
    return [slice(start, None, count) for start in range(count)]


def _lower_triangle(columns: int) -> list[tuple[slice, slice]]:
    """The rows and columns of bands that cover it. The rest of a covariance is its mirror."""
    return [(slice(top, top + _BAND), slice(top + _BAND)) for top in range(0, columns, _BAND)]


class PatchMoments:
    """Sums over the patches of one matrix, about those that came first so that none cancels."""

    def __init__(self, matrix: Matrix) -> None:
        self.count = 0
        self._centred = all(map(takes_mean, matrix.layers))
        self._sums = {
            layer.node: np.zeros((matrix.groups, matrix.columns)) for layer in matrix.layers
        }
        self._counts = dict.fromkeys(self._sums, 0)
        self._origin: Array | None = None
        self._held: list[Array] = []
        self._products: list[Array] = []

    def add(self, layer: Linear, patches: Array) -> None:
        """`patches` is (group, patch, column)."""
        self._sums[layer.node] += patches.sum(axis=1)
        self._counts[layer.node] += patches.shape[1]
        self.count += patches.shape[1]
        self._held.append(patches)
        if sum(held.shape[1] for held in self._held) >= _HELD:
            self._multiply()

    def _multiply(self) -> None:
        x, self._held = np.concatenate(self._held, axis=1), []
        if self._origin is None:
            self._origin = x.mean(axis=1) * np.float32(self._centred)
        x -= self._origin[:, None]
        for index, columns in enumerate(stretches(x.shape[2])):
            part = np.ascontiguousarray(x[..., columns])
            if index == len(self._products):
                self._products.append(np.zeros((len(x), *part.shape[2:] * 2), np.float32))
            for rows, left in _lower_triangle(part.shape[2]):
                product = part[..., rows].swapaxes(1, 2) @ part[..., left]
                self._products[index][:, rows, left] += product

    def mean(self, layer: Linear) -> Array:
        return self._sums[layer.node] / max(self._counts[layer.node], 1)

    def take_covariances(self) -> list[Array]:
        """One for each stretch, as (group, column, column); none if no patch was seen.

        Where no bias can take the mean's part of the error, they are about zero instead.
        """
        if self._held:
            self._multiply()
        products, self._products = self._products, []
        if self._origin is None:
            return []
        rest = (sum(self._sums.values()) / self.count - self._origin).astype(np.float32)
        for product, columns in zip(products, stretches(rest.shape[1]), strict=True):
            mean = rest[:, columns] * np.float32(self._centred)
            for rows, left in _lower_triangle(mean.shape[1]):
                product[:, rows, left] /= self.count
                product[:, rows, left] -= mean[:, rows, None] * mean[:, None, left]
                product[:, : rows.start, rows] = product[:, rows, : rows.start].swapaxes(1, 2)
        return products


def gather_moments(
    model: ir.Model, matrices: Sequence[Matrix], runs: Sequence[Batch]
) -> Iterator[tuple[Matrix, PatchMoments]]:
    """A layer within a branch or a loop cannot be watched, and gets no patches."""
    for some in _passes(matrices):
        moments = [PatchMoments(matrix) for matrix in some]
        watched = [
            (layer, sums, _share(matrix, len(runs)))
            for matrix, sums in zip(some, moments, strict=True)
            for layer in matrix.layers
            if layer.node.graph is model.graph and layer.x.const_value is None
        ]
        if watched:
            run = watching_runner(model, {str(layer.x.name) for layer, *_ in watched})
            rng = np.random.default_rng(0)
            for batch in runs:
                tensors = {**batch.feeds, **run(batch.feeds)}
                for layer, sums, count in watched:
                    found = _patches(layer, tensors[str(layer.x.name)], count, rng)
                    if found.size and np.isfinite(found).all():
                        sums.add(layer, found)
            del run, tensors
        yield from zip(some, moments, strict=True)


def _passes(matrices: Sequence[Matrix]) -> Iterator[list[Matrix]]:
    some: list[Matrix] = []
    total = 0
    for matrix in matrices:
        numbers = matrix.groups * matrix.columns * (min(matrix.columns, _WIDEST) + _HELD)
        if some and total + numbers > _NUMBERS_A_PASS:
            yield some
            some, total = [], 0
        some.append(matrix)
        total += numbers
    yield some


def _share(matrix: Matrix, runs: int) -> int:
    """How many patches to take from each run."""
    return -(-max(_PATCHES_A_COLUMN * min(matrix.columns, _WIDEST), _FEWEST_PATCHES) // runs)


def _patches(layer: Linear, x: Array, most: int, rng: np.random.Generator) -> Array:
    """From places chosen at random, as (group, patch, column)."""

    def chosen(count: int) -> Array:
        return np.arange(count) if count <= most else rng.choice(count, most, replace=False)

    x = np.moveaxis(x, max(layer.in_axis, -x.ndim), -1).astype(np.float32, copy=False)
    if op(layer.node) == "Conv":
        window = read_window(layer.node, layer.shape[2:])
        x = np.pad(x, [(0, 0), *(window.padding(x.shape[1:-1]) or ()), (0, 0)])
        places = np.arange(math.prod(x.shape[:-1])).reshape(x.shape[:-1])
        axes = zip(x.shape[1:-1], window.spans, window.strides, strict=True)
        starts = places[:, *(slice(0, size - span + 1, step) for size, span, step in axes)].ravel()
        reach = zip(window.spans, window.dilations, strict=True)
        taps = places[0][tuple(slice(0, span, step) for span, step in reach)]
        rows = starts[chosen(starts.size), None] + taps.ravel()
    else:
        rows = chosen(math.prod(x.shape[:-1]))[:, None]
    found: Array = x.reshape(-1, layer.groups, layer.inputs // layer.groups).take(rows, axis=0)
    return np.moveaxis(found, 2, 0).reshape(layer.groups, len(rows), -1 if len(rows) else 0)
