"""How a source that is not a plain model file is turned into one."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # The command line builds these options without loading NumPy.
    from normfold.runtime.graph.neurons import Neuron


@dataclass(frozen=True)
class ImportOptions:
    """`layer` picks one norm of a checkpoint, and `neuron`, `epsilon` and `axis` complete it.

    `neuron` is a `Neuron`, or text such as "relu" or "relun:a=0,b=6". `weights` is a checkpoint to
    put into the source's graph, and with `partial` it need not cover every layer. `trust` allows
    loading a .pt2, which can run code. `example_inputs` are the arguments that an `nn.Module` is
    traced with.
    """

    layer: str | None = None
    neuron: "str | Neuron | None" = None
    epsilon: float | None = None
    weights: str | os.PathLike[str] | None = None
    partial: bool = False
    trust: bool = False
    example_inputs: Any = None
    axis: int | None = None
