"""Pairing outputs whose names differ, as when another tool renames and reorders them."""

import itertools
import math
from dataclasses import replace

import numpy as np

from normfold.converter.parity.comparison import Comparison
from normfold.converter.parity.metric import squeezed
from normfold.converter.parity.trials import make_trials
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.graph.interface import TensorSpec

_PAIRING_RUNS = 3


def pair_by_value(c: Comparison) -> Comparison:
    """Pair the outputs that no name has, by which hold the closest numbers on one run."""
    pairs, guessed = c.interfaces.outputs, c.interfaces.guessed
    named = {other.name for spec, other in pairs if other and spec.name not in guessed}
    free = [spec for spec in c.candidate.session.outputs if spec.name not in named]
    loose = [spec for spec, other in pairs if other is None or spec.name in guessed]
    if not guessed or len(free) * len(loose) < 2:
        return c
    try:
        trials = list(itertools.islice(make_trials(c), _PAIRING_RUNS))
        runs = [
            (c.reference.session.run(trial.reference), c.candidate.session.run(trial.candidate))
            for trial in trials
        ]
    except NormfoldError:  # The other questions will say why.
        return c
    distances = {
        (i, j): sum(_distance(ours[spec.name], theirs[other.name]) for ours, theirs in runs)
        for (i, spec), (j, other) in itertools.product(enumerate(loose), enumerate(free))
    }
    partners: dict[str, TensorSpec] = {}
    for i, j in sorted(distances, key=distances.__getitem__):
        taken = loose[i].name in partners or any(free[j] is other for other in partners.values())
        if not taken and distances[i, j] < math.inf:
            partners[loose[i].name] = free[j]
    outputs = [
        (spec, partners.get(spec.name, None if other in partners.values() else other))
        for spec, other in pairs
    ]
    guessed = frozenset(partners)
    return replace(c, interfaces=replace(c.interfaces, outputs=outputs, guessed=guessed))


def _distance(ours: Array, theirs: Array) -> float:
    """From 0 for equal arrays to 1; infinite for another shape."""
    if squeezed(ours.shape) != squeezed(theirs.shape):
        return math.inf
    if {ours.dtype.kind, theirs.dtype.kind} & set("OSU"):
        return float(ours.ravel().tolist() != theirs.ravel().tolist())
    a, b = (np.nan_to_num(x.ravel().astype(np.float64), posinf=0, neginf=0) for x in (ours, theirs))
    return float(np.linalg.norm(a - b) / (np.linalg.norm(a) + np.linalg.norm(b) or 1))
