"""`evaluate`, against ONNX Runtime's own outputs and NumPy."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image
from small_models import oracle, save_text
from tools import need
from tuning_models import cnn, images, save

import normfold
from normfold import CoreMLOptions, ImageInput, ImageOptions, NormfoldError

COLOURS = ["red", "green", "blue"]
MEAN, STD = (0.1, 0.3, 0.5), (0.5, 0.5, 0.5)


def colour_model(path, order=(0, 1, 2), batch=1, name="x"):
    """Picks the brightest channel of the picture's preprocessed 8x8 pixels."""
    text = f"""g (float[{batch},3,8,8] {name}) => (float[{batch},3] y) {{
        pooled = GlobalAveragePool({name})
        flat = Flatten(pooled)
        y = Gemm(flat, w)
    }}"""
    return save(path, text, w=np.eye(3, dtype=np.float32)[:, order])


def colour_folders(root, names=COLOURS, each=8):
    """Pictures whose middle has the folder's colour, between wide bands of the next colour."""
    for place, name in enumerate(names):
        (root / name).mkdir(parents=True)
        pixels = np.zeros((16, 64, 3), np.uint8)
        pixels[..., (place + 1) % 3] = 250
        pixels[:, 20:44] = np.eye(3)[place] * 250
        for number in range(each):
            Image.fromarray(pixels).save(root / name / f"{number}.png")
    return root


def colour_package(folder, order=(0, 1, 2), **options):
    source, path = colour_model(folder / "source.onnx", order), folder / f"{order[0]}.mlpackage"
    app = CoreMLOptions(images={"x": ImageInput(1 / 255, MEAN, STD)}, **options)
    normfold.convert(source, path, coreml=app, images=ImageOptions(resize=8), check=False)
    return path


def scores(*models, **keywords):
    return [(m.top1, m.agreement) for m in normfold.evaluate(*models, **keywords).models]


def test_top1_agreement_and_size_are_those_of_the_files(tmp_path, cli):
    data = images(50)
    np.savez(tmp_path / "data.npz", **data)
    first = cnn(tmp_path / "a.onnx")
    other = cnn(tmp_path / "b.onnx", batch=4, head="y = Sin(logits)")
    package = tmp_path / "a.mlpackage"
    normfold.convert(cnn(tmp_path / "c.onnx", batch=1), package, precision="fp32", check=False)
    logits = oracle(first, {"x": data["x"]})["y"]
    picks = [logits.argmax(1), np.sin(logits).argmax(1), logits.argmax(1)]
    words = "evaluate", first, other, package, "--inputs", tmp_path / "data.npz"

    found = cli(*words, "--labels", "label", "--json").json["models"]
    assert [m["top1"] for m in found] == pytest.approx([(p == data["label"]).mean() for p in picks])
    assert [m["agreement"] for m in found] == pytest.approx([(p == picks[0]).mean() for p in picks])
    assert 0 < found[1]["agreement"] < 1
    in_package = sum(file.stat().st_size for file in package.rglob("*") if file.is_file())
    assert [m["size"] for m in found] == [first.stat().st_size, other.stat().st_size, in_package]
    assert [m["path"] for m in found] == list(map(str, (first, other, package)))
    if found[2]["emulated"]:
        assert "not from an Apple device" in cli(*words).stdout
    assert cli(*words, "--json").json["models"][0]["top1"] is None


def test_a_source_is_fed_as_its_package_is_and_classes_go_by_name(tmp_path):
    folders = colour_folders(tmp_path / "photos")
    package = colour_package(tmp_path, classes=COLOURS)
    shuffled = colour_package(tmp_path, (1, 2, 0), classes=["green", "blue", "red"])
    source = colour_model(tmp_path / "plain.onnx", name="pixels")
    assert scores(source, package, shuffled, inputs=folders) == [(1, 1)] * 3
    flags = ImageOptions(mean=MEAN, std=STD)
    assert scores([package, source], inputs=folders, images=flags) == [(1, 1)] * 2
    assert scores(package, inputs=folders, images=flags) == [(1, 1)]
    assert scores(source, inputs=folders, classes=COLOURS) == [(0, 1)]  # Stretched, not cropped.
    with pytest.raises(NormfoldError, match="scales them inside the model"):
        normfold.evaluate(package, inputs=folders, images=ImageOptions(scale=1))


