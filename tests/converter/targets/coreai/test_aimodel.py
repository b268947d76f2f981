"""Writing an .aimodel, and what each command does with one."""

import dataclasses

import numpy as np
import pytest
from core_ai import apple_outputs
from half_models import noise
from small_models import oracle, relative_error, residual_net, save_text, spoil
from tuning_models import cnn, images, save

import normfold
from normfold import CoreMLOptions, NormfoldError
from normfold.converter.pipeline import export
from normfold.runtime.formats.coreai import process


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    source, asset = residual_net(folder / "in.onnx", batch="N"), folder / "out.aimodel"
    return source, asset, normfold.convert(source, asset, inputs=noise(3, 4, 10, 10))


@pytest.fixture
def no_slow_work(monkeypatch):
    monkeypatch.setattr(export, "transform_and_write", lambda *_: pytest.fail("too late"))


def test_it_is_folded_float16_and_judged_by_its_outputs_alone(converted):
    source, asset, report = converted
    [output], feeds = report.outputs, {"x": noise(1, 4, 10, 10, seed=1)}

    assert (output.format, output.precision) == ("coreai", "fp16")
    assert [norm.folded for norm in output.norms] == [True] * 3
    assert "'x' is fixed at [1, 4, 10, 10]" in report.notes[0]
    assert list(output.parity.questions.values()) == ["passed", "unproved", "passed"]
    assert output.parity.engine.startswith("Core AI") and not output.parity.emulated
    assert (
        0 < relative_error(apple_outputs(asset, feeds)[0]["y"], oracle(source, feeds)["y"]) < 2e-3
    )


def test_a_wrong_file_fails_without_samples_and_a_right_one_is_not_proved(converted, cli, tmp_path):
    source, asset, _ = converted
    other = spoil(source, tmp_path / "other.onnx", "norm2", 3, lambda mean: -mean)
    page = tmp_path / "page.html"

    wrong = cli("verify", other, asset, "--json")
    right = cli("verify", source, asset, "--strict", "--layers", "--report", page, "--json")

    assert (wrong.exit_code, wrong.json["questions"]["precision"]) == (1, "failed")
    assert right.exit_code == 1
    assert list(right.json["questions"].values()) == ["passed", "unproved", "unproved"]
    assert "3 of 3 norms folded" in page.read_text("utf-8")


def test_inspect_and_bench(converted, cli):
    asset = converted[1]

    shown, timed = cli("inspect", asset).stdout, cli("bench", asset, "--runs", 2)

    assert "Core AI" in shown and "x: float32 [1, 4, 10, 10]" in shown and "conv2d" in shown
    assert "fold" not in shown.replace(str(asset), "")
    assert timed.exit_code == 0 and "Core AI" in timed.stdout


def test_names_and_types_are_the_sources(tmp_path):
    source = save_text(
        tmp_path / "in.onnx",
        """(float[1,3] "a/b:0", int64[1,2] "input.1") => (float[1,2] "é 1", float[1,3] "a/b:0") {
            "é 1" = GatherElements<axis = 1>("a/b:0", "input.1")
        }""",
    )
    feeds = {"a/b:0": noise(5, 3), "input.1": np.tile([2, 0], (5, 1))}

    report = normfold.convert(source, asset := tmp_path / "OUT.AIMODEL", precision="fp32")
    found = normfold.load(asset).run(feeds)

    assert "'input.1' (int64) is int32" in report.notes[0]
    assert list(found) == ["é 1", "a/b:0"]
    np.testing.assert_array_equal(found["é 1"], feeds["a/b:0"][:, [2, 0]])


def test_rounded_weights_count_as_float16_though_no_op_is_left_in_it(tmp_path):
    text = "g (float[6,1,8] x) => (float[6,1,1,4] y) { y = LSTM<hidden_size = 4>(x, w, r) }"
    source = save(tmp_path / "in.onnx", text, w=(1, 16, 8), r=(1, 16, 4))

    [output] = normfold.convert(source, tmp_path / "out.aimodel").outputs

    assert output.float32_ops == ["y"]
    assert output.parity.passed and output.parity.error > 1e-4


def test_a_package_keeps_its_preprocessing_and_classes(fashion, tmp_path):
    package, asset = tmp_path / "app.mlpackage", tmp_path / "app.aimodel"
    options = CoreMLOptions({"": normfold.ImageInput(scale=1 / 255)}, classes=list("abcdefghij"))
    normfold.convert(fashion, package, coreml=options, check=False)

    parity = normfold.convert(package, asset).outputs[0].parity

    assert parity.questions["interface"] == "passed"
    assert "class names are those of the reference" in parity.reasons["interface"]


def test_training_writes_one_and_takes_class_names_as_labels(tmp_path):
    source, asset, graph = cnn(tmp_path / "in.onnx"), tmp_path / "t.aimodel", tmp_path / "t.onnx"
    data, options = images(12), CoreMLOptions(classes=["a", "b", "c"])

    normfold.train(source, asset, graph, inputs=data, labels="label", epochs=1, coreml=options)

    feeds = {"x": data["x"][:1]}
    [found] = apple_outputs(asset, feeds)
    assert relative_error(found["y"], oracle(graph, feeds)["y"]) < 5e-3
    assert relative_error(found["y"], oracle(source, feeds)["y"]) > 5e-2


