"""The pipeline that is written, its check, and the pipelines of other tools."""

import json
import shutil

import numpy as np
import pytest
from coreml_files import ct, mb, program, save_converted, save_spec
from detectors import (
    BOXES,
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

import normfold
from normfold import CoreMLOptions, ImageOptions, NormfoldError
from normfold.converter.parity.detections import misdetection
from normfold.converter.passes.interface import decoding, detector
from normfold.converter.pipeline import detectors
from normfold.runtime.formats.coreml import package
from normfold.runtime.graph.suppression import Suppression, suppress

ARRAY = ct.proto.FeatureTypes_pb2.ArrayFeatureType


def convert(source, path, **keywords):
    app = CoreMLOptions(classes=NAMES, detector="yolov8", iou_threshold=0.3)
    flags = ImageOptions(scale=1 / 255)
    return normfold.convert(source, path, coreml=app, images=flags, **keywords)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    source, path = yolov8(folder / "a.onnx"), folder / "a.mlpackage"
    convert(source, path, precision="fp32")
    return source, path


def expected(source, image, **settings):
    candidates = yolov8_candidates(run_onnx(source, image / 255))
    return plain_suppression(*candidates, **{"overlap": 0.3} | settings)


def test_the_pipeline_keeps_the_rules_of_apples_validators(written):
    spec = ct.models.MLModel(str(written[1]), skip_model_load=True).get_spec()
    network, stage = spec.pipeline.models
    nms, known = stage.nonMaximumSuppression, {f.name: f.type for f in spec.description.input}

    assert [kind.WhichOneof("Type") for kind in known.values()] == [
        "imageType",
        *["doubleType"] * 2,
    ]
    for model in (network, stage):
        assert all(known[f.name] == f.type for f in model.description.input)
        known |= {f.name: f.type for f in model.description.output}
    assert [(f.name, f.type) for f in spec.description.output] == [
        (name, known[name]) for name in ("confidence", "coordinates")
    ]
    assert [f.name for f in stage.description.input] == [
        nms.confidenceInputFeatureName, nms.coordinatesInputFeatureName,
        nms.iouThresholdInputFeatureName, nms.confidenceThresholdInputFeatureName,
    ]  # fmt: skip
    assert [f.name for f in stage.description.input[2:]] == ["iouThreshold", "confidenceThreshold"]
    for given, result, width in zip(
        stage.description.input, stage.description.output, (80, 4), strict=False
    ):
        given, result = given.type.multiArrayType, result.type.multiArrayType
        ranges = [(size.lowerBound, size.upperBound) for size in result.shapeRange.sizeRanges]
        assert given.dataType == result.dataType == ARRAY.FLOAT32
        assert (list(given.shape), list(result.shape)) == ([BOXES, width], [])
        assert ranges == [(0, -1), (width, width)]
    assert (nms.iouThreshold, nms.confidenceThreshold, nms.pickTop.perClass) == (0.3, 0.25, True)
    labels = list(nms.stringClassLabels.vector)
    assert labels[:3] == NAMES and len(set(labels)) == 80


def test_thresholds_change_without_loading_again(written):
    session, image = normfold.load(written[1]), pixels(picture(4))

    strict = session.with_thresholds(iou=0.1).with_thresholds(confidence=0.5)

    assert_detects(strict.run(image), expected(written[0], image, overlap=0.1, least=0.5))
    assert_detects(session.run(image), expected(written[0], image))
    assert session.with_thresholds(confidence=2).run(image)["confidence"].shape == (0, 3)
    with pytest.raises(NormfoldError, match="from 0 to 1"):
        session.with_thresholds(iou=45)


def test_several_pictures_give_one_list_with_the_sample_of_each_row(written):
    images = np.concatenate([pixels(picture(seed)) for seed in range(3)])

    found = normfold.load(written[1]).run(images)

    for sample, image in enumerate(images):
        own = {name: rows[found["sample"] == sample] for name, rows in found.items()}
        assert_detects(own, expected(written[0], image[None]))


def spoil_record(spec):
    facts = json.loads(spec.description.metadata.userDefined["normfold.detector"])
    facts["decoding"]["corners"] = True
    spec.description.metadata.userDefined["normfold.detector"] = json.dumps(facts)


def stage_of(spec):
    return spec.pipeline.models[-1].nonMaximumSuppression


def swap_thresholds(spec):
    stage_of(spec).iouThresholdInputFeatureName = "confidenceThreshold"
    stage_of(spec).confidenceThresholdInputFeatureName = "iouThreshold"


SPOILERS = {
    "IoU threshold 0.9": lambda spec: setattr(stage_of(spec), "iouThreshold", 0.9),
    "confidence threshold 0.5": lambda spec: setattr(stage_of(spec), "confidenceThreshold", 0.5),
    "across classes": lambda spec: setattr(stage_of(spec).pickTop, "perClass", False),
    "class names": lambda spec: stage_of(spec).stringClassLabels.vector.reverse(),
    "inputs for the IoU": swap_thresholds,
    "differs": spoil_record,
}


def test_verify_needs_no_flags(written):
    parity = normfold.verify(*written, inputs=pixels(picture(5)))

    assert parity.passed
    assert parity.questions["translation"] == parity.questions["precision"] == "passed"


@pytest.mark.parametrize("reason", SPOILERS)
def test_verify_finds_a_changed_stage(written, tmp_path, reason):
    path = shutil.copytree(written[1], tmp_path / "b.mlpackage")
    SPOILERS[reason](spec := package.read_spec(path))
    package.write_spec(path, spec)

    parity = normfold.verify(written[0], path)

    assert not parity.passed and reason in " ".join(parity.reasons.values())


def test_a_fault_in_the_decoding_graph_cannot_hide_in_the_reference(written, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_sides", lambda b, picture: np.float32([HEIGHT, WIDTH] * 2))
    assert detector.add_decoding is detectors.add_decoding

    with pytest.raises(normfold.ParityError, match="coordinates"):
        convert(written[0], tmp_path / "b.mlpackage")


@pytest.mark.parametrize("per_class", [True, False])
def test_suppression_agrees_with_the_oracle_and_its_judge_with_neither_fault(per_class):
    rng, stage = np.random.default_rng(0), Suppression(0.3, 0.5, per_class)
    for _ in range(10):
        scores, boxes = rng.random((60, 3)), rng.uniform(0.1, 0.6, (60, 4))
        kept = suppress(scores, boxes, stage)
        np.testing.assert_array_equal(
            np.hstack(kept), np.hstack(plain_suppression(scores, boxes, 0.3, 0.5, per_class))
        )

        def judged(*rows, candidates=(scores, boxes)):
            return misdetection(list(candidates), list(rows), stage, [1e-3, 1e-3])

        assert judged(*kept) is None
        assert "not detected" in judged(kept[0][1:], kept[1][1:])
        assert "no box like" in judged(kept[0], kept[1] + 0.01)
        assert "suppressed" in judged(*(np.vstack([rows, rows[:1]]) for rows in kept))


WEIGHT = np.random.default_rng(0).standard_normal((7, 3, 8, 8)).astype(np.float32) / 4


def foreign_candidates(image):
    cells = (image[0] / 255 - 0.5).reshape(3, HEIGHT // 8, 8, WIDTH // 8, 8)
    rows = 1 / (1 + np.exp(-np.einsum("cyixj,ocij->yxo", cells, WEIGHT).reshape(BOXES, 7)))
    return rows[:, 4:], rows[:, :4]


def pipeline(network, labels, kind, names, optional=False, per_class=True):
    """As both tools build it: the stage repeats the descriptions of the network's outputs."""
    stage = ct.proto.Model_pb2.Model(specificationVersion=network.specificationVersion)
    nms = stage.nonMaximumSuppression
    for feature, name, width in zip(
        network.description.output, names, (len(labels), 4), strict=False
    ):
        feature.type.multiArrayType.dataType = kind
        feature.type.multiArrayType.shape[:] = [BOXES, width]
        stage.description.input.append(feature)
        array = stage.description.output.add(name=name).type.multiArrayType
        array.dataType = kind
        array.shapeRange.sizeRanges.add(upperBound=-1)
        array.shapeRange.sizeRanges.add(lowerBound=width, upperBound=width)
    for name in names[2:]:
        stage.description.input.add(name=name).type.doubleType.SetInParent()
    nms.confidenceInputFeatureName = network.description.output[0].name
    nms.coordinatesInputFeatureName = network.description.output[1].name
    nms.confidenceOutputFeatureName, nms.coordinatesOutputFeatureName = names[:2]
    nms.iouThresholdInputFeatureName, nms.confidenceThresholdInputFeatureName = names[2:]
    nms.iouThreshold, nms.confidenceThreshold, nms.pickTop.perClass = 0.4, 0.6, per_class
    nms.stringClassLabels.vector.extend(labels)
    spec = ct.proto.Model_pb2.Model(specificationVersion=network.specificationVersion)
    spec.description.input.extend([*network.description.input, *stage.description.input[2:]])
    for feature in spec.description.input[1:]:
        feature.type.isOptional = optional
    spec.description.output.extend(stage.description.output)
    spec.pipeline.models.extend([network, stage])
    return spec


def as_ultralytics(path):
    padding, system = (77, "iOS15") if path.suffix == ".mlpackage" else (0, "iOS14")

    def build(image):
        y = mb.sigmoid(x=mb.conv(x=image, weight=WEIGHT, strides=[8, 8]))
        rows = mb.transpose(x=mb.reshape(x=y, shape=[7, BOXES]), perm=[1, 0])
        boxes, scores = mb.split(x=rows, split_sizes=[4, 3], axis=1)
        return mb.pad(x=scores, pad=[0, 0, 0, padding]) if padding else scores, boxes

    image = ct.ImageType("image", (1, 3, HEIGHT, WIDTH), scale=1 / 255, bias=[-0.5] * 3)
    save_converted(
        path, program(build, {"image": image.shape.shape}, "iOS15"), system, inputs=[image]
    )
    labels = NAMES + [str(index) for index in range(3, 3 + padding)]
    names = ["confidence", "coordinates", "iouThreshold", "confidenceThreshold"]
    spec = pipeline(package.read_spec(path), labels, ARRAY.FLOAT32, names)
    package.spec_file(path).write_bytes(spec.SerializeToString())
    return names, True


def as_turi_create(path):
    """The oldest kind of network, with arrays of doubles, optional thresholds and other names."""
    given = [("image", ct.models.datatypes.Array(3, HEIGHT, WIDTH))]
    b = ct.models.neural_network.NeuralNetworkBuilder(given, [("raw_s", None), ("raw_b", None)])
    kernel = WEIGHT.transpose(2, 3, 1, 0)
    b.add_convolution(
        "c", 3, 7, 8, 8, 8, 8, "valid", 1, kernel, None, False, False, None, "image", "c"
    )
    b.add_activation("s", "SIGMOID", "c", "s")
    b.add_reshape("r", "s", "r", (1, 7, BOXES, 1), 0)
    b.add_permute("p", (0, 2, 1, 3), "r", "p")
    b.add_slice("raw_b", "p", "raw_b", "height", 0, 4)
    b.add_slice("raw_s", "p", "raw_s", "height", 4, 7)
    biases = {f"{colour}_bias": -0.5 for colour in ("red", "green", "blue")}
    b.set_pre_processing_parameters(["image"], image_scale=1 / 255, **biases)
    names = ["likelihood", "places", "overlap", "least"]
    save_spec(path, pipeline(b.spec, NAMES, ARRAY.DOUBLE, names, optional=True, per_class=False))
    return names, False


def features(path):
    described = package.read_spec(path).description
    listed = [*described.input, *described.output]
    return [(f.name, f.type.WhichOneof("Type"), f.type.isOptional) for f in listed]


@pytest.mark.parametrize(
    ("save", "suffix"),
    [(as_ultralytics, ".mlpackage"), (as_ultralytics, ".mlmodel"), (as_turi_create, ".mlmodel")],
)
def test_another_tools_pipeline_runs_and_stays_a_pipeline(tmp_path, save, suffix):
    source, again, plain = (tmp_path / n for n in (f"a{suffix}", "b.mlpackage", "c.onnx"))
    (names, per_class), image = save(source), pixels(picture(6))
    wanted = plain_suppression(*foreign_candidates(image), 0.4, 0.6, per_class)

    report = normfold.convert(source, again, plain, precision="fp32", inputs=image)

    for path in (source, again):
        assert_detects(normfold.load(path).run(image), wanted, names=names[:2])
        assert normfold.load(path).classes == NAMES
    assert_detects(dict(zip(names, run_onnx(plain, image), strict=False)), wanted, names=names[:2])
    assert features(again) == features(source)
    assert set(report.outputs[0].parity.questions.values()) == {"passed"}


def test_a_second_conversion_can_still_be_verified_against_the_first_source(written, tmp_path):
    path = tmp_path / "b.mlpackage"

    normfold.convert(written[1], path, coreml=CoreMLOptions(confidence_threshold=0.6))

    assert normfold.load(path).suppression.confidence_threshold == 0.6
    assert normfold.verify(written[0], path).passed
    assert not normfold.verify(written[1], path).passed


def test_a_pipeline_with_no_record_is_verified_but_its_settings_are_not(written, tmp_path):
    path = shutil.copytree(written[1], tmp_path / "b.mlpackage")
    del (spec := package.read_spec(path)).description.metadata.userDefined["normfold.detector"]
    package.write_spec(path, spec)

    parity = normfold.verify(written[0], path)

    assert parity.questions["translation"] == "passed"
    assert "nothing confirms the suppression" in parity.reasons["interface"]