@pytest.mark.parametrize("stored", ["pixels", "fractions", "preprocessed"])
def test_arrays_reach_an_image_input_as_pixels(tmp_path, stored):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 3, 1, 1)).repeat(8, 2).repeat(8, 3)
    tensor = (pixels / 255 - np.reshape(MEAN, (3, 1, 1))) / np.reshape(STD, (3, 1, 1))
    x = {"pixels": pixels.astype(np.uint8), "fractions": pixels / 255, "preprocessed": tensor}
    flags = ImageOptions(mean=MEAN, std=STD) if stored == "fractions" else None
    keywords = {"inputs": {"x": x[stored]}, "labels": tensor[..., 0, 0].argmax(1), "images": flags}
    package, source = colour_package(tmp_path), colour_model(tmp_path / "plain.onnx", name="in")
    assert scores(source, package, **keywords) == [(1, 1)] * 2
    assert scores(package, **keywords) == [(1, 1)]


def test_imagenets_own_folders_go_by_order_beside_class_names(tmp_path):
    model, crop = colour_model(tmp_path / "m.onnx"), ImageOptions(resize=8)
    synsets = ["n01440764", "n01443537", "n01484850"]
    flags = {"images": crop, "classes": COLOURS}
    assert scores(model, inputs=colour_folders(tmp_path / "a", synsets), **flags) == [(1, 1)]
    with pytest.raises(NormfoldError, match="order"):
        normfold.evaluate(model, inputs=colour_folders(tmp_path / "b", synsets[::-1]), **flags)
    with pytest.raises(NormfoldError, match="not one of the classes"):
        normfold.evaluate(model, inputs=colour_folders(tmp_path / "c", synsets[:2]), **flags)


def test_folders_whose_order_would_be_misread_are_refused(tmp_path):
    model, crop = colour_model(tmp_path / "m.onnx", batch="N"), ImageOptions(resize=8)
    with pytest.raises(NormfoldError, match="contradict the sorted order"):
        normfold.evaluate(model, inputs=colour_folders(tmp_path / "a"), images=crop)
    with pytest.raises(NormfoldError, match="2 class folders, but the model has 3"):
        normfold.evaluate(model, inputs=colour_folders(tmp_path / "b", "xy", 1), images=crop)
    with pytest.raises(NormfoldError, match=r"'3/0.png'\) holds 3"):
        normfold.evaluate(model, inputs=colour_folders(tmp_path / "c", "123", 1), images=crop)
    assert scores(model, inputs=colour_folders(tmp_path / "d", "xyz"), images=crop) == [(1, 1)]


def test_classes_named_by_numbers_are_what_labels_mean(tmp_path):
    package = colour_package(tmp_path, classes=[3, 1, 2])
    x = np.eye(3, dtype=np.uint8)[..., None, None].repeat(8, 2).repeat(8, 3) * 255
    assert scores(package, inputs=x, labels=[3, 1, 2]) == [(1, 1)]
    with pytest.raises(NormfoldError, match="sample 0 holds 0"):
        normfold.evaluate(package, inputs=x, labels=[0, 1, 2])


X = np.random.default_rng(0).normal(size=(30, 3, 4, 5)).astype(np.float32)
ROW = "r = ReduceMax<axes = [2, 3], keepdims = 0>(x)"
ONE = "m = ReduceMean<axes = [1, 2, 3], keepdims = 0>(x) s = Add(m, m)"
BEST = X.max((2, 3)).argmax(1)


