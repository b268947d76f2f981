"""Preprocessing, class names, sizes and the pairing of outputs."""

import shutil
from pathlib import Path

import fashion_data
import numpy as np
import pytest
from PIL import Image
from small_models import save_text
from tools import missing, need

import normfold
from normfold.runtime.samples.photos import photo_like

NAMES = "shirt trouser pullover dress coat sandal blouse sneaker bag boot".split()
PLAIN = """(float[1,3,8,8] x) => (float[1,3] y) <float[1,3,1,1] w = {1, -2, 3}> {
    h = Mul(x, w)  p = GlobalAveragePool(h)  y = Flatten(p) }"""
TRUE = ["--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225"]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, fashion):
    monkeypatch.chdir(tmp_path)
    shutil.copy(fashion, "fashion.onnx")
    save_text("plain.onnx", PLAIN)
    Path("names.txt").write_text("\n".join(NAMES))


@pytest.fixture
def run(cli):
    return lambda line, *more: cli(*line.split(), *more)


def interface(run, line, *more):
    result = run(f"verify {line} --json", *more)
    assert result.exit_code == (not result.json["passed"])
    return result.json["questions"]["interface"]


@pytest.fixture
def garments():
    if not fashion_data.ROOT.is_dir():
        missing("needs Debian's dataset-fashion-mnist")
    return fashion_data.load("t10k")[0][:40]


@pytest.fixture
def face(shared_models):
    """Trained on (pixel - 127) / 128."""
    return shutil.copy(shared_models / "ultraface" / "version-RFB-320.onnx", "face.onnx")


def save_pictures(pixels):
    Path("pictures").mkdir()
    for index, picture in enumerate(pixels):
        rows = np.moveaxis(picture, 0, -1).squeeze().round().astype(np.uint8)
        Image.fromarray(rows).save(f"pictures/{index}.png")


def test_class_names_are_held_to_the_users_or_the_references(run):
    Path("sorted.txt").write_text("\n".join(sorted(NAMES)))
    for name in ("names", "sorted"):
        run(f"convert fashion.onnx -o {name}.mlpackage --classes {name}.txt --no-check")
    assert interface(run, "fashion.onnx names.mlpackage --classes names.txt") == "passed"
    assert interface(run, "fashion.onnx sorted.mlpackage") == "unproved"
    assert interface(run, "fashion.onnx sorted.mlpackage --classes names.txt") == "failed"
    result = run("verify names.mlpackage sorted.mlpackage")
    assert result.exit_code == 1 and "another order: number 0 is 'bag'" in result.stdout


def test_a_forgotten_scale_fails_with_and_without_samples(run, garments):
    assert run("convert fashion.onnx -o bad.mlpackage --image --scale 1").exit_code == 2
    assert run("convert fashion.onnx -o bad.mlpackage --image --scale 1 --no-check").exit_code == 0
    np.save("scaled.npy", garments)
    np.save("pixels.npy", np.rint(garments * 255).astype(np.uint8))
    for more in ("", "--inputs scaled.npy", "--inputs pixels.npy", "--scale 1/255"):
        assert interface(run, f"fashion.onnx bad.mlpackage {more}") == "failed", more


def test_the_norms_confirm_a_right_default(run, garments):
    save_pictures(garments * 255)
    result = run("convert fashion.onnx -o app.mlpackage --image --inputs pictures --json")
    assert result.json["outputs"][0]["parity"]["questions"]["interface"] == "passed"
    assert "0 to 1 (--scale 1/255)" in run("inspect fashion.onnx").stdout
    assert "image (GRAYSCALE from 0 to 1)" in run("inspect app.mlpackage").stdout


def test_the_reference_gets_the_flags_and_never_the_candidates_preprocessing(run):
    save_pictures(photo_like(3, 3, 8, 8))
    run("convert plain.onnx -o good.mlpackage --image", *TRUE)
    run("convert plain.onnx -o swapped.mlpackage --image --bgr", *TRUE)
    run("convert plain.onnx -o bare.mlpackage --image --bgr --scale 1/255")
    for samples in ("", "--inputs pictures"):
        assert interface(run, f"plain.onnx good.mlpackage {samples}", *TRUE) == "passed"
        assert interface(run, f"plain.onnx good.mlpackage {samples}") == "unproved"
        assert interface(run, f"plain.onnx swapped.mlpackage {samples} --bgr", *TRUE) == "passed"
        for wrong in ("swapped", "bare"):
            assert interface(run, f"plain.onnx {wrong}.mlpackage {samples}", *TRUE) == "failed"
    assert interface(run, "good.mlpackage plain.onnx --inputs pictures", *TRUE) == "passed"
    assert interface(run, "good.mlpackage plain.onnx --inputs pictures --scale 1") == "failed"


def test_samples_are_never_clipped_to_fit(run):
    run("convert plain.onnx -o unit.mlpackage --image --scale 1/255")
    np.save("x.npy", (photo_like(4, 3, 8, 8) / 255 - 0.45) / 0.225)
    assert interface(run, "plain.onnx unit.mlpackage --inputs x.npy") == "failed"


def test_with_no_norms_to_ask_an_image_input_needs_flags(run):
    result = run("convert plain.onnx -o m.mlpackage --image")
    assert result.exit_code == 2 and "--scale 1 for bytes" in result.stderr
    assert run("convert plain.onnx -o m.mlpackage --image --mean 0").exit_code == 0


