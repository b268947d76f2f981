"""Rows that are fetched only when indexed, so that memory does not grow with their number."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normfold.runtime.base.types import Array

Indices = NDArray[np.intp]


@dataclass(frozen=True)
class LazyRows:
    """An array whose first axis is read on demand. A scalar counts as one row."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fetch: Callable[[Indices], Array]
    names: Sequence[str] | None = None
    pictures: bool = False
    """Whether the rows are made from pictures, rather than given as numbers."""

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 1

    def __getitem__(self, rows: Any, /) -> Any:
        if not self.shape:
            return self.fetch(np.zeros(1, np.intp)).reshape(())[rows]
        if rows is Ellipsis or isinstance(rows, slice):
            picked = np.arange(*(slice(None) if rows is Ellipsis else rows).indices(len(self)))
        else:
            picked = np.asarray(rows)
            if picked.size and picked.dtype.kind not in "iu":
                raise IndexError("Rows are picked by a slice or by integers.")
            if picked.size and not -len(self) <= picked.min() <= picked.max() < len(self):
                raise IndexError(f"There are only {len(self)} rows.")
            picked = picked.astype(np.intp) % max(len(self), 1)
        if not picked.size:
            return np.empty(picked.shape + self.shape[1:], self.dtype)
        return self.fetch(picked.ravel()).reshape(picked.shape + self.shape[1:])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype)


def in_memory(array: Array) -> LazyRows:
    return LazyRows(array.shape, array.dtype, np.atleast_1d(array).__getitem__)


def as_one_row(rows: LazyRows) -> LazyRows:
    return LazyRows((1, *rows.shape), rows.dtype, lambda picked: rows[...][None][picked])


def with_row_shape(rows: LazyRows, shape: Sequence[int]) -> LazyRows:
    def fetch(picked: Indices) -> Array:
        return rows.fetch(picked).reshape(len(picked), *shape)

    return replace(rows, shape=(len(rows), *shape), fetch=fetch)


def joined(parts: Sequence[LazyRows], names: Sequence[str]) -> LazyRows:
    """Parts of one row shape and dtype, one after another, each row named after its part."""
    lengths = [len(part) for part in parts]
    starts = np.cumsum([0, *lengths])
    row_shape, dtype = parts[0].shape[1:], parts[0].dtype

    def fetch(picked: Indices) -> Array:
        result = np.empty((len(picked), *row_shape), dtype)
        owners = np.searchsorted(starts, picked, side="right") - 1
        for owner in np.unique(owners):
            result[owners == owner] = parts[owner][picked[owners == owner] - starts[owner]]
        return result

    row_names = [name for name, length in zip(names, lengths, strict=True) for _ in range(length)]
    return LazyRows((int(starts[-1]), *row_shape), dtype, fetch, row_names)
