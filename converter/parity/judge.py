"""Judging outputs against a reference's, run by run: part by part, and with ties allowed for."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.choices import Choices
from normfold.converter.parity.metric import (
    FLOAT16_TOLERANCE,
    Tally,
    describe_miss,
    run_error,
    squeezed,
    worst_output,
)
from normfold.converter.parity.near_ties import nearest_numbers, nearest_rows
from normfold.converter.parity.parts import PartFinder, Parts
from normfold.converter.parity.results import Answer, Finding, OutputParity
from normfold.converter.parity.trials import Trial
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Runner, Tensors
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph.interface import output_specs
from normfold.runtime.samples.batching import Batch

_SUSPECT = 0.25  # Of the limit. A smaller error is not worth the runs that look for ties.


@dataclass
class Scores:
    """A candidate's record so far. `reordered` has the outputs whose rows were matched blindly."""

    tallies: dict[str, Tally]
    reordered: set[str] = field(default_factory=set)
    missed: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Inside:
    """The candidate's graph, and its name for each of the reference's outputs."""

    choices: Choices
    names: Mapping[str, str]


class Judge:
    """What a model's graph says about its outputs. `limit` is how far rounding may move a tensor.

    With `rounding`, the model's own float16 is emulated when it is run. `usual` is as in Choices.
    """

    def __init__(
        self, model: ir.Model, limit: float, rounding: bool = False, usual: Iterable[Tensors] = ()
    ) -> None:
        self.limit = limit
        self.names = [spec.name for spec in output_specs(model)]
        self.parts = PartFinder(model, self.names)
        self.choices = Choices(model, rounding, usual)

    def start(self) -> Scores:
        return Scores({name: Tally(name) for name in self.names})

    def add(
        self,
        scores: Scores,
        trial: Trial,
        expected: Tensors,
        actual: Tensors,
        inside: Inside | None = None,
        parts: Mapping[str, Parts] | None = None,
    ) -> None:
        """Add one run. `actual` goes by the reference's names, and may lack some."""
        parts = parts or self.parts(trial.reference)
        expected = self.settle(scores, trial, expected, actual, parts, inside)
        for name, array in actual.items():
            rows = trial.first, trial.count, trial.size
            scores.tallies[name].add(array, expected[name], *rows, parts[name])

    def settle(
        self,
        scores: Scores,
        trial: Trial,
        own: Tensors,
        observed: Tensors,
        parts: Mapping[str, Parts],
        inside: Inside | None = None,
    ) -> Tensors:
        """The model's `own` outputs, had its near ties fallen as they did in those `observed`."""

        def off(outputs: Tensors, limit: float) -> set[str]:
            return {
                name
                for name in self.choices.outputs & observed.keys()
                if run_error(observed[name], outputs[name], trial.size, parts[name]) > limit
            }

        if not off(own, _SUSPECT * self.limit):
            return own
        seen = False
        try:
            if inside is not None and not self._graph_gives(trial, own, parts):
                return own
            if inside is not None and (theirs := _look(inside, trial, observed)) is not None:
                own, seen = self.choices.follow(trial.reference, theirs, self.limit, trial.size)
            # An output that no tie could explain is not searched again, for the time it takes.
            names = set() if seen else off(own, self.limit)
            if names - scores.missed:
                own = {**own, **self._nearest(scores, trial, own, observed, names)}
                scores.missed = {n for n in names if scores.tallies[n].error > self.limit}
        except NormfoldError:
            pass  # The graph does not run with the added nodes; its outputs stand as they are.
        return own

    def _graph_gives(self, trial: Trial, own: Tensors, parts: Mapping[str, Parts]) -> bool:
        """Whether the graph may stand in for a reference that ran in its own framework."""

        def off(outputs: Tensors) -> set[str]:
            errors = {n: run_error(own[n], outputs[n], trial.size, parts[n]) for n in self.names}
            return {name for name, error in errors.items() if error > self.limit}

        plain, _ = self.choices.look(trial.reference)
        if tied := off(plain) & self.choices.outputs:
            plain = {**plain, **self._nearest(self.start(), trial, plain, own, tied)}
        return not off(plain)

    def _nearest(
        self, scores: Scores, trial: Trial, own: Tensors, observed: Tensors, names: set[str]
    ) -> dict[str, Array]:
        found = {name: own[name] for name in names}
        lists = {name: [own[name]] for name in names & self.choices.lists}
        for run in self.choices.nudged(trial.reference, self.limit):
            for name in names:
                variant = _shaped_like(run[name], own[name], trial)
                found[name] = nearest_numbers(observed[name], [found[name], variant])
                if name in lists:
                    lists[name].append(variant)
        for name, variants in lists.items():
            rows = nearest_rows(observed[name], variants, trial.size)
            if rows is not None and not np.array_equal(rows, found[name]):
                found[name] = rows
                scores.reordered.add(name)
        return found


