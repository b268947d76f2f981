"""How a network's own outputs become a detector's candidates, and the file's record of that."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.record import Record
from normfold.runtime.base.types import Array, Tensors
from normfold.runtime.graph.builder import Builder
from normfold.runtime.graph.edits import discard
from normfold.runtime.graph.interface import describe, output_specs
from normfold.runtime.graph.suppression import Suppression, builder_at_end, replace_candidates
from normfold.runtime.samples.fitting import channel_axis

CONFIDENCE, COORDINATES = "confidence", "coordinates"

DETECTOR = Record("normfold.detector", 1)


@dataclass(frozen=True)
class Columns:
    """Columns `start` to `stop` of an output that has `width` numbers for each box.

    A `transposed` output has the boxes along its last axis.
    """

    output: str
    width: int
    transposed: bool
    start: int
    stop: int

    def of(self, outputs: Tensors) -> Array:
        array = np.asarray(outputs[self.output], np.float64)
        table = (
            array.reshape(self.width, -1).T if self.transposed else array.reshape(-1, self.width)
        )
        return table[:, self.start : self.stop]


@dataclass(frozen=True)
class Decoding:
    """Boxes are two `corners`, or else a centre and a size; in `pixels`, or else in fractions of
    the picture. The class scores are multiplied by the `objectness`, if there is one."""

    family: str
    boxes: Columns
    scores: Columns
    objectness: Columns | None = None
    corners: bool = False
    pixels: bool = False
    y_first: bool = False

    @property
    def parts(self) -> list[Columns]:
        return [part for part in (self.boxes, self.scores, self.objectness) if part is not None]

    def __str__(self) -> str:
        form = "corners" if self.corners else "centre and size"
        return (
            f"boxes from '{self.boxes.output}' ({form}{', y before x' * self.y_first}, in "
            f"{'pixels' if self.pixels else 'fractions'}), and scores from '{self.scores.output}'"
            + ", times the objectness"
            * (self.objectness is not None)
        )


def decode(outputs: Tensors, decoding: Decoding, height: int, width: int) -> dict[str, Array]:
    """The candidates of one picture. It shares no formula with `add_decoding`, which it checks."""
    scores, boxes = decoding.scores.of(outputs), decoding.boxes.of(outputs)
    if decoding.objectness is not None:
        scores = scores * decoding.objectness.of(outputs)
    x, y, u, v = boxes.T
    if decoding.y_first:
        x, y, u, v = y, x, v, u
    if decoding.corners:
        x, y, u, v = (x + u) / 2, (y + v) / 2, u - x, v - y
    if decoding.pixels:
        x, y, u, v = x / width, y / height, u / width, v / height
    boxes = np.stack([x, y, u, v], axis=1)
    return {CONFIDENCE: scores.astype(np.float32), COORDINATES: boxes.astype(np.float32)}


def add_decoding(model: ir.Model, decoding: Decoding) -> None:
    """Replace a canonical model's outputs by the candidates."""
    graph, b = model.graph, builder_at_end(model, "decoding")
    old, tables = {str(value.name): value for value in graph.outputs}, {}
    for part in decoding.parts:
        if part.output not in tables:
            table = old[part.output]
            if table.dtype != ir.DataType.FLOAT:
                table = b.op("Cast", table, to=ir.DataType.FLOAT)
            if part.transposed:
                table = b.op("Reshape", table, [1, part.width, -1])
                tables[part.output] = b.op("Transpose", table, perm=[0, 2, 1])
            else:
                tables[part.output] = b.op("Reshape", table, [1, -1, part.width])

    def pick(part: Columns, start: int = 0, count: int | None = None) -> ir.Value:
        stop = part.stop if count is None else part.start + start + count
        return b.op("Slice", tables[part.output], [part.start + start], [stop], [2])

    scores = pick(decoding.scores)
    if decoding.objectness is not None:
        scores = b.op("Mul", scores, pick(decoding.objectness))
    boxes = pick(decoding.boxes)
    if decoding.corners:
        near, far = pick(decoding.boxes, 0, 2), pick(decoding.boxes, 2, 2)
        size = b.op("Sub", far, near)
        boxes = b.op("Concat", b.op("Add", near, b.op("Mul", size, 0.5)), size, axis=2)
    if decoding.y_first:
        boxes = b.op("Gather", boxes, [1, 0, 3, 2], axis=2)
    if decoding.pixels:
        boxes = b.op("Div", boxes, _sides(b, graph.inputs[0]))
    scores, boxes = b.op("Squeeze", scores, [0]), b.op("Squeeze", boxes, [0])
    scores.doc_string = "Boxes × the score of each class"
    boxes.doc_string = "Boxes × centre x, centre y, width and height, as fractions of the image"
    graph.outputs.clear()
    graph.outputs.extend([scores, boxes])
    replace_candidates(b, {CONFIDENCE: scores, COORDINATES: boxes})
    discard(old.values())


def _sides(b: Builder, picture: ir.Value) -> ir.Value:
    """Width, height, width, height. The picture's size may be flexible."""
    across = 2 if channel_axis(describe(picture)) == -1 else 3
    sides = b.op("Gather", b.op("Shape", picture), [across, across - 1] * 2)
    return b.op("Cast", sides, to=ir.DataType.FLOAT)


def fits(decoding: Decoding, model: ir.Model) -> bool:
    """Whether a model has the outputs that a decoding reads."""
    shapes = {spec.name: spec.shape for spec in output_specs(model)}
    return all(
        part.output in shapes
        and (
            part.width in (1, *(shape := shapes[part.output] or (None,)))
            or not all(isinstance(size, int) for size in shape)
        )
        for part in decoding.parts
    )


@dataclass(frozen=True)
class Conversion:
    """What a detector was converted with, so that a later check needs no flags."""

    decoding: Decoding
    classes: Sequence[str] | Sequence[int]
    stage: Suppression


def record_conversion(model: ir.Model, made: Conversion) -> None:
    settings = ("iou_threshold", "confidence_threshold", "per_class")
    facts = {"decoding": asdict(made.decoding), "classes": list(made.classes)}
    stage = {name: getattr(made.stage, name) for name in settings}
    model.metadata_props.update(DETECTOR.dump({**facts, "suppression": stage}))


def recorded_conversion(model: ir.Model) -> Conversion | None:
    return DETECTOR.load(model.metadata_props, _conversion)


def _conversion(facts: dict[str, Any]) -> Conversion:
    fields = dict(facts["decoding"])
    for name in ("boxes", "scores", "objectness"):
        if name != "objectness" or fields[name] is not None:
            fields[name] = part = Columns(**fields[name])
            if not 0 <= part.start < part.stop <= part.width:
                raise ValueError(name)
    try:
        stage = Suppression(**facts["suppression"])
    except NormfoldError as error:
        raise ValueError("suppression") from error
    return Conversion(Decoding(**fields), list(facts["classes"]), stage)
