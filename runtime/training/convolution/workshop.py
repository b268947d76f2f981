"""The threads and the scratch memory that all of a network's convolutions share."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from normfold.runtime.base.types import Array
from normfold.runtime.training.workers import Workers

_ALIGNMENT = 16  # Floats.

Result = Literal["y", "dx", "dw"]
Needs = Mapping[str, tuple[int, int]]
"""For each role that scratch memory has: how many workers use it, and how many floats each."""


class Workshop:
    """Channels are made in *panels* of `width`."""

    def __init__(self, width: int) -> None:
        self.width, self.workers = width, Workers()
        self.zeros = np.zeros(width, np.float32)
        self._blocks: dict[tuple[str, int], Array] = {}

    def lend(self, memory: Array, needs: Needs) -> None:
        """Deal out `room(needs)` floats, for the length of one call."""
        self._blocks, start = {}, 0
        for role, (workers, size) in needs.items():
            for worker in range(workers):
                self._blocks[role, worker] = memory[start : start + size]
                start += _aligned(size)

    def scratch(self, role: str, worker: int, *sizes: int) -> Array:
        """It holds whatever its last user left."""
        return self._blocks[role, worker][: math.prod(sizes)].reshape(sizes)

    def panels(self, channels: int) -> Sequence[slice]:
        return cut(channels, self.width)

    def crew(self, groups: Sequence[slice]) -> int:
        return min(self.workers.count, len(groups))

    def groups(self, samples: int, wanted: int) -> Sequence[slice]:
        """Runs of about so many samples, of which each worker gets as many."""
        turns = -(-samples // (max(wanted, 1) * self.workers.count))
        return cut(samples, -(-samples // (turns * self.workers.count)))


def room(needs: Needs) -> int:
    return sum(workers * _aligned(size) for workers, size in needs.values())


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def filled(panel: Array, channels: slice) -> Array:
    """The lanes that these channels fill. The rest become 0, as stray numbers may be slow ones."""
    panel[..., length(channels) :] = 0
    return panel[..., : length(channels)]


def cut(total: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


def length(part: slice) -> int:
    return int(part.stop - part.start)
