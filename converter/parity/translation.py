"""Translation: whether the candidate is the same function, piece by piece."""

from normfold.converter.parity.comparison import Comparison
from normfold.converter.parity.layers import compare_layers
from normfold.converter.parity.results import Finding
from normfold.converter.parity.trials import make_trials
from normfold.runtime.base.errors import NormfoldError


def check_translation(c: Comparison, precision: Finding) -> Finding:
    """Where `precision` failed, this also looks for the layer at which rounding goes wrong."""
    failed = precision.answer == "failed"
    if not (precision.checked and (c.layers or failed)):
        return Finding("unproved", "the layers were not compared", checked=False)
    worst = [output.worst_sample for output in precision.outputs]
    trials, tolerance = make_trials(c, size=1), c.tolerances.get("")
    try:
        found = compare_layers(
            c.reference, c.candidate, trials, worst, c.half, tolerance, c.progress
        )
    except NormfoldError as error:
        if not failed:
            raise
        return Finding("unproved", "", notes=[f"The layers were not compared. {error}"])
    notes = list(found.notes)
    erring = [layer for layer in found.layers if layer.local_error > 0]
    close = not any(output.problem for output in precision.outputs)
    if failed and close and found.first_divergence is None and erring:
        top = max(erring, key=lambda layer: layer.local_error)
        notes.append(
            "No single layer diverges: the error builds up from small ones. The largest, "
            f"{top.local_error:.1e}, is made in '{top.node}'."
        )
    return Finding(
        "passed" if found.first_divergence is None else "failed",
        "",
        notes=notes,
        layers=found.layers,
        first_divergence=found.first_divergence,
    )
