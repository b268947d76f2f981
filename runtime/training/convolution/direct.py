"""A convolution of any rank, stride and dilation, and both its gradients, as one kind of product.

Windows are never laid out: tables say where each position and each tap lies in a padded copy of a
few samples. Results come channels last, and are transposed into place.
"""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property, reduce

import numpy as np

from normfold.runtime.base.types import Array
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

_POSITIONS = 768
"""Small planes are taken several samples at a time, so that a panel of weights serves so many,
and large ones in pieces, whose sums stay in the cache."""


def _grid(axes: Sequence[Array], sizes: Sequence[int] | Array) -> Array:
    """The flat index of every combination of positions along the axes."""
    parts = (axis * math.prod(sizes[index + 1 :]) for index, axis in enumerate(axes))
    return np.ravel(reduce(np.add.outer, parts))


class _Padded:
    """The layout of a copy of some samples with zeros around each plane."""

    def __init__(self, channels: int, sizes: Array, before: Array, after: Array) -> None:
        self.sizes = (before + sizes + np.maximum(after, 0)).tolist()
        self._inside = tuple(map(slice, before.tolist(), (before + sizes).tolist()))
        self._channels, self._given = channels, sizes.tolist()
        self.plane = (-(-math.prod(self.sizes) // 16) | 1) * 16  # Odd, to spread over the cache.
        self.size = channels * self.plane

    def samples(self, count: int) -> Array:
        return np.arange(count)[:, None] * self.size

    def channels(self) -> Array:
        return np.arange(self._channels)[:, None] * self.plane

    def copy(self, x: Array, shop: Workshop, script: Script, first: bool) -> Array:
        """Only a worker's `first` copy needs to make the zeros."""
        block = shop.scratch("input", script.worker, len(x), self._channels, self.plane)
        if first and self.sizes != self._given:
            script.clear(block)
        planes = block[..., : math.prod(self.sizes)].reshape(*block.shape[:2], *self.sizes)
        script.copy(x.reshape(*x.shape[:2], *self._given), planes[:, :, *self._inside])
        return block


class Direct:
    """Tensors are [sample, channel, position], and weights [filter, channel, tap]."""

    def __init__(
        self, shop: Workshop, window: Geometry, samples: int, filters: int, channels: int
    ) -> None:
        self._shop, self._window, self._filters, self._channels = shop, window, filters, channels
        self._groups = shop.groups(samples, _POSITIONS // int(window.narrow.prod()))
        self._wide = wide = _Padded(channels, window.wide, window.before, window.after)
        starts = [np.arange(n) * s for n, s in zip(window.narrow, window.strides, strict=True)]
        taps = [np.arange(n) * d for n, d in zip(window.kernel, window.dilations, strict=True)]
        self._positions, self._taps = (
            offsets(places.ravel(), np.arange(places.size) * shop.width)
            for places in (
                wide.samples(length(self._groups[0])) + _grid(starts, wide.sizes),
                wide.channels() + _grid(taps, wide.sizes),
            )
        )

    def needs(self, result: Result) -> Needs:
        shop, g, count = self._shop, self._window, length(self._groups[0])
        padded, made, positions = self._wide, self._filters, g.narrow
        if result == "dx":
            padded, made, positions = self._phases[0], self._channels, g.wide
        crew, terms = shop.crew(self._groups), self._filters * self._channels // made
        weights = len(shop.panels(made)) * terms * int(g.kernel.prod()) * shop.width
        held = int(positions.prod())
        if result != "dw":
            held = length(self._pieces(held, 1 if result == "y" else len(self._phases[1]))[0])
        return {
            "weights": (crew if result == "dw" else 1, weights),
            "input": (crew, count * padded.size),
            "output": (crew, count * held * shop.width),
        }

    def _pieces(self, positions: int, phases: int) -> list[slice]:
        in_order = phases == length(self._groups[0]) == 1
        return cut(positions, 2 * _POSITIONS if in_order else positions)

    def forward(self, x: Array, w: Array, bias: Array | None, y: Array) -> list[Stage]:
        weights = w.reshape(1, self._filters, -1)
        return self._convolve(x, self._wide, weights, [(self._positions, self._taps)], bias, y)

    def input_gradient(self, dy: Array, w: Array, dx: Array) -> list[Stage]:
        narrow, phases = self._phases
        return self._convolve(dy, narrow, w, phases, None, dx)

    @cached_property
    def _phases(self) -> tuple[_Padded, list[tuple[Array, Array]]]:
        """Wide positions a stride apart are reached by the same taps, from neighbouring windows."""
        g, width, count = self._window, self._shop.width, length(self._groups[0])
        before = np.maximum(-((g.before - g.reach) // g.strides), 0)
        after = (g.wide - 1 + g.before) // g.strides + 1 - g.narrow
        narrow, phases = _Padded(self._filters, g.narrow, before, after), []
        for phase in itertools.product(*map(range, np.minimum(g.strides, g.wide))):
            places, taps, shifts = [], [], []
            for axis, first in enumerate(phase):
                places.append(np.arange(first, g.wide[axis], g.strides[axis]))
                reached = first + g.before[axis] - np.arange(g.kernel[axis]) * g.dilations[axis]
                taps.append(np.flatnonzero(reached % g.strides[axis] == 0))
                shifts.append(reached[taps[-1]] // g.strides[axis] + before[axis])
            rows = offsets(
                narrow.samples(count) + _grid([np.arange(len(p)) for p in places], narrow.sizes),
                (np.arange(count)[:, None] * g.wide.prod() + _grid(places, g.wide)) * width,
            )
            filters = np.arange(self._filters)[:, None] * g.kernel.prod()
            terms = offsets(
                narrow.channels() + _grid(shifts, narrow.sizes),
                (filters + _grid(taps, g.kernel)) * width,
            )
            phases.append((rows, terms))
        return narrow, phases

    def _convolve(
        self,
        x: Array,
        padded: _Padded,
        weights: Array,
        phases: Sequence[tuple[Array, Array]],
        bias: Array | None,
        y: Array,
    ) -> list[Stage]:
        """The middle axis of `weights` has the result's channels."""
        shop, groups, panels = self._shop, self._groups, self._shop.panels(y.shape[1])
        packed = shop.scratch("weights", 0, len(panels), *weights.shape[::2], shop.width)
        starts = np.zeros(len(panels) * shop.width, np.float32)

        def pack(script: Script, index: int) -> None:
            panel = panels[index]
            script.transpose(weights[:, panel], script.filled(packed[index], panel))
            if bias is not None:
                script.copy(bias[panel], starts[panel])

        def work(script: Script, task: int) -> None:
            group, count = groups[task], length(groups[task])
            copy = padded.copy(x[group], shop, script, task == script.worker)[None]
            for piece in self._pieces(y.shape[2], len(phases)):
                sums = shop.scratch("output", script.worker, count, length(piece), shop.width)
                tables = [(rows[: len(rows) // length(groups[0]) * count], t) for rows, t in phases]
                if length(piece) < y.shape[2]:
                    tables = [
                        (rows[piece] - [0, piece.start * shop.width], t) for rows, t in tables
                    ]
                for panel, factors in zip(panels, packed[:, None], strict=True):
                    for rows, terms in tables:
                        script.multiply(copy, factors, sums, rows, terms, starts[panel.start :])
                    script.transpose(sums[..., : length(panel)], y[group, panel, piece])

        return [shop.stage(len(panels), pack), shop.stage(len(groups), work)]

    def weight_gradient(self, x: Array, dy: Array, dw: Array) -> list[Stage]:
        """The forward product with its two tables swapped, and dy in the place of the weights."""
        shop, groups, panels = self._shop, self._groups, self._shop.panels(self._filters)
        totals = [
            shop.scratch("weights", worker, len(panels), 1, len(self._taps), shop.width)
            for worker in range(shop.crew(groups))
        ]

        def work(script: Script, task: int) -> None:
            group, count, first = groups[task], length(groups[task]), task == script.worker
            copy = self._wide.copy(x[group], shop, script, first)[None]
            factors = shop.scratch("output", script.worker, count, dy.shape[2], shop.width)
            terms, start = self._positions[: count * dy.shape[2]], shop.zeros if first else None
            for panel, sums in zip(panels, totals[script.worker], strict=True):
                script.transpose(dy[group, panel], script.filled(factors, panel))
                script.multiply(copy, factors, sums, self._taps, terms, start)

        def gather(script: Script, index: int) -> None:
            target = dw.reshape(1, self._filters, -1)[:, panels[index]]
            for turn, total in enumerate(totals):
                script.transpose(total[index, ..., : length(panels[index])], target, add=turn > 0)

        return [shop.stage(len(groups), work), shop.stage(len(panels), gather)]
