"""Choosing each layer's width, so that the least damage is done within a size."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Option:
    """One way to store a layer: its `size` in bytes, and what it adds to the loss squared."""

    bits: int
    size: int
    damage: float


def smallest(options: Sequence[Option]) -> Option:
    return min(options, key=lambda option: (option.size, option.damage))


def choose(layers: Sequence[Sequence[Option]], spare: float) -> list[Option]:
    """From the smallest options, spend `spare` bytes where each undoes the most damage."""
    chosen = list(map(smallest, layers))
    while True:
        steps = [
            ((now.damage - option.damage) / (option.size - now.size), index, option)
            for index, (now, options) in enumerate(zip(chosen, layers, strict=True))
            for option in options
            if 0 < option.size - now.size <= spare and option.damage < now.damage
        ]
        if not steps:
            return chosen
        _, index, option = max(steps, key=lambda step: step[0])
        spare -= option.size - chosen[index].size
        chosen[index] = option