@pytest.mark.parametrize(
    "line",
    [
        "convert face.onnx -o o.mlpackage --image",
        "convert face.onnx -o o.onnx --inputs pictures",
        "adapt face.onnx -o o.onnx --inputs pictures",
        "run face.onnx --inputs pictures",
        "verify face.onnx face.onnx --inputs pictures",
    ],
)
def test_a_default_that_the_norms_contradict_is_refused(run, face, line):
    save_pictures(photo_like(4, 3, 240, 320, seed=1))
    result = run(line)
    assert result.exit_code == 2 and "--scale 1/255 --mean 0.5 --std 0.5" in result.stderr
    assert not list(Path().glob("o.*"))


def test_a_session_asks_the_norms_before_it_scales_an_image_by_default(face):
    pixels = photo_like(1, 3, 240, 320, seed=1).round()
    picture = Image.fromarray(np.uint8(pixels[0].transpose(1, 2, 0)))
    session = normfold.load(face)
    for _ in range(2):
        with pytest.raises(normfold.NormfoldError, match=r"--mean 0\.5 --std 0\.5"):
            session.run(picture)
    told = session.run(picture, images=normfold.ImageOptions(mean=(0.5,), std=(0.5,)))
    np.testing.assert_allclose(told["scores"], session.run(pixels / 127.5 - 1)["scores"], atol=1e-4)
    assert normfold.load("fashion.onnx").run(picture)["logits"].shape == (1, 10)


def test_flags_stand_unless_far_off(run, face):
    result = run("convert face.onnx -o o.mlpackage --image --scale 1/255")
    assert result.exit_code == 0 and "contradict" in result.stderr
    assert interface(run, "face.onnx o.mlpackage") == "failed"


def test_tuning_takes_shifted_pictures_and_any_float_array(run, garments):
    save_pictures(150 + 60 * garments)
    assert run("adapt fashion.onnx --inputs pictures -o o.mlpackage --image").exit_code == 0
    np.save("far.npy", 40 * garments - 7)
    assert run("adapt fashion.onnx --inputs far.npy -o o.mlpackage --image").exit_code == 0


HEADS = "(float[1,4] x) => (float[1,4] {}, float[1,4] {}) {{ {} = Abs(x)  {} = Neg(x) }}"


def test_outputs_pair_by_name_then_by_value_and_as_the_user_says(run):
    save_text("a.onnx", HEADS.format("size", "minus", "size", "minus"))
    save_text("renamed.onnx", HEADS.format("out0", "out1", "out1", "out0"))
    save_text("misnamed.onnx", HEADS.format("size", "minus", "minus", "size"))
    assert run("verify a.onnx renamed.onnx").exit_code == 0
    assert run("verify a.onnx renamed.onnx --pair size=out0").exit_code == 1
    assert run("verify a.onnx misnamed.onnx").exit_code == 1
    assert run("verify a.onnx misnamed.onnx --pair size=minus --pair minus=size").exit_code == 0
    result = run("verify a.onnx renamed.onnx --pair size=nothing")
    assert result.exit_code == 2 and "out0, out1" in result.stderr


def test_every_size_that_the_candidate_accepts_is_tried(run):
    signature = (
        "(float[1,n] x) => (float[1,m] y) <int64[1] a = {0}, int64[1] b = {%d}, int64[1] c = {1}>"
    )
    for name, end in (("whole", 99), ("cut", 8)):
        save_text(f"{name}.onnx", signature % end + "{ h = Slice(x, a, b, c)  y = Abs(h) }")
    for flags, code in (
        ("--range 1,2..8", 0),
        ("--range 1,2..9", 1),
        ("--enumerate 1,4 --enumerate 1,12", 1),
    ):
        run(f"convert cut.onnx -o m.mlpackage {flags}")
        assert run("verify whole.onnx m.mlpackage").exit_code == code, flags


def test_the_reference_may_be_a_module_or_a_pt2(run):
    torch = need("torch")
    torch.manual_seed(0)
    module, other = (
        torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh()).eval() for _ in "ab"
    )
    example = (torch.randn(1, 4),)
    normfold.convert(module, "m.onnx", example_inputs=example, check=False)
    assert normfold.verify(module, "m.onnx", example_inputs=example).passed
    torch.export.save(torch.export.export(other, example), "other.pt2")
    assert run("verify other.pt2 m.onnx").exit_code == 2
    assert run("verify other.pt2 m.onnx --trust").exit_code == 1


def test_strict_fails_what_is_unproved(run, garments):
    np.save("x.npy", garments)
    assert run("convert fashion.onnx -o m.mlpackage --strict").exit_code == 1
    assert not Path("m.mlpackage").exists()
    assert run("convert fashion.onnx -o m.mlpackage --strict --inputs x.npy").exit_code == 0
    assert run("verify fashion.onnx m.mlpackage").exit_code == 0
    result = run("verify fashion.onnx m.mlpackage --strict")
    assert result.exit_code == 1 and "Precision: unproved" in result.stdout


def test_a_tolerance_may_name_its_output(run):
    save_text("a.onnx", HEADS.format("size", "minus", "size", "minus"))
    np.save("x.npy", np.random.default_rng(0).standard_normal((5, 4)))
    line = "convert a.onnx -o m.mlpackage --inputs x.npy --json --tolerance 0.5 --tolerance"
    outputs = run(line, "minus=0.25").json["outputs"][0]["parity"]["outputs"]
    assert {o["name"]: o["tolerance"] for o in outputs} == {"size": 0.5, "minus": 0.25}
    assert "'size', 'minus'" in run(line, "plus=1").stderr
