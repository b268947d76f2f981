"""normfold's side of a detector on a Mac. The stand-in answers with the oracle's detections."""

import numpy as np
import pytest
from detectors import (
    NAMES,
    assert_detects,
    picture,
    pixels,
    plain_suppression,
    run_onnx,
    yolov8,
    yolov8_candidates,
)
from stand_in_mac import Mac

import normfold
from normfold import CoreMLOptions, ImageOptions


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    source, path = yolov8(folder / "a.onnx"), folder / "a.mlpackage"
    app, flags = CoreMLOptions(classes=NAMES, detector="yolov8"), ImageOptions(scale=1 / 255)
    normfold.convert(source, path, coreml=app, images=flags, check=False)
    return source, path


def oracle(source, image, *thresholds):
    return plain_suppression(*yolov8_candidates(run_onnx(source, pixels(image) / 255)), *thresholds)


@pytest.fixture
def mac(monkeypatch, tmp_path, written):
    def answer(image, **given):
        thresholds = given["iouThreshold"], given["confidenceThreshold"]
        assert all(type(number) is float for number in thresholds)
        scores, boxes = oracle(written[0], image, *thresholds)
        return {"confidence": np.pad(scores, ((0, 0), (0, 77))), "coordinates": mac.spoil(boxes)}

    mac = Mac(monkeypatch, tmp_path)
    mac.answer, mac.spoil = answer, lambda boxes: boxes
    return mac


def test_the_thresholds_go_to_core_ml_and_the_unused_classes_stay_there(mac, written):
    session, image = normfold.load(written[1]), picture(1)

    assert not session.emulated and [spec.name for spec in session.inputs] == ["image"]
    assert_detects(session.run(image), oracle(written[0], image))
    assert_detects(session.with_thresholds(iou=0.1).run(image), oracle(written[0], image, 0.1))
    assert session.with_thresholds(confidence=2).run(image)["confidence"].shape == (0, 3)


def test_the_check_finds_a_device_that_returns_wrong_boxes(mac, written):
    assert normfold.verify(*written, inputs=pixels(picture(1))).passed

    mac.spoil = lambda boxes: np.roll(boxes, 1, axis=1)
    parity = normfold.verify(*written, inputs=pixels(picture(1)))

    assert not parity.emulated and not parity.passed
    assert "no box like" in parity.reasons["precision"]
