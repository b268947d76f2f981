"""The check that a conversion makes of each file that it has written."""

from pathlib import Path

from normfold.converter.parity.compare import compare
from normfold.converter.parity.comparison import (
    Comparison,
    Subject,
    as_candidate,
    resolve_tolerances,
    shapes_to_try,
)
from normfold.converter.parity.interfaces import match_interfaces
from normfold.converter.parity.results import Parity
from normfold.converter.pipeline.compression import Compressed, compare_compressed
from normfold.converter.pipeline.detectors import like_candidate
from normfold.converter.pipeline.outputs import Output
from normfold.converter.pipeline.preprocessing import image_flags
from normfold.converter.pipeline.reports import ConversionReport, ParityError
from normfold.runtime.base.types import Progress, Samples
from normfold.runtime.graph.shapes import as_shapes
from normfold.runtime.graph.state import state_pairs


def check_saved(
    reference: Subject,
    draft: Path,
    output: Output,
    samples: Samples | None,
    report: ConversionReport,
    progress: Progress | None,
    compressed: Compressed | None,
) -> None:
    """Set the parity of the report's last output, and raise unless the file may be kept."""
    candidate, settings = as_candidate(draft, source=reference.model), output.settings
    reference = like_candidate(reference, candidate, settings.app)
    flags = image_flags(reference.model, settings.app)
    interfaces = match_interfaces(reference.model, candidate.model, flags)
    comparison = Comparison(
        reference,
        candidate,
        interfaces,
        samples,
        candidate.session.half or bool(state_pairs(reference.model)),  # Rounded at each step.
        resolve_tolerances(settings.tolerance, reference.session.outputs),
        shapes_to_try(candidate, interfaces, as_shapes(settings.shape)),
        progress=progress,
        classes=settings.app.classes if output.target.takes_options else None,
        strict=settings.strict,
    )
    if compressed is None:
        parity = compare(comparison)
    else:
        parity = compare_compressed(comparison, compressed, flags)
    report.outputs[-1].parity = parity
    if not (parity.checked or settings.strict):
        report.warnings.append(f"{output.path} is not checked. {parity.notes[0]}")
    elif not parity.passed:
        raise ParityError(f"{output.path} was not written: {_failure(parity)}.", report)


def _failure(parity: Parity) -> str:
    answer = "failed" if "failed" in parity.questions.values() else "unproved"
    text = "; ".join(
        f"{question} {answer} ({parity.reasons[question]})"
        for question, found in parity.questions.items()
        if found == answer
    )
    if (first := parity.first_divergence) is not None:
        text += f", first at '{first.node}' ({first.cause})"
    return text
