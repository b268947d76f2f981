"""Saving a model as an ML Program package, with or without coremltools' native libraries."""

import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx_ir as ir

from normfold.converter.passes.interface.classifier import find_classifier
from normfold.converter.passes.interface.options import CoreMLOptions, SizeRange
from normfold.converter.targets.coreml import mil
from normfold.converter.targets.coreml.app_features import describe_features
from normfold.converter.targets.coreml.detector import as_pipeline, network_stage
from normfold.converter.targets.coreml.palettes import with_plain_palettes
from normfold.converter.targets.coreml.program import Program, build_program
from normfold.converter.targets.coreml.support import check_support
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.formats.coreml import apple, package
from normfold.runtime.formats.coreml.blob import SUB_BYTE_BITS, BlobWriter
from normfold.runtime.formats.coreml.features import METADATA_FIELDS, ORIGIN
from normfold.runtime.graph.features import read_features
from normfold.runtime.graph.interface import CLASSES_KEY, TensorSpec, input_specs, output_specs
from normfold.runtime.graph.state import state_pairs
from normfold.runtime.graph.suppression import suppression_of

_building = threading.Lock()  # coremltools keeps the program under construction in globals.


def write_package(model: ir.Model, path: Path, options: CoreMLOptions | None = None) -> None:
    """Write a model that `prepare` has seen, in the precision of its tensors, to a new folder."""
    options = options or CoreMLOptions()
    check_support(model.graph)
    model = with_plain_palettes(model, options.version)
    whole, stage = model, suppression_of(model)
    if stage is not None:
        model = network_stage(whole, stage)
    classifier = find_classifier(whole, options)
    ct = apple.coremltools()
    with _building, apple.quiet():
        program = build_program(
            model.graph, options.version, classifier, state_pairs(model), read_features(model)
        )
        function = program.mil.functions["main"]
        function.set_input_types(_input_types(model, program, options))
        with BlobWriter(package.create_package(path)) as weights:
            proto = _program_proto(program, options.version, weights)
        labels = [var.name for var in function.outputs[:2]] if classifier else [None, None]
        config = classifier and ct.ClassifierConfig(list(classifier[1]))
        spec = ct.converters.mil.backend.mil.load.CoreMLProtoExporter(
            program.mil, proto, *labels, config, "mlprogram", "milinternal", options.version
        ).export(options.version)
    _describe(spec.description, model, program)
    package.write_spec(path, spec if stage is None else as_pipeline(spec, whole, stage))


def _program_proto(program: Program, version: int, weights: BlobWriter) -> Any:
    """Apple's serialiser, with our writer of the weight file in place of its native one."""
    ct = apple.coremltools()
    from coremltools.converters.mil.backend.mil import helper, load

    class Exporter(load.MILProtoExporter):  # type: ignore[misc]
        def create_file_value(self, var: mil.Var) -> Any:
            kind = helper.types_to_proto_primitive(var.dtype)
            name = ct.proto.MIL_pb2.DataType.Name(kind)
            offset = weights.write(var.val, name if name in SUB_BYTE_BITS else None)
            return helper.create_file_value_tensor(package.WEIGHT_FILE, offset, var.shape, kind)

    exporter = Exporter(program.mil, "", version)
    main = exporter.convert_function(program.mil.functions["main"], ct._OPSET[version])
    return ct.proto.MIL_pb2.Program(version=1, functions={"main": main})


def _input_types(model: ir.Model, program: Program, options: CoreMLOptions) -> tuple[Any, ...]:
    ct, specs = apple.coremltools(), input_specs(model)
    names = [spec.name for spec in specs]
    enumerated = options.enumerated_shapes(names)
    bounds = options.size_ranges(names)
    for name in read_features(model).unbatched:
        if name in bounds:
            bounds[name] = bounds[name][1:]
        if name in enumerated:
            enumerated[name] = [shape[1:] for shape in enumerated[name]]

    def dimension(size: SizeRange) -> Any:
        return size.low if size.low == size.high else ct.RangeDim(size.low, size.high, size.usual)

    types = []
    for spec, var in zip(specs, program.inputs, strict=True):
        if spec.name in enumerated:
            shapes = enumerated[spec.name]
            if len(enumerated) == 1:  # With several inputs, repeats keep their shapes paired.
                shapes = list(dict.fromkeys(shapes))
            shape = ct.EnumeratedShapes(shapes, default=shapes[0])
        elif spec.name in bounds:
            shape = ct.Shape(list(map(dimension, bounds[spec.name])))
        elif all(isinstance(size, int) for size in var.shape):
            shape = ct.Shape(var.shape)
        else:
            raise NormfoldError(f"Core ML needs the sizes of input {spec}; give --shape.")
        if spec.image is None:
            types.append(ct.TensorType(var.name, shape))
        else:
            layout = ct.colorlayout[spec.image.layout]
            types.append(ct.ImageType(var.name, shape, color_layout=layout, channel_first=True))
    return tuple(types)


def _describe(description: Any, model: ir.Model, program: Program) -> None:
    """Keep the source's own words, and the facts about it that Core ML has no field for."""
    metadata = description.metadata
    metadata.shortDescription = model.doc_string or model.graph.doc_string or ""
    if model.model_version:
        metadata.versionString = str(model.model_version)
    for key, text in model.metadata_props.items():
        if (field := METADATA_FIELDS.get(key.lower().removeprefix("model_"))) is not None:
            setattr(metadata, field, text)
        if key != CLASSES_KEY:
            metadata.userDefined[key] = text

    variables = [*program.inputs, *program.outputs]
    features = {f.name: f for f in (*description.input, *description.output, *description.state)}
    for var, value in zip(variables, [*model.graph.inputs, *model.graph.outputs], strict=True):
        if var.name in features:  # An output that became state has none.
            features[var.name].shortDescription = value.doc_string or ""
    specs: list[TensorSpec] = [*input_specs(model), *output_specs(model)]
    pairs = list(zip(variables, specs, strict=True))
    saved = {spec.name: var.name for var, spec in pairs}
    describe_features(
        description, read_features(model), saved, {s.name: s.shape or () for s in specs}
    )
    source = {
        "names": program.renamed,
        "images": {
            var.name: asdict(spec.image) for var, spec in pairs[: len(program.inputs)] if spec.image
        },
        "types": {
            var.name: {"dtype": spec.dtype.name, "scalar": spec.shape == ()}
            for var, spec in pairs
            if var.op is None or var.op.op_type != "classify"
            if spec.shape == () or spec.dtype != mil.dtype(var)
        },
    }
    metadata.userDefined.update(ORIGIN.dump(source))
