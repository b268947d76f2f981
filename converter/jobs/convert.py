"""`convert`: fold a model, write it, and check the saved files."""

from collections.abc import Sequence
from typing import Any, Unpack

from normfold.converter.passes.interface.inherit import update_recipe
from normfold.converter.pipeline.export import export
from normfold.converter.pipeline.naming import name_as_asked
from normfold.converter.pipeline.outputs import files_read, output_paths, plan_outputs
from normfold.converter.pipeline.pins import pin_as_asked
from normfold.converter.pipeline.reports import ConversionReport
from normfold.converter.pipeline.settings import Keywords, Settings, takes_settings
from normfold.converter.sources.options import ImportOptions
from normfold.converter.sources.source import open_source
from normfold.runtime.base.files import StrPath
from normfold.runtime.base.types import Progress
from normfold.runtime.graph.shapes import as_shapes
from normfold.runtime.samples.read import SampleSource


@takes_settings
def convert(
    source: Any,
    *outputs: StrPath | Sequence[StrPath],
    inputs: SampleSource | None = None,
    layer: str | None = None,
    neuron: Any = None,
    epsilon: float | None = None,
    weights: StrPath | None = None,
    partial: bool = False,
    trust: bool = False,
    axis: int | None = None,
    example_inputs: Any = None,
    progress: Progress | None = None,
    **keywords: Unpack[Keywords],
) -> ConversionReport:
    """Fold a model's norms and write it to each output, whose suffix picks the format.

    `source` is a file, "hf://OWNER/NAME" or such a model's folder, an `nn.Module` with
    `example_inputs`, or a `BatchNorm`. Each saved file is checked against it; a failure raises
    `ParityError`, and nothing is written.
    """
    settings, paths = Settings(**keywords), output_paths(outputs)
    importing = ImportOptions(
        layer=layer,
        neuron=neuron,
        epsilon=epsilon,
        axis=axis,
        weights=weights,
        partial=partial,
        trust=trust,
        example_inputs=example_inputs,
        flexible={
            name: [(size.usual, size.low < size.high) for size in sizes]
            for name, sizes in settings.app.bounds().items()
        },
    )
    opened = open_source(source, importing, as_shapes(settings.shape))
    update_recipe(opened.model, settings.images, settings.app)
    read = files_read([*(opened.files or [source]), weights], [inputs], [opened.model])
    opened, settings = name_as_asked(*pin_as_asked(opened, settings))
    return export(opened, plan_outputs(paths, settings, opened.model, read), inputs, progress)
