"""Giving a package the features that an app expects, and saying where that cannot be."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from normfold.converter.passes.interface.classifier import find_segmenter
from normfold.converter.passes.interface.options import CoreMLOptions
from normfold.converter.targets.coreml import mil
from normfold.converter.targets.coreml.names import is_valid, valid_names
from normfold.runtime.formats.coreml import apple
from normfold.runtime.graph.features import Features, mark_features, read_features
from normfold.runtime.graph.interface import ALIAS_KEY, input_specs, mark_classes, output_specs
from normfold.runtime.graph.state import state_pairs
from normfold.runtime.graph.walk import values_of

PREVIEW_TYPE = "com.apple.coreml.model.preview.type"
PREVIEW_PARAMETERS = "com.apple.coreml.model.preview.params"


def fit_features(model: ir.Model, options: CoreMLOptions) -> list[str]:
    """Keep what can be kept of the source's interface. Returns notes on what an app will notice."""
    features, notes = read_features(model), []
    specs = {spec.name: spec for spec in (*input_specs(model), *output_specs(model))}
    state = {name for pair in state_pairs(model).items() for name in pair}
    arrays = [name for name in features.unbatched if name in specs and not specs[name].image]
    single = all((specs[name].shape or ())[:1] == (1,) for name in arrays)
    features.unbatched = [name for name in arrays if name not in state] if single else []
    if not single:
        notes.append("The arrays gain a batch axis, which the source leaves implied.")
    if options.version < mil.IOS16:
        features.halves = []
    if doubles := [f"'{name}'" for name in features.doubles if name in specs]:
        notes.append(
            f"A package has no arrays of doubles, so {', '.join(doubles)} will be float32; mind "
            "that if the app reads an array's memory directly."
        )
    for value in model.graph.outputs:
        if value.name == features.label:  # The source gave no scores, only the label.
            value.name = features.dictionary = f"{value.name}_probs"
    if (labels := find_segmenter(model, options)) is not None:
        mark_classes(model, labels)
        model.metadata_props[PREVIEW_TYPE] = "imageSegmenter"
        model.metadata_props[PREVIEW_PARAMETERS] = json.dumps({"labels": list(map(str, labels))})
    mark_features(model, features)
    return notes + _settle_names(model.graph)


def _settle_names(graph: ir.Graph) -> list[str]:
    ends = {
        value: value.metadata_props.get(ALIAS_KEY, value.name or "")
        for value in (*graph.inputs, *graph.outputs)
    }
    refused = {value: name for value, name in ends.items() if not is_valid(name)}
    taken = [value.name or "" for value in values_of(graph)]
    for value, name in zip(refused, valid_names(refused.values(), taken), strict=True):
        value.metadata_props[ALIAS_KEY] = name
    renames = [f"'{old}' is '{value.metadata_props[ALIAS_KEY]}'" for value, old in refused.items()]
    if not renames:
        return []
    return [f"Core ML forbids some names, so to an app {', '.join(renames)}; see --rename."]


def describe_features(
    description: Any,
    features: Features,
    saved: Mapping[str, str],
    shapes: Mapping[str, Sequence[Any]],
) -> None:
    """Mark optional inputs and image outputs. `saved` and `shapes` go by the tensors' own names."""
    types = {feature.name: feature.type for feature in (*description.input, *description.output)}
    known = apple.proto().FeatureTypes_pb2
    for feature in description.output:
        if feature.name == description.predictedFeatureName:
            feature.shortDescription = features.label_text
    for name, number in features.defaults.items():
        if (kind := types.get(saved.get(name, ""))) is not None and kind.HasField("multiArrayType"):
            kind.isOptional, array = True, kind.multiArrayType
            if array.dataType == known.ArrayFeatureType.INT32:
                array.intDefaultValue = int(number)
            else:
                array.floatDefaultValue = number
    for name, layout in features.pictures.items():
        image, sides = types[saved[name]].imageType, shapes[name][-2:]
        image.colorSpace = known.ImageFeatureType.ColorSpace.Value(layout)
        if all(isinstance(side, int) for side in sides):
            image.height, image.width = sides
        else:  # As coremltools does: with no range, Core ML gives an empty result.
            image.height = image.width = 1
            for extent in (image.imageSizeRange.heightRange, image.imageSizeRange.widthRange):
                extent.lowerBound, extent.upperBound = 1, -1
    for name in features.halves:
        if (kind := types.get(saved.get(name, ""))) is not None and kind.HasField("imageType"):
            kind.imageType.colorSpace = known.ImageFeatureType.GRAYSCALE_FLOAT16
