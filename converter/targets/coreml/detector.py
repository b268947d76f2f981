"""The pipeline that Vision takes for a detector: the network, then a suppression stage."""

from typing import Any

import onnx_ir as ir

from normfold.runtime.formats.coreml import apple
from normfold.runtime.graph.interface import class_names, describe
from normfold.runtime.graph.suppression import (
    SUPPRESSION_KEY,
    Suppression,
    ThresholdInput,
    builder_at_end,
    replace_candidates,
)
from normfold.runtime.graph.values import extent


def network_stage(model: ir.Model, stage: Suppression) -> ir.Model:
    """A copy whose candidates are what the stage takes: float32, padded, and under other names."""
    network = model.clone()
    del network.metadata_props[SUPPRESSION_KEY]
    b = builder_at_end(network, "stage")
    made: dict[str, ir.Value] = {}
    for value, columns in zip(network.graph.outputs, (len(stage.padding or ()), 0), strict=False):
        name = b.unique("raw_coordinates" if made else "raw_confidence")
        if value.dtype != ir.DataType.FLOAT:
            value = b.op("Cast", value, to=ir.DataType.FLOAT)
        made[name] = b.op("Pad", value, [0, 0, 0, columns]) if columns else b.op("Identity", value)
    replace_candidates(b, made)
    return network


def as_pipeline(network: Any, model: ir.Model, stage: Suppression) -> Any:
    """`network` is the specification of `network_stage`'s model."""
    spec = apple.proto().Model_pb2.Model(specificationVersion=network.specificationVersion)
    whole = spec.description
    whole.metadata.CopyFrom(network.description.metadata)
    network.description.ClearField("metadata")
    whole.input.extend(network.description.input)
    spec.pipeline.models.append(network)
    last = spec.pipeline.models.add(specificationVersion=network.specificationVersion)
    spec.pipeline.names.extend(["network", "suppression"])

    nms, candidates = last.nonMaximumSuppression, network.description.output[:2]
    last.description.input.extend(candidates)
    widths = (extent(model.graph.outputs[0], 1) or 0) + len(stage.padding or ()), 4
    for value, source, width in zip(model.graph.outputs, candidates, widths, strict=False):
        name = describe(value).alias or value.name
        feature = last.description.output.add(name=name, shortDescription=value.doc_string or "")
        array = feature.type.multiArrayType
        array.dataType = source.type.multiArrayType.dataType
        most = -1 if stage.most is None else stage.most
        array.shapeRange.sizeRanges.add(lowerBound=stage.least, upperBound=most)
        array.shapeRange.sizeRanges.add(lowerBound=width, upperBound=width)
    whole.output.extend([*last.description.output, *network.description.output[2:]])
    nms.confidenceInputFeatureName, nms.coordinatesInputFeatureName = (f.name for f in candidates)
    nms.confidenceOutputFeatureName, nms.coordinatesOutputFeatureName = (
        feature.name for feature in last.description.output
    )

    nms.iouThreshold, nms.confidenceThreshold = stage.iou_threshold, stage.confidence_threshold
    nms.iouThresholdInputFeatureName = _add_threshold(
        spec,
        stage.iou_input,
        f"The most that two boxes may overlap (default: {nms.iouThreshold:g})",
    )
    nms.confidenceThresholdInputFeatureName = _add_threshold(
        spec,
        stage.confidence_input,
        f"The least score of a box (default: {nms.confidenceThreshold:g})",
    )
    nms.pickTop.perClass = stage.per_class
    if classes := class_names(model):
        labels = nms.stringClassLabels if isinstance(classes[0], str) else nms.int64ClassLabels
        labels.vector.extend([*classes, *(stage.padding or ())])
    return spec


def _add_threshold(spec: Any, given: ThresholdInput | None, text: str) -> str:
    """Only the pipeline's own feature may be optional, as in Turi Create's files."""
    if given is None:
        return ""
    inner = spec.pipeline.models[-1].description.input.add(name=given.name)
    inner.type.doubleType.SetInParent()
    outer = spec.description.input.add(name=given.name, type=inner.type)
    outer.shortDescription = given.description or f"(optional) {text}"
    outer.type.isOptional = given.optional
    return given.name
