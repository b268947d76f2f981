"""Which outputs make a detector, and which are refused."""

import numpy as np
import pytest
from detectors import (
    HEIGHT,
    NAMES,
    WIDTH,
    Heads,
    assert_detects,
    centred,
    picture,
    pixels,
    plain_suppression,
    run_onnx,
)
from PIL import Image

import normfold
from normfold import CoreMLOptions, ImageInput, NormfoldError, SizeRange

SIDES = np.array([WIDTH, HEIGHT] * 2)


def convert(source, family, names=NAMES, precision="fp32", image=None, check=True, **options):
    images = {"": image or ImageInput(scale=1 / 255)}
    app = CoreMLOptions(images, names, detector=family, **options)
    path = source.with_suffix(".mlpackage")
    report = normfold.convert(source, path, coreml=app, precision=precision, check=check)
    assert not check or report.outputs[0].parity.questions["translation"] == "passed"
    return normfold.load(path)


def with_raw_head(g):
    rows = g.join(g.boxes(), g.scores(1, 1), g.scores())
    head = next(node.output[0] for node in g.nodes if node.op_type == "Conv")
    return {"output": rows, "head": head}


# For each: the family, the outputs, and how the oracle reads them without their batch axis.
LAYOUTS = {
    "yolov8": (
        "yolov8",
        lambda g: {"output0": g.turn(g.join(g.boxes(), g.scores()))},
        lambda y: (y.T[:, 4:], y.T[:, :4] / SIDES),
    ),
    "yolov8 in rows and fractions": (
        "yolov8",
        lambda g: {"y": g.join(g.boxes(in_pixels=False), g.scores())},
        lambda y: (y[:, 4:], y[:, :4]),
    ),
    "yolov8 with separate corners": (
        "yolov8",
        lambda g: {"a": g.turn(g.scores()), "b": g.boxes(corners=True)},
        lambda a, b: (a.T, centred(b) / SIDES),
    ),
    "yolov5 with a raw head": (
        "yolov5",
        with_raw_head,
        lambda y, head: (y[:, 5:] * y[:, 4:5], y[:, :4] / SIDES),
    ),
    "yolov5 in three outputs": (
        "yolov5",
        lambda g: {"a": g.boxes(), "b": g.scores(1, 1), "c": g.scores()},
        lambda a, b, c: (b * c, a / SIDES),
    ),
    "ssd with four scores, under the names of a detector's outputs": (
        "ssd",
        lambda g: {"coordinates": g.boxes(True, False), "confidence": g.softmax()},
        lambda boxes, scores: (scores[:, 1:], centred(boxes)),
    ),
    "ssd with y first and its background last": (
        "ssd",
        lambda g: {"a": g.softmax(background=-1), "b": g.boxes(True, False, y_first=True)},
        lambda a, b: (a[:, :3], centred(b[:, [1, 0, 3, 2]])),
    ),
    "ssd joined, with its scores first": (
        "ssd",
        lambda g: {"y": g.join(g.softmax(), g.boxes(corners=True))},
        lambda y: (y[:, 1:4], centred(y[:, 4:]) / SIDES),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_finds_what_the_oracle_finds(tmp_path, layout):
    (family, build, read), g = LAYOUTS[layout], Heads()
    source = g.save(tmp_path / "a.onnx", **build(g))

    session, image = convert(source, family, check="y first" in layout), pixels(picture(1))

    scores, boxes = read(*(y[0] for y in run_onnx(source, image / 255)))
    assert_detects(session.run(image), plain_suppression(scores, boxes))
    assert session.classes == NAMES


def grid_less(g):
    """Three boxes for each cell of three grids, as YOLOv5's heads have them before decoding."""
    rows = g.op("Sigmoid", g.head(8))
    return {"y": g.op("Concat", *[rows] * 3, g.op("Slice", rows, [0], [60], [1]), axis=1)}


REFUSED = {
    "2 class names, but as yolov8, 'y' has scores for 3": (
        "yolov8", 2, lambda g: {"y": g.join(g.boxes(), g.scores())}),
    "would fit --detector yolov8": ("yolov5", 3, lambda g: {"y": g.join(g.boxes(), g.scores())}),
    "is the background. Give 3": ("ssd", 4, lambda g: {"boxes": g.boxes(), "s": g.softmax()}),
    "Use --detector ssd": (
        "yolov8", 3, lambda g: {"b": g.boxes(), "s": g.softmax(3, background=-1)}),
    "sum to 1, as ssd's do": ("yolov5", 3, lambda g: {"y": g.join(g.boxes(), g.softmax())}),
    "stand alone": ("yolov5", 2, lambda g: {"y": g.join(g.boxes(), g.scores(3, -12))}),
    "'output' have an objectness": ("ssd", 3, with_raw_head),
    "'y' have an objectness": (
        "yolov8", 4, lambda g: {"y": g.join(g.boxes(), g.scores(1, -12), g.scores())}),
    "raw logits": ("yolov8", 3, lambda g: {"y": g.join(g.boxes(), g.head(3))}),
    "'b' are not decoded": ("ssd", 2, lambda g: {"b": g.head(4), "s": g.softmax(3)}),
    "'cells' are not decoded": (
        "yolov8", 3, lambda g: {"cells": g.op("Div", g.boxes(), 8.0), "s": g.scores()}),
    "6 more numbers after its scores": (
        "yolov8", 3, lambda g: {"y": g.join(g.boxes(), g.scores(), g.head(6))}),
    "'marks' .* masks or keypoints": (
        "ssd", 2, lambda g: {"b": g.boxes(), "s": g.softmax(3), "marks": g.head(10)}),
    "heads before decoding": (
        "yolov5", 3, lambda g: {"y": g.op("Reshape", g.head(8), [1, 6, 10, 8])}),
}  # fmt: skip


@pytest.mark.parametrize("cause", REFUSED)
def test_what_does_not_fit_is_refused_with_the_cause(tmp_path, cause):
    (family, count, build), g = REFUSED[cause], Heads()
    source = g.save(tmp_path / "a.onnx", **build(g))

    with pytest.raises(NormfoldError, match=cause):
        convert(source, family, list("abcd"[:count]))
    assert not (tmp_path / "a.mlpackage").exists()


def test_offsets_within_cells_are_not_taken_for_fractions(tmp_path):
    g = Heads((64, 64))
    source = g.save(tmp_path / "a.onnx", **grid_less(g))

    with pytest.raises(NormfoldError, match="not decoded"):
        convert(source, "yolov5")


def test_small_boxes_far_from_the_origin_keep_their_size_in_float16(tmp_path):
    g = Heads((16, 1280))
    source = g.save(tmp_path / "a.onnx", b=g.boxes(corners=True, sizes=4.0), s=g.scores())
    session, image = (
        convert(source, "yolov8", precision="fp16", check=False),
        pixels(picture(2, (1280, 16))),
    )

    found = session.with_thresholds(iou=1, confidence=0).run(image)["coordinates"]

    boxes = centred(run_onnx(source, image / 255)[0][0])
    found = found * [1280, 16, 1280, 16]
    errors = abs(found[:, None] - boxes).max(axis=2).min(axis=1)
    assert session.half and len(found) == len(boxes)
    assert errors.max() < 0.05  # Float16 holds pixel 1,200 to within 0.5.


def test_pixels_become_fractions_at_each_flexible_size(tmp_path):
    g = Heads()
    boxes = g.op("Mul", g.op("Sigmoid", g.head(4, 2)), (40, 40, 20, 20))
    source = g.save(tmp_path / "a.onnx", [1, 3, "h", "w"], y=g.turn(g.join(boxes, g.scores())))
    sizes = [1, 3, SizeRange(32, 64, 48), SizeRange(32, 96, 48)]

    session, image = convert(source, "yolov8", ranges={"": sizes}), pixels(picture(3, (88, 40)))

    rows = run_onnx(source, image / 255)[0][0].T
    expected = plain_suppression(rows[:, 4:], rows[:, :4] / [88, 40, 88, 40])
    assert_detects(session.run(image), expected)


def test_a_trained_face_detector_finds_the_faces_that_its_source_does(tmp_path, shared_models):
    source = tmp_path / "face.onnx"
    source.write_bytes((shared_models / "ultraface" / "version-RFB-320.onnx").read_bytes())
    dog = Image.open(shared_models / "cifar10-bn" / "dog.png").convert("RGB")
    image, flags = pixels(dog.resize((320, 240))), ImageInput(1, [127], [128])
    scores, boxes = (y[0] for y in run_onnx(source, (image - 127) / 128))
    least = 0.9 * float(scores[:, 1].max())

    session = convert(source, "ssd", ["face"], None, flags, confidence_threshold=least)

    found, expected = (
        session.run(image),
        plain_suppression(scores[:, 1:], centred(boxes), least=least),
    )
    assert_detects(
        {name: rows[:1] for name, rows in found.items()}, [x[:1] for x in expected], 0.03
    )
