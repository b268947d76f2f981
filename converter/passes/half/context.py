"""What narrowing is told beside the graph."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from normfold.converter.passes.half.estimate import NormMoments, norm_statistics
from normfold.converter.passes.half.probes import fitting_preprocessings
from normfold.runtime.base.types import Samples
from normfold.runtime.graph.shapes import Shapes

# Operations to spend on generated inputs, with the check and without.
_BUDGET, _HASTY_BUDGET = 1e10, 1e9
_FEWEST_PROBES, _MOST_PROBES = 4, 12


@dataclass(frozen=True)
class NormClues:
    """What a model's norms know of its data. Folding erases it."""

    statistics: NormMoments = field(default_factory=dict)
    preprocessings: Mapping[str, Sequence[str]] = field(default_factory=dict)


def norm_clues(model: ir.Model, has_samples: bool = False) -> NormClues:
    preprocessings = {} if has_samples else fitting_preprocessings(model)
    if preprocessings:
        gc.collect()  # The copies that were asked would keep every weight that folding replaces.
    return NormClues(norm_statistics(model), preprocessings)


@dataclass(frozen=True)
class Narrowing:
    """`sizes` lists shapes of the flexible inputs to provide for, the usual ones first.

    `tolerances` is as in a Comparison. `as_saved` reads a float16 model back from its file, for a
    format that rounds in other places than ONNX does.
    """

    samples: Samples | None = None
    clues: NormClues = field(default_factory=NormClues)
    sizes: Sequence[Shapes] = ({},)
    tolerances: Mapping[str, float] = field(default_factory=dict)
    as_saved: Callable[[ir.Model], ir.Model] | None = None
    checked: bool = True

    def probe_count(self, operations: int) -> int:
        """How many generated inputs to try; none for a large model that will not be checked."""
        count = int((_BUDGET if self.checked else _HASTY_BUDGET) / max(operations, 1))
        return min(max(count, _FEWEST_PROBES), _MOST_PROBES) if count or self.checked else 0
