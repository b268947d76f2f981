"""Looking up every row of the reference's tables, which no run of the whole model could afford."""

import math

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.translation.pieces import Outcome, Pieces
from normfold.converter.parity.translation.steps import NodeRun, Run, is_numeric
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array

_ROWS_AT_ONCE = 4096
_MOST_LOOK_UPS = 4096  # Runs of one piece, where it takes only its own shape.


def table_rows(run: Run, step: NodeRun) -> int:
    """The rows of the stored table in which a step looks up activations; 0 if it does not."""
    if (
        step.op not in ("Gather", "GatherND")
        or step.inputs[0] in run.activations
        or step.inputs[1] not in run.activations
    ):
        return 0
    if step.op == "GatherND":  # Only where it spells a Gather.
        indices = run.arrays.get(step.inputs[1])
        if indices is None or indices.shape[-1] > 1 or step.node.attributes.get_int("batch_dims"):
            return 0
    return int(run.read(step.inputs[0]).shape[step.node.attributes.get_int("axis", 0)])


def look_up_all(pieces: Pieces, value: ir.Value, step: NodeRun) -> tuple[Outcome, range] | None:
    """Judge the piece that ends at `value` on each row of the table that `step` reads.

    Returns an outcome and the rows that it is for: the first that disagree, or else all. Returns
    None if the indices cannot be set in both models.
    """
    piece, rows = pieces.piece(value), table_rows(pieces.run, step)
    assert step.inputs[1] is not None
    sources = pieces.run.piece(step.inputs[1], pieces.pairs).sources
    sources = [step.inputs[1]] if step.inputs[1] in piece.sources else sources
    if len(sources) != 1 or (twin := pieces.counterpart(sources[0])) is None:
        return None
    ours, theirs = pieces.run.read(sources[0]), pieces.actual.read(twin)
    if not (is_numeric(theirs) and ours.size and np.array_equal(ours.ravel(), theirs.ravel())):
        return None

    def sweep(shapes: tuple[tuple[int, ...], tuple[int, ...]]) -> tuple[Outcome, range]:
        count = math.prod(shapes[0])
        for start in range(0, rows, count):
            indices: Array = np.minimum(np.arange(start, start + count), rows - 1)
            given = {sources[0]: indices.reshape(shapes[0]).astype(ours.dtype)}
            taken = {twin: indices.reshape(shapes[1]).astype(theirs.dtype)}
            try:
                outcome = pieces.retry(piece, given, taken)
            except NormfoldError:
                if not start:
                    raise
                # Both ran on the rows before. If the reference still does, its table is longer.
                pieces.run.replay(piece, given)
                return Outcome(False, False, 1.0, 0.0), range(start, min(start + count, rows))
            if not outcome.agrees:
                return outcome, range(start, min(start + count, rows))
        return outcome, range(rows)

    count = min(rows, _ROWS_AT_ONCE)
    if ours.size < count and ours.ndim and theirs.ndim and len(piece.sources) == 1:
        try:
            found = sweep(((*[1] * (ours.ndim - 1), count), (*[1] * (theirs.ndim - 1), count)))
            if found[0].agrees or math.isfinite(found[0].error):
                return found
        except NormfoldError:
            pass  # One of the pieces fixes its shape.
    try:
        return sweep((ours.shape, theirs.shape)) if rows <= _MOST_LOOK_UPS * ours.size else None
    except NormfoldError:
        return None
