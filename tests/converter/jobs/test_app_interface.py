"""What an app sees: a package's own interface, image outputs, masks, probabilities and names."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from small_models import oracle, residual_net, save_text

import normfold
from normfold.runtime.formats.coreml.package import read_spec
from normfold.runtime.samples.photos import photo_like

PIXELS = photo_like(1, 3, 8, 12)
PICTURE = ["--image", "--scale", "1/255"]
STYLE = """(float[1,3,8,12] x) => (float[1,3,8,12] y) <float k = {%s}, float b = {%s}> {
    h = Mul(x, k)  g = Add(h, b)  y = %s(g) }"""
SEGMENTER = """(float[1,3,8,12] x) => (float[1,4,8,12] y)
    <float[4,3,1,1] w = {9,0,0, 0,9,0, 0,0,9, -9,0,0}, float[4] b = {0,0,0,7}> {
    y = Conv(x, w, b) }"""
TOKENS = """(float[batch,length] a, float[batch,length] b) => (float[batch,length] y) {
    y = Sub(a, b) }"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS[0].transpose(1, 2, 0).astype(np.uint8)).save("photo.png")
    Path("four.txt").write_text("red\ngreen\nblue\ndark\n")


@pytest.fixture
def convert(cli):
    def run(source, *flags):
        result = cli("convert", source, "-o", "m.mlpackage", *flags)
        assert result.exit_code == 0, result
        confirmed = PICTURE[1:] if "--image" in flags else []
        assert cli("verify", source, "m.mlpackage", *confirmed).exit_code == 0
        return read_spec(Path("m.mlpackage")).description

    return run


def interface(described):
    def facts(kind):
        sides = kind.imageType.height, kind.imageType.width, kind.imageType.colorSpace
        return kind.WhichOneof("Type"), kind.isOptional, list(kind.multiArrayType.shape), sides

    ends = [{f.name: facts(f.type) for f in side} for side in (described.input, described.output)]
    return ends, described.predictedFeatureName, described.predictedProbabilitiesName


@pytest.mark.parametrize("name", ["gesture", "encoder", "image2image"])
def test_an_apps_model_keeps_its_interface(shared_models, name):
    source = shared_models / "apps" / f"{name}.mlmodel"
    wanted = interface(read_spec(source).description)
    for path in (Path("once.mlpackage"), Path("twice.mlpackage")):
        normfold.convert(source, path, check=path.stem == "once")
        assert interface(read_spec(path).description) == wanted
        source = path


def test_an_optional_input_may_be_left_out(shared_models):
    session = normfold.load(shared_models / "apps" / "gesture.mlmodel")
    x, zeros = np.random.default_rng(0).standard_normal((3, 1, 20, 6)), np.zeros((3, 200))
    whole = session.run({"features": x, "hiddenIn": zeros, "cellIn": zeros})
    np.testing.assert_array_equal(session.run({"features": x})["hiddenOut"], whole["hiddenOut"])


def test_an_image_output_of_unknown_range_is_refused(cli):
    source = save_text("m.onnx", STYLE % (20, 400, "Identity"))
    result = cli("convert", source, "-o", "m.mlpackage", *PICTURE, "--image-output", "y")
    assert result.exit_code == 2 and "y=0..1" in result.stderr


def test_softmax_gives_probabilities_once(convert):
    source, x = residual_net("m.onnx"), np.ones((1, 4, 10, 10), np.float32)
    powers = np.exp(oracle(source, {"x": x})["y"])
    convert(source, "--softmax")
    normfold.convert("m.mlpackage", "again.onnx", softmax=True)
    for path in ("m.mlpackage", "again.onnx"):
        np.testing.assert_allclose(
            normfold.load(path).run(x)["y"], powers / powers.sum(), atol=3e-3
        )


def test_names_and_metadata(convert):
    Path("five.txt").write_text("a\nb\nc\nd\ne\n")
    np.savez("old.npz", x=np.ones((2, 4, 10, 10), np.float32))
    flags = "--rename x=grid --rename y=scores --rename classLabel=kind --classes five.txt"
    more = "--inputs old.npz -o o.onnx --meta author=Us --meta description=a=b --meta colour=red"
    described = convert(residual_net("m.onnx"), *flags.split(), *more.split())
    names = [feature.name for feature in (*described.input, *described.output)]
    assert names == ["grid", "kind", "classLabel_probs", "scores"]
    metadata = described.metadata
    assert (metadata.author, metadata.shortDescription) == ("Us", "a=b")
    assert metadata.userDefined["colour"] == "red"
    assert [value.name for value in onnx.load("o.onnx").graph.input] == ["grid"]
    assert list(normfold.load("m.mlpackage").run({"grid": np.load("old.npz")["x"]})) == ["scores"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rename z=q", "'a', 'b', 'y'"),
        ("--rename a=b", "of its own"),
        ("--size width=3", "no input has such a size"),
        ("--size batch=1..4", "every dynamic size"),
        ("--size length=3 --shape a=1,3", "another flag"),
        ("--meta normfold.pairing=1", "another key"),
        ("--size length=4 --image-output y", "height and width"),
    ],
)
def test_what_cannot_be_is_refused(cli, flags, message):
    result = cli("convert", save_text("m.onnx", TOKENS), "-o", "m.mlpackage", *flags.split())
    assert result.exit_code == 2 and message in result.stderr


def test_a_named_size_is_set_in_all_inputs(convert):
    source = save_text("m.onnx", TOKENS)
    assert [
        list(f.type.multiArrayType.shape) for f in convert(source, "--size", "length=7").input
    ] == [[1, 7]] * 2
    for feature in convert(source, "--size", "length=2..9").input:
        extent = feature.type.multiArrayType.shapeRange.sizeRanges[1]
        assert (extent.lowerBound, extent.upperBound) == (2, 9)


def test_a_forced_rename_is_in_the_summary():
    source = save_text("m.onnx", '(float[1,2] "in:0") => (float[1,2] "7") { "7" = Abs("in:0") }')
    report = normfold.convert(source, "m.mlpackage")
    assert any("'in:0' is 'in_0', '7' is 'var_7'" in note for note in report.notes)
    assert read_spec(Path("m.mlpackage")).description.output[0].name == "var_7"
