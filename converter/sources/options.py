"""How a source that is not a plain model file is turned into one."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from normfold.runtime.graph.neurons import Neuron


@dataclass(frozen=True)
class ImportOptions:
    """`layer` picks one norm of a checkpoint, and `neuron`, `epsilon` and `axis` complete it.

    `neuron` is a `Neuron`, or text such as "relu" or "relun:a=0,b=6". `weights` is a checkpoint to
    put into the source's graph, and with `partial` it need not cover every layer. `trust` allows
    loading a .pt2, which can run code. `example_inputs` are the arguments that an `nn.Module` is
    traced with, and `flexible` gives for each axis of some of them its usual size, and whether that
    may vary.
    """

    layer: str | None = None
    neuron: str | Neuron | None = None
    epsilon: float | None = None
    weights: str | os.PathLike[str] | None = None
    partial: bool = False
    trust: bool = False
    example_inputs: Any = None
    axis: int | None = None
    flexible: Mapping[str, Sequence[tuple[int, bool]]] = field(default_factory=dict)

    @property
    def free_axes(self) -> dict[str, list[int]]:
        return {
            name: [axis for axis, (_, varies) in enumerate(sizes) if varies]
            for name, sizes in self.flexible.items()
        }

    @property
    def usual_shapes(self) -> dict[str, list[int]]:
        return {name: [size for size, _ in sizes] for name, sizes in self.flexible.items()}
