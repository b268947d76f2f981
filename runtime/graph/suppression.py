"""A detector's last stage, which keeps the best box of each cluster.

The stage is no part of the graph. A detector's first two outputs are its candidates: scores
[boxes, classes], and boxes [boxes, 4] as centre x, centre y, width and height. The stage's settings
travel in the model's metadata, so every pass and check works on all candidates, where no tie can
change a shape.
"""

import json
import math
from dataclasses import asdict, dataclass, replace

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import REAL, Array
from normfold.runtime.graph.builder import Builder
from normfold.runtime.graph.interface import TensorSpec, output_specs
from normfold.runtime.graph.values import extent
from normfold.runtime.graph.walk import values_of

SUPPRESSION_KEY = "normfold.suppression"

DETECTIONS = "detections"
"""The name of the axis along which the stage lists what it keeps."""

SAMPLE = "sample"
"""The array that says which picture each detection is from, where there are several."""


@dataclass(frozen=True)
class ThresholdInput:
    """The feature through which an app overrides a threshold."""

    name: str
    optional: bool = False
    description: str = ""


@dataclass(frozen=True)
class Suppression:
    """The stage returns from `least` to `most` rows, and fills up with zeros.

    `padding` has the labels of the columns of zeros that follow the real classes in the file. It is
    None until a writer has chosen them. With `doubles`, the file's arrays are float64.
    """

    iou_threshold: float = 0.45
    confidence_threshold: float = 0.25
    per_class: bool = True
    iou_input: ThresholdInput | None = ThresholdInput("iouThreshold")
    confidence_input: ThresholdInput | None = ThresholdInput("confidenceThreshold")
    least: int = 0
    most: int | None = None
    padding: list[str] | list[int] | None = None
    doubles: bool = False

    def __post_init__(self) -> None:
        iou, confidence = self.iou_threshold, self.confidence_threshold
        if not (isinstance(iou, REAL) and 0 <= iou <= 1):
            raise NormfoldError(f"The IoU threshold must be from 0 to 1, not {iou}.")
        if not (isinstance(confidence, REAL) and 0 <= confidence < math.inf):
            raise NormfoldError(f"The confidence threshold must be at least 0, not {confidence}.")
        object.__setattr__(self, "iou_threshold", float(iou))
        object.__setattr__(self, "confidence_threshold", float(confidence))

    def with_thresholds(self, iou: float | None, confidence: float | None) -> "Suppression":
        """None keeps a threshold."""
        return replace(
            self,
            iou_threshold=self.iou_threshold if iou is None else iou,
            confidence_threshold=self.confidence_threshold if confidence is None else confidence,
        )

    def overridden(self, iou: float | None, confidence: float | None) -> "Suppression":
        """As an app would set the thresholds, which takes an input for each."""
        if (iou is not None and not self.iou_input) or (
            confidence is not None and not self.confidence_input
        ):
            raise NormfoldError(
                "This detector has no input for that threshold; `convert` can change its default."
            )
        return self.with_thresholds(iou, confidence)

    def __str__(self) -> str:
        limit = "" if self.most is None else f", at most {self.most} boxes"
        limit += f", filled up to {self.least} rows" if self.least else ""
        return (
            f"confidence threshold {self.confidence_threshold:g}, IoU threshold "
            f"{self.iou_threshold:g} {'within each class' if self.per_class else 'across classes'}"
            + limit
        )


def suppression_of(model: ir.Model) -> Suppression | None:
    """None unless the model is a detector."""
    if (text := model.metadata_props.get(SUPPRESSION_KEY)) is None:
        return None
    facts = json.loads(text)
    for key in ("iou_input", "confidence_input"):
        facts[key] = facts[key] and ThresholdInput(**facts[key])
    return Suppression(**facts)


def mark_suppression(model: ir.Model, stage: Suppression) -> None:
    model.metadata_props[SUPPRESSION_KEY] = json.dumps(asdict(stage))


def detected_specs(model: ir.Model) -> list[TensorSpec]:
    """The outputs as a caller gets them: a detector's have a row for each detection."""
    specs = output_specs(model)
    for slot, value in enumerate(model.graph.outputs[: 2 if suppression_of(model) else 0]):
        specs[slot] = replace(specs[slot], shape=(DETECTIONS, extent(value, 1)))
    return specs


