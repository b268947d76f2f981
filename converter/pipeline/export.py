"""From a source to checked files: all of them, or none."""

from collections.abc import Sequence

import onnx_ir as ir

from normfold.converter.parity.interfaces import match_interfaces
from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.converter.pipeline.check import Check, source_subject
from normfold.converter.pipeline.outputs import Output
from normfold.converter.pipeline.passes import prepare, transform_and_write
from normfold.converter.pipeline.reports import ConversionReport
from normfold.converter.sources.source import Source
from normfold.runtime.base.files import staged_together
from normfold.runtime.base.types import Progress, Samples
from normfold.runtime.graph.interface import input_specs
from normfold.runtime.graph.shapes import as_shapes
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.read import SampleSource


def export(
    source: Source,
    outputs: Sequence[Output],
    inputs: SampleSource | None,
    progress: Progress | None = None,
) -> ConversionReport:
    """Takes the source's model apart, so that weights are freed as they are replaced."""
    report, settings = ConversionReport(notes=list(source.notes)), outputs[0].settings
    original = source.model.clone() if settings.check else None
    canonicalise(source.model, as_shapes(settings.shape))
    models = [source.model.clone() for _ in outputs]
    source.model.graph.initializers.clear()  # Only its interface is still needed.

    for model, output in zip(models, outputs, strict=True):
        report.notes += [note for note in prepare(model, output) if note not in report.notes]
    samples = None if inputs is None else _read(inputs, source.model, models, settings.images)

    obsolete = [file for output in outputs for file in output.obsolete]
    with staged_together([output.path for output in outputs], obsolete) as drafts:
        reference = None if original is None else source_subject(original, source)
        for output, draft in zip(outputs, drafts, strict=True):
            model = models.pop(0)
            fed = samples and match_interfaces(source.model, model).for_candidate(samples)
            spare = model.clone() if reference is not None and samples is None else None
            written, warnings = transform_and_write(model, output, draft, fed)
            report.outputs.append(written)
            report.warnings += warnings
            del model
            if reference is not None:
                Check(reference, samples, output, progress, report).judge(written, draft, spare)
    report.written = True
    return report


def _read(
    inputs: SampleSource, source: ir.Model, models: Sequence[ir.Model], images: ImageOptions | None
) -> Samples:
    """The samples as the source takes them."""
    pictured = (model for model in models if any(spec.image for spec in input_specs(model)))
    if (model := next(pictured, None)) is not None and images is not None:
        images = ImageOptions(images.resize)  # The rest describes the model's own scaling.
    return match_interfaces(source, model or source).read(inputs, images)
