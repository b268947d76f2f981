"""The figures of each paired tensor, over several inputs."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.results import LayerParity
from normfold.converter.parity.translation.pieces import Pieces
from normfold.converter.parity.translation.slices import measure
from normfold.converter.parity.translation.steps import Run
from normfold.runtime.base.types import Array
from normfold.runtime.graph.values import label


def _peak(array: Array) -> float:
    top = max(float(array.max()), -float(array.min()))
    return top if math.isfinite(top) else math.inf


def _nearness(row: LayerParity) -> tuple[bool, float]:
    known = row.local_error >= 0 and row.limit > 0
    return row.diverges, row.local_error / row.limit if known else -1.0


class Layers:
    """For each tensor, the local error nearest to its limit, and the other figures' largest."""

    def __init__(self) -> None:
        self.rows: dict[ir.Value, LayerParity] = {}

    def add(self, pieces: Pieces, faults: list[ir.Value]) -> None:
        def visit(run: Run, value: ir.Value, array: Array) -> Array:
            if value in pieces.outcomes:
                pair, outcome = pieces.pairs[value], pieces.outcomes[value]
                theirs, node = pieces.actual.read(pair.candidate), run.makers[value].node
                error = math.nan
                if pair.fits(theirs, array.shape):
                    error = measure(pair.to_reference(theirs, array), array, lenient=False).relative
                names = label(node), node.op_type, str(value.name), str(pair.candidate.name)
                figures = error, outcome.error, outcome.limit, value in faults
                peaks = _peak(array) if array.size else 0.0, _peak(theirs)
                self._merge(value, LayerParity(*names, *figures, *peaks))
            return array

        pieces.run.program.run(pieces.stimulus.reference, visit)

    def _merge(self, value: ir.Value, new: LayerParity) -> None:
        old = self.rows.get(value, new)
        self.rows[value] = replace(
            max(old, new, key=_nearness),
            error=float(np.fmax(old.error, new.error)),
            reference_peak=max(old.reference_peak, new.reference_peak),
            candidate_peak=max(old.candidate_peak, new.candidate_peak),
        )
