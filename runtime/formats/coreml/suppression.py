"""Reading a pipeline that ends in a NonMaximumSuppression stage."""

from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.formats.coreml import features
from normfold.runtime.graph import values
from normfold.runtime.graph.edits import discard
from normfold.runtime.graph.interface import ALIAS_KEY, format_shape, mark_classes
from normfold.runtime.graph.suppression import (
    Suppression,
    ThresholdInput,
    builder_at_end,
    mark_suppression,
    replace_candidates,
)

KIND = "nonMaximumSuppression"


def _pipelines(spec: Any) -> Iterator[Any]:
    """The lists of stages that end the model, from the outermost in."""
    while spec.WhichOneof("Type") == "pipeline" and spec.pipeline.models:
        yield spec.pipeline.models
        spec = spec.pipeline.models[-1]


def ends_in_suppression(spec: Any) -> bool:
    return any(models[-1].WhichOneof("Type") == KIND for models in _pipelines(spec))


def read_detector(spec: Any, read: Callable[[Any], ir.Model]) -> ir.Model:
    """Takes the stage off `spec`, and has `read` make a graph of the rest."""
    *_, models = _pipelines(spec)
    last, whole = models.pop(), spec.description
    nms = last.nonMaximumSuppression
    sources = [nms.confidenceInputFeatureName, nms.coordinatesInputFeatureName]
    results = [nms.confidenceOutputFeatureName, nms.coordinatesOutputFeatureName]
    taken, given = (
        [_feature(side, name, "suppression stage") for name in names]
        for side, names in ((last.description.input, sources), (last.description.output, results))
    )
    listed = [_feature(whole.output, name, "pipeline") for name in results]
    texts = [feature.shortDescription for feature in listed]
    kinds = {features.enum_name(f.type.multiArrayType, "dataType") for f in (*taken, *given)}
    if kinds not in ({"DOUBLE"}, {"FLOAT32"}):
        raise NormfoldError(
            f"Its suppression stage has arrays of {' and '.join(sorted(kinds))}, but Core ML "
            "needs all four to be DOUBLE, or all FLOAT32."
        )
    iou, confidence = (
        _take_threshold(whole, last, name)
        for name in (nms.iouThresholdInputFeatureName, nms.confidenceThresholdInputFeatureName)
    )
    others = [feature for feature in whole.output if feature.name not in results]
    others = [type(feature).FromString(feature.SerializeToString()) for feature in others]
    del whole.output[:]
    whole.output.extend([*taken, *others])

    model = read(spec)
    labels = list(nms.stringClassLabels.vector) or list(nms.int64ClassLabels.vector)
    width = len(labels) or _columns(taken[0])
    count = _as_candidates(model, results, texts, width)
    padding = labels[count:] or list(range(count, width or count))
    if labels:
        mark_classes(model, labels[:count])
    # A NeuralNetwork needs no padding, so its lack says nothing of what a program should have.
    from_program = any(stage.HasField("mlProgram") for stage in spec.pipeline.models)
    stage = Suppression(
        nms.iouThreshold,
        nms.confidenceThreshold,
        nms.pickTop.perClass,
        iou,
        confidence,
        *_row_limits(given[0]),
        padding if from_program or padding else None,
        kinds == {"DOUBLE"},
    )
    mark_suppression(model, stage)
    return model


def _feature(listed: Any, name: str, owner: str) -> Any:
    for feature in listed:
        if feature.name == name:
            return feature
    raise NormfoldError(f"Its {owner} lacks the feature '{name}', which suppression needs.")


def _take_threshold(whole: Any, stage: Any, name: str) -> ThresholdInput | None:
    """Remove a threshold from the pipeline's inputs. The stage may name one that it lacks."""
    if all(feature.name != name for feature in stage.description.input):
        return None
    feature = _feature(whole.input, name, "pipeline")
    found = ThresholdInput(name, feature.type.isOptional, feature.shortDescription)
    whole.input.remove(feature)
    return found


def _columns(feature: Any) -> int | None:
    shape = feature.type.multiArrayType.shape
    return int(shape[1]) if len(shape) == 2 else None


def _row_limits(feature: Any) -> tuple[int, int | None]:
    array = feature.type.multiArrayType
    if array.shape:
        return array.shape[0], array.shape[0]
    for rows in array.shapeRange.sizeRanges[:1]:
        return rows.lowerBound, None if rows.upperBound < 0 else rows.upperBound
    return 0, None


def _as_candidates(model: ir.Model, names: list[str], texts: list[str], width: int | None) -> int:
    """Give the first two outputs two axes and the pipeline's names. Returns the real classes."""
    b, old = builder_at_end(model, "candidates"), list(model.graph.outputs[:2])
    made: dict[str, ir.Value] = {}
    rows = set()
    for value, name, text, columns in zip(old, names, texts, (width, 4), strict=True):
        shape = values.sizes(value) or ()
        columns = columns or (shape[-1] if shape else None)
        if columns is None or not _is_table(shape, columns):
            raise NormfoldError(
                f"Its suppression stage needs '{value.name}' as [boxes, {columns or 'classes'}], "
                f"but is given {format_shape(shape)}."
            )
        if not made:
            value, columns = _unpadded(value, columns)
        if value.dtype != ir.DataType.FLOAT:
            value = b.op("Cast", value, to=ir.DataType.FLOAT)
        flat = (values.sizes(value) or ())[1:] == (columns,)
        made[name] = b.op("Identity", value) if flat else b.op("Reshape", value, [-1, columns])
        made[name].doc_string = text or None
        rows.add(values.extent(made[name], 0))
    if len(rows - {None}) > 1:
        raise NormfoldError("Its suppression stage is given other numbers of scores than of boxes.")
    replace_candidates(b, made)
    for value in old:
        value.metadata_props.pop(ALIAS_KEY, None)
    discard(old)
    return values.extent(made[names[0]], 1) or 0


def _is_table(shape: tuple[int | None, ...], columns: int) -> bool:
    """Axes of size 1 aside. An unknown size may be any."""
    sides = [size for size in shape if size != 1]
    return (
        None in sides
        or (sides[-1:] == [columns] and len(sides) <= 2)
        or (columns == 1 >= len(sides))
    )


def _unpadded(scores: ir.Value, columns: int) -> tuple[ir.Value, int]:
    """The scores without the columns of zeros that a writer put after them."""
    node = values.maker(values.origin(scores, ("Cast", "Identity")))
    if node is None or values.op(node) != "Pad" or values.extent(scores, -1) != columns:
        return scores, columns
    pads, fill = values.ints(node, 1) or [0], values.operand(node, 2)
    zeros = fill is None or ((number := values.constant(fill)) is not None and not number.any())
    plain = values.attribute(node, "mode", "constant") == "constant" and len(node.inputs) < 4
    if zeros and plain and pads[-1] > 0 and not any(pads[:-1]):
        return values.operands(node)[0], columns - pads[-1]
    return scores, columns
