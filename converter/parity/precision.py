"""Precision: how far the outputs move with the device's rounding and range."""

import numpy as np

from normfold.converter.parity.comparison import Comparison
from normfold.converter.parity.jitter import jittered
from normfold.converter.parity.metric import Tally, usual_tolerance
from normfold.converter.parity.results import Answer, Finding
from normfold.converter.parity.trials import Trials, make_trials
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.engines.session import exact_session

_SENSITIVITY_MARGIN = 10
_MEANINGLESS = 0.25  # A limit above this would let a wrong model pass.
_ADVICE = "Give real ones with --inputs."


def _is_finite(result: object) -> bool:
    if not isinstance(result, np.ndarray):
        return False
    return result.dtype.kind != "f" or bool(np.isfinite(result).all())


def check_precision(c: Comparison) -> Finding:
    trials = make_trials(c)
    if not len(trials):
        why = trials.failure or "The reference gives no finite result on generated inputs"
        return _unchecked(f"{why}. {_ADVICE}")
    tallies = _tally(c, trials)
    usual = usual_tolerance(c.half) if "" not in c.tolerances else c.tolerances[""]
    missed = {tally.name for tally in tallies if not tally.verdict(usual).passed}
    if missed and missed <= _random_outputs(c, trials, usual):
        return _unchecked("The reference gives other results each time that it runs.")
    limits, notes = [usual] * len(tallies), []
    if trials.generated and not c.tolerances and any(t.error > usual for t in tallies):
        limits = [
            max(usual, _SENSITIVITY_MARGIN * change) if tally.error > usual else usual
            for tally, change in zip(tallies, _sensitivity(c, trials), strict=True)
        ]
        if max(limits) > _MEANINGLESS and all(
            tally.error <= limit for tally, limit in zip(tallies, limits, strict=True)
        ):
            return _unchecked(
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
    passed = all(output.passed for output in outputs)
    answer: Answer = "failed" if not passed else "unproved" if trials.generated else "passed"
    return Finding(answer, "", notes=notes, samples=trials.samples, outputs=outputs)


def _unchecked(why: str) -> Finding:
    return Finding("unproved", why, checked=False, notes=[why])


def _random_outputs(c: Comparison, trials: Trials, tolerance: float) -> set[str]:
    """Those on which the reference disagrees with itself, as when it draws random numbers."""
    trial = trials[0]
    once, again = (c.reference.session.run(trial.reference) for _ in range(2))
    tallies = [Tally(name) for name, y in once.items() if _is_finite(y)]
    for tally in tallies:
        tally.add(again[tally.name], once[tally.name], 0, trial.count, trial.size)
    return {tally.name for tally in tallies if not tally.verdict(tolerance).passed}


def _tally(c: Comparison, trials: Trials) -> list[Tally]:
    pairs = trials.interfaces.outputs
    tallies = [Tally(spec.name) for spec, _ in pairs]
    for trial in trials:
        expected = c.reference.session.run(trial.reference)
        try:
            actual = c.candidate.session.run(trial.candidate)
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
        if c.progress is not None:
            c.progress(trial.first + trial.count, trials.samples)
    return tallies


def _sensitivity(c: Comparison, trials: Trials) -> list[float]:
    """Each output's change when the weights move by one unit in the last place of float32."""
    plain = exact_session(c.reference.model, rounding=False)
    moved = exact_session(jittered(c.reference.model), rounding=False)
    tallies = [Tally(spec.name) for spec in plain.outputs]
    for trial in trials:
        before, after = plain.run(trial.reference), moved.run(trial.reference)
        for tally in tallies:
            tally.add(after[tally.name], before[tally.name], 0, trial.count, trial.size)
    return [0.0 if tally.problem else tally.error for tally in tallies]
