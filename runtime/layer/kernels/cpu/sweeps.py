# mypy: disable-error-code="untyped-decorator"
"""The four passes over the data, and the order in which they walk a tile.

The innermost loop is a *strip*: vectors at a fixed step that share their per-channel terms, which
so stay in registers. Terms and sums are tables with one column for each lane position. With
d = x - centre and z = d * scale + shift:

    MOMENTS    Σ d, Σ d²
    NORMALISE  out = f(z)
    SUMS       Σ g, Σ g d, Σ dy min(z, 0)       where g = dy f′(z)
    GRADIENT   out = g * scale + d * tilt + offset
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from normfold.runtime.layer.kernels.cpu.formulas import LANES
from normfold.runtime.layer.kernels.cpu.lanes import (
    NEURON_CODES,
    activate,
    broadcast,
    derivative,
    fma,
    keep,
    load,
    prefetch,
    slope_derivative,
    store,
    to_boundary,
    widen,
    zeros,
)
from normfold.runtime.layer.kernels.cpu.plan import DEPTH

MOMENTS, NORMALISE, SUMS, GRADIENT = range(4)
CENTRE, SCALE, SHIFT, A, TILT, OFFSET = range(6)
TERM_ROWS, SUM_ROWS = 6, 3
_RECTIFIER = NEURON_CODES["relu"]

internal = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inlined = njit(
    error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True
)


class Job(NamedTuple):
    """Pointers to the tensors and to one thread's tables, whose rows are `pitch` apart."""

    x: Any
    dy: Any
    out: Any
    terms: Any
    sums: Any
    pitch: int
    neuron: int
    b: Any
    c: Any
    training: bool
    add: bool
    stream: bool


class Tile(NamedTuple):
    """`rows` runs of `width` values. Along a run the terms repeat with the `period`, if not 0."""

    start: int
    rows: int
    stride: int
    width: int
    period: int


class _Strip(NamedTuple):
    """`length` vectors, `step` values apart, each of `live` values."""

    at: int
    length: int
    step: int
    column: int
    live: int
    ahead: int
    neuron: int


@inlined
def _term(job: Job, row: int, column: int) -> Any:
    return load(job.terms, row * job.pitch + column, LANES)


@inlined
def _terms(job: Job, column: int) -> Any:
    return (
        _term(job, CENTRE, column),
        _term(job, SCALE, column),
        _term(job, SHIFT, column),
        _term(job, A, column),
        _term(job, TILT, column),
        _term(job, OFFSET, column),
    )


@inlined
def _accumulate(job: Job, row: int, column: int, values: Any) -> None:
    at = row * job.pitch + column
    store(job.sums, at, load(job.sums, at, LANES) + values, LANES, False)


@inlined
def _sum_moments(job: Job, strip: _Strip) -> None:
    at, count, step, column, live, ahead, _ = strip
    centre = _term(job, CENTRE, column)
    total = squares = widen(zeros(centre))
    for _ in range(count):
        prefetch(job.x, at + ahead)
        wide = widen(keep(load(job.x, at, live) - centre, live))
        total, squares = total + wide, fma(wide, wide, squares)
        at += step
    _accumulate(job, 0, column, total)
    _accumulate(job, 1, column, squares)


@inlined
def _sum_gradients(job: Job, strip: _Strip) -> None:
    at, count, step, column, live, ahead, neuron = strip
    centre, scale, shift, a, _, _ = _terms(job, column)
    b, c = broadcast(job.b), broadcast(job.c)
    plain = weighted = by_slope = zeros(centre)
    for _ in range(count):
        prefetch(job.x, at + ahead)
        prefetch(job.dy, at + ahead)
        d, incoming = keep(load(job.x, at, live) - centre, live), load(job.dy, at, live)
        z = fma(d, scale, shift)
        g = keep(incoming * derivative(neuron, z, a, b, c), live)
        plain, weighted = plain + g, fma(g, d, weighted)
        by_slope = fma(incoming, slope_derivative(z), by_slope)
        at += step
    _accumulate(job, 0, column, widen(plain))
    _accumulate(job, 1, column, widen(weighted))
    _accumulate(job, 2, column, widen(by_slope))


