"""What `adapt` and `train` share: opening a model and its samples, and writing the result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.converter.passes.interface.detector import with_image_input
from normfold.converter.passes.interface.inherit import inherit, update_recipe
from normfold.converter.passes.interface.options import CoreMLOptions, by_input
from normfold.converter.pipeline.export import export
from normfold.converter.pipeline.naming import name_as_asked
from normfold.converter.pipeline.outputs import Output, files_read, output_paths, plan_outputs
from normfold.converter.pipeline.passes import prepare
from normfold.converter.pipeline.pins import pin_as_asked
from normfold.converter.pipeline.preprocessing import check_image_inputs
from normfold.converter.pipeline.reports import ConversionReport
from normfold.converter.pipeline.results import results_as_asked
from normfold.converter.pipeline.settings import Settings
from normfold.converter.sources.source import Source
from normfold.converter.targets.table import target_for
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.files import StrPath
from normfold.runtime.base.types import Array
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.engines.preprocessing import check_image_files
from normfold.runtime.formats.table import read_model
from normfold.runtime.graph.dtypes import TO_FLOAT32, retype, uses_half
from normfold.runtime.graph.interface import class_names, input_specs
from normfold.runtime.graph.opaque import require_graph
from normfold.runtime.graph.pins import recorded_pins
from normfold.runtime.graph.shapes import as_shapes
from normfold.runtime.graph.values import constant, initializer_to_input, label, operands
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.read import SampleSource, read_samples
from normfold.runtime.samples.rows import LazyRows
from normfold.runtime.samples.withheld import check_pinned
from normfold.runtime.training.buffers import return_freed_memory
from normfold.runtime.training.dataset import Dataset
from normfold.runtime.training.parameters import is_norm, own_norms, own_weights, store

CHECKED_SAMPLES = 16
RANGED_SAMPLES = 256
"""Float16 output is checked on more samples, since they also give its ranges."""


class Tuning:
    """`model` keeps the source's interface and types; the work is done on copies of it."""

    def __init__(
        self, source: StrPath, outputs: Sequence[StrPath], inputs: SampleSource, settings: Settings
    ) -> None:
        self.source, self.paths = Path(source), output_paths(outputs)
        self.model = read_model(source)
        require_graph(self.model, source)
        self.files = files_read([source], [inputs], [self.model])
        pinned, settings = name_as_asked(*pin_as_asked(Source(self.model), settings))
        update_recipe(self.model, settings.images, settings.app)
        self._notes = pinned.notes
        self.given_classes = settings.app.classes
        self.takes_options = any(target_for(path).takes_options for path in self.paths)
        if not self.takes_options:
            # Class names also label the samples, so they are of use with any output.
            settings = replace(settings, coreml=replace(settings.app, classes=None))
        if settings.app.detector is not None:
            app = with_image_input(settings.app, self.model, settings.images)
            settings = replace(settings, coreml=app)
        self.settings = settings
        canonicalise(self.model, as_shapes(self._plan(self.paths)[0].settings.shape))
        if settings.precision == "fp32":
            retype(self.model, TO_FLOAT32)

        check_pinned(inputs, recorded_pins(self.model), len(input_specs(self.model)))
        self.inputs, self.warnings = inputs, list[str]()
        self.data = self.read(settings.images)

    def read(self, images: ImageOptions | None) -> Dataset:
        specs = input_specs(self.model)
        return Dataset(specs, read_samples(self.inputs, specs, images))

    @property
    def classes(self) -> Sequence[str] | Sequence[int] | None:
        return self.given_classes or class_names(self.model)

    @property
    def _app(self) -> CoreMLOptions:
        """An image input that is asked for with no scaling has that which the model records."""
        app = self.settings.app
        return replace(app, images=inherit(app, self.model, ()).images) if app.images else app

    def check(self) -> None:
        """A wrong preprocessing, and what a format refuses, are known before the work."""
        images, check = self.settings.images, self.settings.check
        self.warnings += check_image_files(self.model, self.data.rows, images, check)
        self.warnings += check_image_inputs(self.model, self._app, None, check)
        for output in self._plan(self.paths):
            prepare(results_as_asked(Source(self.model.clone()), output.settings).model, output)

    def _plan(self, paths: Sequence[Path]) -> list[Output]:
        """A file that is not for an app keeps its norms, so that it can be tuned again."""
        app = self._app
        # By the time of writing, the samples are preprocessed and the norms have accepted any
        # default, which the tuned ones need not.
        floats = {s.name for s in input_specs(self.model) if s.dtype.kind == "f"}
        images = {
            name: replace(image, scale=image.scale or 1 / 255) if name in floats else image
            for name, image in by_input(
                app.images, [s.name for s in input_specs(self.model)], "--image"
            ).items()
        }
        settings = replace(self.settings, images=None, coreml=replace(app, images=images))
        return [
            output
            if output.target.for_apps
            else replace(output, settings=replace(output.settings, keep_norms=True))
            for output in plan_outputs(paths, settings, self.model, self.files)
        ]

    def find_norms(self, required: bool) -> list[ir.Node]:
        """The norms that can be tuned."""
        norms = own_norms(self.model.graph)
        everywhere = (node for graph in self.model.graphs() for node in graph if is_norm(node))
        if skipped := [label(node) for node in everywhere if node not in norms]:
            self.warnings.append(
                f"{len(skipped)} of the norms, such as '{skipped[0]}', stay as they are: they use "
                "no stored statistics, or lie inside a branch or loop."
            )
        if norms or not required:
            return norms
        if skipped:
            raise NormfoldError(f"No norm of '{self.source}' can be tuned. {self.warnings[-1]}")
        raise NormfoldError(
            f"'{self.source}' has no batch norms: if it had any, they are already folded. Use the "
            "model from before folding (`normfold convert --keep-norms` keeps them), or "
            "`normfold train --params all` or `--params head` with labelled samples."
        )

    def parameters(self, norms: Sequence[ir.Node], weights: bool) -> dict[str, Array]:
        """The norms' vectors and, with `weights`, all other weights, by name."""
        values = [value for node in norms for value in operands(node)[1:]]
        values += own_weights(self.model.graph) if weights else []
        arrays = {str(value.name): constant(value) for value in values}
        return {name: array for name, array in arrays.items() if array is not None}

    def working_copy(self, parameters: Mapping[str, Array], outputs: Sequence[str]) -> ir.Model:
        """A float32 model of fixed shapes that computes the named tensors and no more.

        Its parameters are inputs, so that none is folded away as a constant.
        """
        model = self.model.clone()
        graph = model.graph
        for name in parameters:
            initializer_to_input(graph, name)
        known = {value.name: value for node in graph for value in node.outputs}
        graph.outputs[:] = [known[name] for name in outputs]
        for value in graph.outputs:
            value.shape = None
        retype(model, TO_FLOAT32)
        canonicalise(model, self.data.shapes)

        made = (value for node in graph for value in node.outputs if value.name)
        if vague := [v for v in made if v.shape is None or not v.shape.is_static()]:
            # Where inference cannot tell, one run does.
            feeds = {**self.data.first_run, **parameters}
            feeds = {s.name: feeds[s.name].astype(s.dtype) for s in input_specs(model)}
            found = exact_runner(model, extra_outputs=[str(v.name) for v in vague])(feeds)
            for value in vague:
                if isinstance(array := found[str(value.name)], np.ndarray):
                    value.shape = ir.Shape(array.shape)
                    value.dtype = ir.DataType.from_numpy(array.dtype)
        return model

    def store(self, parameters: Mapping[str, Array]) -> None:
        store(self.model.graph, parameters)
        return_freed_memory()

    def write(
        self, parameters: Mapping[str, Array], paths: Sequence[Path] | None = None
    ) -> ConversionReport:
        """Save the model with these parameters, and check each file against it on some samples.

        `paths` replace the job's outputs.
        """
        self.store(parameters)
        outputs = self._plan(paths or self.paths)
        half = uses_half(self.model) or any(output.half for output in outputs)
        samples = self._some_samples(RANGED_SAMPLES if half else CHECKED_SAMPLES)
        report = export(Source(self.model.clone(), self._notes), outputs, samples, tuned=True)
        report.warnings[:0] = self.warnings
        return report

    def _some_samples(self, count: int) -> dict[str, LazyRows | Array]:
        data = self.data
        picked = np.random.default_rng(0).permutation(data.count)[:count]

        def subset(name: str) -> LazyRows:
            rows = data.rows[name]
            sizes, dtype = (len(picked), *rows.shape[1:]), data.first_run[name].dtype
            return LazyRows(sizes, dtype, lambda wanted: rows[picked[wanted]])

        return {name: subset(name) for name in data.rows} | data.common
