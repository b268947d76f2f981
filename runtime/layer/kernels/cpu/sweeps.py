"""The orders in which a pass walks a tile.

The innermost loop is a *strip*: vectors at a fixed step that share their per-channel terms, which
so stay in registers. A pass that writes first steps to a vector boundary. One that sums does not,
since its result would then depend on the address.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from normfold.runtime.layer.kernels.cpu.formulas import LANES, Traced
from normfold.runtime.layer.kernels.cpu.job import Tile
from normfold.runtime.layer.kernels.cpu.plan import LONGEST_SUM
from normfold.runtime.layer.kernels.cpu.tracing import Mutable, Whole

Terms = dict[str, Traced]
Summand = Callable[[Terms, Whole, Whole | None, list[Traced]], list[Traced]]
"""The sums, with the vector at an index added to them, or only its first lanes."""

Written = Callable[[Terms, Whole, Whole | None], Traced]
"""What is to be written at an index."""


class _Strip(NamedTuple):
    """`length` vectors, `step` values apart, whole or each of `live` values."""

    at: Whole
    length: Whole | int
    step: Whole | int
    live: Whole | None = None


def _of_channel(tile: Tile, names: Sequence[str], channel: Whole | int) -> Terms:
    return {name: (tile.by_channel[name] + channel).broadcast() for name in names}


def _of_column(tile: Tile, names: Sequence[str], column: Whole) -> Terms:
    return {name: (tile.by_column[name] + column).load() for name in names}


def _sum_strip(
    tile: Tile, summand: Summand, terms: Terms, strip: _Strip, sums: list[Mutable[Traced]]
) -> None:
    for at in tile.code.range(strip.at, strip.at + strip.length * strip.step, strip.step):
        values = summand(terms, at, strip.live, [total.get() for total in sums])
        for total, value in zip(sums, values, strict=True):
            total.set(value)


def _write_strip(tile: Tile, outcome: Written, terms: Terms, strip: _Strip) -> None:
    """Loads go four at a time, ahead of their stores. Large arrays often lie a few bytes more than
    a power of two apart, and the processor then makes each load wait for the store before it."""
    start, count, step, live = strip
    cheap = live is None and tile.kind.neuron in ("none", "relu", "prelu")
    for batch in (4, 1) if cheap else (1,):
        stop = start + count // batch * batch * step
        for at in tile.code.range(start, stop, batch * step):
            places = [at + index * step for index in range(batch)]
            for place, values in [(place, outcome(terms, place, live)) for place in places]:
                (tile.out + place).store(values, live, tile.kind.stream)
        start, count = stop, count % batch


def sum_up(tile: Tile, names: Sequence[str], summand: Summand, rows: int, size: int) -> None:
    """Add to the first `rows` of the table of sums, by way of floats of `size` bytes."""
    code, depth, run = tile.code, tile.job.depth, tile.run

    def zeros() -> list[Mutable[Traced]]:
        return [Mutable(code.zeros(size)) for _ in range(rows)]

    if not tile.kind.planes:
        for column, strip in _column_strips(tile, writes=False):
            _sum_strip(tile, summand, _of_column(tile, names, column), strip, sums := zeros())
            for row, total in zip(tile.sums, sums, strict=False):
                (row + column).store((row + column).load() + total.get().resized(8))
        return

    for top in code.range(0, tile.rows, depth):
        for channel in code.range(0, tile.size):
            terms = _of_channel(tile, names, channel)
            for left in code.range(0, run, LONGEST_SUM * LANES):
                length, sums = (run - left).at_most(LONGEST_SUM * LANES), zeros()
                whole, rest = length // LANES, length % LANES
                for index in code.range(top, (top + depth).at_most(tile.rows)):
                    at = tile.start + index * tile.stride + channel * run + left
                    _sum_strip(tile, summand, terms, _Strip(at, whole, LANES), sums)
                    with code.when(rest > 0):
                        tail = _Strip(at + whole * LANES, 1, LANES, rest)
                        _sum_strip(tile, summand, terms, tail, sums)
                for row, total in zip(tile.sums, sums, strict=False):
                    held = (row + channel).broadcast()
                    (row + channel).store_first(held + total.get().resized(8).total())


def write_out(tile: Tile, names: Sequence[str], outcome: Written) -> None:
    """In planes, a vector that straddles two channels takes its terms from both."""
    if not tile.kind.planes:
        for column, strip in _column_strips(tile, writes=True):
            _write_strip(tile, outcome, _of_column(tile, names, column), strip)
        return

    code, out = tile.code, tile.out
    for start in code.range(tile.start, tile.start + tile.rows * tile.stride, tile.stride):
        _prefetch_ends(tile, start + 2 * tile.stride)
        head, end = (out + start).to_boundary().at_most(tile.run), start + tile.width
        (out + start).store(outcome(_of_channel(tile, names, 0), start, head), head)
        cursor = Mutable(start + head)
        for channel in code.range(0, tile.size):
            terms, stop = _of_channel(tile, names, channel), start + (channel + 1) * tile.run
            whole = (stop - cursor.get()) // LANES
            _write_strip(tile, outcome, terms, _Strip(cursor.get(), whole, LANES))
            cursor.set(at := cursor.get() + whole * LANES)
            with code.when(stop < end):
                own, next_ = (stop - at).first_lanes(), _of_channel(tile, names, channel + 1)
                mixed = {name: term.choose(own, term, next_[name]) for name, term in terms.items()}
                (out + at).store(outcome(mixed, at, None), None, tile.kind.stream)
                cursor.set(at + LANES)
        at = cursor.get()
        (out + at).store(outcome(_of_channel(tile, names, tile.size - 1), at, end - at), end - at)


def _prefetch_ends(tile: Tile, start: Whole) -> None:
    """The ends of a row share lines with other tiles. A store that waits for one of them holds up
    all the streamed stores behind it."""
    if tile.kind.stream:
        (tile.out + start).prefetch()
        (tile.out + start + (tile.width - 1)).prefetch()


def _column_strips(tile: Tile, writes: bool) -> Iterator[tuple[Whole, _Strip]]:
    """Strips that go down a few rows, from left to right, with the column of their terms.

    A tile is three blocks: the values before a boundary, the whole periods, and the rest.
    """
    code, period = tile.code, tile.job.period
    periodic = period > 0
    length = code.choose(periodic, tile.rows * tile.width, tile.width)
    height, step = code.choose(periodic, 1, tile.rows), code.choose(periodic, period, tile.stride)
    head = (tile.out + tile.start).to_boundary().at_most(length) if writes else code.whole(0)
    repeats = code.choose(periodic, (length - head) // step, 0)
    rest = length - head - repeats * period
    if writes and tile.kind.stream:
        for row in code.range(0, height):
            _prefetch_ends(tile, tile.start + row * step)

    for block in code.range(0, 3):

        def pick(*choices: Whole | int, block: Whole = block) -> Whole:
            return code.choose(block == 0, choices[0], code.choose(block == 1, *choices[1:]))

        start, first = tile.start + pick(0, head, length - rest), pick(0, head, head)
        rows, width = pick(height, repeats, height), pick(head, period, rest)
        whole = width - width % LANES
        depth = code.choose(width > LANES, tile.job.depth, LONGEST_SUM)
        for top in code.range(0, code.choose(width > 0, rows, 0), depth):
            at, count = start + top * step, (rows - top).at_most(depth)
            for left in code.range(0, whole, LANES):
                yield first + left, _Strip(at + left, count, step)
            with code.when(whole < width):
                yield first + whole, _Strip(at + whole, count, step, width - whole)
