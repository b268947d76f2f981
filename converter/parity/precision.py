"""Precision: how far the outputs move with the device's rounding and range."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from normfold.converter.parity.choices import Choices
from normfold.converter.parity.comparison import Comparison
from normfold.converter.parity.draws import SharedDraws, may_draw, share_draws
from normfold.converter.parity.jitter import jittered
from normfold.converter.parity.judge import Inside, Judge, Scores, finding_on_samples
from normfold.converter.parity.metric import Tally, describe_miss, usual_tolerance, worst_output
from normfold.converter.parity.results import Finding, OutputParity
from normfold.converter.parity.streams import (
    CarriedPairs,
    as_steps,
    describe_steps,
    find_stream,
    follow,
)
from normfold.converter.parity.trials import Trial, Trials, make_trials
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Runner, Tensors
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.engines.session import exact_session
from normfold.runtime.graph.rounded_activations import rounded_activations, without_rounding
from normfold.runtime.graph.state import Carry, state_pairs

# A candidate may be this many times further off than the reference is with its weights rounded.
# Float32 also rounds within each sum; float16's sums are float32, and only their results round.
_TOUCHY_FLOAT32 = 10
_TOUCHY_FLOAT16 = 4
_TIPPING = 3  # Two draws of one noise are √2 times as far from each other as from the truth.
_MEANINGLESS = 0.25  # A limit above this would let a wrong model pass.
_RANDOM_MARGIN = 10  # Likewise, than two runs of a reference that draws random numbers.
_RANDOM_RUNS = 8  # Enough for a single coin to come down both ways.
_ADVICE = "Give real ones with --inputs."


@dataclass(frozen=True)
class _Runs:
    """The two models as they are run: with `draws`, both are fed the same noise, and in a `stream`
    each is fed its own state."""

    trials: Trials
    model: ir.Model
    reference: Runner
    candidate_model: ir.Model
    candidate: Runner
    stream: CarriedPairs
    draws: SharedDraws | None = None

    def trial(self, index: int) -> Trial:
        trial = self.trials[index]
        if self.draws is None:
            return trial
        noise = self.draws.draw(trial.reference)
        feeds = {"reference": trial.reference | noise, "candidate": trial.candidate | noise}
        return Trial(**feeds, first=trial.first, count=trial.count, size=trial.size)

    def __iter__(self) -> Iterator[tuple[Trial, Tensors]]:
        """Each trial, with the reference's outputs."""
        trials = map(self.trial, range(len(self.trials)))
        if self.stream:
            yield from follow(self.reference, self.stream, trials, self.trials)
        else:
            yield from ((t, t.expected or self.reference(t.reference)) for t in trials)


def check_precision(c: Comparison) -> Finding:
    trials = make_trials(c)
    if not len(trials):
        why = trials.failure or "The reference gives no finite result on generated inputs"
        reason = "no generated input suits the reference"
        return Finding("unproved", reason, checked=False, notes=[f"{why}. {_ADVICE}"])
    runs = _prepare(c, trials)
    judge = Judge(runs.model, c.tolerances.get("", usual_tolerance(c.half)))
    scores = _score(c, runs, judge)
    outputs = [t.verdict(c.tolerances.get(t.name, judge.limit)) for t in scores.tallies.values()]

    random = _random_outputs(runs, outputs)
    outputs = [output for output in outputs if output.name not in random]
    outputs, tipping = _allow_for_tipping(c, runs, judge, outputs)
    if trials.generated:
        found = _finding_on_noise(c, runs, judge, outputs)
    else:
        found = finding_on_samples(outputs, scores, trials.samples)
    notes = [
        f"Output '{tally.name}' of the reference is zero on every sample, which shows little."
        for tally in scores.tallies.values()
        if tally.all_zero and tally.problem is None
    ]
    notes += [
        f"Output '{name}' is not judged: the reference gives other results each time that it runs."
        for name in random
    ]
    notes += tipping
    if tipping and found.answer == "passed" and worst_output(outputs).error > _MEANINGLESS:
        reason = "rounding its activations alone upsets the reference"
        found = replace(found, answer="unproved", reason=reason)
    if runs.stream:
        notes.append(describe_steps(runs.trials))
    if random and found.answer != "failed":
        reason = f"'{random[0]}' depends on random numbers"
        found = replace(found, answer="unproved", reason=reason, checked=bool(outputs))
    return replace(found, notes=found.notes + notes)


def _prepare(c: Comparison, trials: Trials) -> _Runs:
    ours, theirs = c.reference, c.candidate
    stream = find_stream(c.interfaces, ours.model, theirs.model)
    trials = as_steps(trials, stream, ours.model)
    plain = _Runs(trials, ours.model, ours.session.run, theirs.model, theirs.session.run, stream)
    try:
        if (draws := share_draws(ours.model, theirs.model)) is None:
            return plain
        as_written = exact_session(draws.candidate, rounding=True)
        if not theirs.session.emulated and theirs.session.engine != as_written.engine:
            return plain  # A device makes its own draws, and an emulation must not stand for it.
        reference = exact_runner(draws.reference)
        candidate = exact_runner(draws.candidate, rounding=True)
        shared = _Runs(
            trials, draws.reference, reference, draws.candidate, candidate, stream, draws
        )
        candidate(shared.trial(0).candidate)
    except NormfoldError:  # The two draw noise of different shapes.
        return plain
    return shared


