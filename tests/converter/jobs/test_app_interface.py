"""What an app sees: a package's own interface, image outputs, masks, probabilities and names."""

import json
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

    ends = [
        {f.name: (*facts(f.type), f.shortDescription) for f in side}
        for side in (described.input, described.output)
    ]
    return ends, described.predictedFeatureName, described.predictedProbabilitiesName


@pytest.mark.parametrize("name", ["gesture", "encoder", "image2image"])
def test_an_apps_model_keeps_its_interface(shared_models, name):
    source = shared_models / "apps" / f"{name}.mlmodel"
    wanted = interface(read_spec(source).description)
    for path in (Path("once.mlpackage"), Path("twice.mlpackage")):
        report = normfold.convert(source, path, check=path.stem == "once")
        assert not any("batch" in note for note in report.notes)
        assert interface(read_spec(path).description) == wanted
        source = path


def test_an_optional_input_may_be_left_out(shared_models):
    session = normfold.load(shared_models / "apps" / "gesture.mlmodel")
    x, zeros = np.random.default_rng(0).standard_normal((3, 1, 20, 6)), np.zeros((3, 200))
    whole = session.run({"features": x, "hiddenIn": zeros, "cellIn": zeros})
    np.testing.assert_array_equal(session.run({"features": x})["hiddenOut"], whole["hiddenOut"])


@pytest.mark.parametrize(
    ("k", "b", "last", "flag", "black", "white"),
    [
        (255, 0, "Identity", "y", 0, 255),
        (-1, 1, "Identity", "y", 0, 1),
        (2, -1, "Identity", "y", -1, 1),
        (4, -2, "Sigmoid", "y", 0, 1),
        (1, 0, "Tanh", "y", -1, 1),
        (20, 300, "Identity", "y=300..310", 300, 310),
    ],
)
def test_an_image_output_has_pixels_from_0_to_255(convert, cli, k, b, last, flag, black, white):
    source = save_text("m.onnx", STYLE % (k, b, last))
    [output] = convert(source, *PICTURE, "--image-output", flag, "--precision", "fp32").output
    assert (output.type.imageType.height, output.type.imageType.width) == (8, 12)
    assert cli("run", "m.mlpackage", "--inputs", "photo.png", "-o", "out.png").exit_code == 0
    y = oracle(source, {"x": PIXELS / 255})["y"][0].transpose(1, 2, 0)
    expected = np.clip(255 * (y - black) / (white - black), 0, 255)
    np.testing.assert_allclose(np.asarray(Image.open("out.png")), expected, atol=0.51)


def test_an_image_output_of_unknown_range_is_refused(cli):
    source = save_text("m.onnx", STYLE % (20, 400, "Identity"))
    result = cli("convert", source, "-o", "m.mlpackage", *PICTURE, "--image-output", "y")
    assert result.exit_code == 2 and "y=0..1" in result.stderr


@pytest.mark.parametrize("flags", [[], ["--image-output", "y"], ["--softmax"]])
def test_a_segmenter_has_its_preview_and_gives_a_mask(convert, cli, flags):
    source = save_text("m.onnx", SEGMENTER)
    described = convert(source, *PICTURE, "--classes", "four.txt", "--precision", "fp32", *flags)
    preview = {k.split(".")[-1]: v for k, v in described.metadata.userDefined.items()}
    assert preview["type"] == "imageSegmenter" and not described.predictedFeatureName
    assert json.loads(preview["params"])["labels"] == ["red", "green", "blue", "dark"]
    assert cli("run", "m.mlpackage", "--inputs", "photo.png", "-o", "out.png").exit_code == 0
    expected = oracle(source, {"x": PIXELS / 255})["y"][0].argmax(0)
    assert len(np.unique(expected)) > 1
    assert np.mean(np.asarray(Image.open("out.png")) == expected) > 0.95  # Equal channels tie.


def test_each_sample_gets_a_picture_and_no_input_is_replaced(cli):
    normfold.convert(save_text("m.onnx", STYLE % (1, 0, "Tanh")), "o.onnx", image_outputs=["y"])
    np.save("x.npy", np.concatenate([PIXELS, PIXELS * 0]))
    assert cli("run", "o.onnx", "--inputs", "x.npy", "-o", "out.png").exit_code == 0
    assert set(np.unique(Image.open("out-2.png"))) == {128}
    Path("in").mkdir()
    for name in ("a", "b-2"):
        Image.open("photo.png").save(f"in/{name}.png")
    before = Path("in/b-2.png").read_bytes()
    assert cli("run", "o.onnx", "--inputs", "in", "-o", "in/b.png").exit_code == 2
    assert Path("in/b-2.png").read_bytes() == before and not Path("in/b.png").exists()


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
    assert len(repr(report)) < 600 and len(repr(normfold.load("m.mlpackage"))) < 200


def test_inspect_shows_what_an_app_sees(cli, shared_models):
    shown = " ".join(cli("inspect", shared_models / "apps" / "gesture.mlmodel").stdout.split())
    assert "input hiddenIn double array [200], optional" in shown
    assert "output activityProbability dictionary of string to double" in shown
