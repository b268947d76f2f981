"""The machine code of convolutions: a product through tables, tile transforms, and copies.

`script.py` says what each does with its arguments. Each function here gives a kernel's address.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence

from llvmlite import ir

from normfold.runtime.layer.kernels.cpu.formulas import INT32, LANES, Traced
from normfold.runtime.layer.kernels.cpu.tracing import Emitter, Mutable, processor

ARGUMENTS = 12
"""Each kernel takes so many integers, and may leave the last ones unused."""

ROWS = 6  # Of a tile of sums, which fills three quarters of the registers.
_AHEAD = 64  # Floats.
_DEPTH = 768  # Terms that are summed at a time, while their part of a panel stays in the cache.


def panel_width() -> int | None:
    """How many channels the product makes at a time; None where it has not been tuned."""
    features = processor()[2].split(",")
    return 4 * LANES if "+avx512f" in features else LANES if "+avx2" in features else None


@functools.cache
def product(vectors: int) -> int:
    code = Emitter(ARGUMENTS)
    count, *places, row_table, height, term_table, depth, start = code.arguments
    rows, terms = code.address(row_table), code.address(term_table)
    lanes = range(0, vectors * LANES, LANES)
    for n in code.range(0, count):
        a, panel, out = (code.address(places[i], 4) + n * places[i + 1] for i in (0, 2, 4))
        for low in code.range(0, code.choose(depth > 0, depth, 1), _DEPTH):
            fresh = code.choose(low == 0, start, 0) > 0
            for top in code.range(0, height, ROWS):
                pairs = [rows + (top + row).at_most(height - 1) * 2 for row in range(ROWS)]
                sources = [a + pair.integer() for pair in pairs]
                sums = [[Mutable(code.zeros(4)) for _ in lanes] for _ in pairs]
                coming = panel + places[3] + top // ROWS % vectors * LANES  # The next panel.
                for term in code.range(low * 2, (low + _DEPTH).at_most(depth) * 2, 2):
                    i, j = (terms + term).integer(), (terms + term + 1).integer()
                    (coming + j).prefetch()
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
    return code.compiled()


Coefficients = tuple[tuple[float, ...], ...]


@functools.cache
def transformation(matrix: Coefficients) -> int:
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

    code, size = Emitter(ARGUMENTS), len(matrix[0])
    source, down, across, target, target_down, target_across, tiles, count, channels = (
        code.arguments[:9]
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
    return code.compiled()


@functools.cache
def transposition(add: bool) -> int:
    code = Emitter(ARGUMENTS)
    source, target = (code.address(argument, 4) for argument in code.arguments[:2])
    count, height, width, source_step, source_row, target_step, target_row = code.arguments[2:9]
    for n in code.range(0, count):
        for top in code.range(0, height, LANES):
            tall = (height - top).at_most(LANES)
            for left in code.range(0, width, LANES):
                wide = (width - left).at_most(LANES)
                corner = source + n * source_step + top * source_row + left
                lines = [
                    (corner + (tall - 1).at_most(i) * source_row).load(wide) for i in range(LANES)
                ]
                for i in range(LANES):  # So many rows are more than the processor follows.
                    (corner + source_row * i + _AHEAD).prefetch()
                for _ in range(LANES.bit_length() - 1):
                    halves = zip(lines[: LANES // 2], lines[LANES // 2 :], strict=True)
                    lines = [_interleaved(x, y, half) for x, y in halves for half in (0, 1)]
                corner = target + n * target_step + left * target_row + top
                for j, line in enumerate(lines):
                    with code.when(wide > j):
                        place = corner + target_row * j
                        (place + _AHEAD).prefetch()
                        place.store(line + place.load(tall) if add else line, tall)
    return code.compiled()


def _interleaved(x: Traced, y: Traced, half: int) -> Traced:
    picks = [half * LANES // 2 + lane // 2 + lane % 2 * LANES for lane in range(LANES)]
    mask = ir.VectorType(INT32, LANES)(picks)
    return Traced(x.builder, x.builder.shuffle_vector(x.value, y.value, mask))


@functools.cache
def copying(add: bool) -> int:
    code = Emitter(ARGUMENTS)
    source, target = (code.address(argument, 4) for argument in code.arguments[:2])
    count, height, width, source_step, source_row, target_step, target_row = code.arguments[2:9]
    for n in code.range(0, count):
        for row in code.range(0, height):
            for left in code.range(0, width, LANES):
                live = (width - left).at_most(LANES)
                values = (source + n * source_step + row * source_row + left).load(live)
                place = target + n * target_step + row * target_row + left
                place.store(values + place.load(live) if add else values, live)
    return code.compiled()


@functools.cache
def player() -> Callable[[int, int], None]:
    """Runs a table in which each row has a kernel and its arguments, without the GIL."""
    code = Emitter(2)
    table, count = code.address(code.arguments[0]), code.arguments[1]
    for row in code.range(0, count):
        code.run(*((table + row * (1 + ARGUMENTS) + i).integer() for i in range(1 + ARGUMENTS)))
    return ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(code.compiled())
