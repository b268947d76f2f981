import numpy as np
import onnx
import pytest
from PIL import Image
from tuning_models import cnn, images, norms_of, run, save, weights_of

import normfold
from normfold import ImageOptions, NormfoldError
from normfold.runtime.formats.table import read_model
from normfold.runtime.graph.interface import class_names

COLOURS = {"grass": (60, 170, 60), "rust": (170, 70, 50), "sky": (70, 110, 200)}


def teach(source, samples, out="out.onnx", **settings):
    out, defaults = source.with_name(out), {"labels": "label", "params": "head"}
    return out, normfold.train(source, out, inputs=samples, **defaults | settings)


def vectors(count, sizes, seed, axis=-1):
    """Four classes, each of which lifts one channel."""
    labels, x = np.arange(count) % 4, np.random.default_rng(seed).normal(size=(count, *sizes))
    np.moveaxis(x, axis, 1)[np.arange(count), labels] += 5
    return {"x": x.astype(np.float32), "label": labels}


def accuracy(path, samples):
    y = np.concatenate([run(path, {"x": row[None]}) for row in samples["x"]])
    np.testing.assert_allclose(y.sum(1), 1, rtol=1e-3)
    return np.mean(y.argmax(1) == samples["label"])


# Each takes f, of 12 channels, to 2 scores, from which four classes cannot be told.
ON_PLANES = {
    "gemm": "p = GlobalAveragePool(f) r = Flatten(p) y = Gemm<transB=1>(r, wide, bias)",
    "matmul": "r = ReduceMean<keepdims=0>(f, sides) m = MatMul(r, tall) y = Add(m, bias)",
    "softmax": "r = ReduceMean<keepdims=0>(f, sides) m = Gemm(r, tall) y = Softmax(m)",
    "log softmax": "r = ReduceMean<keepdims=0>(f, sides) m = Gemm(r, tall) y = LogSoftmax(m)",
    "sigmoid": "r = ReduceMean<keepdims=0>(f, sides) m = Gemm(r, tall) y = Sigmoid(m)",
    "spelt softmax": "r = ReduceMean<keepdims=0>(f, sides) m = Gemm(r, tall) e = Exp(m) "
    "s = ReduceSum(e, one) y = Div(e, s)",
    "convolution": "p = GlobalAveragePool(f) c = Conv(p, point, bias) y = Flatten(c)",
    "convolution before the pool": "c = Conv(f, point, bias) r = Relu(c) "
    "p = GlobalAveragePool(r) y = Flatten(p)",
    "two heads averaged": "r = ReduceMean<keepdims=0>(f, sides) a = Gemm(r, tall) "
    "b = Gemm<transB=1>(r, wide, bias) s = Add(a, b) y = Mul(s, half)",
    "norm after the layer": "r = ReduceMean<keepdims=0>(f, sides) m = Gemm(r, tall) "
    "n = Norm(m, last) y = Softmax(n)",
}
WEIGHTS = {"wide": (2, 12), "tall": (12, 2), "point": (2, 12, 1, 1), "bias": (2,), "last": 2}
WEIGHTS |= {"sides": [2, 3], "one": [1], "first": np.int64(0), "half": np.float32(0.5)}


def with_tail(path, start, tail, batch="N", **more):
    used = {name: value for name, value in WEIGHTS.items() if name in tail}
    return save(path, f"g {start.replace('N', batch, 2)} {tail} }}", **used, **more)


@pytest.mark.parametrize("tail", ON_PLANES.values(), ids=ON_PLANES)
def test_the_last_layer_is_replaced_and_the_rest_kept(tmp_path, tail):
    start = "(float[N,6,3,3] x) => (float[N,2] y) { h = Conv(x, w) f = Tanh(h)"
    source = with_tail(tmp_path / "in.onnx", start, tail, w=(12, 6, 1, 1))

    out, report = teach(source, vectors(40, (6, 3, 3), 0, 1))

    assert accuracy(out, vectors(40, (6, 3, 3), 1, 1)) > 0.9
    assert report.head.features == 12 and report.head.replaced and report.head.accuracy > 0.9
    assert [v.name for v in onnx.load(out).graph.output] == ["y"]
    np.testing.assert_array_equal(weights_of(out)["w"], weights_of(source)["w"])
    assert not weights_of(out).keys() & {"wide", "tall", "point", "bias"}