@pytest.mark.parametrize(
    "outputs, body, labels",
    [
        ("float[N,3] r", ROW, np.eye(3)[BEST]),
        ("float[N,3] r", ROW, BEST[:, None].astype(float)),
        ("float[N,3] r, float[N,3] p", f"{ROW} p = Softmax(r)", BEST),
        ("int64[N,1] y", f"{ROW} y = ArgMax<axis = 1>(r)", BEST),
        ("float[N,3,4,5] y, float[N,3] r", f"{ROW} y = Neg(x)", BEST),
        ("float[N,3,4,5] y", "y = Identity(x)", X.argmax(1)),
        ("float[N,3,4,5] y", "y = Identity(x)", X.argmax(3)),
        ("float[N] s", ONE, X.mean((1, 2, 3)) > 0),
        ("float[N] y", f"{ONE} y = Sigmoid(s)", X.mean((1, 2, 3)) > 0),
    ],
)
def test_kinds_of_outputs_and_labels(tmp_path, outputs, body, labels):
    model = save_text(tmp_path / "m.onnx", f"(float[N,3,4,5] x) => ({outputs}) {{{body}}}", 17)
    spoilt = np.concatenate([labels[:20], labels[:10]])
    hits = (labels == spoilt).all(1) if labels.shape == (30, 3) else labels == spoilt
    assert scores(model, inputs=X, labels=spoilt) == [(pytest.approx(hits.mean()), 1)]


def test_what_cannot_be_scored_is_refused(tmp_path):
    def model(name, outputs, body):
        return save_text(tmp_path / name, f"(float[N,3,4,5] x) => ({outputs}) {{{body}}}", 17)

    heads = model("heads.onnx", "float[N,3] n, float[N,3] r", f"{ROW} n = Neg(r)")
    wide = model("wide.onnx", "float[N,60] r", "r = Flatten(x)")
    assert scores(heads, inputs=X, labels=BEST, target="r") == [(1, 1)]
    for models, keywords, message in [
        ([heads], {"labels": BEST}, "with --target"),
        ([heads], {"target": "z"}, "the outputs are 'n', 'r'"),
        ([heads, wide], {"target": "r"}, "one of 3 classes.*one of 60"),
        ([wide], {"labels": BEST[1:]}, "30 samples but 29 labels"),
        ([wide], {"labels": BEST + 0.5}, "whole numbers from 0 to 59"),
        ([wide], {"labels": np.ones((30, 60))}, "shares that sum to 1"),
        ([wide], {"labels": np.ones((30, 7))}, "No output holds scores"),
        ([wide], {"classes": COLOURS}, "3 class names"),
    ]:
        with pytest.raises(NormfoldError, match=message):
            normfold.evaluate(*models, inputs=X, **keywords)


def test_nan_is_never_right(tmp_path):
    model = save_text(tmp_path / "m.onnx", "(float[N,2] x) => (float[N,2] y) {y = Sqrt(x)}")
    assert scores(model, inputs=np.array([[-1.0, 1], [2, 1]]), labels=[0, 0]) == [(0.5, 0.5)]


@pytest.mark.parametrize(
    "body", ["y = Relu(x)", "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)"]
)
def test_memory_does_not_grow_with_the_samples(tmp_path, body):
    model = save_text(tmp_path / "m.onnx", f"(float[N,2048] x) => (float[N,2048] y) {{{body}}}")
    x = np.random.default_rng(0).random((2400, 2048), np.float32)
    np.savez(tmp_path / "x.npz", x=x, label=x.argmax(1))
    seen = []
    tracemalloc.start()
    inputs = tmp_path / "x.npz"
    normfold.evaluate(model, inputs=inputs, labels="label", progress=lambda *now: seen.append(now))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2
    assert len(seen) > 5 and seen[-1] == (2400, 2400)


def test_an_aimodel_is_scored_beside_its_source(tmp_path):
    need("coreai_onnx")
    source, data = cnn(tmp_path / "m.onnx", batch=1), images(9)
    normfold.convert(source, tmp_path / "m.aimodel", precision="fp32", check=False)
    ours, theirs = scores(source, tmp_path / "m.aimodel", inputs=data, labels="label")
    assert ours == theirs