def _look(inside: Inside, trial: Trial, observed: Tensors) -> list[list[Array]] | None:
    """The operands of the candidate's choices, if its graph gives what was observed."""
    try:
        results, operands = inside.choices.look(trial.candidate)
    except NormfoldError:  # As when it takes the samples in other batches than the reference.
        return None
    same = (np.array_equal(results[inside.names[name]], a) for name, a in observed.items())
    return operands if all(same) else None


def _shaped_like(variant: Array, own: Array, trial: Trial) -> Array:
    """`own` may have lost a batch's padding, or gained an axis for the sample."""
    if variant.shape[:1] == (trial.size,) and own.shape[:1] == (trial.count,):
        variant = variant[: trial.count]
    if squeezed(variant.shape) == squeezed(own.shape):
        return variant.reshape(own.shape)
    return variant[None] if variant.ndim < own.ndim else variant


class Gauge:
    """The precision question's measure, for trying many candidates on the same few batches.

    The reference runs once, here, and its outputs are kept. A call of `errors` then costs one run
    of the candidate on each batch, and more only where a near tie may have fallen the other way.
    Batches on which the reference itself gives NaN are left out.
    """

    def __init__(
        self, reference: ir.Model, batches: Iterable[Batch], limit: float = FLOAT16_TOLERANCE
    ) -> None:
        self._judge, run = Judge(reference, limit), exact_runner(reference)
        self._runs = [
            (batch, expected, self._judge.parts(batch.feeds))
            for batch, expected in ((batch, run(batch.feeds)) for batch in batches)
            if not any(a.dtype.kind == "f" and np.isnan(a).any() for a in expected.values())
        ]

    def errors(self, run: Runner, model: ir.Model | None = None) -> dict[str, float]:
        """The error of each output that `run` returns; infinite for NaN or a wrong shape.

        Give the `model` that `run` emulates, if there is one: its ties are then followed exactly.
        """
        names = {name: name for name in self._judge.names}
        inside = None
        if model is not None and self._judge.choices.outputs:
            inside = Inside(Choices(model, rounding=True), names)
        scores, judged = self._judge.start(), set[str]()
        for batch, expected, parts in self._runs:
            actual = {name: array for name, array in run(batch.feeds).items() if name in names}
            trial = Trial(batch.feeds, batch.feeds, 0, batch.count, batch.size)
            self._judge.add(scores, trial, expected, actual, inside, parts)
            judged |= actual.keys()
        tallies = (tally for name, tally in scores.tallies.items() if name in judged)
        return {tally.name: math.inf if tally.problem else tally.error for tally in tallies}


def finding_on_samples(outputs: list[OutputParity], scores: Scores, samples: int) -> Finding:
    answer: Answer = "passed"
    reason = describe_miss(worst_output(outputs)) if outputs else ""
    if not all(output.passed for output in outputs):
        answer = "failed"
    elif scores.reordered:
        answer, reason = "unproved", f"near ties in '{min(scores.reordered)}' cannot be followed"
    else:
        reason = f"at worst, {reason}"
    return Finding(answer, reason, samples=samples, outputs=outputs)
