"""The per-channel arithmetic between the passes, in float64, a vector of channels at a time.

x is centred on its mean rounded to the working type, which is exact for values near that mean.
What the rounding left over, the *residual*, goes into the other terms.
"""

from collections.abc import Callable, Iterator, Sequence

from normfold.runtime.layer.kernels.cpu.formulas import LANES, Traced
from normfold.runtime.layer.kernels.cpu.job import SUM_ROWS, Job, Tile
from normfold.runtime.layer.kernels.cpu.tracing import Address, Mutable, Whole

MOMENTS, GRADIENTS = ("mean", "variance"), ("dgamma", "dbeta", "dslope")


def _vectors(job: Job, count: Whole) -> Iterator[tuple[Whole, Whole]]:
    """The first column of each vector of channels, and how many it has."""
    for column in job.code.range(0, count, LANES):
        yield column, (count - column).at_most(LANES)


def _reader(tile: Tile, column: Whole, live: Whole) -> Callable[[str], Traced]:
    return lambda name: (tile.job.array(name) + tile.first + column).load(live)


def _standardiser(tile: Tile, read: Callable[[str], Traced]) -> tuple[Traced, Traced, Traced]:
    """The centre, the residual, and s = 1 / sqrt(variance + epsilon)."""
    mean, variance = map(read, MOMENTS)
    centre = mean.resized(tile.working).resized(8)
    return centre, mean - centre, 1.0 / (variance + tile.job.number("epsilon")).intrinsic("sqrt")


def set_terms(tile: Tile, names: Sequence[str]) -> None:
    for column, live in _vectors(tile.job, tile.size):
        read = _reader(tile, column, live)
        centre, residual, s = _standardiser(tile, read)
        scale = read("gamma") * s
        terms = {"centre": centre, "scale": scale, "shift": read("beta") - residual * scale}
        if "a" in names:
            terms["a"] = read("a")
        if "tilt" in names:
            share = scale * (-1.0 / tile.job.number("count"))
            terms["tilt"] = share * s * read("dgamma")
            terms["offset"] = share * read("dbeta") - terms["tilt"] * residual
        for name in names:
            (tile.by_channel[name] + column).store(terms[name])
    _spread(tile, names)


def set_pivots(tile: Tile) -> None:
    """Centre each channel on its first value, so that a large mean cannot swamp the variance."""
    code, inner = tile.code, tile.job.inner
    batch = code.choose(inner == 1, LANES, 1)
    for column in code.range(0, tile.size, batch):
        pivots = (tile.x + tile.start + column * inner).load((tile.size - column).at_most(batch))
        (tile.by_channel["centre"] + column).store(pivots)
    _spread(tile, ["centre"])


def _spread(tile: Tile, names: Sequence[str]) -> None:
    """From one column a channel to one a position. A period runs on by a vector, for shifting.

    Each store overwrites what the one before wrote too much.
    """
    if tile.kind.planes:
        return
    code, run, width = tile.code, tile.run, tile.width
    for channel in code.range(0, code.choose(run > 1, tile.size, 0)):
        for column in code.range(channel * run, (channel + 1) * run, LANES):
            for name in names:
                (tile.by_column[name] + column).store((tile.by_channel[name] + channel).broadcast())
    for column in code.range(width, tile.span + LANES, width.at_most(LANES)):
        for row in map(tile.by_column.__getitem__, names):
            (row + column).store((row + (column - width)).load())


def clear_sums(tile: Tile, rows: int) -> None:
    for column in tile.code.range(0, (tile.size if tile.kind.planes else tile.span) + LANES, LANES):
        for row in tile.sums[:rows]:
            (row + column).store(tile.code.zeros(8))


def gather_sums(tile: Tile, rows: int) -> None:
    """From one column a position to one a channel."""
    if tile.kind.planes:
        return
    code, run, width = tile.code, tile.run, tile.width
    for at in code.range(width, tile.span, width):
        for column, live in _vectors(tile.job, width):
            for row in tile.sums[:rows]:
                (row + column).store((row + column).load() + (row + at + column).load(live))
    for channel in code.range(0, code.choose(run > 1, tile.size, 0)):
        totals = [Mutable(code.zeros(8)) for _ in range(rows)]
        for column, live in _vectors(tile.job, run):
            for row, total in zip(tile.sums, totals, strict=False):
                total.set(total.get() + (row + channel * run + column).load(live))
        for row, total in zip(tile.sums, totals, strict=False):
            (row + channel).store_first(total.get().total())


def _of_piece(job: Job, piece: Whole, row: int) -> Address:
    return job.array("partial") + (piece * SUM_ROWS + row) * job.channels


def _results(tile: Tile, names: Sequence[str]) -> list[Address]:
    job = tile.job
    return [
        tile.code.either(job.pieces > 1, _of_piece(job, tile.piece, row), job.array(name))
        + tile.first
        for row, name in enumerate(names)
    ]


def finish_moments(tile: Tile) -> None:
    means, variances = _results(tile, MOMENTS)
    share = 1.0 / (tile.rows * tile.run).as_lanes()
    for column, live in _vectors(tile.job, tile.size):
        gap, square = ((row + column).load() * share for row in tile.sums[:2])
        variance = square - gap * gap
        (means + column).store((tile.by_channel["centre"] + column).load().resized(8) + gap, live)
        (variances + column).store(variance.choose(variance < 0.0, 0.0, variance), live)


def finish_gradients(tile: Tile, rows: int) -> None:
    results = _results(tile, GRADIENTS[:rows])
    for column, live in _vectors(tile.job, tile.size):
        _, residual, s = _standardiser(tile, _reader(tile, column, live))
        plain, weighted, *slope = ((row + column).load() for row in tile.sums[:rows])
        values = (weighted - residual * plain) * s, plain, *slope
        for result, value in zip(results, values, strict=True):
            (result + column).store(value, live)


def merge_moments(job: Job) -> None:
    """Of all pieces. Averaging differences keeps the mean of a constant channel exact."""
    code, count = job.code, (job.outer * job.inner).as_lanes()

    def pieces(column: Whole, live: Whole) -> Iterator[tuple[Traced, Traced, Traced]]:
        for piece in code.range(0, job.pieces):
            _, rows, run = job.extent(piece)
            mean, variance = ((_of_piece(job, piece, row) + column).load(live) for row in (0, 1))
            yield (rows * run).as_lanes() / count, mean, variance

    for column, live in _vectors(job, job.channels):
        pivot = (job.array("partial") + column).load(live)
        gap, spread = Mutable(code.zeros(8)), Mutable(code.zeros(8))
        for share, mean, _ in pieces(column, live):
            gap.set(share.fma(mean - pivot, gap.get()))
        centre = pivot + gap.get()
        for share, mean, variance in pieces(column, live):
            spread.set(share.fma((mean - centre).fma(mean - centre, variance), spread.get()))
        (job.array("mean") + column).store(centre, live)
        (job.array("variance") + column).store(spread.get(), live)


def merge_gradients(job: Job, rows: int) -> None:
    for column, live in _vectors(job, job.channels):
        for row, name in enumerate(GRADIENTS[:rows]):
            total = Mutable(job.code.zeros(8))
            for piece in job.code.range(0, job.pieces):
                total.set(total.get() + (_of_piece(job, piece, row) + column).load(live))
            (job.array(name) + column).store(total.get(), live)
