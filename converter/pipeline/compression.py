"""Compression as a step of the pipeline, and the check of a compressed file.

    source ─ fold ─ before ─ compress ─ after ─ narrow, write ─ saved file

Only the middle step may lose anything, and its loss is measured. Each of the others must be a
translation.
"""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from normfold.converter.parity.compare import all_pass, compare
from normfold.converter.parity.comparison import (
    Comparison,
    Subject,
    resolve_tolerances,
    shapes_to_try,
)
from normfold.converter.parity.detections import check_stage
from normfold.converter.parity.interface_check import check_interface
from normfold.converter.parity.interfaces import match_interfaces
from normfold.converter.parity.loss import OutputLoss, measure_loss
from normfold.converter.parity.quantised import with_float_arithmetic
from normfold.converter.parity.results import Finding, Parity
from normfold.converter.parity.translation.check import check_translation
from normfold.converter.passes.compress.calibration import Calibration, Made, calibrate
from normfold.converter.passes.compress.compress import compress
from normfold.converter.passes.compress.report import CompressionReport, LayerWidth, record_losses
from normfold.converter.passes.half.casts import fit_and_cast
from normfold.converter.passes.half.operands import index_arithmetic, why_not_half, with_inner_nodes
from normfold.converter.passes.interface.metadata import strip_export_traces
from normfold.converter.passes.interface.prepare import flexible_limits
from normfold.converter.pipeline.outputs import Output, size_of_draft
from normfold.runtime.base.types import Samples
from normfold.runtime.engines.session import exact_session
from normfold.runtime.formats.table import read_model
from normfold.runtime.graph import lineage
from normfold.runtime.graph.dtypes import TO_FLOAT32, retype
from normfold.runtime.graph.edits import make_names_unique
from normfold.runtime.graph.interface import output_specs
from normfold.runtime.graph.packed import count_packed, forget_packed
from normfold.runtime.graph.shape_limits import trial_shapes
from normfold.runtime.samples.options import ImageOptions

_LOSS_BYTES = 200  # For the record of one output's loss.
_ANSWERS = ("failed", "unproved", "passed")


@dataclass(frozen=True)
class Compressed:
    """The graph `before` and `after` compression, and what lies between them."""

    before: ir.Model
    after: ir.Model
    layers: list[LayerWidth]
    losses: list[OutputLoss]
    samples: int
    made_samples: bool

    @property
    def ruin(self) -> OutputLoss | None:
        """The worst loss that is above its limit."""
        ruined = (loss for loss in self.losses if not loss.passed)
        return max(ruined, key=lambda loss: loss.loss, default=None)

    def report(self, size: int) -> CompressionReport:
        bits = 8 * size / max(sum(layer.weights for layer in self.layers), 1)
        return CompressionReport(self.layers, bits, self.samples, self.made_samples, self.losses)


def settle_packed(model: ir.Model, output: Output) -> list[str]:
    """Forget how the source's weights were compressed, unless they can stay so. Returns notes."""
    asked, count = output.settings.compression, count_packed(model.graph)
    if output.target.repacks and asked is None:
        return []
    forget_packed(model.graph)
    if asked is not None or not count:
        return []
    return [
        f"Only Core ML has the source's form of compression, so {output.path.name} holds those "
        "weights as floats. --bits compresses them anew."
    ]


def unpacked_warnings(model: ir.Model, draft: Path) -> list[str]:
    """For weights that were to stay compressed, as the source had them, but could not."""
    count = count_packed(model.graph)
    if not count or count_packed(read_model(draft).graph) >= count:
        return []
    return [
        f"Some of the source's compressed weights are saved as floats in {draft.name}: the minimum "
        "OS lacks their form, or they had to change. --bits compresses them anew."
    ]


