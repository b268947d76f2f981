"""Making one output file from a canonical model: fit it to the format, fold, narrow and write."""

import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx_ir as ir

from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.converter.passes.fold.fold import fold
from normfold.converter.passes.half.estimate import norm_statistics
from normfold.converter.passes.half.narrow import narrow
from normfold.converter.passes.half.operands import remember_float32_ops
from normfold.converter.passes.half.report import HalfReport
from normfold.converter.passes.interface.options import CoreMLOptions
from normfold.converter.pipeline.reports import (
    OutputReport,
    Precision,
    record_changes,
)
from normfold.converter.targets.coreml.prepare import prepare
from normfold.converter.targets.onnx.write import write_onnx
from normfold.runtime.base.types import Progress, Runner, Samples
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.formats.table import is_coreml, read_model
from normfold.runtime.graph import lineage
from normfold.runtime.graph.dtypes import HALVES, TO_FLOAT32, dtypes, retype
from normfold.runtime.graph.edits import make_names_unique
from normfold.runtime.graph.interface import format_shape, input_specs
from normfold.runtime.graph.shape_limits import usual_shapes
from normfold.runtime.samples.options import ImageOptions


@dataclass(frozen=True)
class Settings:
    precision: Precision | None = None
    keep_norms: bool = False
    check: bool = True
    coreml: CoreMLOptions = CoreMLOptions()  # noqa: RUF009 (frozen)
    images: ImageOptions | None = None
    progress: Progress | None = None


def prepare_output(model: ir.Model, path: Path, settings: Settings) -> list[str]:
    """Fit the model to the format, or refuse it. Returns notes for the user."""
    if is_coreml(path) or settings.precision == "fp32":
        remember_float32_ops(model)
        retype(model, TO_FLOAT32)
    if not is_coreml(path):
        return []
    flexible, notes = settings.coreml.enumerated or settings.coreml.ranges, []
    usual = usual_shapes(model)
    free = {
        s.name: usual[s.name] for s in input_specs(model) if s.name in usual and not s.is_static
    }
    if free and not flexible:
        canonicalise(model, free)
        notes = [
            f"The flexible input '{name}' is fixed at its default, {format_shape(shape)}; "
            "keep a choice with --enumerate or --range."
            for name, shape in free.items()
        ]
    return notes + prepare(model, settings.coreml)


def write_output(
    model: ir.Model, draft: Path, path: Path, samples: Samples | None, settings: Settings
) -> tuple[OutputReport, list[str]]:
    """Write at `draft` the file that will become `path`. Returns its report, and warnings."""
    half = settings.precision == "fp16" or (settings.precision is None and is_coreml(path))
    statistics = norm_statistics(model) if half else None
    folding = fold(model, keep_norms=settings.keep_norms)
    as_saved = partial(_emulated_package, settings.coreml) if is_coreml(path) else None
    narrowing = HalfReport() if statistics is None else narrow(model, samples, statistics, as_saved)
    make_names_unique(model)
    lineage.record(model)
    record_changes(model, folding.norms, narrowing.repairs)
    if is_coreml(path):
        from normfold.converter.targets.coreml.write import write_package

        write_package(model, draft, settings.coreml)
    else:
        write_onnx(model, draft, path)
    used = dtypes(model)
    report = OutputReport(
        path,
        "coreml" if is_coreml(path) else "onnx",
        "fp16" if used & {*HALVES} else "fp64" if ir.DataType.DOUBLE in used else "fp32",
        sum(file.stat().st_size for file in draft.parent.rglob("*") if file.is_file()),
        folding.norms,
        folding.merged_branches,
        narrowing.repairs,
        narrowing.float32_ops,
    )
    return report, narrowing.warnings


def _emulated_package(options: CoreMLOptions, model: ir.Model) -> Runner:
    from normfold.converter.targets.coreml.write import write_package

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write_package(model, path := Path(folder, "trial.mlpackage"), options)
        return exact_runner(read_model(path), rounding=True)
