"""The measure of precision, gathered over a stream of batches.

For each part of an output and each sample, the error is ‖candidate − reference‖₂ over the largest
of the part's own size, its usual size over the samples, and a floor from what it is.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from normfold.converter.parity.parts import Parts, Slices, slices_by_magnitude
from normfold.converter.parity.results import OutputParity
from normfold.runtime.base.types import Array
from normfold.runtime.graph.interface import format_shape

FLOAT32_TOLERANCE = 1e-4
FLOAT16_TOLERANCE = 2e-2

_EARLY_SAMPLES = 256  # These set what is usual, so that nothing need be kept of the later ones.
_LONE = 4  # A part of so few numbers can be near zero by chance.
_LEAST_FOR_OFFSET = 16  # Fewer numbers can be alike by chance.
_SIGNALS = 4  # An offset counts towards a size only up to so many times the signal on it.
_FINEST_SIGNAL = 2.0**-8  # Of the offset: float32's limit is then still a few of its last places.
_CONSTANT = 1e-6  # A signal below this share of its offset is only float32's rounding.


def usual_tolerance(half: bool) -> float:
    return FLOAT16_TOLERANCE if half else FLOAT32_TOLERANCE


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def is_discrete(array: Array) -> bool:
    """Whether it holds labels, indices or flags, which are right or wrong. Bytes are pixels."""
    return array.dtype.kind in "OSUb" or (array.dtype.kind in "iu" and array.itemsize > 2)


class _Sample(NamedTuple):
    """One sample's figures, each with an entry for each part. `spread` is the reference's norm
    about its `mean`."""

    number: int
    difference: Array
    length: Array
    mean: Array
    spread: Array
    floor: Array

    def norm_about(self, centre: Array | float) -> Array:
        return np.asarray(np.hypot(self.spread, np.sqrt(self.length) * (self.mean - centre)))


class _Worst(NamedTuple):
    error: float = 0.0
    sample: int = 0
    part: int = 0


class _Usual:
    """Each part's offset and usual size, from some samples."""

    def __init__(self, samples: list[_Sample], bounded: Array) -> None:
        length = np.sum([sample.length for sample in samples], axis=0)
        self.offset = np.sum([s.length * s.mean for s in samples], axis=0) / np.maximum(length, 1)
        signal = np.max([sample.norm_about(self.offset) for sample in samples], axis=0)
        whole = np.max([sample.norm_about(0) for sample in samples], axis=0)
        self.centred = (length >= _LEAST_FOR_OFFSET) & (signal > _CONSTANT * whole) & ~bounded
        # The median, since one loud sample would raise a mean until it hid all the others.
        self.size = np.median([self._size(sample) for sample in samples], axis=0)

    def _size(self, sample: _Sample) -> Array:
        norm, signal = sample.norm_about(0), sample.norm_about(self.offset)
        return np.where(self.centred, np.clip(_SIGNALS * signal, _FINEST_SIGNAL * norm, norm), norm)

    def worst(self, sample: _Sample) -> _Worst:
        size = np.maximum.reduce([self._size(sample), self.size, sample.floor])
        errors = sample.difference / np.where(size == 0, 1, size)  # Zero is judged absolutely.
        return _Worst(float(errors.max()), sample.number, int(errors.argmax()))


def _figures(number: int, difference: Array, reference: Array, parts: Parts) -> _Sample:
    """The arrays, those of `parts` too, are flat and hold one sample."""
    labels, count = parts.labels, len(parts.names)

    def sums(values: Array) -> Array:
        return values.sum(keepdims=True) if labels is None else np.bincount(labels, values, count)

    reference = np.where(np.isinf(reference), 0, reference)
    length = np.array([len(reference)]) if labels is None else np.bincount(labels, None, count)
    mean = sums(reference) / np.maximum(length, 1)
    spread = np.sqrt(sums(np.square(reference - (mean if labels is None else mean[labels]))))
    floor = np.array(parts.floors)
    if parts.terms is not None:
        terms = np.sqrt(sums(np.nan_to_num(parts.terms, posinf=0)))
        floor = np.where(length <= _LONE, np.maximum(floor, terms), floor)
    return _Sample(number, np.sqrt(sums(np.square(difference))), length, mean, spread, floor)


