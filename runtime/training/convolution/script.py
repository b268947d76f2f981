"""Kernel calls on fixed arrays, written down once and then played at each step.

Threads that went back to Python between short calls would spend their time waiting for the GIL.
"""

from functools import cached_property

import numpy as np

from normfold.runtime.base.types import Array
from normfold.runtime.layer.kernels.cpu.formulas import LANES
from normfold.runtime.training.convolution import kernels


def offsets(first: Array, second: Array) -> Array:
    """A table of pairs, from two arrays that broadcast."""
    return np.stack(np.broadcast_arrays(first, second), -1).reshape(-1, 2).astype(np.int64)


def _steps(array: Array, axes: int) -> list[int]:
    return [stride // array.itemsize for stride in array.strides[:axes]]


class Script:
    """What one `worker` does. Tensors are float32 views whose last axes are dense, and offsets
    count floats."""

    def __init__(self, worker: int) -> None:
        self.worker = worker
        self._rows: list[list[int]] = []
        self._arrays: list[Array] = []  # They must outlive their addresses.

    def call(self, kernel: int, *arguments: Array | int) -> None:
        self._arrays += [x for x in arguments if isinstance(x, np.ndarray)]
        numbers = [x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments]
        self._rows.append([kernel, *numbers, *[0] * (kernels.ARGUMENTS - len(numbers))])

    @cached_property
    def _table(self) -> Array:
        return np.array(self._rows, np.int64)

    def play(self) -> None:
        kernels.player()(self._table.ctypes.data, len(self._table))

    def multiply(
        self, a: Array, panel: Array, out: Array, rows: Array, terms: Array, start: Array | None
    ) -> None:
        """out[n, o + lane] = start[lane] + Σ a[n, r + i]·panel[n, j + lane], for each (r, o) in
        `rows`, summed over (i, j) in `terms`. With no `start`, it adds to `out`."""
        a_step, panel_step, out_step = (_steps(x, 1)[0] for x in (a, panel, out))
        self.call(
            kernels.product(panel.shape[-1] // LANES),
            *(len(a), a, a_step, panel, panel_step, out, out_step),
            *(rows, len(rows), terms, len(terms), 0 if start is None else start),
        )

    def transform(
        self, matrix: kernels.Coefficients, source: Array, target: Array, tiles: Array
    ) -> None:
        """target = matrix·source·matrixᵀ for each channel, where both are [row, column, channel].

        They are moved on by each pair of offsets in `tiles`. Channels come in whole vectors.
        """
        kernel, channels = kernels.transformation(matrix), source.shape[2]
        first, second = _steps(source, 2), _steps(target, 2)
        self.call(kernel, source, *first, target, *second, tiles, len(tiles), channels)

    def transpose(self, source: Array, target: Array, add: bool = False) -> None:
        """target[n, j, i] = source[n, i, j]"""
        assert target.shape == source.swapaxes(1, 2).shape
        self._move(kernels.transposition(add), source, target)

    def copy(self, source: Array, target: Array, add: bool = False) -> None:
        """The source may be broadcast along any axis but the last."""
        source, target = np.broadcast_to(source, target.shape)[None, None], target[None, None]
        for index in np.ndindex(target.shape[:-3]) if target.size else ():
            self._move(kernels.copying(add), source[index], target[index])

    def clear(self, target: Array) -> None:
        self.copy(np.zeros(target.shape[-1], np.float32), target)

    def filled(self, panel: Array, channels: slice) -> Array:
        """The lanes that these channels fill. The rest become 0: stray numbers may be slow ones."""
        self.clear(panel[..., channels.stop - channels.start :])
        return panel[..., : channels.stop - channels.start]

    def _move(self, kernel: int, source: Array, target: Array) -> None:
        self.call(kernel, source, target, *source.shape, *_steps(source, 2), *_steps(target, 2))
