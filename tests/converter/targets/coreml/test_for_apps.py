"""Image inputs, classifiers, flexible shapes, the minimum OS and metadata, through the commands."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from PIL import Image
from written_packages import noise, op_types, oracle, parse

import normfold
from normfold.runtime.formats.coreml.package import read_spec

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
NORMALISED = ("--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225")
CLASSES = ["cat", "sea lion", "Bär", "dog"]


def network(shape="n,3,8,10", channels=3, last=False, pad=0, more_inputs=""):
    model = parse(f"""(float[{shape}] x {more_inputs}) => (float[n,4] y) {{
        first = Transpose<perm = {[0, 3, 1, 2] if last else [0, 1, 2, 3]}>(x)
        convolved = Conv<pads = {[pad] * 4}>(first, w)
        normalised = BatchNormalization(convolved, gamma, beta, mean, variance)
        active = Tanh(normalised) pooled = GlobalAveragePool(active) flat = Flatten(pooled)
        y = Softmax(flat) }}""")
    gamma, beta, mean, deviation = noise(4, 4, seed=1)
    arrays = {"gamma": gamma, "beta": beta, "mean": mean, "variance": 1 + deviation**2}
    for name, array in {"w": noise(4, channels, 3, 3) / 3, **arrays}.items():
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


@pytest.fixture
def convert(cli, tmp_path, monkeypatch):
    """Converts m.onnx to m.mlpackage, in a folder of their own."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "classes.txt").write_text("\n".join(CLASSES), "utf-8")

    def run(model, *flags, exit_code=0):
        onnx.save(model, "m.onnx")
        result = cli("convert", "m.onnx", "-o", "m.mlpackage", *flags)
        assert result.exit_code == exit_code, result
        assert (tmp_path / "m.mlpackage").exists() == (exit_code == 0)
        return " ".join(result.stderr.split()) if exit_code else read_spec(tmp_path / "m.mlpackage")

    return run


def run_package(cli, inputs):
    result = cli("run", "m.mlpackage", "--inputs", inputs, "-o", "y.npz", "--json")
    assert result.exit_code == 0, result
    return np.load("y.npz")["y"], result.json


def photo(height=8, width=10, channels=3):
    """Saves photo.png, whose channels differ in brightness, and returns its pixels."""
    levels = np.random.default_rng(0).integers(0, 86, (height, width, channels))
    pixels = (levels * np.arange(3, 3 - channels, -1)).astype(np.uint8)
    Image.fromarray(pixels.squeeze()).save("photo.png")
    return pixels[None].astype(np.float64)


@pytest.mark.parametrize(
    ("colours", "last", "pad"),
    [("RGB", False, 1), ("RGB", True, 0), ("BGR", False, 0), ("BGR", True, 1),
     ("GRAYSCALE", False, 0), ("GRAYSCALE", True, 1)],
)  # fmt: skip
def test_an_image_input_takes_a_photo_as_it_is(convert, cli, colours, last, pad):
    channels = 1 if colours == "GRAYSCALE" else 3
    model = network(f"n,8,10,{channels}" if last else f"n,{channels},8,10", channels, last, pad)
    flags = NORMALISED if channels == 3 else ("--mean", MEAN[0], "--std", STD[0])
    spec = convert(model, "--image", *flags, *["--bgr"] * (colours == "BGR"))

    image = spec.description.input[0].type.imageType
    assert (image.height, image.width) == (8, 10)
    assert image.ColorSpace.Name(image.colorSpace) == colours
    pixels = photo(channels=channels)[..., :: -1 if colours == "BGR" else 1]
    x = ((pixels / 255 - MEAN[:channels]) / STD[:channels]).astype(np.float32)
    [expected] = oracle(model, {"x": x if last else x.transpose(0, 3, 1, 2)})
    np.testing.assert_allclose(run_package(cli, "photo.png")[0], expected, atol=2e-3)
    assert cli("verify", "m.onnx", "m.mlpackage", "--inputs", "photo.png").exit_code == 0


def test_preprocessing_folds_into_a_first_convolution_without_padding(convert, tmp_path):
    convert(network("n,8,10,3", last=True), "--image", *NORMALISED, "--precision", "fp32")
    assert op_types(tmp_path / "m.mlpackage")[:2] == ["conv", "tanh"]