@pytest.mark.parametrize("batch", ["N", "1"])
@pytest.mark.parametrize(
    ("sizes", "tail", "replaced"),
    [
        ("N,2", "t = Gather<axis=1>(f, first) y = Gemm(t, tall)", True),
        ("N,2", "m = MatMul(f, tall) a = Add(m, bias) y = Gather<axis=1>(a, first)", True),
        ("N,5,12", "y = Identity(f)", False),
        ("N,12", "r = ReduceMean<keepdims=0>(f, one) y = LpNormalization(r)", False),
    ],
    ids=["class token", "every token scored", "encoder", "embedding"],
)
def test_sequences_and_models_with_no_head(tmp_path, batch, sizes, tail, replaced):
    start = f"(float[N,5,6] x) => (float[{sizes}] y) {{ h = MatMul(x, w) "
    start += "f = LayerNormalization(h, gain)"
    source = with_tail(tmp_path / "in.onnx", start, tail, batch, w=(6, 12), gain=(12,))

    out, report = teach(source, vectors(60, (5, 6), 0))

    assert accuracy(out, vectors(40, (5, 6), 1)) >= 0.9
    assert (report.head.features, report.head.replaced is not None) == (12, replaced)


def test_padding_does_not_count_among_an_encoders_tokens(tmp_path):
    text = """g (int64[N,6] ids, int64[N,6] attention_mask) => (float[N,6,8] y) {
        rows = Gather(table, ids)  y = Tanh(rows)
    }"""
    source, labels = save(tmp_path / "in.onnx", text, table=(9, 8)), np.arange(20) % 2
    ids = np.random.default_rng(0).integers(9, size=(20, 6))
    ids[:, :2], mask = labels[:, None], np.tile(np.arange(6) < 2, (20, 1)).astype(np.int64)

    out, _ = teach(source, {"ids": ids, "attention_mask": mask, "label": labels})

    y = run(out, {"ids": ids, "attention_mask": mask})
    np.testing.assert_array_equal(y.argmax(1), labels)
    np.testing.assert_allclose(y[2:], y[:-2], atol=1e-6)


def test_outputs_made_of_the_old_scores_go_and_the_others_stay(tmp_path):
    text = """g (float[N,6] x) => (int64[N] best, float[N,12] f, float[N,2] y) {
        h = MatMul(x, w)  f = Tanh(h)  y = Gemm(f, tall)  best = ArgMax<axis=1, keepdims=0>(y)
    }"""
    source = save(tmp_path / "in.onnx", text, w=(6, 12), tall=(12, 2))
    model = onnx.load(source)
    onnx.helper.set_model_props(model, {"names": "{0: 'a', 1: 'b'}", "author": "Ada"})
    onnx.save(model, source)

    out, _ = teach(source, vectors(40, (6,), 0))

    model = onnx.load(out)
    assert [value.name for value in model.graph.output] == ["y", "f"]
    assert {p.key for p in model.metadata_props} & {"names", "author"} == {"author"}


def folders(root, count, seed):
    rng = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (root / name).mkdir(parents=True)
        for index in range(count):
            pixels = rng.normal(colour + rng.normal(0, 8, 3), 25, (12, 10, 3)).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index}.png")
    return root


def picture_model(path):
    text = """g (float[N,3,8,8] x) => (float[N,2] y) {
        h = Conv(x, w)  f = Tanh(h)  p = GlobalAveragePool(f)  r = Flatten(p)
        y = Gemm(r, tall)
    }"""
    return save(path, text, w=(12, 3, 1, 1), tall=(12, 2))


def test_folders_of_pictures_give_a_named_classifier_that_needs_no_flags(tmp_path):
    source, flags = picture_model(tmp_path / "in.onnx"), ImageOptions(mean=(0.5,), std=(0.5,))
    outputs = tmp_path / "out.onnx", tmp_path / "Out.mlpackage"
    training, unseen = folders(tmp_path / "train", 5, 0), folders(tmp_path / "test", 5, 1)

    report = normfold.train(source, *outputs, inputs=training, params="head", images=flags)

    assert report.head.preprocessing is None
    assert [(c.name, c.samples) for c in report.head.classes] == [(name, 5) for name in COLOURS]
    assert [m.top1 for m in normfold.evaluate(*outputs, inputs=unseen).models] == [1, 1]
    package = read_model(outputs[1])
    assert class_names(package) == list(COLOURS)
    assert normfold.load(outputs[1]).inputs[0].image.bias == pytest.approx((-1, -1, -1))

    (training / "sky").rename(training / "water")  # A package can be taught in its turn.
    again = normfold.train(outputs[1], tmp_path / "Two.mlpackage", inputs=training, params="head")
    assert again.head.accuracy == 1
    assert class_names(read_model(tmp_path / "Two.mlpackage")) == ["grass", "rust", "water"]