def overlaps(box: Array, boxes: Array, margin: float = 0.0) -> Array:
    """Intersection over union, of one box with many. `margin` widens each intersection."""
    low = np.maximum(box[:2] - box[2:] / 2, boxes[:, :2] - boxes[:, 2:] / 2)
    high = np.minimum(box[:2] + box[2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2)
    shared = np.maximum(high - low + margin, 0).prod(axis=1)
    union = box[2:].prod() + boxes[:, 2:].prod(axis=1) - shared
    return np.asarray(shared / np.maximum(union, np.finfo(np.float32).tiny))


def suppress(scores: Array, boxes: Array, stage: Suppression) -> tuple[Array, Array]:
    """The rows that the stage keeps, best first. A box counts for its highest score's class."""
    best, classes, wide = scores.max(axis=1), scores.argmax(axis=1), boxes.astype(np.float64)
    waiting = np.flatnonzero(best.astype(np.float64) >= stage.confidence_threshold)
    waiting = waiting[np.argsort(-best[waiting], kind="stable")]
    kept: list[int] = []
    while waiting.size and len(kept) != stage.most:
        top, waiting = waiting[0], waiting[1:]
        kept.append(top)
        close = np.minimum(overlaps(wide[top], wide[waiting]), 1) > stage.iou_threshold
        waiting = waiting[
            ~(close & (classes[waiting] == classes[top] if stage.per_class else True))
        ]
    filling = ((0, max(stage.least - len(kept), 0)), (0, 0))
    return np.pad(scores[kept], filling), np.pad(boxes[kept], filling)


def replace_candidates(b: Builder, made: dict[str, ir.Value]) -> None:
    """Make two values the first outputs, under these names. What held a name gives it up."""
    for value in list(values_of(b.graph)):
        if value.name in made and not value.is_graph_input():
            value.name = b.unique(f"{value.name}_source")
    for slot, (name, value) in enumerate(made.items()):
        value.name = name
        b.graph.outputs[slot] = value


def builder_at_end(model: ir.Model, scope: str) -> Builder:
    taken = [value.name for value in values_of(model.graph)]
    return Builder(model.graph, scope, taken=taken, inferring=True)


def suppress_in_graph(model: ir.Model) -> None:
    """Turn a detector's stage into nodes, with its default thresholds, for a format without one."""
    if (stage := suppression_of(model)) is None:
        return
    del model.metadata_props[SUPPRESSION_KEY]
    b, (scores, boxes) = builder_at_end(model, "suppression"), model.graph.outputs[:2]
    best = b.op("ReduceMax", scores, [1])
    rivals = best
    if stage.per_class:
        count = b.op("Squeeze", b.op("Shape", scores, start=1))
        columns = b.op("Range", np.array(0, np.int64), count, np.array(1, np.int64))
        rivals = b.op("Where", b.op("Equal", b.op("ArgMax", scores, axis=1), columns), best, -1.0)
    picks = b.op(
        "NonMaxSuppression",
        b.op("Unsqueeze", boxes, [0]),
        b.op("Unsqueeze", b.op("Transpose", rivals, perm=[1, 0]), [0]),
        [2**31 - 1],
        np.array([stage.iou_threshold], np.float32),
        # ONNX drops a score that equals the threshold, and Core ML keeps it.
        np.nextafter(np.array([stage.confidence_threshold], np.float32), np.float32(-1)),
        center_point_box=1,
    )
    rows = b.op("Gather", picks, np.array(2, np.int64), axis=1)
    count = b.op("Min", b.op("Shape", rows), [2**31 - 1 if stage.most is None else stage.most])
    ranks = [ir.Value(name=b.unique(f"suppression.{name}")) for name in ("best", "order")]
    b.node("TopK", [b.op("Gather", b.op("Squeeze", best, [1]), rows), count], ranks, ranks[0].name)
    rows = b.op("Gather", rows, ranks[1])
    made = {}
    for value in (scores, boxes):
        kept = b.op("Gather", value, rows)
        if stage.least:
            missing = b.op("Max", b.op("Sub", [stage.least], count), [0])
            kept = b.op("Pad", kept, b.op("Concat", [0, 0], missing, [0], axis=0))
        kept.shape = ir.Shape([DETECTIONS, value.shape[1] if value.shape else None])
        kept.doc_string, made[str(value.name)] = value.doc_string, kept
    replace_candidates(b, made)