@inlined
def _result(work: int, job: Job, strip: _Strip, terms: Any, at: int) -> Any:
    centre, scale, shift, a, tilt, offset = terms
    b, c, live = broadcast(job.b), broadcast(job.c), strip.live
    prefetch(job.x, at + strip.ahead)
    d = load(job.x, at, live) - centre
    if work == NORMALISE:
        return activate(strip.neuron, fma(d, scale, shift), a, b, c)
    prefetch(job.dy, at + strip.ahead)
    g = load(job.dy, at, live) * derivative(strip.neuron, fma(d, scale, shift), a, b, c)
    dx = fma(g, scale, fma(d, tilt, offset)) if job.training else g * scale
    return dx + load(job.out, at, live) if job.add else dx


@inlined
def _write(work: int, job: Job, strip: _Strip, fours: int) -> None:
    """Loads go four at a time, ahead of their stores. Large arrays often lie a few bytes more than
    a power of two apart, and the processor then makes each load wait for the store before it."""
    at, count, step, column, live, _, _ = strip
    terms = _terms(job, column)
    stream = job.stream and step % LANES == 0 and to_boundary(job.out, at) == 0
    for _ in range(fours):
        first = _result(work, job, strip, terms, at)
        second = _result(work, job, strip, terms, at + step)
        third = _result(work, job, strip, terms, at + 2 * step)
        fourth = _result(work, job, strip, terms, at + 3 * step)
        store(job.out, at, first, live, stream)
        store(job.out, at + step, second, live, stream)
        store(job.out, at + 2 * step, third, live, stream)
        store(job.out, at + 3 * step, fourth, live, stream)
        at += 4 * step
    for _ in range(count - 4 * fours):
        store(job.out, at, _result(work, job, strip, terms, at), live, stream)
        at += step


@inlined
def _run(work: int, job: Job, strip: _Strip, fours: int) -> None:
    if work == MOMENTS:
        _sum_moments(job, strip)
    elif work == SUMS:
        _sum_gradients(job, strip)
    elif work == NORMALISE:
        _write(NORMALISE, job, strip, fours)
    else:
        _write(GRADIENT, job, strip, fours)


@internal
def _block(
    work: int, job: Job, start: int, rows: int, stride: int, width: int, column: int, ahead: int
) -> None:
    """A few rows at a time, from left to right. The terms start at `column`.

    The rectifier has a loop of its own, with no call in it to spill the registers.
    """
    whole = width - width % LANES
    depth = DEPTH if width > LANES else 256
    for row in range(0, rows, depth):
        at, count, left = start + row * stride, min(depth, rows - row), 0
        while job.neuron == _RECTIFIER and left < whole:
            strip = _Strip(at + left, count, stride, column + left, LANES, ahead, _RECTIFIER)
            _run(work, job, strip, count // 4)
            left += LANES
        while left < whole:
            strip = _Strip(at + left, count, stride, column + left, LANES, ahead, job.neuron)
            _run(work, job, strip, 0)
            left += LANES
        if left < width:
            strip = _Strip(at + left, count, stride, column + left, width - left, ahead, job.neuron)
            _run(work, job, strip, 0)


@internal
def sweep(work: int, job: Job, tile: Tile, ahead: int) -> None:
    """One pass over a tile, which prefetches the values that lie `ahead` of those it reads.

    A pass that writes first steps to a vector boundary. One that sums does not, since its result
    would then depend on the address.
    """
    start, rows, stride, width, period = tile
    writes = work in (NORMALISE, GRADIENT)
    depth, runs, step = (1, rows, period) if period else (rows, 1, stride)
    for at in range(start, start + runs * stride, stride):
        head = min(to_boundary(job.out, at), width) if writes else 0
        repeats, rest = divmod(width - head, period) if period else (0, width - head)
        if writes and job.stream:
            # The ends of a run share lines with other tiles. A store that waits for one of them
            # holds up all the streamed stores behind it.
            for later in range(
                at + 2 * stride * (period > 0), at + (3 if period else rows) * stride, stride
            ):
                prefetch(job.out, later)
                prefetch(job.out, later + width - 1)
        if head:
            _block(work, job, at, depth, step, head, np.int64(0), ahead)
        if repeats:
            _block(work, job, at + head, repeats, step, period, head, ahead)
        if rest:
            _block(work, job, at + width - rest, depth, step, rest, head, ahead)
