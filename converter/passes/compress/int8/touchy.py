"""Finding the layers whose activations 8 bits cannot hold."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.loss import Damage, judged_tensors
from normfold.converter.passes.compress.int8.grids import ByteGrid, round_to_grid
from normfold.converter.passes.compress.int8.region import Region, find_region
from normfold.converter.passes.half.arithmetic import operations
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph.edits import make_names_unique
from normfold.runtime.graph.linear import Linear
from normfold.runtime.graph.walk import values_of
from normfold.runtime.samples.batching import Batch

# A share of the loss that is allowed, and how much of the arithmetic may be float to get there.
_GOALS = ((0.7, 1.0), (0.35, 0.3), (0.2, 0.1))
_LEAST_SAVING = 0.005  # Of the squared loss.
_RUINED = 10.0


def without_touchy(
    model: ir.Model,
    layers: Sequence[Linear],
    grids: Mapping[ir.Value, ByteGrid],
    batches: Sequence[Batch],
) -> list[Linear]:
    """The layers that are to compute in integers.

    Where rounding all tensors loses too much, each is tried alone. Their squared losses add up, so
    layers are given up in the order of the loss that they save for the arithmetic that they do.
    """
    region, trials = find_region(model.graph, layers), _Trials(model, grids, batches)
    if (whole := trials.loss(region, region.tensors)) <= _GOALS[-1][0]:
        return list(layers)
    sharing = defaultdict(list)
    for value, first in region.tensors.items():
        sharing[first].append(value)
    blame = {first: min(trials.loss(region, [first]), _RUINED) ** 2 for first in sharing}
    unit = min(whole, _RUINED) ** 2 / (sum(blame.values()) or 1)
    work = {layer.node: operations(layer.node) for layer in layers}
    needing = {first: region.needing(values) & work.keys() for first, values in sharing.items()}
    least = sum(work.values()) / 100  # Leaving integers and coming back costs time too.

    def worth(first: ir.Value) -> float:
        return blame[first] / (least + sum(work[node] for node in needing[first]) or 1)

    kept, now = list(layers), min(whole, _RUINED)
    order = sorted(filter(needing.get, sharing), key=worth, reverse=True)
    for goal, share in _GOALS:
        for first in order:
            if now <= goal:
                break
            rest = [layer for layer in kept if layer.node not in needing[first]]
            if sum(work[layer.node] for layer in rest) < (1 - share) * sum(work.values()):
                continue
            left = {region.tensors[value] for value in find_region(model.graph, rest).tensors}
            if (square := unit * sum(map(blame.__getitem__, left))) < (1 - _LEAST_SAVING) * now**2:
                kept, now = rest, square**0.5
    return kept


class _Trials:
    def __init__(
        self, model: ir.Model, grids: Mapping[ir.Value, ByteGrid], batches: Sequence[Batch]
    ) -> None:
        self._model, self._grids, self._batches = model, grids, list(batches)
        self._judged = list({p: None for parts in judged_tensors(model).values() for p in parts})
        run = exact_runner(model, extra_outputs=self._judged)
        self._expected = [run(batch.feeds) for batch in self._batches]

    def loss(self, region: Region, rounded: Collection[ir.Value]) -> float:
        """With these tensors rounded, as a share of what is allowed."""
        copy = self._model.clone()
        twins = dict(zip(values_of(self._model.graph), values_of(copy.graph), strict=True))
        pairs = zip(self._model.graph, copy.graph, strict=True)
        nodes = {twin for node, twin in pairs if node in region.nodes}
        for value in rounded:
            round_to_grid(twins[value], self._grids[value], nodes)
        make_names_unique(copy)
        run = exact_runner(copy, extra_outputs=self._judged)
        damage = {name: Damage() for name in self._judged}
        try:
            for batch, expected in zip(self._batches, self._expected, strict=True):
                actual = run(batch.feeds)
                with np.errstate(all="ignore"):
                    for name, sums in damage.items():
                        sums.add(actual[name], expected[name], batch)
        except NormfoldError:  # A size that depends on the numbers has changed.
            return np.inf
        return max((sums.loss / sums.usual_limit for sums in damage.values()), default=0.0)