@dataclass
class Tally:
    """One output's record so far."""

    name: str
    max_difference: float = 0.0
    ranked: int = 0
    agreeing: int = 0
    all_zero: bool = True
    problem: str | None = None
    _worst: _Worst = field(default_factory=_Worst)
    _parts: Parts | None = None
    _slices: Slices | None = None
    _early: list[_Sample] = field(default_factory=list)
    _usual: _Usual | None = None

    def add(
        self,
        candidate: Array,
        reference: Array,
        first: int,
        count: int,
        size: int,
        parts: Parts | None = None,
    ) -> None:
        """Judge samples `first` to `first + count`, from a run that had `size` rows."""
        if squeezed(candidate.shape) != squeezed(reference.shape):
            shapes = f"{format_shape(candidate.shape)}, not {format_shape(reference.shape)}"
            self.fail(f"its shape is {shapes}", first)
        if self.problem is not None or not reference.size:
            return
        batched = size > 0 and reference.shape[:1] == (size,)
        rows = size if batched else 1
        c, r = (array.reshape(rows, -1)[:count] for array in (candidate, reference))
        self.all_zero &= not r.any()
        if is_discrete(r) or c.dtype.kind in "OSU":
            self._add_labels(c, r, first)
            return
        parts = self._divide(reference, batched, parts or Parts())
        # The reference may have kept more or fewer rows of a list when the parts were found.
        labels, terms = (
            [None] * rows if array is None else np.resize(array, (rows, r.shape[1]))
            for array in (parts.labels, parts.terms)
        )
        for row in range(len(r)):
            own = Parts(parts.names, parts.floors, labels[row], terms[row])
            self._add_numbers(c[row], r[row], first + row, own)
        if r.dtype.kind == "f" and len(squeezed(reference.shape[batched:])) == 1:
            self.ranked += len(r)
            self.agreeing += int(np.sum(c.argmax(axis=1) == r.argmax(axis=1)))

    def _divide(self, reference: Array, batched: bool, parts: Parts) -> Parts:
        """The first run settles which parts there are."""
        if self._parts is None and parts.mixed:
            self._slices = slices_by_magnitude(reference, batched)
        if self._slices is not None:
            parts = self._slices.parts(reference)
        if self._parts is None or len(parts.names) == len(self._parts.names):
            self._parts = parts
        return self._parts

    def _add_labels(self, c: Array, r: Array, first: int) -> None:
        """Labels have no size to be relative to, so their error is the share that differ."""
        if c.dtype.kind == "f" and not np.isfinite(c).all():
            self.fail("the candidate gives NaN or infinity", first)
            return
        shares = np.mean(c != r, axis=1)
        if shares.max() > self._worst.error:
            self._worst = _Worst(float(shares.max()), first + int(shares.argmax()))
        if c.dtype.kind not in "OSU" and r.dtype.kind not in "OSU":
            self.max_difference = max(self.max_difference, float(np.abs(c - r.astype(float)).max()))

    def _add_numbers(self, c: Array, r: Array, number: int, parts: Parts) -> None:
        c, r = c.astype(np.float64), r.astype(np.float64)
        with np.errstate(all="ignore"):
            difference = np.where(c == r, 0, c - r)  # A mask's -inf equals itself.
            sample = _figures(number, difference, r, parts)
        if not np.isfinite(sample.difference).all():
            side = "candidate" if np.isfinite(r[~np.isfinite(difference)]).all() else "reference"
            self.fail(f"the {side} gives NaN or infinity on sample {number}", number)
            return
        self.max_difference = max(self.max_difference, float(np.abs(difference).max()))
        if self._usual is None:
            self._early.append(sample)
            if len(self._early) == _EARLY_SAMPLES:
                self._worst, self._usual, self._early = self._worst_yet(), self._usual_yet(), []
        elif self.problem is None:
            self._worst = max(self._worst, self._usual.worst(sample), key=lambda w: w.error)

    def _usual_yet(self) -> _Usual:
        assert self._parts is not None
        return _Usual(self._early, np.array(self._parts.floors) > 0)

    def _worst_yet(self) -> _Worst:
        if self.problem is not None or not self._early:
            return self._worst
        return max(self._worst, *map(self._usual_yet().worst, self._early), key=lambda w: w.error)

    @property
    def error(self) -> float:
        """That of the worst part of the worst sample; NaN where there is a `problem`."""
        return self._worst_yet().error

    def fail(self, problem: str, sample: int = 0) -> None:
        if self.problem is None:
            self.problem, self._worst = problem, _Worst(math.nan, sample)

    def verdict(self, tolerance: float) -> OutputParity:
        error, sample, part = self._worst_yet()
        return OutputParity(
            self.name,
            error <= tolerance,
            error,
            tolerance,
            sample,
            math.nan if self.problem else self.max_difference,
            self.agreeing / self.ranked if self.ranked else None,
            self.problem,
            self._parts.names[part] if self._parts and error > 0 else None,
        )


def run_error(candidate: Array, reference: Array, rows: int, parts: Parts) -> float:
    """The error of one run of `rows` samples, taken on its own; infinite for any problem."""
    tally = Tally("")
    tally.add(candidate, reference, 0, rows, rows, parts)
    return math.inf if tally.problem else tally.error


def worst_output(outputs: Iterable[OutputParity]) -> OutputParity:
    """One with a problem, else one that misses, else the one with the largest error."""
    return max(outputs, key=lambda o: (not o.passed, math.inf if o.problem else o.error))


def describe_miss(output: OutputParity) -> str:
    if output.problem is not None:
        return f"'{output.name}': {output.problem}"
    part = "" if output.part is None else f" in its part '{output.part}'"
    return f"'{output.name}' is {output.error:.1e} off{part}"
