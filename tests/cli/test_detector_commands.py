"""A detector from the command line."""

import numpy as np
import pytest
from detectors import (
    HEIGHT,
    NAMES,
    WIDTH,
    assert_detects,
    picture,
    pixels,
    plain_suppression,
    run_onnx,
    yolov8,
    yolov8_candidates,
)
from PIL import Image

import normfold
from normfold import CoreMLOptions, ImageOptions


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    source, path = yolov8(folder / "a.onnx"), folder / "a.mlpackage"
    app, flags = CoreMLOptions(classes=NAMES, detector="yolov8"), ImageOptions(scale=1 / 255)
    normfold.convert(source, path, coreml=app, images=flags, precision="fp32", check=False)
    return source, path


def expected(source, image, **settings):
    return plain_suppression(*yolov8_candidates(run_onnx(source, pixels(image) / 255)), **settings)


def test_convert_takes_an_image_and_the_defaults_of_the_thresholds(cli, written, tmp_path):
    (names := tmp_path / "names.txt").write_text("\n".join(NAMES))
    command = (
        "convert",
        written[0],
        "-o",
        (path := tmp_path / "b.mlpackage"),
        "--detector",
        "yolov8",
    )

    assert "needs --classes" in cli(*command).stderr
    assert "--scale" in cli(*command, "--classes", names).stderr
    flags = "--classes", names, "--scale", "1/255", "--confidence-threshold", 0.4
    assert (done := cli(*command, *flags)).exit_code == 0
    assert "corners of small boxes" in " ".join(done.stdout.split())

    shown = cli("inspect", path).stdout
    assert "Detector: confidence threshold 0.4, IoU threshold 0.45" in shown
    assert "confidence: float32 [detections, 3]" in shown and "Classes: 3" in shown


def test_run_lists_and_saves_the_detections_of_each_picture(cli, written, tmp_path):
    (folder := tmp_path / "pictures").mkdir()
    for seed in range(2):
        picture(seed).save(folder / f"{seed}.png")
    command = "run", written[1], "--inputs", folder, "--iou-threshold", 0.2

    listed = cli(*command, "-o", tmp_path / "out.npz", "--json").json["detections"]

    saved = dict(np.load(tmp_path / "out.npz"))
    for seed in range(2):
        scores, boxes = wanted = expected(written[0], picture(seed), overlap=0.2)
        assert_detects({name: a[saved["sample"] == seed] for name, a in saved.items()}, wanted)
        own = [found for found in listed if found["file"] == f"{seed}.png"]
        assert [found["name"] for found in own] == [NAMES[row.argmax()] for row in scores]
        np.testing.assert_allclose([found["box"] for found in own], boxes, atol=1e-4)
    assert f"1.png: {len(scores)} detections" in cli(*command).stdout
    assert "No detections in 2 samples" in cli(*command, "--confidence-threshold", 2).stdout


def test_a_recording_of_several_pictures_is_replayed(written):
    images = np.concatenate([pixels(picture(seed)) for seed in range(2)])
    recording = normfold.load(written[1]).run(images)

    assert normfold.verify(written[1], inputs=images, expected=recording).passed
    recording["coordinates"][-1] += 0.1
    assert not normfold.verify(written[1], inputs=images, expected=recording).passed


def test_a_session_takes_a_pil_image(written):
    assert_detects(normfold.load(written[1]).run(picture(3)), expected(written[0], picture(3)))


@pytest.mark.parametrize("crop", [False, True])
def test_boxes_are_drawn_where_they_lie_on_the_whole_picture(cli, written, tmp_path, crop):
    """With a shorter side of 96, the model sees 80 x 48 from the middle of 160 x 96."""
    (whole := picture(1, (800, 480))).save(source := tmp_path / "in.png")
    command = "run", written[1], "--inputs", source, *(["--resize", 96] if crop else [])
    best = cli(*command, "--json").json["detections"][0]

    cli(*command, "--confidence-threshold", best["score"], "-o", tmp_path / "out.png")

    changed = (np.asarray(Image.open(tmp_path / "out.png")) != np.asarray(whole)).any(axis=2)
    (x, y, w, h), zoom = best["box"], 5 if crop else 10
    corners = np.clip([x - w / 2, y - h / 2, x + w / 2, y + h / 2], 0, 1) * ([WIDTH, HEIGHT] * 2)
    left, _, right, bottom = corners * zoom + ([200, 120] * 2 if crop else 0)
    last = np.flatnonzero(changed.any(axis=1))[-1]
    np.testing.assert_allclose(last, bottom, atol=2)
    np.testing.assert_allclose(np.flatnonzero(changed[last])[[0, -1]], [left, right], atol=2)
