"""Reading version 1 of a training checkpoint.

It knows its model by a digest of the canonical graph, which cannot be made again once canonical
form has changed. But it also holds the loss of the untrained model on the first batch, which tells
models apart in any form. Its arrays are flat: "0" has the parameters one after another, and "1"
and "2" have the optimiser's moments of those that are trained.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.types import Array
from normfold.runtime.graph.values import operands
from normfold.runtime.training.checkpoint import RunHeader
from normfold.runtime.training.network import split_like
from normfold.runtime.training.parameters import is_norm

_LOSS_ROUNDING = 2e-5  # Another CPU, or another number of cores, sums in another order.


def is_same_model(header: RunHeader, first_loss: float) -> bool:
    stored = header.position["first_loss"]
    return math.isclose(first_loss, stored, rel_tol=_LOSS_ROUNDING, abs_tol=_LOSS_ROUNDING / 10)


def name_arrays(
    flat: Mapping[str, Array],
    parameters: Mapping[str, Array],
    trained: Sequence[str],
    source: ir.Model,
) -> list[dict[str, Array]] | None:
    """The parameters and then each moment, by name; None if they cannot be this model's.

    They lie in the order of the source's graph, except where canonical form made or copied a
    constant; there today's order is the best guide. Training leaves weights near where they began,
    which shows the order that was used.
    """
    if flat["0"].size != sum(array.size for array in parameters.values()):
        return None

    def distance(order: list[str]) -> float:
        untrained = np.concatenate([parameters[name].ravel() for name in order])
        return float(np.abs(flat["0"] - untrained).sum())

    order = min(_source_order(source, list(parameters), trained), list(parameters), key=distance)
    weights = {name: parameters[name] for name in order if name in trained}
    moments = [split_like(flat[str(index)], weights) for index in range(1, len(flat))]
    return [split_like(flat["0"], {name: parameters[name] for name in order}), *moments]


def _source_order(source: ir.Model, names: list[str], trained: Sequence[str]) -> list[str]:
    """The norms' gammas and betas, the other weights, and then the statistics, by first use.

    A name that the source lacks keeps its place.
    """
    source.graph.sort()
    nodes = sorted(source.graph, key=lambda node: not is_norm(node))
    uses = dict.fromkeys(str(value.name) for node in nodes for value in operands(node))
    present, weights = set(names), set(trained)
    known = iter(sorted((n for n in uses if n in present), key=lambda name: name not in weights))
    return [next(known) if name in uses else name for name in names]
