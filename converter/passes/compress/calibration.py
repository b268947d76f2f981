"""The samples that compression is fitted to, and the others that it is judged on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.compress.made_samples import MadeSamples, make_samples
from normfold.converter.passes.half.measure import as_single, sample_runs
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Samples
from normfold.runtime.graph.interface import input_specs
from normfold.runtime.graph.shapes import Shapes
from normfold.runtime.samples.batching import Batch

_HELD_OUT = 5  # One run in so many.
_MOST_NUMBERS = 24_000_000  # Of input: 160 photographs. More samples take time and add little.
_FEWEST_RUNS, _MOST_RUNS = 16, 640
_FEW = 16  # With fewer given samples, made ones calibrate better, and the given ones all judge.

Made = dict[str, MadeSamples | None]
"""Samples that were made for other outputs of the same job, by the inputs that they suit."""


@dataclass(frozen=True)
class Calibration:
    """Runs that are read only as they are needed. With `made`, `held_out` came from the norms."""

    fit: Sequence[Batch]
    held_out: Sequence[Batch]
    made: bool


class _LazyRuns(Sequence[Batch]):
    def __init__(self, batch: Callable[[int], Batch], places: Sequence[int]) -> None:
        self._batch, self._places = batch, places

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _LazyRuns(self._batch, self._places[index])
        batch = self._batch(self._places[index])
        return replace(batch, feeds=dict(as_single(batch.feeds)))


def calibrate(
    model: ir.Model, samples: Samples | None, shapes: Shapes, earlier: Made
) -> Calibration:
    """Call this before folding, which erases what the norms know. `shapes` are the usual ones."""
    count = 0 if samples is None else sample_runs(model, samples).count
    key = repr((input_specs(model), shapes))
    if count < _FEW and key not in earlier:
        earlier[key] = make_samples(model, shapes)
    made = earlier[key] if count < _FEW else None
    if samples is None:
        if made is None:
            raise NormfoldError(
                "Compression needs samples here: the model has too few batch norms to make them "
                "from, so its loss could not be judged. Give about a hundred with --inputs."
            )
        return Calibration(_LazyRuns(made.variant, range(made.variants)), made.held_out, True)

    runs = sample_runs(model, samples, max(1, min(64, count // (4 * _HELD_OUT))))
    numbers = sum(array.size for array in runs.batch(0).feeds.values())
    most = int(np.clip(_MOST_NUMBERS // max(numbers, 1), _FEWEST_RUNS, _MOST_RUNS))
    # Samples often come sorted by class, so that any stretch of them is unlike the rest.
    places = np.random.default_rng(0).permutation(len(runs))[:most].tolist()
    if made is not None:
        fit = _LazyRuns(made.variant, range(made.variants))
        return Calibration(fit, _LazyRuns(runs.batch, places), False)
    if len(places) < 2:
        raise NormfoldError(
            "Compression needs samples to calibrate on and others to judge it by, but these fill "
            "only one run of the model. Give about a hundred with --inputs."
        )
    held = max(len(places) // _HELD_OUT, min(len(places) // 2, 2))
    return Calibration(
        _LazyRuns(runs.batch, places[held:]), _LazyRuns(runs.batch, places[:held]), False
    )
