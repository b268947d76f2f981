"""How a tensor is cut into tasks.

The cut depends on the shape alone, never on the number of threads, and so do the results. A task
is a *group* of channels times a *piece* of their values. With one piece, a task reads its values
from memory once and makes its second pass from the cache.
"""

import functools
import math
from typing import NamedTuple

from normfold.runtime.layer.kernels.cpu.formulas import LANES
from normfold.runtime.layer.kernels.protocol import Layout

_CACHE_BYTES = 4 << 20
_TASK_BYTES = 1 << 20
_ROW_BYTES = 4096
_LONG_PLANE = 2048
_SHORTEST_PERIOD, _LONGEST_PERIOD = 64, 4096
_AHEAD = 2048
_FEWEST_GROUPS = 32

DEPTH = 4
"""The rows that are walked side by side. More would defeat the processor's own prefetcher."""


class TaskPlan(NamedTuple):
    """A piece is `rows` indices of the outer axis by `run` of the inner one.

    A tile is a piece of `tile` channels, and is walked in one of three ways:
    - long planes: one channel, whose terms have a `period` of one vector;
    - short rows: all channels, as one long run whose terms have the period of a few rows;
    - otherwise: some channels, with no period, each column having its own terms.

    A pass that reads from memory prefetches the values that lie `ahead` of those it is at.
    """

    outer: int
    channels: int
    inner: int
    tile: int
    period: int
    group: int
    rows: int
    run: int
    pieces: int
    tasks: int
    ahead: int


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _even_part(total: int, most: int) -> int:
    """The size of the fewest nearly equal parts that are no larger than `most`."""
    return _ceil(total, _ceil(total, max(most, 1)))


@functools.lru_cache(maxsize=1024)
def plan(layout: Layout, itemsize: int, two_passes: bool) -> TaskPlan:
    outer, channels, inner = layout
    task, row = _TASK_BYTES // itemsize, channels * inner
    repeat = math.lcm(row, LANES)
    if inner >= _LONG_PLANE or inner >= 64 * outer:
        tile, period = 1, LANES
    elif row * itemsize <= _ROW_BYTES and repeat <= min(_LONGEST_PERIOD, outer * row // 16):
        tile, period = channels, repeat * _ceil(_SHORTEST_PERIOD, repeat)
    elif inner <= 64:
        vectors = _ceil(_even_part(channels, _ROW_BYTES // itemsize // inner), LANES)
        tile, period = min(vectors * LANES, channels), 0
    else:
        tile, period = _even_part(channels, 4 * _ROW_BYTES // itemsize // inner), 0

    values = outer * tile * inner
    cached = two_passes and values * itemsize <= _CACHE_BYTES and channels >= 8 * tile
    rows, run = outer, inner
    if not cached and values > 2 * task:
        most = task if period else max(task, 128 * tile * inner)
        rows, run = _even_part(outer, most // (tile * inner)), _even_part(inner, task)
    pieces = _ceil(outer, rows) * _ceil(inner, run)
    # A tile's second pass fetches the next tile, which helps only if the same thread takes that.
    neighbours = min(channels // (tile * _FEWEST_GROUPS), 8) if pieces == 1 else 1
    group = tile * max(task // (rows * tile * run), neighbours, 1)
    tasks = pieces * _ceil(channels, group)
    ahead = max(_AHEAD, DEPTH * period) if period else DEPTH * row
    return TaskPlan(outer, channels, inner, tile, period, group, rows, run, pieces, tasks, ahead)
