import fashion_data
import numpy as np
import onnx
import pytest
from PIL import Image
from rendered_text import paddle_inputs
from small_models import oracle, relative_error, residual_net, save_text
from tools import missing

import normfold
from normfold.converter.pipeline import passes as pipeline

X = np.random.default_rng(0).standard_normal((5, 4, 10, 10), np.float32)

# On noise, float16 cannot tell x + 300 from its neighbours; on whole numbers it is exact.
TOUCHY = """(float[1,64] x) => (float[1,64] y) <float k = {3000}> {
    far = Add(x, k)
    size = Abs(far)
    y = Sub(size, k)
}"""


def test_both_formats_match_an_outside_oracle(tmp_path):
    source = residual_net(tmp_path / "m.onnx", batch="n")
    outputs = tmp_path / "out.onnx", tmp_path / "out.mlpackage"
    report = normfold.convert(source, *outputs)

    expected = oracle(source, {"x": X})["y"]
    onnx.checker.check_model(outputs[0], full_check=True)
    assert "BatchNormalization" not in {n.op_type for n in onnx.load(outputs[0]).graph.node}
    assert relative_error(oracle(outputs[0], {"x": X})["y"], expected) < 1e-6  # Still dynamic.
    assert 1e-6 < relative_error(normfold.load(outputs[1]).run({"x": X})["y"], expected) < 5e-3
    assert [(o.precision, o.parity.passed) for o in report.outputs] == [
        ("fp32", True),
        ("fp16", True),
    ]
    assert any("batch" in note for note in report.notes)


@pytest.fixture
def faulty_fold(monkeypatch):
    """A fold with a bug, as the check exists to catch."""
    right = pipeline.fold

    def wrong(model, **options):
        report = right(model, **options)
        weight = [node for node in model.graph if node.op_type == "Conv"][1].inputs[1]
        weight.const_value = pipeline.ir.tensor(weight.const_value.numpy()[::-1].copy())
        return report

    monkeypatch.setattr(pipeline, "fold", wrong)


@pytest.mark.parametrize("name", ["out.onnx", "out.mlpackage"])
def test_a_failed_check_is_exit_1_names_the_layer_and_writes_nothing(
    tmp_path, cli, faulty_fold, name
):
    source = residual_net(tmp_path / "m.onnx")
    result = cli("convert", source, "-o", tmp_path / name)
    assert result.exit_code == 1
    assert "First divergence: conv1" in result.stdout
    assert list(tmp_path.iterdir()) == [source]
    with pytest.raises(normfold.ParityError, match="conv1") as caught:
        normfold.convert(source, tmp_path / name)
    assert not caught.value.report.written
    assert cli("convert", source, "-o", tmp_path / name, "--no-check").exit_code == 0


@pytest.fixture
def no_repairs(monkeypatch):
    """Narrowing with no trial, so that float16's own error reaches the check."""
    monkeypatch.setattr("normfold.converter.passes.half.narrow.mend_rounding", lambda *_: ({}, []))


def test_a_float16_miss_writes_none_of_the_outputs(tmp_path, cli, no_repairs):
    source = save_text(tmp_path / "m.onnx", TOUCHY)
    np.save(tmp_path / "x.npy", X.ravel()[:64])
    both = "-o", tmp_path / "a.onnx", "-o", tmp_path / "b.mlpackage"
    assert cli("convert", source, *both, "--inputs", tmp_path / "x.npy").exit_code == 1
    assert not (tmp_path / "a.onnx").exists()


def test_a_model_that_no_generated_input_suits_is_written_with_a_warning(tmp_path, cli):
    text = "(float[1,3] x) => (float[1,3] y) <float k = {50}> {h = Sub(x, k)  y = Log(h)}"
    result = cli("convert", save_text(tmp_path / "m.onnx", text), "-o", tmp_path / "out.onnx")
    assert result.exit_code == 0
    assert "not checked" in result.stdout
    assert "--inputs" in result.stderr


