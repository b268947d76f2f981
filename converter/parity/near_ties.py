"""Allowing for near ties where the choices behind an output cannot be seen.

That is so on a real device and in a recording. The model whose graph is at hand runs several times
with its choices nudged, and each observed number is compared with the nearest that it gave.
"""

from collections.abc import Sequence

import numpy as np

from normfold.runtime.base.types import Array

_LONGEST_LIST = 4096  # Rows are matched each against each.


def nearest_numbers(observed: Array, variants: Sequence[Array]) -> Array:
    """At each position, the number nearest to the observed one. The first variant is the usual."""
    best = variants[0]
    if best.size != observed.size or best.dtype.kind in "OSU":
        return best
    target = observed.reshape(best.shape).astype(np.float64)
    with np.errstate(invalid="ignore"):
        for other in (variant for variant in variants if variant.size == best.size):
            other = other.reshape(best.shape)
            best = np.where(np.abs(other - target) < np.abs(best - target), other, best)
    return best


def nearest_rows(observed: Array, variants: Sequence[Array], samples: int) -> Array | None:
    """The same for a list, in which a row may move as far as the nudges moved any.

    None if no variant is a list of that length or near it.
    """
    if observed.size == variants[0].size:
        observed = observed.reshape(variants[0].shape)
    if observed.dtype.kind in "OSU" or any(v.ndim != observed.ndim for v in variants):
        return None
    if observed.ndim <= 1 or (observed.ndim == 2 and len(observed) == samples):
        found = _nearest_lists(observed[..., None], [v[..., None] for v in variants])
        return None if found is None else found[..., 0]
    down = _nearest_lists(observed, variants)
    across = _nearest_lists(observed.swapaxes(-1, -2), [v.swapaxes(-1, -2) for v in variants])
    options = [
        a for a in (down, None if across is None else across.swapaxes(-1, -2)) if a is not None
    ]
    return min(options, key=lambda a: float(np.abs(a - observed.astype(float)).sum()), default=None)


def _nearest_lists(observed: Array, variants: Sequence[Array]) -> Array | None:
    """For arrays whose last two axes are the rows of a list and the numbers of a row."""
    if observed.ndim < 2:
        return None
    *groups, length, width = observed.shape
    if any([*v.shape[:-2], v.shape[-1]] != [*groups, width] for v in variants):
        return None
    lengths = [variant.shape[-2] for variant in variants]
    if not min(lengths) <= length <= max(lengths) <= _LONGEST_LIST:
        return None
    result = np.empty(observed.shape, variants[0].dtype)
    for group in np.ndindex(*groups) if length else ():
        lists = [variant[group] for variant in variants if variant.shape[-2]]
        reach = max(_furthest_move(lists[0], other) for other in lists)
        least = np.full(length, np.inf)
        result[group] = np.resize(lists[0], (length, width))
        for other in lists:
            distances = _distances(observed[group], other)
            distances[_moves(length, len(other)) > reach] = np.inf
            closer = distances.min(axis=1) < least
            result[group][closer] = other[distances.argmin(axis=1)[closer]]
            least = np.fmin(least, distances.min(axis=1))
    return result


def _moves(rows: int, other_rows: int) -> Array:
    return np.asarray(np.abs(np.arange(rows)[:, None] - np.arange(other_rows)))


def _distances(rows: Array, others: Array) -> Array:
    a, b = (np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in (rows, others))
    return np.asarray(np.square(a).sum(axis=1)[:, None] + np.square(b).sum(axis=1) - 2 * a @ b.T)


def _furthest_move(usual: Array, other: Array) -> int:
    """How far a row of one list lies from its nearest copy in the other, at most."""
    _, kinds = np.unique(np.concatenate([usual, other]), axis=0, return_inverse=True)
    kinds = kinds.ravel()
    same = kinds[: len(usual), None] == kinds[len(usual) :]
    moves = np.where(same, _moves(*same.shape), _LONGEST_LIST).min(axis=1)
    return int(moves[same.any(axis=1)].max(initial=0))