def test_replacing_one_keeps_the_users_files_and_a_failure_keeps_all(converted, tmp_path):
    source, asset = converted[0], tmp_path / "out.aimodel"
    normfold.convert(source, asset, check=False, precision="fp32")
    (asset / "notes.txt").write_text("mine")
    before = {file.name: file.read_bytes() for file in asset.iterdir()}

    with pytest.raises(normfold.ParityError):
        normfold.convert(source, asset, tolerance=0)
    assert {file.name: file.read_bytes() for file in asset.iterdir()} == before

    normfold.convert(source, asset, check=False)
    assert (asset / "notes.txt").read_text() == "mine"
    assert (asset / "main.mlirb").read_bytes() != before["main.mlirb"]
    assert [path.name for path in tmp_path.iterdir()] == ["out.aimodel"]


def test_another_folder_of_that_name_is_left_alone(converted, tmp_path):
    (folder := tmp_path / "out.aimodel").mkdir()
    (folder / "metadata.json").write_text("mine")

    with pytest.raises(NormfoldError, match="a folder with other things"):
        normfold.convert(converted[0], folder)


@pytest.mark.parametrize("command", ["convert", "adapt", "verify"])
def test_it_is_no_source_and_no_reference(command, converted, tmp_path):
    source, asset, _ = converted
    second = source if command == "verify" else tmp_path / "out.onnx"

    with pytest.raises(NormfoldError, match="cannot be read back"):
        getattr(normfold, command)(asset, second, inputs=noise(4, 4, 10, 10))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "(float[1,2,2] x) => (float[1] y, float[2,2,2] z) { y = Det(x) z = DFT(x) }",
            r"DFT \('z'\): coreai-onnx lacks the op\n  Det \('y'\)",
        ),
        (
            """(float[1,1,4,4] x) => (float[1,1,8,8] y) <float[4] s = {1, 1, 2, 2}> {
                y = Resize<mode = "cubic">(x, , s) }""",
            "Resize: mode 'cubic'",
        ),
        ("(float[N,T] x) => (float[N,T] y) { y = Relu(x) }", "Give --shape x="),
    ],
)
def test_what_it_cannot_hold_is_refused_by_name(text, message, tmp_path, no_slow_work):
    with pytest.raises(NormfoldError, match=message):
        normfold.convert(save_text(tmp_path / "in.onnx", text), tmp_path / "out.aimodel")


@pytest.mark.parametrize(
    "flags",
    [
        "--image",
        "--image-output logits",
        "--minimum-os iOS18",
        "--range 1..4,1,28,28",
        "--enumerate 1,1,28,28 --enumerate 2,1,28,28",
    ],
)
def test_flags_for_packages_are_refused_even_beside_one(
    flags, fashion, cli, tmp_path, no_slow_work
):
    outputs = "-o", tmp_path / "out.mlpackage", "-o", tmp_path / "out.aimodel"

    result = cli("convert", fashion, *outputs, *flags.split())

    assert result.exit_code == 2
    assert f"cannot honour {flags.split()[0]}." in result.stderr


def test_it_takes_names_metadata_and_softmax(converted, cli, tmp_path):
    from coreai.authoring import AIModelAsset

    source, asset, x = converted[0], tmp_path / "out.aimodel", noise(1, 4, 10, 10)
    flags = "--softmax --rename x=pixels --rename y=shares --meta author=Ada --meta description=Net"

    assert cli("convert", source, "-o", asset, *flags.split()).exit_code == 0

    raised, shares = np.exp(oracle(source, {"x": x})["y"]), apple_outputs(asset, {"pixels": x})[0]
    assert relative_error(shares["shares"], raised / raised.sum(1, keepdims=True)) < 5e-3
    metadata = AIModelAsset.load(str(asset)).metadata
    assert (metadata.author, metadata.model_description) == ("Ada", "Net")


def test_every_option_for_packages_is_refused(fashion, tmp_path, no_slow_work):
    for field in dataclasses.fields(CoreMLOptions):
        given = {"enumerated": {"image": [(1, 1, 28, 28)]}, "ranges": {"image": (1, 1, 28, 28)}}
        object.__setattr__(options := CoreMLOptions(), field.name, given.get(field.name, object()))
        with pytest.raises(NormfoldError, match="cannot honour --"):
            normfold.convert(fashion, tmp_path / "out.aimodel", coreml=options)


def test_without_the_extra_each_command_names_it(converted, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(process, "find_spec", lambda name: None)
    source, asset, _ = converted

    for words in ("convert", source, "-o", tmp_path / "o.aimodel"), ("inspect", asset):
        result = cli(*words)
        assert result.exit_code == 2 and "normfold[coreai]" in result.stderr
    assert "normfold[coreai]" in cli("devices").stdout