def test_external_data_is_replaced_without_touching_the_earlier_files(
    tmp_path, monkeypatch, fashion
):
    monkeypatch.setattr("normfold.converter.targets.onnx.write.INLINE_BYTES", 0)
    monkeypatch.setattr("normfold.runtime.engines.ort.INLINE_BYTES", 0)
    image = {"image": X[:, :1, :1, :1] * np.ones((28, 28), np.float32)}
    for data in ("m.onnx.data", "m.onnx.1.data", "m.onnx.data"):
        normfold.convert(fashion, tmp_path / "m.onnx")
        assert {path.name for path in tmp_path.iterdir()} == {"m.onnx", data}
        actual, expected = (
            oracle(path, image)["logits"] for path in (tmp_path / "m.onnx", fashion)
        )
        assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "out.tflite"], ".onnx or .mlpackage"),
        (["-o", "no/out.onnx"], "does not exist"),
        (["-o", "m.onnx"], "also an input"),
        (["-o", "a.onnx", "-o", "./a.onnx"], "twice"),
        (["-o", "a.onnx", "--shape", "z=1,4,10,10"], "no input 'z'"),
        (["-o", "a.onnx", "--shape", "1,four"], "not a shape"),
        (["-o", "a.onnx", "--minimum-os", "iOS17"], "no output is an .mlpackage"),
    ],
)
def test_bad_arguments_are_exit_2(tmp_path, cli, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = cli("convert", residual_net(tmp_path / "m.onnx"), *arguments)
    assert result.exit_code == 2
    assert message in result.stderr
    assert len(list(tmp_path.iterdir())) == 1


def test_fashion_keeps_its_accuracy_as_a_package(tmp_path, fashion):
    if not fashion_data.ROOT.is_dir():
        missing("needs Debian's dataset-fashion-mnist")
    images, labels = fashion_data.load("t10k")
    normfold.convert(fashion, tmp_path / "m.mlpackage")
    logits = normfold.load(tmp_path / "m.mlpackage").run({"image": images})["logits"]
    assert np.mean(logits.argmax(axis=1) == labels) == pytest.approx(0.902, abs=0.001)


def test_the_cifar_network_as_a_package_sees_a_dog(tmp_path, shared_models):
    folder = shared_models / "cifar10-bn"
    normfold.convert(folder / "my_network.onnx", tmp_path / "m.mlpackage")
    pixels = np.asarray(Image.open(folder / "dog.png").convert("RGB")).transpose(2, 0, 1) / 255
    (logits,) = normfold.load(tmp_path / "m.mlpackage").run(pixels[None]).values()
    assert logits.argmax() == 5


def test_the_paddle_classifier_asks_for_a_shape_then_converts(tmp_path, cli, paddle_models):
    source, out = paddle_models["cls"], tmp_path / "m.mlpackage"
    assert "--shape" in cli("convert", source, "-o", out).stderr
    assert cli("convert", source, "-o", out, "--shape", "1,3,48,192").exit_code == 0
    assert normfold.verify(source, out, inputs=paddle_inputs()["cls"], layers=True).passed


def test_a_source_that_does_not_run_is_not_checked_and_says_why(tmp_path, cli):
    text = "(float[2,3] x) => (float[5] y) <int64[1] five = {5}> { y = Reshape(x, five) }"

    result = cli("convert", save_text(tmp_path / "m.onnx", text), "-o", tmp_path / "out.onnx")

    assert "not checked" in result.stderr and "cannot be reshaped" in result.stderr


def test_a_source_that_draws_random_numbers_is_checked_around_them(tmp_path, cli):
    text = "(float[2,3] x) => (float[2,3] y) { r = RandomNormalLike(x)  y = Add(x, r) }"
    source, out = save_text(tmp_path / "m.onnx", text), tmp_path / "out.onnx"

    result = cli("convert", source, "-o", out)

    assert result.exit_code == 0
    assert cli("verify", source, out, "--json").json["questions"]["translation"] == "passed"
