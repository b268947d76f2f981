"""How a tensor is shared out among blocks of threads, in any layout and on either back end.

A *pack* is the `width` neighbouring values that one load fetches. A *tile* is `group` neighbouring
channels in every row of [outer, channels, inner]: one channel where planes are large, and several
where they are small, so that each row of a tile is a long aligned run. A block takes one *chunk*
of a tile, a pack for each thread in each of its *rounds*. A thread's packs always hold the same
channels. A *piece* is the part of the tensor that one launch can address.
"""

import functools
import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

from normfold.runtime.layer.kernels.protocol import Layout

THREADS = 256

RUN_BYTES = 512
"""The least that a row of a tile should hold: what a warp loads at once."""

REDUCING_BLOCKS, REDUCING_ROUNDS = 4096, 16
MAPPING_BLOCKS, MAPPING_ROUNDS = 16384, 8
"""The blocks to aim for, and the fewest rounds that repay a block's start and finish."""

WHOLE_TILES, WHOLE_ROUNDS = 384, 64
"""This many tiles fill a large GPU, and this few rounds leave the second pass data in cache."""

MOST_ROUNDS = 256
"""Bounds the error of a thread's running sums."""

# channels, first_channel, inner, rows, row_stride, group, rounds, first_chunk, chunks
_WALK = struct.Struct("<9I")


class LaunchPiece(NamedTuple):
    """One launch. `start` and `extent` are bytes of the tensor; `walk` goes to the kernel."""

    start: int
    extent: int
    blocks: int
    walk: bytes


class TilePlan(NamedTuple):
    """With one chunk a block sees all of its channels. With more, `merge` joins their sums."""

    width: int
    grouped: bool
    chunks: int
    pieces: tuple[LaunchPiece, ...]
    merge: LaunchPiece


def divide_up(number: int, divisor: int) -> int:
    return -(-number // divisor)


@functools.lru_cache(maxsize=1024)
def plan_tiles(layout: Layout, itemsize: int, widest: int, window: int, reducing: bool) -> TilePlan:
    """`widest` is the most values in a pack, and `window` the most bytes in a piece."""
    if layout.channels == 1:
        layout = Layout(1, 1, layout.per_channel)
    _, channels, inner = layout
    width = widest if _group(layout, itemsize, widest) else 1
    group = _group(layout, itemsize, width)
    capacity = window // itemsize
    breadth = min(channels, max(capacity // (group * inner), 1) * group)

    launches, chunks = [], 0
    for offset, rows, length in _bands(layout, capacity // width * width):
        span = group * length // width
        needed = divide_up(rows * span, THREADS if group == 1 else THREADS // span * span)
        rounds = _rounds(needed, divide_up(channels, group), reducing)
        for first in range(0, channels, breadth):
            here = min(breadth, channels - first)
            start = (offset + first * inner) * itemsize
            extent = ((rows - 1) * channels * inner + here * length) * itemsize
            blocks = divide_up(here, group) * divide_up(needed, rounds)
            stride = channels * inner // width if rows > 1 else 0
            walk = (here, first, length, rows, stride, group, rounds, chunks)
            launches.append(((start, extent, blocks), walk))
        chunks += divide_up(needed, rounds)

    pieces = tuple(LaunchPiece(*launch, _WALK.pack(*walk, chunks)) for launch, walk in launches)
    merged = THREADS >> (min(chunks, THREADS) - 1).bit_length()  # A thread for each chunk.
    merging = _WALK.pack(channels, 0, 0, 0, 0, merged, 0, 0, chunks)
    return TilePlan(
        width, group > 1, chunks, pieces, LaunchPiece(0, 0, divide_up(channels, merged), merging)
    )


def _group(layout: Layout, itemsize: int, width: int) -> int:
    """The channels in a tile, or 0 if no tile has aligned rows of this width."""
    _, channels, inner = layout
    if channels * inner % width:
        return 0
    aligned = width // math.gcd(inner, width)
    run = min(RUN_BYTES // itemsize, THREADS // 2 * width)
    group = min(aligned * divide_up(run, aligned * inner), channels)
    return group if group == 1 or group * inner <= THREADS * width else 0


def _bands(layout: Layout, capacity: int) -> Iterator[tuple[int, int, int]]:
    """Cuts across all channels: the offset of each, its rows, and its length in a plane."""
    outer, channels, inner = layout
    rows = max(capacity // (channels * inner), 1)
    for row in range(0, outer, rows):
        for at in range(0, inner, capacity):
            yield row * channels * inner + at, min(rows, outer - row), min(capacity, inner - at)


def _rounds(needed: int, tiles: int, reducing: bool) -> int:
    """How many of the rounds that a tile needs go to one block."""
    if reducing and tiles >= WHOLE_TILES and needed <= WHOLE_ROUNDS:
        return needed
    blocks, fewest = (
        (REDUCING_BLOCKS, REDUCING_ROUNDS) if reducing else (MAPPING_BLOCKS, MAPPING_ROUNDS)
    )
    return min(max(divide_up(needed, divide_up(blocks, tiles)), fewest), MOST_ROUNDS)
