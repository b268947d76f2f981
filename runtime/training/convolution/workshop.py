"""The threads and the scratch memory that all of a network's convolutions share."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Literal

import numpy as np

from normfold.runtime.base.types import Array
from normfold.runtime.training.convolution.script import Script
from normfold.runtime.training.executor import Call
from normfold.runtime.training.workers import Workers

_ALIGNMENT = 16  # Floats.

Stage = Sequence[Script]
"""Scripts that run side by side."""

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

    def stage(self, tasks: int, write: Callable[[Script, int], None]) -> Stage:
        """Have `write(script, task)` put each task into a worker's script, in turn."""
        scripts = [Script(worker) for worker in range(min(self.workers.count, tasks))]
        for task in range(tasks):
            write(scripts[task % len(scripts)], task)
        return scripts

    def call(self, needs: Needs, plan: Callable[..., Sequence[Stage]]) -> Call:
        """For an executor, whose arrays never move. `plan` gets [sample, channel, rest]."""
        stages: list[Stage] = []

        def run(*arrays: Array) -> None:
            if not stages:
                self.lend(arrays[-1], needs)
                stages.extend(
                    plan(*(x.reshape(-1, x.shape[2], math.prod(x.shape[3:])) for x in arrays[:-1]))
                )
            self.play(stages)

        return Call(run, max(room(needs), 1), in_place=False)

    def play(self, stages: Sequence[Stage]) -> None:
        for stage in stages:
            self.workers.run(len(stage), partial(_play, stage))

    def panels(self, channels: int) -> Sequence[slice]:
        return cut(channels, self.width)

    def crew(self, groups: Sequence[slice]) -> int:
        return min(self.workers.count, len(groups))

    def groups(self, samples: int, wanted: int) -> Sequence[slice]:
        """Runs of about so many samples, of which each worker gets as many."""
        turns = -(-samples // (max(wanted, 1) * self.workers.count))
        return cut(samples, -(-samples // (turns * self.workers.count)))


def _play(stage: Stage, worker: int, task: int) -> None:
    stage[task].play()


def room(needs: Needs) -> int:
    return sum(workers * _aligned(size) for workers, size in needs.values())


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def cut(total: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


def length(part: slice) -> int:
    return int(part.stop - part.start)
