"""How a tensor is cut into tasks.

The cut depends on the shape alone, never on the number of threads, and so do the results. A task
is a *group* of channels times a *piece* of their values. With one piece, a task reads its values
from memory once and makes its second pass from the cache.
"""

import math
from typing import NamedTuple

from normfold.runtime.layer.kernels.cpu.formulas import LANES
from normfold.runtime.layer.kernels.protocol import Layout

_CACHE_BYTES = 4 << 20
_CACHE_WAY_BYTES = 4096
_TILE_BYTES = 256 << 10
_SMALLEST_TASK, _LARGEST_TASK = 256 << 10, 1 << 20
_ROW_BYTES = 4096
_PLANE_ROW_BYTES = 8192
_SHORTEST_PLANE = 32
_SHORTEST_PERIOD = 64
_AHEAD_BYTES, _WRITING_AHEAD_BYTES = 8192, 2048
_FEWEST_GROUPS = 32
_FEWEST_ROWS, _MANY_ROWS = 128, 4096
_DEPTH = 4

MOST_COLUMNS = 4096
"""In a tile's tables of terms and sums."""

LONGEST_SUM = 256
"""The vectors that may be added up before their sum moves to float64."""


class TaskPlan(NamedTuple):
    """A piece is `rows` indices of the outer axis by `run` of the inner one.

    A tile is a piece of `tile` channels, and is walked in one of three ways:
    - as `planes`: channel by channel, each with the same terms in all lanes;
    - short rows: all channels, as one long run whose terms have the `period` of a few rows;
    - otherwise: some channels, with no period, each column having its own terms.

    `depth` rows are walked side by side. A pass that reads from memory prefetches the values that
    lie `ahead` of those it is at. The rows of a tile's tables are `pitch` apart.
    """

    outer: int
    channels: int
    inner: int
    planes: bool
    tile: int
    period: int
    group: int
    rows: int
    run: int
    pieces: int
    tasks: int
    depth: int
    ahead: int
    pitch: int


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _even_part(total: int, most: int) -> int:
    """The size of the fewest nearly equal parts that are no larger than `most`."""
    return _ceil(total, _ceil(total, max(most, 1)))


def plan(layout: Layout, size: int, tensors: int, reduces: bool, two_passes: bool) -> TaskPlan:
    """For a call that reads this many `tensors`, whose values have `size` bytes."""
    (outer, channels, inner), itemsize = layout, size * tensors
    row, planes, period = channels * inner, inner >= _SHORTEST_PLANE, 0
    task = min(max(outer * row * itemsize // 8, _SMALLEST_TASK), _LARGEST_TASK) // itemsize
    repeat = math.lcm(row, LANES)
    if planes:
        # With no sums to keep together, the tensor is best walked in the order of its memory.
        width = max(_PLANE_ROW_BYTES, _TILE_BYTES // outer) // itemsize if reduces else task
        tile = _even_part(channels, min(width // inner, MOST_COLUMNS))
    elif row * itemsize <= _ROW_BYTES and repeat <= min(MOST_COLUMNS, outer * row // 16):
        tile, period = channels, repeat * _ceil(_SHORTEST_PERIOD, repeat)
    else:
        vectors = _ceil(_even_part(channels, _ROW_BYTES // itemsize // inner), LANES)
        tile = min(vectors * LANES, channels)

    values = outer * tile * inner
    cached = two_passes and values * itemsize <= _CACHE_BYTES and channels >= 8 * tile
    rows, run = outer, inner
    if not cached and values >= 2 * task:
        # A piece has sums for all its columns, which one thread must merge: so it has many rows.
        many = min(max(outer * _ceil(channels, tile) // _FEWEST_GROUPS, _FEWEST_ROWS), _MANY_ROWS)
        most = task if planes else max(task, many * tile * inner)
        rows, run = _even_part(outer, most // (tile * inner)), _even_part(inner, task)
    pieces = _ceil(outer, rows) * _ceil(inner, run)
    # A tile's second pass fetches the next tile, which helps only if the same thread takes that.
    neighbours = min(channels // (tile * _FEWEST_GROUPS), 8) if pieces == 1 else 1
    group = tile * max(task // (rows * tile * run), neighbours, 1)
    tasks = pieces * _ceil(channels, group)

    depth, ahead = _DEPTH, _AHEAD_BYTES // itemsize if reduces else _WRITING_AHEAD_BYTES // size
    if planes:
        depth = max(min(depth, LONGEST_SUM * LANES // run), 1)
    elif (period or row) * size % _CACHE_WAY_BYTES == 0:  # Such rows compete for one set of lines.
        depth //= tensors
    if period:
        ahead = max(ahead, depth * period)
    elif not planes or (run if reduces else tile * run) < ahead:
        ahead = depth * row
    pitch = ((tile if planes else period or tile * inner) // LANES + 3) * LANES
    shape = tile, period, group, rows, run, pieces, tasks
    return TaskPlan(*layout, planes, *shape, depth, ahead, pitch)
