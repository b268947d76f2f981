"""The conversion pipeline: read, canonicalise, fold, narrow, write, and check the saved file."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import onnx_ir as ir

from normfold.converter.parity.interfaces import match_interfaces
from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.converter.passes.interface.options import CoreMLOptions
from normfold.converter.pipeline.check import Check, source_subject
from normfold.converter.pipeline.output import Settings, prepare_output, write_output
from normfold.converter.pipeline.reports import (
    ConversionReport,
    Precision,
)
from normfold.converter.sources.options import ImportOptions
from normfold.converter.sources.source import Source, open_source
from normfold.converter.targets.onnx.write import own_data_files
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.files import StrPath, check_output, staged
from normfold.runtime.base.types import Progress
from normfold.runtime.formats.onnx.read import data_files
from normfold.runtime.formats.table import is_coreml
from normfold.runtime.graph.interface import input_specs
from normfold.runtime.graph.shapes import ShapeArgument, Shapes, as_shapes, resolve_shapes
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.read import SampleSource


def convert(
    source: Any,
    *outputs: StrPath | Sequence[StrPath],
    inputs: SampleSource | None = None,
    shape: ShapeArgument | None = None,
    precision: Precision | None = None,
    keep_norms: bool = False,
    check: bool = True,
    coreml: CoreMLOptions | None = None,
    images: ImageOptions | None = None,
    layer: str | None = None,
    neuron: Any = None,
    epsilon: float | None = None,
    weights: StrPath | None = None,
    partial: bool = False,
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
        partial=partial,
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
        report.notes += [n for n in prepare_output(target, path, settings) if n not in report.notes]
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
        reference = None if original is None else source_subject(original, source)
        for path in paths:
            draft, target = stack.enter_context(staged(path)), targets.pop(path)
            spare = target.clone() if reference is not None and samples is None else None
            written, warnings = write_output(target, draft, path, fed[path], settings)
            report.outputs.append(written)
            report.warnings += warnings
            del target
            if reference is not None:
                check = Check(reference, samples, shapes, settings, report)
                check.judge(written, draft, spare)
    for file in stale:
        file.unlink(missing_ok=True)
    report.written = True
    return report
