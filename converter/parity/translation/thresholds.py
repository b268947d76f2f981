"""Trying both sides of a threshold, near which no input need fall."""

import contextlib
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.translation.pieces import Outcome, Pieces
from normfold.converter.parity.translation.steps import Run, is_float
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.float16 import LARGEST
from normfold.runtime.graph.ops import COMPARISONS

_ROUNDING = 2.0**-7  # A threshold may be stored as bfloat16.
_FAINT = 2.0**-13  # Converters to float16 raise a smaller one to where it is no longer subnormal.


def moved_threshold(pieces: Pieces) -> tuple[ir.Value, Outcome, float, float] | None:
    """The result of a comparison that the candidate makes with another number, how it differs
    between the two numbers, and those: the reference's, then the candidate's."""
    theirs = list(_comparisons(pieces.actual))
    for result, source, limit in _comparisons(pieces.run):
        pair = pieces.pairs.get(source)
        if result not in pieces.outcomes or (pair and (pair.link is not None or not pair.sure)):
            continue
        twin, own = pieces.counterpart(source), pieces.run.arrays.get(source)
        if twin is None or own is None or (own == np.rint(own)).all():  # Ids have no between.
            continue
        others = [number for _, x, number in theirs if x is pieces.actual.root(twin) or x is twin]
        other = min(others, key=lambda number: abs(number - limit), default=limit)
        faint = _FAINT if pieces.standard.half else 0
        if abs(other - limit) <= max(_ROUNDING * abs(limit), faint):
            continue
        between = (limit + other) / 2
        given = {source: np.full_like(own, between)}
        taken = {twin: np.full_like(pieces.actual.read(twin), between)}
        with contextlib.suppress(NormfoldError):
            if not (outcome := pieces.retry(pieces.piece(result), given, taken)).agrees:
                return result, outcome, limit, other
    return None


def _comparisons(run: Run) -> Iterator[tuple[ir.Value, ir.Value, float]]:
    """The result, the activation and the stored number of each test for greater or less."""
    for result, step in run.makers.items():
        if step.op in COMPARISONS and step.op != "Equal" and result in run.activations:
            source, stored = sorted(step.inputs, key=lambda value: value not in run.activations)
            if source is None or stored in run.activations:
                continue
            array = run.read(stored)
            if is_float(array) and array.size == 1 and abs(array.item()) < LARGEST:
                yield result, source, float(array.item())
