"""From a source to checked files: all of them, or none."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from normfold.converter.parity.comparison import as_reference, resolve_tolerances
from normfold.converter.parity.interfaces import match_interfaces
from normfold.converter.parity.streams import read_inputs, with_states
from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.converter.passes.compress.calibration import Made
from normfold.converter.pipeline.check import check_saved
from normfold.converter.pipeline.outputs import Output
from normfold.converter.pipeline.passes import prepare, transform_and_write
from normfold.converter.pipeline.preprocessing import check_image_inputs, image_flags
from normfold.converter.pipeline.reports import ConversionReport
from normfold.converter.pipeline.results import results_as_asked
from normfold.converter.sources.source import Source
from normfold.runtime.base.files import staged_together
from normfold.runtime.base.types import Progress, Samples
from normfold.runtime.engines.preprocessing import check_image_files
from normfold.runtime.graph.interface import output_specs
from normfold.runtime.graph.shapes import as_shapes
from normfold.runtime.samples.pixels import pixel_misfit, some_pictures
from normfold.runtime.samples.read import SampleSource


def export(
    source: Source,
    outputs: Sequence[Output],
    inputs: SampleSource | None,
    progress: Progress | None = None,
    tuned: bool = False,
) -> ConversionReport:
    """Takes the source's model apart, so that weights are freed as they are replaced.

    A `tuned` model has just been fitted to `inputs`, so neither they nor its norms need be like
    ordinary pictures.
    """
    source = results_as_asked(source, settings := outputs[0].settings)
    report = ConversionReport(notes=list(source.notes))
    if settings.app.detector is None:  # A detector gets other outputs.
        resolve_tolerances(settings.tolerance, output_specs(source.model))
    original = replace(source, model=source.model.clone()) if settings.check else None
    canonicalise(source.model, as_shapes(settings.shape))
    models = [source.model.clone() for _ in outputs]
    for model, output in zip(models, outputs, strict=True):
        report.notes += [note for note in prepare(model, output) if note not in report.notes]
    samples = _read_samples(source.model, models, outputs, inputs, tuned, report)
    source.model.graph.initializers.clear()  # Only its interface is still needed.

    made: Made = {}
    obsolete = [file for output in outputs for file in output.obsolete]
    with staged_together([output.path for output in outputs], obsolete) as drafts:
        reference = None if original is None else as_reference(original)
        for output, draft, given in zip(outputs, drafts, samples, strict=True):
            model = models.pop(0)
            fed = given and match_interfaces(source.model, model).as_taken(given, by_candidate=True)
            written, warnings, compressed = transform_and_write(model, output, draft, fed, made)
            report.outputs.append(written)
            report.warnings += warnings
            del model
            if reference is not None:
                check_saved(reference, draft, output, given, report, progress, compressed)
    report.written = True
    return report


def _read_samples(
    source: ir.Model,
    models: Sequence[ir.Model],
    outputs: Sequence[Output],
    inputs: SampleSource | None,
    tuned: bool,
    report: ConversionReport,
) -> list[Samples | None]:
    """The samples for each output, once the preprocessing of pictures has been judged."""
    settings, with_options = outputs[0].settings, [o.target.takes_options for o in outputs]
    app = models[with_options.index(True)] if any(with_options) else source
    interfaces = match_interfaces(source, app, image_flags(source, settings.app))
    samples = (
        None if inputs is None else read_inputs(interfaces, source, app, inputs, settings.images)
    )
    if not tuned:
        report.warnings += check_image_inputs(source, settings.app, samples, settings.check)
    if samples is None:
        return [None for _ in outputs]
    if not interfaces.images:
        report.warnings += check_image_files(source, samples, settings.images, settings.check)
    pictured = (spec for spec, _ in interfaces.inputs if spec.name in interfaces.images)
    unlike = tuned and any(pixel_misfit(some_pictures(samples[s.name], s)) for s in pictured)
    samples = with_states(interfaces, source, app, samples)
    plain = interfaces.as_taken(samples, by_candidate=False)
    return [plain if not takes else None if unlike else samples for takes in with_options]
