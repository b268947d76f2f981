"""The measure of parity, gathered over a stream of batches."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from normfold.converter.parity.results import OutputParity
from normfold.runtime.base.types import Array
from normfold.runtime.graph.interface import format_shape

FLOAT32_TOLERANCE = 1e-4
FLOAT16_TOLERANCE = 2e-2


def usual_tolerance(half: bool) -> float:
    return FLOAT16_TOLERANCE if half else FLOAT32_TOLERANCE


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def row_errors(candidate: Array, reference: Array) -> tuple[NDArray[np.float64], float]:
    """The error of each row of two matrices, and the largest single difference.

    A zero reference is judged absolutely. Labels and indices have no size to be relative to, so
    their error is the share that differ.
    """
    if reference.dtype.kind in "OSU" or candidate.dtype.kind in "OSU":
        return np.mean(candidate != reference, axis=1), 0.0
    c, r = candidate.astype(np.float64), reference.astype(np.float64)
    with np.errstate(all="ignore"):
        difference = np.abs(np.where(c == r, 0, c - r))  # A mask's -inf equals itself.
        largest = float(difference.max(initial=0))
        if reference.dtype.kind == "b" or (reference.dtype.kind in "iu" and reference.itemsize > 2):
            return np.sum(difference != 0, axis=1) / max(r.shape[1], 1), largest
        size = np.linalg.norm(np.where(np.isinf(r), 0, r), axis=1)
        return np.linalg.norm(difference, axis=1) / np.where(size == 0, 1, size), largest


@dataclass
class Tally:
    """One output's record so far."""

    name: str
    error: float = 0.0
    worst_sample: int = 0
    max_difference: float = 0.0
    ranked: int = 0
    agreeing: int = 0
    all_zero: bool = True
    problem: str | None = None

    def add(self, candidate: Array, reference: Array, first: int, count: int, size: int) -> None:
        """Judge samples `first` to `first + count`, from a run that had `size` rows."""
        if squeezed(candidate.shape) != squeezed(reference.shape):
            shapes = f"{format_shape(candidate.shape)}, not {format_shape(reference.shape)}"
            self.fail(f"its shape is {shapes}", first)
            return
        batched = size > 0 and reference.shape[:1] == (size,)
        rows = size if batched else 1
        c, r = (a.reshape(rows, a.size // rows)[:count] for a in (candidate, reference))
        errors, largest = row_errors(c, r)
        if not (finite := np.isfinite(errors)).all():
            row = int(np.argmin(finite))
            side = "candidate" if np.isfinite(r[row].astype(np.float64)).all() else "reference"
            self.fail(f"the {side} gives NaN or infinity on sample {first + row}", first + row)
            return
        if errors.max() > self.error:
            self.error, self.worst_sample = float(errors.max()), first + int(errors.argmax())
        self.max_difference = max(self.max_difference, largest)
        self.all_zero &= not r.any()
        if r.dtype.kind == "f" and len(squeezed(reference.shape[batched:])) == 1 and r.size:
            self.ranked += len(r)
            self.agreeing += int(np.sum(c.argmax(axis=1) == r.argmax(axis=1)))

    def fail(self, problem: str, sample: int = 0) -> None:
        if self.problem is None:
            self.problem, self.worst_sample = problem, sample
            self.error = self.max_difference = math.nan

    def verdict(self, tolerance: float) -> OutputParity:
        return OutputParity(
            self.name,
            self.error <= tolerance,
            self.error,
            tolerance,
            self.worst_sample,
            self.max_difference,
            self.agreeing / self.ranked if self.ranked else None,
            self.problem,
        )
