"""The machine code of convolutions: a product through tables, a transposition, tile transforms."""

import ctypes
import functools
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from normfold.runtime.base.types import Array
from normfold.runtime.layer.kernels.cpu.formulas import INT32, LANES, Traced
from normfold.runtime.layer.kernels.cpu.tracing import Emitter, Mutable, processor

_ROWS = 6  # Of a tile of sums, which fills three quarters of the registers.
_DEPTH = 768  # Terms that are summed at a time, while their part of a panel stays in the cache.


def panel_width() -> int | None:
    """How many channels the product makes at a time; None where it has not been tuned."""
    features = processor()[2].split(",")
    return 4 * LANES if "+avx512f" in features else LANES if "+avx2" in features else None


def _finished(code: Emitter) -> Callable[..., None]:
    """It runs without the GIL."""
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(code.arguments))(code.compiled())


def offsets(first: Array, second: Array) -> Array:
    """A table of pairs, from two arrays that broadcast."""
    return np.stack(np.broadcast_arrays(first, second), -1).reshape(-1, 2).astype(np.int64)


def multiply(
    a: Array, panel: Array, out: Array, rows: Array, terms: Array, start: Array | None
) -> None:
    """out[n, o + lane] = start[lane] + Σ a[n, r + i]·panel[n, j + lane], for each (r, o) in `rows`,
    summed over (i, j) in `terms`. Offsets count floats. With no `start`, it adds to `out`."""
    places = (n for x in (a, panel, out) for n in (x.ctypes.data, x.strides[0] // 4))
    tables = (n for table in (rows, terms) for n in (table.ctypes.data, len(table)))
    first = 0 if start is None else start.ctypes.data
    _product(panel.shape[-1] // LANES)(len(a), *places, *tables, first)


@functools.cache
def _product(vectors: int) -> Callable[..., None]:
    code = Emitter(12)
    count, *places, row_table, height, term_table, depth, start = code.arguments
    rows, terms = code.address(row_table), code.address(term_table)
    lanes = range(0, vectors * LANES, LANES)
    for n in code.range(0, count):
        a, panel, out = (code.address(places[i], 4) + n * places[i + 1] for i in (0, 2, 4))
        for low in code.range(0, code.choose(depth > 0, depth, 1), _DEPTH):
            fresh = code.choose(low == 0, start, 0) > 0
            for top in code.range(0, height, _ROWS):
                pairs = [rows + (top + row).at_most(height - 1) * 2 for row in range(_ROWS)]
                sources = [a + pair.integer() for pair in pairs]
                sums = [[Mutable(code.zeros(4)) for _ in lanes] for _ in pairs]
                for term in code.range(low * 2, (low + _DEPTH).at_most(depth) * 2, 2):
                    i, j = (terms + term).integer(), (terms + term + 1).integer()
                    factors = [(panel + j + lane).load() for lane in lanes]
                    for source, row in zip(sources, sums, strict=True):
                        value = (source + i).broadcast()
                        for total, factor in zip(row, factors, strict=True):
                            total.set(value.fma(factor, total.get()))
                results = []  # The last row may be repeated, so all are read before any is written.
                for pair, row in zip(pairs, sums, strict=True):
                    target = out + (pair + 1).integer()
                    before = code.either(fresh, code.address(start, 4), target)
                    for lane, total in zip(lanes, row, strict=True):
                        results.append((target + lane, total.get() + (before + lane).load()))
                for target, result in results:
                    target.store(result)
    return _finished(code)


Matrix = tuple[tuple[float, ...], ...]


def transform(matrix: Matrix, source: Array, target: Array, tiles: Array) -> None:
    """target = matrix·source·matrixᵀ for each channel, where both are [row, column, channel].

    They are moved on by each pair of offsets in `tiles`. Channels come in whole vectors.
    """
    places = (
        n for x in (source, target) for n in (x.ctypes.data, *(s // 4 for s in x.strides[:2]))
    )
    _transformation(matrix)(*places, tiles.ctypes.data, len(tiles), source.shape[2])


@functools.cache
def _transformation(matrix: Matrix) -> Callable[..., None]:
    def applied(values: Sequence[Traced]) -> list[Traced]:
        results = []
        for row in matrix:
            pairs = ((factor, x) for factor, x in zip(row, values, strict=True) if factor)
            (factor, total), *others = sorted(pairs, key=lambda pair: pair[0] != 1)
            total = total if factor == 1 else total * factor
            for factor, x in others:
                total = x.fma(factor, total)
            results.append(total)
        return results

    code, size = Emitter(9), len(matrix[0])
    source, down, across, target, target_down, target_across, tiles, count, channels = (
        code.arguments
    )
    for tile in code.range(0, count * 2, 2):
        pair = code.address(tiles) + tile
        first = code.address(source, 4) + pair.integer()
        second = code.address(target, 4) + (pair + 1).integer()
        for lane in code.range(0, channels, LANES):
            columns = [
                applied([(first + lane + across * j + down * i).load() for i in range(size)])
                for j in range(size)
            ]
            for i, row in enumerate(zip(*columns, strict=True)):
                for j, value in enumerate(applied(row)):
                    (second + lane + target_down * i + target_across * j).store(value)
    return _finished(code)


def transpose(source: Array, target: Array, add: bool = False) -> None:
    """target[n, j, i] = source[n, i, j], for float32 views whose last axes are dense."""
    count, height, width = source.shape
    assert target.shape == (count, width, height)
    steps = (stride // 4 for array in (source, target) for stride in array.strides[:2])
    _transposition(add)(source.ctypes.data, target.ctypes.data, count, height, width, *steps)


@functools.cache
def _transposition(add: bool) -> Callable[..., None]:
    code = Emitter(9)
    source, target = (code.address(argument, 4) for argument in code.arguments[:2])
    count, height, width, source_step, source_row, target_step, target_row = code.arguments[2:]
    for n in code.range(0, count):
        for top in code.range(0, height, LANES):
            tall = (height - top).at_most(LANES)
            for left in code.range(0, width, LANES):
                wide = (width - left).at_most(LANES)
                corner = source + n * source_step + top * source_row + left
                lines = [
                    (corner + (tall - 1).at_most(i) * source_row).load(wide) for i in range(LANES)
                ]
                for _ in range(LANES.bit_length() - 1):
                    halves = zip(lines[: LANES // 2], lines[LANES // 2 :], strict=True)
                    lines = [_interleaved(x, y, half) for x, y in halves for half in (0, 1)]
                corner = target + n * target_step + left * target_row + top
                for j, line in enumerate(lines):
                    with code.when(wide > j):
                        place = corner + target_row * j
                        place.store(line + place.load(tall) if add else line, tall)
    return _finished(code)


def _interleaved(x: Traced, y: Traced, half: int) -> Traced:
    picks = [half * LANES // 2 + lane // 2 + lane % 2 * LANES for lane in range(LANES)]
    mask = ir.VectorType(INT32, LANES)(picks)
    return Traced(x.builder, x.builder.shuffle_vector(x.value, y.value, mask))
