"""Putting the check's precision question to a float16 model before it is saved."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.choices import Choices
from normfold.converter.parity.jitter import jittered
from normfold.converter.parity.judge import Gauge, Inside, Judge
from normfold.converter.parity.metric import FLOAT16_TOLERANCE
from normfold.converter.parity.trials import Trial
from normfold.converter.passes.half.measure import as_single
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Runner, Tensors
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.samples.batching import Batch

RUINED = 1e5
"""Stands for NaN and infinity, so that errors can still be added and sorted."""

_WORST_RUNS = 2  # Every trial of a search repeats these, so they are few.
_TOUCHY = 4  # On noise, the check allows this many times what rounded weights do to the source.


class Candidate(NamedTuple):
    """An emulation and, if there is one, the float16 model that it is of."""

    model: ir.Model | None
    run: Runner


def emulated(model: ir.Model) -> Candidate:
    return Candidate(model, exact_runner(model, rounding=True))


class Rehearsal:
    """Judges candidates against a float32 model, as shares of each output's limit.

    `batches` is gone through repeatedly, and none is kept. `tolerances` is as in a Comparison.
    """

    def __init__(
        self, model: ir.Model, batches: Iterable[Batch], tolerances: Mapping[str, float]
    ) -> None:
        self._model, self._batches, self._tolerances = model, batches, tolerances
        self._judge = Judge(model, tolerances.get("", FLOAT16_TOLERANCE))
        self._limits = {name: tolerances.get(name, self._judge.limit) for name in self._judge.names}
        self._reference = exact_runner(model)

    def worst(self, candidate: Candidate) -> tuple[float, list[Batch]]:
        """The largest share over all batches, and the batches that do worst."""
        found = sorted(
            (
                (self._share(name, error), at)
                for name, (error, at) in self._errors(candidate).items()
            ),
            reverse=True,
        )
        places = list(dict.fromkeys(at for _, at in found))[:_WORST_RUNS]
        wanted = itertools.islice(enumerate(self._batches), max(places, default=-1) + 1)
        return max((share for share, _ in found), default=0.0), [
            b for at, b in wanted if at in places
        ]

    def only(self, batches: Iterable[Batch]) -> Callable[[Candidate], float]:
        """The same measure on a few batches, for many candidates."""
        singles = [replace(batch, feeds=dict(as_single(batch.feeds))) for batch in batches]
        gauge = Gauge(self._model, singles, self._judge.limit)

        def miss(candidate: Candidate) -> float:
            try:
                errors = gauge.errors(candidate.run, candidate.model)
            except NormfoldError:  # A size that depends on the data has changed.
                return RUINED
            return max((self._share(*pair) for pair in errors.items()), default=0.0)

        return miss

    def allow_for_touchiness(self) -> None:
        """Raise the limits as the check does on noise, where the user has set none."""
        moved = jittered(self._model, half=True)
        for name, (change, _) in self._errors(Candidate(moved, exact_runner(moved))).items():
            if self._tolerances.keys().isdisjoint((name, "")) and np.isfinite(change):
                self._limits[name] = max(self._limits[name], _TOUCHY * change)

    def _share(self, name: str, error: float) -> float:
        if error == 0:
            return 0.0
        limit = self._limits[name]
        return error / limit if error < RUINED * limit else RUINED  # NaN too.

    def _errors(self, candidate: Candidate) -> dict[str, tuple[float, int]]:
        """Each output's error, and the place of the batch that has it."""
        judge, scores = self._judge, self._judge.start()
        inside = None
        if judge.choices.outputs and candidate.model is not None:
            inside = Inside(Choices(candidate.model, rounding=True), {n: n for n in judge.names})
        firsts = [0]
        for at, batch in enumerate(self._batches):
            feeds, first = dict(as_single(batch.feeds)), firsts[-1]
            firsts.append(first + batch.count)
            if not _has_numbers(expected := self._reference(feeds)):
                continue
            try:
                outputs = candidate.run(feeds)
            except NormfoldError:
                return dict.fromkeys(judge.names, (np.inf, at))
            # Core ML renames an output that is an input.
            actual = {name: array for name, array in outputs.items() if name in expected}
            trial = Trial(feeds, feeds, first, batch.count, batch.size)
            judge.add(scores, trial, expected, actual, inside)
        verdicts = (tally.verdict(judge.limit) for tally in scores.tallies.values())
        return {
            v.name: (v.error, bisect.bisect_right(firsts, v.worst_sample) - 1) for v in verdicts
        }


def _has_numbers(outputs: Tensors) -> bool:
    """NaN in the source is not ours to mend."""
    return not any(a.dtype.kind == "f" and np.isnan(a).any() for a in outputs.values())
