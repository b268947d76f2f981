"""The order of the passes, from a canonical model to one output's bytes."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import onnx_ir as ir

from normfold.converter.parity.comparison import resolve_tolerances
from normfold.converter.passes.canonical.qlinear import respell_quantised
from normfold.converter.passes.compress.calibration import Made
from normfold.converter.passes.fold.fold import fold
from normfold.converter.passes.fold.report import FoldReport
from normfold.converter.passes.half.context import Narrowing, NormClues, norm_clues
from normfold.converter.passes.half.narrow import narrow
from normfold.converter.passes.half.operands import remember_float32_ops
from normfold.converter.passes.half.report import HalfReport
from normfold.converter.passes.half.safe_range import find_safe_inputs
from normfold.converter.passes.interface.metadata import strip_export_traces
from normfold.converter.passes.interface.prepare import flexible_limits
from normfold.converter.passes.interface.state import expose_state
from normfold.converter.pipeline.compression import (
    Compressed,
    calibration_for,
    compress_as_asked,
    settle_packed,
    unpacked_warnings,
)
from normfold.converter.pipeline.outputs import Output, size_of_draft
from normfold.converter.pipeline.reports import OutputReport, record_changes
from normfold.runtime.base.types import Samples
from normfold.runtime.formats.table import read_model
from normfold.runtime.graph import lineage
from normfold.runtime.graph.dtypes import HALVES, TO_FLOAT32, dtypes, retype
from normfold.runtime.graph.edits import make_names_unique
from normfold.runtime.graph.interface import output_specs
from normfold.runtime.graph.safe_inputs import mark_safe_inputs
from normfold.runtime.graph.shape_limits import trial_shapes
from normfold.runtime.graph.source_names import remember_names
from normfold.runtime.graph.suppression import suppress_in_graph

_RESERVE_STEP = 1024  # Bytes.


def prepare(model: ir.Model, output: Output) -> list[str]:
    """The quick passes, which refuse all that can be refused. Returns notes for the user."""
    remember_names(model)
    if output.target.for_apps or output.settings.precision == "fp32":
        remember_float32_ops(model)
        retype(model, TO_FLOAT32)
    if not output.target.takes_options:
        suppress_in_graph(model)
    notes = [] if output.target.takes_options else expose_state(model)
    if output.target.for_apps or output.settings.bits or output.settings.max_size:
        notes += respell_quantised(model)
    notes += output.target.prepare(model, output.settings.app)
    return notes + settle_packed(model, output)


def transform_and_write(
    model: ir.Model, output: Output, draft: Path, samples: Samples | None, made: Made
) -> tuple[OutputReport, list[str], Compressed | None]:
    """The slow passes, on a prepared model. Returns the file's report, warnings, and the graphs
    that the check of a compressed file needs."""
    clues = norm_clues(model, samples is not None) if output.half else None
    calibration = calibration_for(model, output, samples, made)
    folding = fold(model, keep_norms=output.settings.keep_norms)
    finish = partial(_narrow_and_write, output, draft, samples, clues, folding)
    if calibration is None:
        report, warnings = finish(model)
        return report, warnings + unpacked_warnings(model, draft), None

    record_changes(model, folding.norms, [])
    most, reserve = output.settings.compression and output.settings.compression.max_size, 0
    while True:  # Narrowing may add more to the file than was foreseen.
        attempt = model.clone() if most else model
        compressed = compress_as_asked(attempt, output, calibration, reserve)
        report, warnings = finish(attempt)
        if not most or report.size <= most:
            report.compression = compressed.report(report.size)
            if compressed.ruin is not None and not output.settings.check:
                warnings.append(f"Compression may have ruined {output.path}: {compressed.ruin}.")
            return report, warnings, compressed
        reserve = 2 * reserve + report.size - most + _RESERVE_STEP
        for part in list(draft.parent.iterdir()):
            shutil.rmtree(part) if part.is_dir() else part.unlink()


def _narrow_and_write(
    output: Output,
    draft: Path,
    samples: Samples | None,
    clues: NormClues | None,
    folding: FoldReport,
    model: ir.Model,
) -> tuple[OutputReport, list[str]]:
    settings, narrowing = output.settings, HalfReport()
    sizes = trial_shapes(flexible_limits(model, settings.app) if output.target.for_apps else {})
    if clues is not None:
        as_saved = None if output.target.rounds_like_onnx else partial(_read_back, output)
        limits = resolve_tolerances(settings.tolerance, output_specs(model))
        narrowing = narrow(
            model, Narrowing(samples, clues, sizes, limits, as_saved, settings.check)
        )
        output.target.after_narrowing(model, narrowing)

    make_names_unique(model)
    safe_inputs, warnings = find_safe_inputs(model, samples, sizes, narrowing.from_norms_alone)
    mark_safe_inputs(model, safe_inputs)
    strip_export_traces(model)
    lineage.record(model)
    record_changes(model, folding.norms, narrowing.repairs)
    output.target.write(model, draft, output.path, output.settings.app)

    # State is float16 in any package.
    used = dtypes(model) - ({*HALVES} if output.settings.precision == "fp32" else set())
    report = OutputReport(
        output.path,
        output.target.format,
        "fp16" if used & {*HALVES} else "fp64" if ir.DataType.DOUBLE in used else "fp32",
        size_of_draft(draft),
        folding.norms,
        folding.merged_branches,
        narrowing.repairs,
        narrowing.float32_ops,
        narrowing.float32_share,
        safe_inputs,
    )
    return report, narrowing.warnings or warnings


def _read_back(output: Output, model: ir.Model) -> ir.Model:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, output.path.name)
        output.target.write(model, path, path, output.settings.app)
        return read_model(path)
