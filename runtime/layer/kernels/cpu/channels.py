# mypy: disable-error-code="untyped-decorator"
"""The per-channel arithmetic between the passes, in float64, a vector of channels at a time.

x is centred on its mean rounded to the working type, which is exact for values near that mean.
What the rounding left over, the *residual*, goes into the other terms.
"""

from typing import Any, NamedTuple

from normfold.runtime.layer.kernels.cpu.formulas import LANES
from normfold.runtime.layer.kernels.cpu.lanes import (
    add_up,
    at_least_zero,
    broadcast,
    inverse_root,
    load,
    narrow,
    store,
    widen,
)
from normfold.runtime.layer.kernels.cpu.sweeps import (
    CENTRE,
    OFFSET,
    SCALE,
    SHIFT,
    SUM_ROWS,
    TILT,
    A,
    Job,
    inlined,
    internal,
)

GAMMA, BETA, SLOPE, MEAN, VARIANCE, DGAMMA, DBETA, DSLOPE, PIECES = range(9)
"""The rows of the table of facts. From PIECES on, each piece has SUM_ROWS rows for its results."""


class Channels(NamedTuple):
    """The `size` channels of a tile, from column `first` of the facts, whose rows are `pitch`
    apart. In the tables of terms and sums each has `spread` columns, repeated over `span`."""

    facts: Any
    pitch: int
    first: int
    size: int
    spread: int
    span: int
    epsilon: float


@inlined
def _standardiser(job: Job, channels: Channels, at: int) -> tuple[Any, Any, Any]:
    """The centre, the residual, and s = 1 / sqrt(variance + epsilon)."""
    mean = load(channels.facts, MEAN * channels.pitch + at, LANES)
    variance = load(channels.facts, VARIANCE * channels.pitch + at, LANES)
    centre = widen(narrow(mean, job.terms))
    return centre, mean - centre, inverse_root(variance + broadcast(channels.epsilon))


@internal
def set_terms(job: Job, channels: Channels, values: int) -> None:
    """One column a channel. `values` is how many the gradients of gamma and beta are sums of."""
    facts, pitch, terms = channels.facts, channels.pitch, job.terms
    for column in range(0, channels.size, LANES):
        at = channels.first + column
        centre, residual, s = _standardiser(job, channels, at)
        scale = load(facts, GAMMA * pitch + at, LANES) * s
        shift = load(facts, BETA * pitch + at, LANES) - residual * scale
        share = scale * broadcast(-1.0 / values)
        tilt = share * s * load(facts, DGAMMA * pitch + at, LANES)
        offset = share * load(facts, DBETA * pitch + at, LANES) - tilt * residual
        a = load(facts, SLOPE * pitch + at, LANES)
        store(terms, CENTRE * job.pitch + column, narrow(centre, terms), LANES, False)
        store(terms, SCALE * job.pitch + column, narrow(scale, terms), LANES, False)
        store(terms, SHIFT * job.pitch + column, narrow(shift, terms), LANES, False)
        store(terms, A * job.pitch + column, narrow(a, terms), LANES, False)
        store(terms, TILT * job.pitch + column, narrow(tilt, terms), LANES, False)
        store(terms, OFFSET * job.pitch + column, narrow(offset, terms), LANES, False)


@internal
def set_pivots(job: Job, channels: Channels, start: int, inner: int, row: int) -> None:
    """Centre each channel on its first value, so that a large mean cannot swamp the variance."""
    batch = LANES if inner == 1 else 1
    for column in range(0, channels.size, batch):
        live = min(batch, channels.size - column)
        pivot = load(job.x, start + column * inner, live)
        store(job.terms, CENTRE * job.pitch + column, pivot, live, False)
        at = row * channels.pitch + channels.first + column
        store(channels.facts, at, widen(pivot), live, False)


@internal
def spread_terms(job: Job, channels: Channels, rows: int) -> None:
    """From one column a channel to one a position. A period runs on by a vector, for shifting."""
    terms, spread = job.terms, channels.spread
    filled = channels.size * spread
    for row in range(0, rows * job.pitch, job.pitch):
        for channel in range(channels.size - 1 if spread > 1 else -1, -1, -1):
            term, at = broadcast(terms[row + channel]), row + channel * spread
            for column in range(0, spread, LANES):
                store(terms, at + column, term, min(LANES, spread - column), False)
        batch = min(filled, LANES)
        for at in range(row + filled, row + channels.span + LANES, batch):
            store(terms, at, load(terms, at - filled, LANES), batch, False)


@internal
def clear_sums(job: Job, channels: Channels) -> None:
    for at in range(0, SUM_ROWS * job.pitch, LANES):
        store(job.sums, at, broadcast(0.0), LANES, False)


@internal
def gather_sums(job: Job, channels: Channels, rows: int) -> None:
    """From one column a position to one a channel."""
    sums, spread = job.sums, channels.spread
    filled = channels.size * spread
    for row in range(0, rows * job.pitch, job.pitch):
        for at in range(row + channels.span - 1, row + filled - 1, -1):
            sums[at - filled] += sums[at]
        for channel in range(channels.size if spread > 1 else 0):
            total, at = broadcast(0.0), row + channel * spread
            for column in range(0, spread, LANES):
                total = total + load(sums, at + column, min(LANES, spread - column))
            sums[row + channel] = add_up(total)


@internal
def finish_moments(job: Job, channels: Channels, values: int, row: int) -> None:
    """Write the mean over the pivot in `row`, and the variance in the next."""
    share = broadcast(1.0 / values)
    for column in range(0, channels.size, LANES):
        at, live = (
            row * channels.pitch + channels.first + column,
            min(LANES, channels.size - column),
        )
        gap = load(job.sums, column, LANES) * share
        variance = load(job.sums, job.pitch + column, LANES) * share - gap * gap
        store(channels.facts, at, load(channels.facts, at, LANES) + gap, live, False)
        store(channels.facts, at + channels.pitch, at_least_zero(variance), live, False)


@internal
def finish_sums(job: Job, channels: Channels, row: int) -> None:
    """Write the gradients of gamma, beta and the slope, from `row` on."""
    facts, pitch = channels.facts, channels.pitch
    for column in range(0, channels.size, LANES):
        _, residual, s = _standardiser(job, channels, channels.first + column)
        at, live = row * pitch + channels.first + column, min(LANES, channels.size - column)
        plain, weighted = load(job.sums, column, LANES), load(job.sums, job.pitch + column, LANES)
        store(facts, at, (weighted - residual * plain) * s, live, False)
        store(facts, at + pitch, plain, live, False)
        store(facts, at + 2 * pitch, load(job.sums, 2 * job.pitch + column, LANES), live, False)
