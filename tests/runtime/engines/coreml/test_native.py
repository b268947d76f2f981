"""normfold's side of Apple's runtime, against a stand-in for coremltools' native library."""

import os

import numpy as np
import onnx_ir as ir
import pytest
from coreml_files import mb, network, noise, save_program, save_spec, save_with_image_output
from PIL import Image
from stand_in_mac import Mac, network_plan, pipeline_plan, program_plan

import normfold
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.engines.coreml import compiling

PIXELS = np.random.default_rng(0).integers(0, 256, (1, 3, 2, 4)).astype(np.float32)


@pytest.fixture
def mac(monkeypatch, tmp_path):
    return Mac(monkeypatch, tmp_path)


@pytest.fixture(scope="module")
def relu(tmp_path_factory):
    path = tmp_path_factory.mktemp("native") / "m.mlpackage"
    return save_program(path, lambda x: mb.relu(x=x, name="y"), {"x": np.ones((1, 3), np.float16)})


def legacy(path, shape=(3, 2, 4), classes=None, bgr=None):
    builder = network({"x": shape}, mode=classes and "classifier")
    builder.add_activation("relu", "RELU", "x", "y")
    if classes:
        builder.set_class_labels(classes)
    if bgr is not None:
        builder.set_pre_processing_parameters(["x"], bgr)
    return save_spec(path / "m.mlmodel", builder.spec)


@pytest.mark.parametrize(
    ("device", "units"),
    [("auto", "ALL"), ("cpu", "CPU_ONLY"), ("gpu", "CPU_AND_GPU"), ("ane", "CPU_AND_NE")],
)
def test_the_device_chooses_the_compute_units(mac, relu, device, units):
    mac.answer = lambda x: {"y": x + 1}
    x = noise(2, 3).astype(np.float16)

    session = normfold.load(relu, device)

    np.testing.assert_array_equal(session.run({"x": x})["y"], x.astype(np.float32) + 1)
    assert mac.loaded == [units] and not session.emulated


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"machine": "x86_64"}, "needs Apple silicon"),
        ({"version": "12.6"}, "macOS 13 or later"),
        ({"version": "11.7"}, "need macOS 12"),
        ({"devices": ["cpu", "gpu"]}, "finds no Neural Engine"),
        ({}, "would run none of .* on the Neural Engine"),
    ],
)
def test_a_named_device_never_falls_back(mac, relu, facts, message):
    vars(mac).update(facts, structure=program_plan(("y", "relu", "cpu ane")))
    with pytest.raises(NormfoldError, match=message):
        normfold.load(relu, "ane")


def test_a_model_is_compiled_once_for_its_contents_and_the_system(mac, tmp_path):
    path = legacy(tmp_path)
    normfold.load(path)
    normfold.load(path.rename(tmp_path / "renamed.mlmodel"), "cpu")
    assert len(mac.compiled) == 1

    normfold.load(legacy(tmp_path, (5,)))
    mac.version = "26.0"
    normfold.load(path)
    assert len(mac.compiled) == 3


def test_the_cache_drops_what_was_used_longest_ago(mac, tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "MAX_CACHED", 2)
    first, second = (compiling.compiled_model(legacy(tmp_path, (n,))) for n in (1, 2))
    for age, folder in enumerate((first, second)):
        os.utime(folder, (age, age))
    compiling.compiled_model(legacy(tmp_path, (1,)))
    third = compiling.compiled_model(legacy(tmp_path, (3,)))
    assert set(third.parent.iterdir()) == {first, third}


def test_a_failed_compile_is_one_error_and_is_not_cached(mac, relu, cli):
    mac.compile_error = "Error in reading the MIL network."
    result = cli("bench", relu)
    assert result.exit_code == 2 and "Core ML cannot load" in result.stderr
    assert "reading the MIL network" in result.stderr
    assert not list(mac.cache.glob("*/*"))


def test_a_failed_compile_stops_a_conversion(mac, fashion, tmp_path):
    mac.compile_error = "No such op."
    with pytest.raises(NormfoldError, match="No such op"):
        normfold.convert(fashion, tmp_path / "m.mlpackage", precision="fp32")
    assert not (tmp_path / "m.mlpackage").exists()


def test_the_compiler_stays_out_of_our_output(mac, relu, capfd):
    normfold.load(relu)
    os.write(1, b"ours")
    assert capfd.readouterr().out == "ours"


def failing(x):
    raise RuntimeError("{\n  Error computing NN outputs\n}")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (failing, "fails on these inputs: { Error computing"),
        (lambda x: {"y": noise(1, 4)}, r"'y' the shape \[1, 4\]"),
    ],
)
def test_a_failed_prediction_is_one_error(mac, relu, answer, message):
    mac.answer = answer
    with pytest.raises(NormfoldError, match=message):
        normfold.load(relu).run({"x": noise(1, 3)})