def test_a_network_that_takes_bytes_gets_its_pixels_unscaled(convert, cli):
    convert(parse("(uint8[1,8,10,3] x) => (float[] y) { y = Cast<to = 1>(x) }"), "--image")
    pixels = photo()
    np.testing.assert_array_equal(run_package(cli, "photo.png")[0], pixels)


def test_one_of_several_inputs_can_be_an_image(convert):
    model = network(more_inputs=", float[2] other")
    assert "tell --image" in convert(model, "--image", exit_code=2)
    inputs = convert(model, "--image-input", "x", "--scale", "1/255").description.input
    assert [f.type.WhichOneof("Type") for f in inputs] == ["imageType", "multiArrayType"]


def test_a_classifier_names_its_classes(convert, cli):
    model = network()
    described = convert(
        model, "--image", "--scale", "1/255", "--classes", "classes.txt"
    ).description
    assert described.predictedFeatureName == "classLabel"
    assert described.predictedProbabilitiesName == "classLabel_probs"
    assert {f.name: f.type.WhichOneof("Type") for f in described.output} == {
        "classLabel": "stringType",
        "classLabel_probs": "dictionaryType",
        "y": "multiArrayType",
    }
    [expected] = oracle(model, {"x": np.float32(photo().transpose(0, 3, 1, 2) / 255)})
    [row] = run_package(cli, "photo.png")[1]["top"]
    assert row["classes"][0]["name"] == CLASSES[expected.argmax()]
    assert cli("verify", "m.onnx", "m.mlpackage", "--scale", "1/255").exit_code == 0


def test_classify_is_the_last_op_even_with_an_unused_input(convert, tmp_path):
    convert(network(more_inputs=", float[2] unused"), "--classes", "classes.txt")
    assert op_types(tmp_path / "m.mlpackage")[-1] == "classify"


def test_a_package_keeps_its_image_and_classes_when_converted_again(convert, cli, tmp_path):
    first = convert(network(), "--image", *NORMALISED, "--classes", "classes.txt").description
    assert cli("convert", "m.mlpackage", "-o", "again.mlpackage").exit_code == 0
    second = read_spec(tmp_path / "again.mlpackage").description
    assert (second.input, second.output) == (first.input, first.output)
    assert cli("verify", "m.onnx", "again.mlpackage").exit_code == 0


def runs_only_at(cli, model, allowed, refused):
    for shape in allowed:
        np.save("x.npy", x := noise(*shape))
        [expected] = oracle(model, {"x": x})
        np.testing.assert_allclose(run_package(cli, "x.npy")[0], expected, atol=2e-3)
    np.save("x.npy", noise(*refused))
    assert cli("run", "m.mlpackage", "--inputs", "x.npy").exit_code == 2
    assert cli("verify", "m.onnx", "m.mlpackage").exit_code == 0


def test_enumerated_shapes(convert, cli):
    model = network("n,3,h,w")
    spec = convert(model, "--enumerate", "1,3,12,9", "--enumerate", "1,3,6,7")
    array = spec.description.input[0].type.multiArrayType
    assert array.shape == [1, 3, 12, 9]
    assert sorted(s.shape[:] for s in array.enumeratedShapes.shapes) == [[1, 3, 6, 7], array.shape]
    runs_only_at(cli, model, [(1, 3, 6, 7), (3, 3, 12, 9)], (1, 3, 12, 7))


def test_ranged_shapes(convert, cli):
    model = network("n,3,h,w")
    spec = convert(model, "--range", "1..4,3,5..8..20,6..16")
    array = spec.description.input[0].type.multiArrayType
    assert array.shape == [1, 3, 8, 6]
    bounds = [(r.lowerBound, r.upperBound) for r in array.shapeRange.sizeRanges]
    assert bounds == [(1, 4), (3, 3), (5, 20), (6, 16)]
    runs_only_at(cli, model, [(1, 3, 5, 16), (9, 3, 20, 7)], (1, 3, 21, 7))


