"""The verdict on a candidate."""

from normfold.converter.parity.comparison import Comparison
from normfold.converter.parity.precision import check_precision
from normfold.converter.parity.results import Parity
from normfold.converter.parity.translation import check_translation


def compare(comparison: Comparison) -> Parity:
    precision = check_precision(comparison)
    translation = check_translation(comparison, precision)
    checked, session = precision.checked or translation.checked, comparison.candidate.session
    return Parity(
        checked and "failed" not in (translation.answer, precision.answer),
        checked,
        session.engine,
        session.emulated,
        precision.samples,
        comparison.samples is None,
        precision.outputs,
        precision.notes + translation.notes,
        translation.layers,
        translation.first_divergence,
    )
