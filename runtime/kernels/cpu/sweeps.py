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

from normfold.runtime.kernels.cpu.formulas import LANES
from normfold.runtime.kernels.cpu.lanes import (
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

MOMENTS, NORMALISE, SUMS, GRADIENT = range(4)
CENTRE, SCALE, SHIFT, A, TILT, OFFSET = range(6)
TERM_ROWS, SUM_ROWS = 6, 3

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
    depth: int


class Tile(NamedTuple):
    """`rows` runs of `width` values. Along a run the terms repeat with the `period`, if not 0."""

    start: int
    rows: int
    stride: int
    width: int
    period: int


@inlined
def _term(job: Job, row: int, column: int) -> Any:
    return load(job.terms, row * job.pitch + column, LANES)


@inlined
def _accumulate(job: Job, row: int, column: int, values: Any) -> None:
    at = row * job.pitch + column
    store(job.sums, at, load(job.sums, at, LANES) + values, LANES, False)


@inlined
def _strip(
    work: int, job: Job, at: int, count: int, step: int, column: int, live: int, ahead: int
) -> None:
    x, dy, out, centre = job.x, job.dy, job.out, _term(job, CENTRE, column)
    if work == MOMENTS:
        total = squares = widen(zeros(centre))
        for _ in range(count):
            prefetch(x, at + ahead)
            wide = widen(keep(load(x, at, live) - centre, live))
            total, squares = total + wide, fma(wide, wide, squares)
            at += step
        _accumulate(job, 0, column, total)
        _accumulate(job, 1, column, squares)
        return

    scale, shift = _term(job, SCALE, column), _term(job, SHIFT, column)
    a, b, c = _term(job, A, column), broadcast(job.b), broadcast(job.c)
    stream = job.stream and step % LANES == 0 and to_boundary(out, at) == 0
    if work == NORMALISE:
        for _ in range(count):
            prefetch(x, at + ahead)
            z = fma(load(x, at, live) - centre, scale, shift)
            store(out, at, activate(job.neuron, z, a, b, c), live, stream)
            at += step
    elif work == SUMS:
        plain = weighted = by_slope = zeros(centre)
        for _ in range(count):
            prefetch(x, at + ahead)
            prefetch(dy, at + ahead)
            d, incoming = keep(load(x, at, live) - centre, live), load(dy, at, live)
            z = fma(d, scale, shift)
            g = keep(incoming * derivative(job.neuron, z, a, b, c), live)
            plain, weighted = plain + g, fma(g, d, weighted)
            by_slope = fma(incoming, slope_derivative(z), by_slope)
            at += step
        _accumulate(job, 0, column, widen(plain))
        _accumulate(job, 1, column, widen(weighted))
        _accumulate(job, 2, column, widen(by_slope))
    else:
        tilt, offset = _term(job, TILT, column), _term(job, OFFSET, column)
        for _ in range(count):
            prefetch(x, at + ahead)
            prefetch(dy, at + ahead)
            d = load(x, at, live) - centre
            g = load(dy, at, live) * derivative(job.neuron, fma(d, scale, shift), a, b, c)
            dx = fma(g, scale, fma(d, tilt, offset)) if job.training else g * scale
            store(out, at, dx + load(out, at, live) if job.add else dx, live, stream)
            at += step


@internal
def _block(
    work: int, job: Job, start: int, rows: int, stride: int, width: int, column: int, ahead: int
) -> None:
    """A few rows at a time, from left to right. The terms start at `column`."""
    whole = width - width % LANES
    depth = job.depth if width > LANES else 256
    for row in range(0, rows, depth):
        at, count = start + row * stride, min(depth, rows - row)
        for left in range(0, whole, LANES):
            _strip(work, job, at + left, count, stride, column + left, LANES, ahead)
        if whole < width:
            _strip(work, job, at + whole, count, stride, column + whole, width - whole, ahead)


@internal
def sweep(work: int, job: Job, tile: Tile, ahead: int) -> None:
    """One pass over a tile, which prefetches the values that lie `ahead` of those it reads.

    A pass that writes first steps to a vector boundary. One that sums does not, since its result
    would then depend on the address.
    """
    start, rows, stride, width, period = tile
    writes = work == NORMALISE or work == GRADIENT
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
