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
    """The same for a list, in which a row may move about as far as the nudges moved it.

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
        result[group] = _match(observed[group], [v[group] for v in variants if v.shape[-2]])
    return result


def _match(observed: Array, lists: list[Array]) -> Array:
    """For each observed row, the nearest that the lists have at about that place.

    A row is used no more often than one list holds it.
    """
    rows, kinds = np.unique(np.concatenate(lists), axis=0, return_inverse=True)
    first, last = np.full(len(rows), _LONGEST_LIST), np.zeros(len(rows), int)
    left = np.zeros(len(rows), int)
    for own in np.split(kinds.ravel(), np.cumsum([len(one) for one in lists[:-1]], dtype=int)):
        np.minimum.at(first, own, np.arange(len(own)))
        np.maximum.at(last, own, np.arange(len(own)))
        left = np.maximum(left, np.bincount(own, minlength=len(rows)))
    slack = 1 + (last - first) // 2  # So few runs do not show the whole of a row's range.
    result, numbers = np.resize(lists[0], observed.shape), rows.astype(np.float64)
    for place, row in enumerate(observed):
        free = np.flatnonzero((left > 0) & (first - slack <= place) & (place <= last + slack))
        if len(free):
            nearest = free[np.nan_to_num(np.square(numbers[free] - row).sum(axis=1)).argmin()]
            result[place] = rows[nearest]
            left[nearest] -= 1
    return result