def calibration_for(
    model: ir.Model, output: Output, samples: Samples | None, made: Made
) -> Calibration | None:
    """None unless compression is asked for. The model must still have its norms."""
    if output.settings.compression is None:
        return None
    limits = flexible_limits(model, output.settings.app) if output.target.for_apps else {}
    return calibrate(model, samples, trial_shapes(limits)[0], made)


def compress_as_asked(
    model: ir.Model, output: Output, calibration: Calibration, reserve: int
) -> Compressed:
    """Compress a folded model in place, and measure the loss. `reserve` bytes are left free."""
    settings, asked = output.settings, output.settings.compression
    assert asked is not None
    make_names_unique(model)
    before = _snapshot(model)
    packing = output.target.packing(asked, settings.app)
    reserve += _LOSS_BYTES * len(model.graph.outputs)
    layers = compress(
        model, asked, calibration, packing, output.half, lambda m: _file_size(m, output) + reserve
    )
    make_names_unique(model)
    limits = resolve_tolerances(settings.tolerance, output_specs(model))
    losses = measure_loss(before, model, calibration.held_out, limits)
    count = sum(batch.count for batch in calibration.held_out)
    record_losses(model, losses, count, calibration.made)
    return Compressed(before, _snapshot(model), layers, losses, count, calibration.made)


def _file_size(model: ir.Model, output: Output) -> int:
    """Nearly: float16 is not repaired. Takes the model apart."""
    if output.half:
        retype(model, TO_FLOAT32)
        wide = index_arithmetic(model.graph).union(filter(why_not_half, model.graph.all_nodes()))
        fit_and_cast(model, with_inner_nodes(wide), {})
    make_names_unique(model)
    strip_export_traces(model)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, output.path.name)
        output.target.write(model, path, path, output.settings.app)
        return size_of_draft(path)


def _snapshot(model: ir.Model) -> ir.Model:
    lineage.record(model)
    return model.clone()


def compare_compressed(
    c: Comparison, compressed: Compressed, flags: Mapping[str, ImageOptions]
) -> Parity:
    """`c` compares the source with the saved file, and `flags` made its interfaces."""
    before, after = (
        Subject(model, exact_session(model, rounding=False))
        for model in (compressed.before, compressed.after)
    )
    interfaces = match_interfaces(c.reference.model, before.model, flags)
    folding, notes = with_float_arithmetic(replace(c, candidate=before, interfaces=interfaces))
    folded = check_translation(folding, Finding("passed", ""))

    lineage.rebase(c.candidate.model, after.model)
    after.model.metadata_props.pop(lineage.PAIRING.key, None)
    interfaces = match_interfaces(after.model, c.candidate.model)
    samples = c.samples and folding.interfaces.as_taken(c.samples, by_candidate=True)
    shapes = shapes_to_try(c.candidate, interfaces, {})
    parity = compare(
        replace(c, reference=after, interfaces=interfaces, samples=samples, shapes=shapes)
    )
    parity.notes.extend(notes + folded.notes)
    interface = check_stage(c, check_interface(c, folded))
    parity.questions["interface"], parity.reasons["interface"] = interface.answer, interface.reason
    parity.reasons["translation"] = f"against the compressed graph, {parity.reasons['translation']}"
    parity.reasons["precision"] = f"against the compressed graph, {parity.reasons['precision']}"
    if _ANSWERS.index(folded.answer) < _ANSWERS.index(parity.questions["translation"]):
        parity.questions["translation"] = folded.answer
        parity.reasons["translation"] = f"before compression, {folded.reason}"
        parity = replace(parity, layers=folded.layers, first_divergence=folded.first_divergence)
    if compressed.ruin is not None:
        parity.questions["precision"] = "failed"
        parity.reasons["precision"] = (
            f"by compression, {compressed.ruin}; compress less, or accept the loss with --tolerance"
        )
    answers = set(parity.questions.values())
    checked = parity.checked or "failed" in answers
    return replace(parity, passed=checked and all_pass(answers, c.strict), checked=checked)