def test_the_source_names_and_types_are_kept(mac, tmp_path):
    model = ir.from_onnx_text("""
        <ir_version: 10, opset_import: ["": 20]>
        g (int64[1,3] "in/0") => (bool[1,3] "out:0") <int64 one = {1}> {
            "out:0" = Greater("in/0", one)
        }""")
    ir.save(model, tmp_path / "m.onnx")
    normfold.convert(tmp_path / "m.onnx", tmp_path / "m.mlpackage", check=False)
    session = normfold.load(tmp_path / "m.mlpackage")
    (given,), (made,) = session.inputs, session.outputs
    mac.answer = lambda **feeds: {made.alias: np.float32(feeds[given.alias] > 1)}

    y = session.run({"in/0": np.array([[0, 2, 1]])})["out:0"]

    assert y.dtype == bool and y.tolist() == [[False, True, False]]


def test_a_legacy_network_predicts_one_sample_at_a_time(mac, tmp_path):
    mac.answer = lambda x: {"y": np.float64(2 * x)[None, None]}
    x = noise(2, 3, 2, 4)

    y = normfold.load(legacy(tmp_path)).run({"x": x})["y"]

    np.testing.assert_array_equal(y, 2 * x, strict=True)
    assert [feeds["x"].shape for feeds in mac.given] == [(3, 2, 4)] * 2


@pytest.mark.parametrize(
    ("channels", "bgr", "order"), [(3, False, [0, 1, 2]), (3, True, [2, 1, 0]), (1, False, [0])]
)
def test_an_image_goes_in_as_an_rgb_or_grey_picture(mac, tmp_path, channels, bgr, order):
    pixels = PIXELS[:, :channels]
    mac.answer = lambda x: {"y": pixels}
    session = normfold.load(legacy(tmp_path, pixels.shape[1:], bgr=bgr))

    session.run({"x": pixels})

    picture = np.atleast_3d(mac.given[0]["x"])
    np.testing.assert_array_equal(picture.transpose(2, 0, 1), pixels[0, order])
    with pytest.raises(NormfoldError, match="whole numbers"):
        session.run({"x": pixels + 0.5})


@pytest.mark.parametrize(("layout", "order"), [("RGB", [0, 1, 2]), ("BGR", [2, 1, 0])])
def test_an_image_comes_back_in_the_order_of_its_layout(mac, tmp_path, layout, order):
    path = tmp_path / "m.mlpackage"
    save_with_image_output(path, lambda x: mb.relu(x=x, name="y"), PIXELS, layout)
    picture = Image.fromarray(np.uint8(PIXELS[0].transpose(1, 2, 0))).convert("RGBA")
    mac.answer = lambda x: {"y": picture}

    np.testing.assert_array_equal(normfold.load(path).run({"x": PIXELS})["y"], PIXELS[:, order])


def test_a_classifiers_dictionary_is_put_in_the_order_of_its_classes(mac, tmp_path):
    mac.answer = lambda x: {"classLabel": "b", "y": {"c": 0.25, "a": 0.125, "b": 0.5}}
    session = normfold.load(legacy(tmp_path, (3,), list("abc")))
    assert session.run({"x": noise(1, 3)})["y"].tolist() == [[0.125, 0.5, 0.25]]

    mac.answer = lambda x: {"classLabel": "a", "y": {"a": 0.25, "b": 0.5}}
    with pytest.raises(NormfoldError, match="share a name"):
        normfold.load(legacy(tmp_path, (3,), list("aba"))).run({"x": noise(1, 3)})


def test_inspect_and_bench_report_the_compute_plan(mac, relu, cli):
    mac.answer = lambda x: {"y": x}
    mac.structure = program_plan(
        ("w", "const", ""),
        ("a", "ios17.conv", "ane cpu", 0.7),
        ("b", "ios17.relu", "gpu ane", 0.2),
        ("y", "ios17.gather", "cpu", 0.1),
    )

    placed = cli("inspect", relu, "--json").json["placement"]

    assert not placed["forecast"] and placed["counts"] == {"Neural Engine": 1, "GPU": 1, "CPU": 1}
    assert [(op["kind"], op["reason"]) for op in placed["ops"]] == [
        ("conv", None),
        ("relu", "Core ML prefers another unit"),
        ("gather", "Core ML does not offer it there"),
    ]
    assert cli("bench", relu, "--runs", 1, "--json").json["models"][0]["placement"] == placed
    for text in (cli("inspect", relu).stdout, cli("bench", relu, "--runs", 1).stdout):
        assert "Neural Engine (70% of the estimated cost)" in " ".join(text.split())
        assert "forecast" not in text


def test_the_plan_covers_each_stage_of_a_pipeline(mac, tmp_path, cli):
    stages = network_plan(("relu", "Activation", "ane")), program_plan(("y", "abs", "cpu"))
    mac.structure = pipeline_plan(*stages)
    ops = cli("inspect", legacy(tmp_path), "--json").json["placement"]["ops"]
    assert [(op["name"], op["unit"]) for op in ops] == [("relu", "Neural Engine"), ("y", "CPU")]


def test_a_mac_too_old_for_plans_gives_the_forecast(mac, relu, cli):
    mac.version = "14.3.1"
    assert cli("inspect", relu, "--json").json["placement"]["forecast"]
