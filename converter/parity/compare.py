"""Comparing the outputs of two models, and going on to their layers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from normfold.converter.parity.jitter import jittered
from normfold.converter.parity.layers import compare_layers
from normfold.converter.parity.metric import Tally, usual_tolerance
from normfold.converter.parity.results import Parity
from normfold.converter.parity.trials import Subject, Trials, make_trials
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Progress, Samples
from normfold.runtime.engines.session import exact_session
from normfold.runtime.graph.shapes import Shapes

_SENSITIVITY_MARGIN = 10
_MEANINGLESS = 0.25  # A limit above this would let a wrong model pass.
_ADVICE = "Give real ones with --inputs."


def _is_finite(result: object) -> bool:
    if not isinstance(result, np.ndarray):
        return False
    return result.dtype.kind != "f" or bool(np.isfinite(result).all())


@dataclass(frozen=True)
class Comparison:
    """Without `samples`, inputs are generated in each of `shapes`.

    A `tolerance` that is given holds as it is; the usual one may rise on generated inputs.
    """

    reference: Subject
    candidate: Subject
    samples: Samples | None
    half: bool
    tolerance: float | None = None
    shapes: Sequence[Shapes] = ()
    progress: Progress | None = None

    def outputs(self) -> Parity:
        trials = make_trials(self.reference, self.candidate, self.samples, self.shapes)
        if not len(trials):
            why = trials.failure or "The reference gives no finite result on generated inputs"
            return self._unchecked(f"{why}. {_ADVICE}")
        tallies = self._tally(trials)
        usual = usual_tolerance(self.half) if self.tolerance is None else self.tolerance
        missed = {tally.name for tally in tallies if not tally.verdict(usual).passed}
        if missed and missed <= self._random_outputs(trials, usual):
            return self._unchecked("The reference gives other results each time that it runs.")
        limits, notes = [usual] * len(tallies), []
        if trials.generated and self.tolerance is None and any(t.error > usual for t in tallies):
            limits = [
                max(usual, _SENSITIVITY_MARGIN * change) if tally.error > usual else usual
                for tally, change in zip(tallies, self._sensitivity(trials), strict=True)
            ]
            if max(limits) > _MEANINGLESS and all(
                tally.error <= limit for tally, limit in zip(tallies, limits, strict=True)
            ):
                return self._unchecked(
                    f"On generated inputs, rounding alone upsets the reference. {_ADVICE}"
                )
            if max(limits) > usual:
                notes.append(
                    "The limit is raised to ten times the change that float32 rounding of its "
                    "weights makes in the reference itself on these generated inputs."
                )
        notes += [
            f"Output '{tally.name}' of the reference is zero on every sample, which shows little."
            for tally in tallies
            if tally.all_zero and tally.problem is None
        ]
        outputs = [tally.verdict(limit) for tally, limit in zip(tallies, limits, strict=True)]
        passed, session = all(output.passed for output in outputs), self.candidate.session
        run = (session.engine, session.emulated, trials.samples, trials.generated)
        return Parity(passed, True, *run, outputs, notes)

    def _unchecked(self, why: str) -> Parity:
        session, generated = self.candidate.session, self.samples is None
        return Parity(False, False, session.engine, session.emulated, 0, generated, [], [why])

    def _random_outputs(self, trials: Trials, tolerance: float) -> set[str]:
        """Those on which the reference disagrees with itself, as when it draws random numbers."""
        trial = trials[0]
        once, again = (self.reference.session.run(trial.reference) for _ in range(2))
        tallies = [Tally(name) for name, y in once.items() if _is_finite(y)]
        for tally in tallies:
            tally.add(again[tally.name], once[tally.name], 0, trial.count, trial.size)
        return {tally.name for tally in tallies if not tally.verdict(tolerance).passed}

    def _tally(self, trials: Trials) -> list[Tally]:
        pairs = trials.interfaces.outputs
        tallies = [Tally(spec.name) for spec, _ in pairs]
        for trial in trials:
            expected = self.reference.session.run(trial.reference)
            try:
                actual = self.candidate.session.run(trial.candidate)
            except NormfoldError as error:
                if not trials.generated and trial.first == 0:
                    raise  # The samples do not suit it, as when its sizes were fixed.
                for tally in tallies:
                    tally.fail(f"the candidate does not run: {str(error).rstrip('.')}", trial.first)
                break
            for tally, (spec, other) in zip(tallies, pairs, strict=True):
                if other is None:
                    tally.fail("the candidate has no such output")
                else:
                    rows = (trial.first, trial.count, trial.size)
                    tally.add(actual[other.name], expected[spec.name], *rows)
            if self.progress is not None:
                self.progress(trial.first + trial.count, trials.samples)
        return tallies

    def _sensitivity(self, trials: Trials) -> list[float]:
        """Each output's change when the weights move by one unit in the last place of float32."""
        plain = exact_session(self.reference.model, rounding=False)
        moved = exact_session(jittered(self.reference.model), rounding=False)
        tallies = [Tally(spec.name) for spec in plain.outputs]
        for trial in trials:
            before, after = plain.run(trial.reference), moved.run(trial.reference)
            for tally in tallies:
                tally.add(after[tally.name], before[tally.name], 0, trial.count, trial.size)
        return [0.0 if tally.problem else tally.error for tally in tallies]

    def layers(self, parity: Parity) -> Parity:
        """The verdict on the outputs, with that on each layer; a layer that diverges fails it."""
        if not parity.checked:
            return parity
        trials = make_trials(self.reference, self.candidate, self.samples, self.shapes, size=1)
        worst = [output.worst_sample for output in parity.outputs]
        try:
            found = compare_layers(
                self.reference,
                self.candidate,
                trials,
                worst,
                self.half,
                self.tolerance,
                self.progress,
            )
        except NormfoldError as error:
            if parity.passed:
                raise
            return replace(parity, notes=[*parity.notes, f"The layers were not compared. {error}"])
        notes = [*parity.notes, *found.notes]
        erring = [layer for layer in found.layers if layer.local_error > 0]
        close = not any(output.problem for output in parity.outputs)
        if not parity.passed and close and found.first_divergence is None and erring:
            top = max(erring, key=lambda layer: layer.local_error)
            notes.append(
                "No single layer diverges: the error builds up from small ones. The largest, "
                f"{top.local_error:.1e}, is made in '{top.node}'."
            )
        return replace(
            parity,
            passed=parity.passed and found.first_divergence is None,
            notes=notes,
            layers=found.layers,
            first_divergence=found.first_divergence,
        )
