"""The answer to the translation question, and the layer to blame."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.comparison import Comparison
from normfold.converter.parity.results import Divergence, Finding
from normfold.converter.parity.translation.causes import diagnose
from normfold.converter.parity.translation.coverage import Coverage
from normfold.converter.parity.translation.examiner import CandidateError, Examiner
from normfold.converter.parity.translation.inputs import Inputs, Stimulus
from normfold.converter.parity.translation.layers import Layers
from normfold.converter.parity.translation.pieces import Outcome, Pieces
from normfold.converter.parity.translation.silence import wake_channels
from normfold.converter.parity.translation.steps import NodeRun
from normfold.converter.parity.translation.tables import look_up_all, table_rows
from normfold.converter.parity.translation.thresholds import moved_threshold
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.dtypes import uses_half
from normfold.runtime.graph.interface import format_shape
from normfold.runtime.graph.values import label

_SAMPLES, _SAMPLES_FOR_LAYERS = 2, 24
_MORE_EVIDENCE = 6  # Inputs on which to look again at a piece that has few values a channel.


def check_translation(c: Comparison, precision: Finding) -> Finding:
    """With `c.layers`, or where `precision` failed, this goes on to the figures of each layer, and
    to the first at which float16 goes wrong."""
    missed = precision.answer == "failed"
    worst = [output.worst_sample for output in precision.outputs if c.layers or not output.passed]
    with np.errstate(all="ignore"):
        check = _Check(c)
        finding = check.translation(worst)
        if finding.answer == "failed" or not finding.checked or not (c.layers or missed):
            return finding
        return check.with_layers(finding, worst, missed)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


class _Check:
    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        self._examiner, self._inputs = Examiner(comparison), Inputs(comparison)
        self._coverage = Coverage(self._examiner)

    def translation(self, worst: list[int]) -> Finding:
        generated = samples = 0
        obstacle = None
        for stimulus in itertools.chain(
            self._inputs.generated(), self._inputs.samples(_SAMPLES, worst)
        ):
            try:
                pieces = self._examiner.pieces(stimulus)
            except CandidateError as error:
                reason = f"the candidate does not run on {stimulus.description}"
                return Finding("failed", reason, notes=[str(error)])
            except NormfoldError as error:
                obstacle = obstacle or str(error)
                continue
            if (failure := self._failure(pieces)) is not None:
                return failure
            self._coverage.add(pieces)
            generated, samples = generated + stimulus.generated, samples + (not stimulus.generated)
            del pieces  # Its tensors make room for the next input's.
        if not generated + samples:
            reason = "no input was found on which the pieces run"
            return Finding("unproved", reason, checked=False, notes=[obstacle] if obstacle else [])
        self._coverage.unswept += self._inputs.unreached
        if (doubt := self._coverage.doubt()) is not None:
            return Finding("unproved", doubt, checked=self._coverage.outputs_compared)
        inputs = [_count(generated, "generated input")] * bool(generated)
        inputs += [f"{samples} of the samples"] * bool(samples)
        count = len(self._coverage.shown)
        agree = "its one piece agrees" if count == 1 else f"all {count} pieces agree"
        return Finding("passed", f"{agree}, on {' and '.join(inputs)}")

    def _failure(self, pieces: Pieces) -> Finding | None:
        where = pieces.stimulus.description
        if faults := pieces.faults(self._coverage.shown, every=False):
            (layers := Layers()).add(pieces, pieces.faults(pieces.pairs, every=True) or faults)
            return self._failed(self._diagnosis(faults[0], pieces), where, layers)
        for value in pieces.misdrawn:
            return Finding("failed", f"'{value.name}' is drawn from another distribution")
        for value, shape in pieces.misshapen.items():
            theirs = pieces.actual.read(self._examiner.outputs[value].candidate)
            shapes = f"{format_shape(theirs.shape)}, not {format_shape(shape)}"
            return Finding("failed", f"on {where}, the shape of '{value.name}' is {shapes}")
        if (moved := moved_threshold(pieces)) is not None:
            value, outcome, ours, other = moved
            detail = f"its threshold is {other:.4g}, not {ours:.4g}"
            step, where = pieces.run.makers[value], "numbers near its threshold"
            return self._probe_failed(pieces, value, step, outcome, detail, where)
        return self._spoilt_row(pieces) or self._spoilt_behind_silence(pieces)

    def _spoilt_behind_silence(self, pieces: Pieces) -> Finding | None:
        """Once a piece is enough: what is silent on every input is so on this one."""
        for value, own in pieces.outcomes.items():
            if value in self._coverage.woken or own.depth or not own.shown:
                continue
            self._coverage.woken.add(value)
            if (found := wake_channels(pieces, value)) is not None and not found[1].agrees:
                detail = "they differ for input channels that the whole model's runs left at zero"
                return self._probe_failed(pieces, value, *found, detail, "its silent channels")
        return None

    def _failed(self, first: Divergence, where: str, layers: Layers) -> Finding:
        reason = f"'{first.node}' differs on {where} ({first.cause})"
        return Finding("failed", reason, layers=list(layers.rows.values()), first_divergence=first)

    def _spoilt_row(self, pieces: Pieces) -> Finding | None:
        for value in pieces.outcomes:
            piece = pieces.piece(value)
            for step in piece.steps:
                if step.node in self._coverage.swept or not table_rows(pieces.run, step):
                    continue
                if (found := look_up_all(pieces, value, step)) is None:
                    self._coverage.unswept.append(step.node)
                    continue
                self._coverage.swept.add(step.node)
                outcome, rows = found
                if not outcome.agrees:
                    detail = f"its table differs within rows {rows[0]} to {rows[-1]}"
                    where = "some rows of its table"
                    return self._probe_failed(pieces, value, step, outcome, detail, where)
        return None

    def _probe_failed(
        self,
        pieces: Pieces,
        value: ir.Value,
        step: NodeRun,
        outcome: Outcome,
        detail: str,
        where: str,
    ) -> Finding:
        """For a piece that differs on numbers made for one of its steps."""
        nodes = [label(s.node) for s in pieces.run.active(pieces.piece(value))]
        blame = nodes, "different weights", detail, outcome.error
        pieces.outcomes[value] = outcome
        (layers := Layers()).add(pieces, [value])
        first = Divergence(label(step.node), step.op, str(value.name), *blame)
        return self._failed(first, where, layers)

    def _diagnosis(self, value: ir.Value, pieces: Pieces) -> Divergence:
        others = itertools.islice(self._inputs.generated(), _MORE_EVIDENCE)
        more = self._runs((s for s in others if not s.extreme), pieces.standard.rounding)
        return diagnose(value, itertools.chain([pieces], more))

    def _runs(self, stimuli: Iterable[Stimulus], rounding: bool) -> Iterator[Pieces]:
        for stimulus in stimuli:
            with contextlib.suppress(NormfoldError):
                yield self._examiner.pieces(stimulus, rounding)

    def with_layers(self, finding: Finding, worst: list[int], missed: bool) -> Finding:
        """The finding with each layer's figures, where the candidate's results are rounded."""
        c, layers, first = self._comparison, Layers(), None
        rounding = uses_half(c.candidate.model)
        stimuli = list(self._inputs.samples(_SAMPLES_FOR_LAYERS, worst))
        if not stimuli:  # Other scales than 1 count only where they may be why precision failed.
            generated = sorted(self._inputs.generated(), key=lambda s: s.scale != 1)
            stimuli = [s for s in generated if s.scale == 1 or missed]
        found: tuple[int, str] | None = None
        for done, pieces in enumerate(self._runs(stimuli, rounding), 1):
            if first is not None and pieces.stimulus.scale != 1:
                break
            faults = pieces.faults(pieces.pairs, every=True)
            layers.add(pieces, faults)
            if faults and (found is None or pieces.run.position(faults[0]) < found[0]):
                found = pieces.run.position(faults[0]), pieces.stimulus.description
                first = self._diagnosis(faults[0], pieces)
            if c.progress is not None:
                c.progress(done, len(stimuli))
        if first is not None and found is not None and not rounding:
            return self._failed(first, found[1], layers)
        rows, notes = list(layers.rows.values()), list(finding.notes)
        if missed and first is None and (erring := [row for row in rows if row.local_error > 0]):
            top = max(erring, key=lambda row: row.local_error)
            notes.append(
                "No single layer diverges: the error builds up from small ones. The largest, "
                f"{top.local_error:.1e}, is made in '{top.node}'."
            )
        return replace(finding, notes=notes, layers=rows, first_divergence=first)