def test_a_preprocessing_that_nothing_names_is_chosen_by_trial_and_saved(tmp_path):
    """The neuron is shut for all but bytes, less Caffe's mean."""
    text = """g (float[N,3,8,8] x) => (float[N,2] y) {
        h = Conv(x, w, b)  f = Relu(h)  p = GlobalAveragePool(f)  r = Flatten(p)  y = Gemm(r, tall)
    }"""
    w, b = -np.eye(3, dtype=np.float32)[..., None, None], np.full(3, -5, np.float32)
    source = save(tmp_path / "in.onnx", text, w=w, b=b, tall=(3, 2))

    out, report = teach(source, folders(tmp_path / "train", 5, 0), labels=None)

    assert report.head.preprocessing == "--scale 1 --mean 103.94,116.78,123.68 --bgr"
    assert normfold.evaluate(out, inputs=folders(tmp_path / "test", 5, 1)).models[0].top1 == 1


def test_the_commonest_preprocessing_stands_unless_another_is_clearly_better(tmp_path):
    source = picture_model(tmp_path / "in.onnx")
    _, report = teach(source, folders(tmp_path / "train", 3, 0), labels=None, check=False)
    assert "--mean 0.485,0.456,0.406" in report.head.preprocessing


@pytest.mark.parametrize("params", ["head+norms", "head+all"])
def test_steps_go_on_from_the_new_head(tmp_path, params):
    source, samples = cnn(tmp_path / "in.onnx"), images(40)
    samples["label"] = np.array([7, 3, 3])[samples["label"]]
    alone, _ = teach(source, samples, "alone.onnx")

    out, report = teach(source, samples, params=params)

    def loss(path):
        return -np.log(run(path, samples)[np.arange(40), (samples["label"] == 7) * 1]).mean()

    assert class_names(read_model(out)) == [3, 7]
    assert report.epochs[0].loss == pytest.approx(loss(alone), rel=1e-3)
    assert loss(out) < loss(alone)
    np.testing.assert_array_equal(norms_of(out)[0][2:], norms_of(source)[0][2:])
    moved = not np.array_equal(weights_of(out)["w1"], weights_of(source)["w1"])
    assert moved == (params == "head+all")


def test_a_run_that_began_with_a_new_head_resumes(tmp_path):
    source, settings = cnn(tmp_path / "in.onnx"), {"params": "head+all", "check": False}
    whole, _ = teach(source, images(20), "whole.onnx", **settings)
    teach(source, images(20), epochs=1, checkpoint=tmp_path / "kept", **settings)
    out, _ = teach(source, images(20), checkpoint=tmp_path / "kept", resume=True, **settings)
    assert out.read_bytes() == whole.read_bytes()


def test_labels_that_mean_nothing_are_not_scored_well_even_with_copies(tmp_path):
    samples = {"x": np.tile(images(30)["x"], (3, 1, 1, 1)), "label": np.arange(90) % 2}
    _, report = teach(cnn(tmp_path / "in.onnx"), samples, check=False)
    assert report.head.accuracy < 0.7
    assert "not shown to beat" in report.conversion.warnings[0]


def test_a_float16_model_stays_float16(tmp_path):
    out, _ = teach(cnn(tmp_path / "in.onnx", dtype=np.float16), images(30))
    samples = images(30, seed=2)
    y = run(out, {"x": samples["x"].astype(np.float16)})
    assert y.dtype == np.float16 and np.mean(y.argmax(1) == samples["label"]) > 0.8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"labels": [4] * 12}, "two classes, but all samples are '4'"),
        ({"labels": [0, 0.5] * 6}, "sample 1 is 0.5"),
        ({"labels": np.ones((12, 3))}, "one class a sample"),
        ({"coreml": normfold.CoreMLOptions(classes=list("abcd"))}, "'d' has no samples"),
        ({"coreml": normfold.CoreMLOptions(classes=list("ab"))}, "from 0 to 1"),
        ({"validation": 0.9}, "no sample to learn from"),
        ({"loss": "squared-error"}, "fitted by cross-entropy"),
    ],
)
def test_bad_input_is_refused(tmp_path, settings, message):
    with pytest.raises(NormfoldError, match=message):
        teach(cnn(tmp_path / "in.onnx"), images(12), **settings)
    assert [path.name for path in tmp_path.iterdir()] == ["in.onnx"]