def test_shapes_that_the_network_cannot_take_are_not_promised(convert, cli):
    model = parse("""(float[1,3,t] x) => (float[] y) {
        small = MaxPool<kernel_shape = [2], strides = [2]>(x)
        twice = Concat<axis = 2>(small, small) y = Add(x, twice) }""")
    for flags in ("--enumerate 1,3,4 --enumerate 1,3,5", "--range 1,3,5..8"):
        assert "cannot take [1, 3, 5]" in convert(model, *flags.split(), exit_code=2)
    result = cli("convert", "m.onnx", "-o", "m.mlpackage", "--range", "1,3,5..6..8")
    assert result.exit_code == 0 and "The range includes [1, 3, 5]" in result.stdout


def test_classes_may_be_an_array_of_numbers(tmp_path):
    onnx.save(network(), source := tmp_path / "m.onnx")
    options = normfold.CoreMLOptions(classes=np.array([7, 3, 9, 1]))
    normfold.convert(source, package := tmp_path / "m.mlpackage", coreml=options)
    assert read_spec(package).description.output[0].type.HasField("int64Type")
    assert normfold.load(package).classes == [7, 3, 9, 1]


@pytest.mark.parametrize(
    "flags",
    ["--enumerate 1,3,8,10 --enumerate 1,3,12,6", "--enumerate 1,8,10,3 --enumerate 1,12,6,3",
     "--range 1,8..12,6..10..10,3"],
)  # fmt: skip
def test_a_channels_last_image_of_flexible_size(convert, cli, flags):
    model = network("n,h,w,3", last=True)
    spec = convert(model, "--image", "--scale", "1/255", "--classes", "classes.txt", *flags.split())
    image = spec.description.input[0].type.imageType
    assert (image.height, image.width) == (8, 10)
    [expected] = oracle(model, {"x": np.float32(photo(12, 6) / 255)})
    np.testing.assert_allclose(run_package(cli, "photo.png")[0], expected, atol=2e-3)


@pytest.mark.parametrize(
    ("name", "version"), [("iOS15", 6), ("macOS13", 7), ("ios17", 8), ("iOS18", 9), ("iOS26", 10)]
)
def test_the_minimum_os_sets_the_format_and_the_opset(convert, name, version):
    spec = convert(network(), "--minimum-os", name)
    assert spec.specificationVersion == version
    assert spec.mlProgram.functions["main"].opset == f"CoreML{version - 1}"


def test_the_sources_metadata_is_kept(convert):
    model = network()
    model.doc_string, model.model_version = "Tells animals apart", 3
    model.graph.input[0].doc_string, model.graph.output[0].doc_string = "A photo", "Chances"
    onnx.helper.set_model_props(model, {"author": "Ada", "license": "MIT", "stride": "32"})
    described = convert(model, "--image", "--scale", "1/255").description
    kept = described.metadata
    assert (kept.shortDescription, kept.versionString) == ("Tells animals apart", "3")
    assert (kept.author, kept.license, kept.userDefined["stride"]) == ("Ada", "MIT", "32")
    assert described.input[0].shortDescription == "A photo"
    assert described.output[0].shortDescription == "Chances"


@pytest.mark.parametrize(
    ("shape", "flags", "message"),
    [
        ("n,3,h,w", "", "Fill in --shape 1,3,N,N"),
        ("n,3,8,10", "--range 1,3,8..16,10", "export it with dynamic axes"),
        ("n,3,h,w", "--enumerate 1,3,8,8", "For a single shape, use --shape"),
        ("n,3,h,w", "--range 1,3,9..8,8", "low <= default <= high"),
        ("n,3,h,w", "--range 1,3,8..,8", "not a shape, such as"),
        ("n,3,h,w", "--range z=1,3,8..9,8", "names 'z'"),
        ("n,3,h,w", "--range 1,3,8..9,8 --enumerate 1,3,8,8", "cannot mix"),
        ("n,3,8,10", "--image --shape 2,3,8,10", "needs a batch of 1"),
        ("n,3,8,10", "--image --mean 1,2", "one for each of the 3"),
        ("n,3,8,10", "--image --std 0", "must be finite"),
        ("n,3,8,10", "--classes classes.txt --shape 2,3,8,10", "one sample at a time"),
    ],
)
def test_what_cannot_be_is_refused_with_advice(convert, shape, flags, message):
    assert message in convert(network(shape), *flags.split(), exit_code=2)
