"""The conversion pipeline: read, canonicalise, fold, narrow, write, and check the saved file."""

import math
import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from normfold.converter.canonical import canonicalise
from normfold.converter.coreml.options import CoreMLOptions
from normfold.converter.coreml.prepare import prepare
from normfold.converter.edits import make_names_unique
from normfold.converter.fold.fold import fold
from normfold.converter.half.estimate import norm_statistics
from normfold.converter.half.narrow import narrow
from normfold.converter.half.operands import remember_float32_ops
from normfold.converter.half.report import HalfReport
from normfold.converter.importing.options import ImportOptions
from normfold.converter.importing.source import Source, open_source
from normfold.converter.onnx_writer import own_data_files, write_onnx
from normfold.converter.parity.compare import Comparison
from normfold.converter.parity.generated import Shapes, resolve_shapes
from normfold.converter.parity.interfaces import match_interfaces
from normfold.converter.parity.results import Parity
from normfold.converter.parity.trials import Subject
from normfold.converter.parity.verify import Shape, as_candidate, as_reference, as_shapes
from normfold.converter.reports import (
    ConversionReport,
    OutputReport,
    ParityError,
    Precision,
    record_changes,
)
from normfold.runtime import lineage
from normfold.runtime.emulation import HALVES, dtypes, retype, uses_half
from normfold.runtime.errors import NormfoldError
from normfold.runtime.files import StrPath, check_output, staged
from normfold.runtime.interface import Samples, format_shape, input_specs
from normfold.runtime.models import is_coreml, usual_shapes
from normfold.runtime.onnx_file import data_files
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.read import SampleSource
from normfold.runtime.session import Progress, session_of

_TO_FLOAT32 = dict.fromkeys((*HALVES, ir.DataType.DOUBLE), ir.DataType.FLOAT)


@dataclass(frozen=True)
class Settings:
    precision: Precision | None = None
    keep_norms: bool = False
    check: bool = True
    coreml: CoreMLOptions = CoreMLOptions()  # noqa: RUF009 (frozen)
    images: ImageOptions | None = None
    progress: Progress | None = None


def convert(
    source: Any,
    *outputs: StrPath | Sequence[StrPath],
    inputs: SampleSource | None = None,
    shape: Shape | None = None,
    precision: Precision | None = None,
    keep_norms: bool = False,
    check: bool = True,
    coreml: CoreMLOptions | None = None,
    images: ImageOptions | None = None,
    layer: str | None = None,
    neuron: Any = None,
    epsilon: float | None = None,
    weights: StrPath | None = None,
    trust: bool = False,
    axis: int | None = None,
    example_inputs: Any = None,
    progress: Progress | None = None,
) -> ConversionReport:
    """Fold a model's norms and write it to each output, whose suffix picks the format.

    `source` is a file, an `nn.Module` with `example_inputs`, or a `BatchNorm`. Each saved file is
    checked against it, on `inputs` or generated ones; a miss raises `ParityError`, and nothing is
    written.
    """
    groups = ([item] if isinstance(item, str | os.PathLike) else item for item in outputs)
    paths = check_outputs([path for group in groups for path in group], [source, inputs, weights])
    importing = ImportOptions(
        layer=layer,
        neuron=neuron,
        epsilon=epsilon,
        axis=axis,
        weights=weights,
        trust=trust,
        example_inputs=example_inputs,
    )
    opened = open_source(source, importing, as_shapes(shape))
    settings = Settings(precision, keep_norms, check, coreml or CoreMLOptions(), images, progress)
    return _export(opened, paths, inputs, as_shapes(shape), settings)


def export(
    model: ir.Model,
    outputs: Sequence[StrPath],
    *,
    inputs: SampleSource | None = None,
    precision: Precision | None = None,
    keep_norms: bool = False,
    check: bool = True,
    shapes: Shapes | None = None,
    progress: Progress | None = None,
) -> ConversionReport:
    """`convert` for a model in memory, which is left as it is."""
    settings = Settings(precision, keep_norms, check, progress=progress)
    return _export(Source(model.clone()), check_outputs(outputs), inputs, shapes or {}, settings)


def check_outputs(outputs: Sequence[StrPath], inputs: Sequence[object] = ()) -> list[Path]:
    paths = [Path(output) for output in outputs]
    if not paths:
        raise NormfoldError("Name an output, ending in .onnx or .mlpackage.")
    for index, path in enumerate(paths):
        if path.suffix.lower() not in (".onnx", ".mlpackage"):
            raise NormfoldError(f"Cannot write {path}: the name must end in .onnx or .mlpackage.")
        if path.resolve() in (other.resolve() for other in paths[:index]):
            raise NormfoldError(f"The output {path} is named twice.")
        check_output(path, inputs)
    return paths