def _score(c: Comparison, runs: _Runs, judge: Judge) -> Scores:
    trials, scores = runs.trials, judge.start()
    names = {spec.name: other.name for spec, other in trials.interfaces.outputs if other}
    for name in scores.tallies.keys() - names.keys():
        scores.tallies[name].fail("the candidate has no such output")
    inside = Inside(Choices(runs.candidate_model, rounding=True), names)
    for name in [name for name in names if names[name] in state_pairs(c.candidate.model).values()]:
        del names[name], scores.tallies[name]  # No app sees it; it counts through what it leads to.
    carry = Carry(runs.stream.candidate, {})
    for trial, expected in runs:
        trial = replace(trial, candidate=carry.fed(trial.candidate))
        try:
            actual = runs.candidate(trial.candidate)
        except NormfoldError as error:
            if not trials.generated and trial.first == 0:
                raise  # The samples do not suit it, as when its sizes were fixed.
            for tally in scores.tallies.values():
                tally.fail(f"the candidate does not run: {str(error).rstrip('.')}", trial.first)
            break
        carry.keep(trial.candidate, actual)
        judge.add(scores, trial, expected, {name: actual[names[name]] for name in names}, inside)
        if c.progress is not None:
            c.progress(min(trial.first + trial.count, trials.samples), trials.samples)
    return scores


def _random_outputs(runs: _Runs, outputs: list[OutputParity]) -> list[str]:
    """The outputs that miss by no more than the reference differs from itself."""
    missed = [output for output in outputs if not output.passed]
    if not missed:
        return []
    tallies = {output.name: Tally(output.name) for output in missed}
    trial = runs.trial(runs.trials.index_of(missed[0].worst_sample))
    once = runs.reference(trial.reference)
    for _ in range(_RANDOM_RUNS if may_draw(runs.model) else 1):
        again = runs.reference(trial.reference)
        for name, tally in tallies.items():
            if again[name].shape != once[name].shape:
                tally.fail("its shape is random")
            elif again[name].tobytes() != once[name].tobytes():
                tally.add(again[name], once[name], 0, trial.count, trial.size)
    return [
        output.name
        for output in missed
        if tallies[output.name].problem
        or output.error <= _RANDOM_MARGIN * tallies[output.name].error
    ]


def _allow_for_tipping(
    c: Comparison, runs: _Runs, judge: Judge, outputs: list[OutputParity]
) -> tuple[list[OutputParity], list[str]]:
    """Where both models round activations to 8 bits, any other rounding tips some over to the next
    code, and those tip more. A few layers on, the two have each their own noise."""
    missed = [o for o in outputs if o.error > o.tolerance and o.problem is None]
    missed = [o for o in missed if not {"", o.name} & c.tolerances.keys()]
    if not (missed and all(rounded_activations(m.graph) for m in (runs.model, c.candidate.model))):
        return outputs, []
    without_rounding(model := runs.model.clone())
    limits = {name: _TIPPING * change for name, change in _changes(runs, judge, model).items()}
    raised = {
        o.name: replace(o, passed=True, tolerance=limits[o.name])
        for o in missed
        if o.error <= limits[o.name] < math.inf
    }
    note = (
        f"The limit is raised to {_TIPPING} times the change that rounding its activations makes "
        "in the reference itself."
    )
    return [raised.get(o.name, o) for o in outputs], [note] * bool(raised)


def _finding_on_noise(
    c: Comparison, runs: _Runs, judge: Judge, outputs: list[OutputParity]
) -> Finding:
    """Noise proves nothing. A miss on it fails, unless rounding alone upsets the reference too."""
    given = [] if "" in c.tolerances else outputs
    missed = {o.name for o in given if o.error > o.tolerance and o.name not in c.tolerances}
    notes, raised = [], {}
    if missed:
        margin = _TOUCHY_FLOAT16 if c.half else _TOUCHY_FLOAT32
        changes = _changes(runs, judge, jittered(runs.model, c.half))
        raised = {
            output.name: limit
            for output in outputs
            if output.name in missed and output.error <= (limit := margin * changes[output.name])
        }
        outputs = [
            replace(o, passed=True, tolerance=raised[o.name]) if o.name in raised else o
            for o in outputs
        ]
    if raised:
        notes.append(
            f"The limit is raised to {margin} times the change that rounding its weights makes in "
            f"the reference itself on these generated inputs. {_ADVICE}"
        )
    samples = runs.trials.samples
    if not all(output.passed for output in outputs):
        reason = f"{describe_miss(worst_output(outputs))}, on generated inputs"
        return Finding("failed", reason, True, notes, samples, outputs)
    if max(raised.values(), default=0) > _MEANINGLESS:
        reason = "on generated inputs, rounding alone upsets the reference"
        return Finding("unproved", reason, False, notes, samples, outputs)
    return Finding("unproved", "there are no real samples", True, notes, samples, outputs)


def _changes(runs: _Runs, judge: Judge, model: ir.Model) -> dict[str, float]:
    """How far each output moves when the reference's graph gives way to a `model` much like it.

    The graph, and not the source's own framework: a fault of the export would count as a move.
    """
    moved, scores = exact_runner(model), judge.start()
    trials = replace(runs.trials, expected=())
    runs = replace(runs, reference=exact_runner(runs.model), trials=trials)
    inside = Inside(Choices(model, rounding=False), {name: name for name in judge.names})
    carry = Carry(runs.stream.reference, {})
    for trial, expected in runs:
        trial = replace(trial, candidate=carry.fed(trial.reference))
        carry.keep(trial.candidate, actual := moved(trial.candidate))
        judge.add(scores, trial, expected, actual, inside)
    return {name: 0.0 if math.isnan(t.error) else t.error for name, t in scores.tallies.items()}
