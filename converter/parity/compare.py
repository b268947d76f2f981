"""The verdict on a candidate: three questions, each passed, failed or unproved."""

from collections.abc import Callable, Set
from dataclasses import replace

from normfold.converter.parity.comparison import Comparison, Subject
from normfold.converter.parity.detections import before_suppression, check_detections, check_stage
from normfold.converter.parity.interface_check import check_interface
from normfold.converter.parity.output_pairing import pair_by_value
from normfold.converter.parity.precision import check_precision
from normfold.converter.parity.quantised import with_float_arithmetic
from normfold.converter.parity.results import Finding, Parity
from normfold.converter.parity.translation.check import check_translation
from normfold.runtime.formats.coreml.faults import DeviceFault, device_faults
from normfold.runtime.graph.opaque import opaque_contents

_OPAQUE = Finding(
    "unproved", "the candidate's graph cannot be read back, so only outputs are compared", False
)


def compare(
    c: Comparison, translate: Callable[[Comparison, Finding], Finding] = check_translation
) -> Parity:
    c, notes = with_float_arithmetic(c)
    whole, c = c.candidate, pair_by_value(before_suppression(c))
    precision = check_detections(c, whole.session, check_precision(c))
    opaque = opaque_contents(c.candidate.model) is not None
    translation = _OPAQUE if opaque else translate(c, precision)
    interface = check_stage(c, check_interface(c, translation))
    parity = verdict(interface, translation, precision, whole, c.strict)
    parity.notes.extend(notes)
    diverges = c.layers and parity.first_divergence is not None
    return replace(
        parity, passed=parity.passed and not diverges, generated_inputs=c.samples is None
    )


def verdict(
    interface: Finding, translation: Finding, precision: Finding, candidate: Subject, strict: bool
) -> Parity:
    session, faults = candidate.session, device_faults(candidate.model)
    if session.emulated:
        precision = _doubted(precision, faults)
    findings = {"interface": interface, "translation": translation, "precision": precision}
    answers = {finding.answer for finding in findings.values()}
    checked = precision.checked or translation.checked or "failed" in answers
    return Parity(
        checked and all_pass(answers, strict),
        checked,
        session.engine,
        session.emulated,
        precision.samples,
        False,
        precision.outputs,
        precision.notes + translation.notes + interface.notes,
        translation.layers,
        translation.first_divergence,
        {question: finding.answer for question, finding in findings.items()},
        {question: finding.reason for question, finding in findings.items()},
        faults,
    )


def all_pass(answers: Set[str], strict: bool) -> bool:
    """No question failed and, if `strict`, none is unproved."""
    return answers == {"passed"} if strict else "failed" not in answers


def _doubted(precision: Finding, faults: list[DeviceFault]) -> Finding:
    """What a device would give is failed by a certain fault, and left unproved by any other."""
    if not faults or precision.answer == "failed":
        return precision
    worst = max(faults, key=lambda fault: fault.certain)
    reason = f"on a device, {worst.effect}"
    return replace(precision, answer="failed" if worst.certain else "unproved", reason=reason)