def _export(
    source: Source,
    paths: list[Path],
    inputs: SampleSource | None,
    shapes: Shapes,
    settings: Settings,
) -> ConversionReport:
    """Takes the source's model apart, so that weights are freed as they are replaced."""
    if settings.precision not in (None, "fp32", "fp16"):
        raise NormfoldError(f"The precision is fp32 or fp16, not '{settings.precision}'.")
    if settings.coreml != CoreMLOptions() and not any(map(is_coreml, paths)):
        raise NormfoldError("Core ML options were given, but no output is an .mlpackage.")
    report, model = ConversionReport(notes=list(source.notes)), source.model
    sources = data_files(model)
    for path in paths:
        check_output(path, sources)
    original = model.clone() if settings.check else None
    shapes = resolve_shapes(shapes, input_specs(model))
    canonicalise(model, shapes)

    # Everything that can be refused is, before any of the slow work.
    several = len(paths) > 1 or is_coreml(paths[0])
    targets = {path: model.clone() if several else model for path in paths}
    for path, target in targets.items():
        report.notes += [n for n in _prepare(target, path, settings) if n not in report.notes]
    packaged = next((target for path, target in targets.items() if is_coreml(path)), model)
    samples = None
    if inputs is not None:
        images = settings.images
        if images is not None and any(spec.image for spec in input_specs(packaged)):
            images = ImageOptions(images.resize)  # The rest describes the model's own scaling.
        samples = match_interfaces(model, packaged).read(inputs, images)
    fed = {
        path: samples and match_interfaces(model, target).for_candidate(samples)
        for path, target in targets.items()
    }
    if several:
        model.graph.initializers.clear()  # Only its interface is still needed.

    stale = [file for path in paths for file in own_data_files(path) if file not in sources]
    with ExitStack() as stack:
        reference = None if original is None else _reference(original, source)
        for path in paths:
            draft, target = stack.enter_context(staged(path)), targets.pop(path)
            spare = target.clone() if reference is not None and samples is None else None
            written, warnings = _write(target, draft, path, fed[path], settings)
            report.outputs.append(written)
            report.warnings += warnings
            del target
            if reference is not None:
                check = _Check(reference, samples, shapes, settings, report)
                check.judge(written, draft, spare)
    for file in stale:
        file.unlink(missing_ok=True)
    report.written = True
    return report


def _reference(model: ir.Model, source: Source) -> Subject:
    if source.reference is None:
        return as_reference(model)
    return Subject(model, session_of(model, source.reference, "the source's own framework"))


def _prepare(model: ir.Model, path: Path, settings: Settings) -> list[str]:
    if is_coreml(path) or settings.precision == "fp32":
        remember_float32_ops(model)
        retype(model, _TO_FLOAT32)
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


def _write(
    model: ir.Model, draft: Path, path: Path, samples: Samples | None, settings: Settings
) -> tuple[OutputReport, list[str]]:
    half = settings.precision == "fp16" or (settings.precision is None and is_coreml(path))
    statistics = norm_statistics(model) if half else None
    folding = fold(model, keep_norms=settings.keep_norms)
    narrowing = HalfReport() if statistics is None else narrow(model, samples, statistics)
    make_names_unique(model)
    lineage.record(model)
    record_changes(model, folding.norms, narrowing.repairs)
    if is_coreml(path):
        from normfold.converter.coreml.write import write_package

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


@dataclass(frozen=True)
class _Check:
    reference: Subject
    samples: Samples | None
    shapes: Shapes
    settings: Settings
    report: ConversionReport

    def judge(self, written: OutputReport, draft: Path, spare: ir.Model | None) -> None:
        """Set the file's parity, and raise unless it may be kept. `spare` is it before folding."""
        comparison = self._comparison(draft)
        written.parity = parity = comparison.outputs()
        if parity.passed:
            return
        if not parity.checked:
            self.report.warnings.append(f"{written.path} is not checked. {parity.notes[0]}")
            return
        excusable = comparison.half and math.isfinite(parity.error)
        if excusable and spare is not None and self._passes_in_float32(spare, written.path):
            self.report.warnings.append(
                f"{written.path} is {parity.error:.1e} off in float16 on generated inputs, though "
                "right in float32. Noise is not what it was trained on: check it with --inputs."
            )
            return
        written.parity = parity = comparison.layers(parity)
        raise ParityError(f"{written.path} was not written: {_failure(parity)}.", self.report)

    def _comparison(self, draft: Path) -> Comparison:
        candidate = as_candidate(draft)
        shapes = [self.shapes]
        if is_coreml(draft):
            interfaces = match_interfaces(self.reference.model, candidate.model)
            trials = self.settings.coreml.trial_shapes([s.name for s in candidate.session.inputs])
            shapes = [{**self.shapes, **interfaces.reference_shapes(trial)} for trial in trials]
        half, progress = uses_half(candidate.model), self.settings.progress
        return Comparison(self.reference, candidate, self.samples, half, None, shapes, progress)

    def _passes_in_float32(self, model: ir.Model, path: Path) -> bool:
        retype(model, _TO_FLOAT32)
        with tempfile.TemporaryDirectory() as folder:
            draft = Path(folder, path.name)
            _write(model, draft, draft, None, replace(self.settings, precision="fp32"))
            return self._comparison(draft).outputs().passed


def _failure(parity: Parity) -> str:
    output = next(output for output in parity.outputs if not output.passed)
    miss = f"it is {output.error:.1e} off, and the limit is {output.tolerance:.0e}"
    text = f"output '{output.name}' differs from the source's ({output.problem or miss})"
    if (first := parity.first_divergence) is not None:
        text += f", first at '{first.node}' ({first.cause})"
    return text
