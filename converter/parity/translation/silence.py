"""Reaching the weights that read silent channels.

A trained network's late features answer to things that no generated input shows. Behind their ReLU
they stay zero, and so would hide any fault in the next layer's weights for them.
"""

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.translation.pieces import Outcome, Pieces
from normfold.converter.parity.translation.slices import slice_norms
from normfold.converter.parity.translation.steps import NodeRun, is_float
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.graph.ops import LINEAR

_SILENT = 1e-2  # Of the usual slice's norm.


def wake_channels(pieces: Pieces, value: ir.Value) -> tuple[NodeRun, Outcome] | None:
    """Judge a piece again with numbers in the silent slices of its layer's input.

    Returns that layer and the outcome, or None where there is nothing to wake, or the candidate's
    piece does not start from the same tensors.
    """
    run, piece = pieces.run, pieces.piece(value)
    layers = [step for step in run.active(piece) if step.op in LINEAR]
    if not layers or len(varying := [x for x in layers[0].inputs if x in run.activations]) != 1:
        return None
    assert varying[0] is not None
    if len(sources := [x for x in piece.sources if x in varying]) != 1:
        sources = run.piece(varying[0], pieces.pairs).sources
    if len(sources) != 1 or (pair := pieces.pairs.get(sources[0])) is None or not pair.sure:
        return None
    if pair.link is not None and not np.all(pair.link.scale):
        return None
    ours, theirs = run.read(pair.reference), pieces.actual.read(pair.candidate)
    if not (is_float(ours) and is_float(theirs)) or (woken := _woken(ours)) is None:
        return None
    if set(pieces.twin(piece).sources) != set(map(pieces.counterpart, piece.sources)):
        return None
    given, taken = {pair.reference: woken}, {pair.candidate: pair.to_candidate(woken, theirs)}
    try:
        return layers[0], pieces.retry(piece, given, taken)
    except NormfoldError:
        return None


def _woken(array: Array) -> Array | None:
    """The silent slices filled from the tensor's own numbers, which suit its range and codes."""
    squeezed, norms = array.squeeze(), slice_norms(array)
    silent, start = np.zeros((1,) * squeezed.ndim, bool), 1
    for axis, length in enumerate(squeezed.shape):
        quiet = norms[start : start + length] < _SILENT * norms[0] / np.sqrt(length)
        if quiet.any():
            silent = silent | quiet.reshape(-1, *[1] * (squeezed.ndim - axis - 1))
        start += length
    if not silent.any() or not np.isfinite(array).all():
        return None
    loud = squeezed[np.abs(squeezed) >= 0.5 * norms[0] / np.sqrt(array.size)]
    filling = np.random.default_rng(0).choice(loud, squeezed.shape)
    return np.where(silent, filling, squeezed).reshape(array.shape)
