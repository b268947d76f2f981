"""What a check adds for a detector: its stage's settings, and the detections themselves.

The three questions are first asked of all candidates, before suppression. A norm over thousands of
boxes could hide the few that matter, so each detection is then judged on its own.
"""

import itertools
from dataclasses import replace

import numpy as np

from normfold.converter.parity.comparison import Comparison, Subject
from normfold.converter.parity.results import Finding
from normfold.converter.parity.trials import Trial, make_trials
from normfold.runtime.base.types import Array
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.engines.session import Session, exact_session
from normfold.runtime.graph.suppression import Suppression, overlaps, suppression_of

_WORST_OF_MANY = 2.5  # One number may be this many times further off than a whole output.
_IOU_SLACK = 2.5  # Likewise for an overlap, in units of a number's limit.
_GROSS = 1e-2  # Two frameworks differ by far less on one network.
_EMULATED_PICTURES = 8  # In emulation, the candidates of every sample have been compared already.


def before_suppression(c: Comparison) -> Comparison:
    """A device shows only what the stage keeps, so the candidates always come from emulation."""
    if c.candidate.session.suppression is None:
        return c
    model = c.candidate.model
    return replace(c, candidate=Subject(model, exact_session(model, rounding=True)))


def check_stage(c: Comparison, interface: Finding) -> Finding:
    ours, theirs = suppression_of(c.reference.model), suppression_of(c.candidate.model)
    if theirs is None or interface.answer == "failed":
        return interface
    if ours is None:
        doubt = f"nothing confirms the suppression's settings ({theirs})"
        reason = doubt if interface.answer == "passed" else f"{interface.reason}; {doubt}"
        return replace(interface, answer="unproved", reason=reason)
    if _settings(ours) != _settings(theirs):
        return replace(
            interface, answer="failed", reason=f"the suppression has {theirs}, not {ours}"
        )
    if (wanted := _inputs(ours)) != (found := _inputs(theirs)):
        reason = f"the inputs for the IoU and confidence thresholds are {found}, not {wanted}"
        return replace(interface, answer="failed", reason=reason)
    if interface.answer == "passed":
        return replace(interface, reason=f"{interface.reason}; the suppression has {theirs}")
    return interface


def _settings(stage: Suppression) -> tuple[object, ...]:
    """Some tools hold a threshold as float32."""
    thresholds = np.float32(stage.iou_threshold), np.float32(stage.confidence_threshold)
    return *thresholds, stage.per_class, stage.least, stage.most


def _inputs(stage: Suppression) -> str:
    given = stage.iou_input, stage.confidence_input
    return " and ".join("missing" if one is None else f"'{one.name}'" for one in given)


def check_detections(c: Comparison, session: Session, precision: Finding) -> Finding:
    """`c` compares the candidates, and `session` runs the whole detector."""
    if session.suppression is None or precision.answer == "failed":
        return precision
    trials = make_trials(c, 1)
    if len(trials) and (name := _misdecoded(c.reference, trials[0])) is not None:
        reason = f"the graph that decodes '{name}' disagrees with the formula"
        return replace(precision, answer="failed", reason=reason)
    if not precision.checked:
        return precision
    ours = {other.name: spec.name for spec, other in c.interfaces.outputs if other}
    names = [spec.name for spec in session.outputs[:2]]
    if not all(name in ours for name in names):
        return precision
    tolerances = {output.name: output.tolerance for output in precision.outputs}
    limits = [_WORST_OF_MANY * tolerances.get(ours[name], np.inf) for name in names]
    for trial in itertools.islice(trials, _EMULATED_PICTURES if session.emulated else None):
        expected = trial.expected or c.reference.session.run(trial.reference)
        found = session.run(trial.candidate)
        candidates, kept = [expected[ours[name]] for name in names], [found[name] for name in names]
        if (fault := misdetection(candidates, kept, session.suppression, limits)) is not None:
            where = "a generated picture" if trials.generated else f"sample {trial.first}"
            return replace(precision, answer="failed", reason=f"on {where}, {fault}")
    if session.emulated:
        return precision
    note = "The detections are the device's. The outputs' errors, over all boxes, are emulated."
    return replace(precision, notes=[*precision.notes, note])


def _misdecoded(reference: Subject, trial: Trial) -> str | None:
    """The reference's graph decodes as the writer's does, and its session by other code.

    On generated inputs, precision would take a difference between the two for touchiness.
    """
    by_graph = exact_runner(reference.model)(trial.reference)
    for name, array in (trial.expected or reference.session.run(trial.reference)).items():
        if not np.allclose(by_graph[name], array, _GROSS, _GROSS, equal_nan=True):
            return name
    return None


def misdetection(
    candidates: list[Array], kept: list[Array], stage: Suppression, limits: list[float]
) -> str | None:
    """Why the rows `kept` are not what suppression makes of the `candidates`, ties aside.

    Each list is of scores, then boxes. This states what the result must be, and does not repeat
    the algorithm: each detection is a candidate, no two overlap, and none that is clear is lost.
    """
    (scores, boxes), (limit, box_limit) = candidates, limits
    real = kept[0].any(axis=1) | kept[1].any(axis=1)  # Not the rows that only fill up.
    found, places = kept[0][real], kept[1][real]
    best, slack = scores.max(axis=1), _IOU_SLACK * box_limit
    likely = np.flatnonzero(best >= stage.confidence_threshold - limit)
    likely_boxes = boxes[likely]
    allowed = box_limit * np.maximum(abs(likely_boxes).max(axis=1), 1)
    lost = best[likely] > stage.confidence_threshold + limit
    for index, (row, box) in enumerate(zip(found, places, strict=True)):
        same = abs(likely_boxes - box).max(axis=1) <= allowed
        same[same] = abs(scores[likely[same]] - row).max(axis=1) <= limit
        if not same.any():
            return f"the reference has no box like {_described(row, box)}"
        rivals = found[:index].argmax(axis=1) == row.argmax() if stage.per_class else slice(None)
        if (overlaps(box, places[:index][rivals]) > stage.iou_threshold + slack).any():
            return f"{_described(row, box)} should have been suppressed"
        beaten = overlaps(box, likely_boxes, box_limit / 10) > stage.iou_threshold - slack
        beaten &= best[likely] <= row.max() + 2 * limit
        if stage.per_class:
            beaten &= scores[likely, row.argmax()] >= best[likely] - 2 * limit
        lost &= ~(same | beaten)
    if len(found) == stage.most:
        lost &= best[likely] > found.max(axis=1).min(initial=np.inf) + limit
    for index in likely[lost][:1]:
        return f"{_described(scores[index], boxes[index])} is not detected"
    return None


def _described(scores: Array, box: Array) -> str:
    place = ", ".join(f"{number:.3f}" for number in box)
    return f"class {scores.argmax()} at [{place}] with score {scores.max():.3f}"
