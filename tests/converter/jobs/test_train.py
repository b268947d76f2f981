import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from tools import need
from tuning_models import cnn, images, norms_of, run, save, weights_of

import normfold
from normfold import SGD, NormfoldError
from normfold.runtime.training import chunks, workers


def gradients(source, samples, **settings):
    """One step of plain descent over all the samples moves each weight by its gradient."""
    out = source.with_name("stepped.onnx")
    defaults = {"labels": "label", "params": "all", "optimizer": SGD(1 / 64, momentum=0)}
    normfold.train(source, out, inputs=samples, epochs=1, check=False, **defaults | settings)
    before, after = weights_of(source), weights_of(out)
    floats = (name for name, array in before.items() if array.dtype.kind == "f")
    return {n: (before[n] - after[n]) * 64 for n in floats if not n.endswith(("_mean", "_var"))}


def cross_entropy(logits, labels):
    logits = logits.astype(np.float64)
    picked = np.take_along_axis(logits, labels[:, None], 1)[:, 0]
    return np.mean(np.log(np.exp(logits).sum(1)) - picked)


def slope(source, name, direction, loss, live, step=2e-4):
    """The central difference of a loss of the model along a direction of one weight."""
    losses = []
    for sign in (1, -1):
        model = onnx.load(source)
        for tensor in model.graph.initializer:
            if tensor.name == name:
                moved = numpy_helper.to_array(tensor) + np.float32(sign * step) * direction
                tensor.CopyFrom(numpy_helper.from_array(moved.astype(np.float32), name))
        for node in model.graph.node:
            if live and node.op_type == "BatchNormalization":
                node.attribute.append(onnx.helper.make_attribute("training_mode", 1))
                node.output.extend([f"{node.output[0]}_m", f"{node.output[0]}_v"])
        losses.append(loss(model))
    return (losses[0] - losses[1]) / (2 * step)


def assert_true_gradients(source, found, loss, live=False):
    rng = np.random.default_rng(0)
    for name, gradient in found.items():
        direction = rng.normal(size=gradient.shape) / np.sqrt(gradient.size)
        expected = slope(source, name, direction, loss, live)
        assert np.sum(gradient * direction) == pytest.approx(expected, rel=0.02, abs=5e-3), name


@pytest.mark.parametrize("statistics", ["live", "frozen"])
def test_a_step_follows_the_gradient_of_the_whole_network(tmp_path, statistics):
    source, samples = cnn(tmp_path / "in.onnx"), images(12)

    found = gradients(source, samples, statistics=statistics)

    assert len(found) == 9
    assert_true_gradients(
        source,
        found,
        lambda m: cross_entropy(run(m, samples), samples["label"]),
        statistics == "live",
    )
    kept = np.array_equal(norms_of(source)[1][2:], norms_of(tmp_path / "stepped.onnx")[1][2:])
    assert kept == (statistics == "frozen")


@pytest.mark.parametrize(("batch", "cores"), [(1, 1), (1, 12), (4, 2), ("N", 3), ("N", 32)])
def test_gradients_do_not_depend_on_a_fixed_batch_or_the_cores(tmp_path, monkeypatch, batch, cores):
    expected = gradients(cnn(tmp_path / "any.onnx"), images(24))
    for module in (chunks, workers):
        monkeypatch.setattr(module, "cores", lambda: cores)

    found = gradients(cnn(tmp_path / "in.onnx", batch), images(24))

    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=5e-5, err_msg=name)


# Each takes h to o, both [1,4,6]. Most would mix samples that were simply stacked.
BODIES = {
    "sequence first": "t = Transpose<perm=[2,0,1]>(h) u = Softmax<axis=0>(t) "
    "o = Transpose<perm=[1,2,0]>(u)",
    "softmax on the first axis": "t = Squeeze(h, zero) u = Softmax<axis=0>(t) "
    "o = Unsqueeze(u, zero)",
    "mean of all": "t = ReduceMean(h) o = Mul(h, t)",
    "mean on the first axis": "t = Squeeze(h) u = ReduceMean(t, zero) o = Mul(h, u)",
    "lower rank": "t = ReduceMax<keepdims=0>(h, one) o = Mul(h, t)",
    "token": "t = Concat<axis=1>(token, h) o = Slice(t, zero, four, one)",
    "first row": "t = Gather(h, first) u = Tanh(t) o = Unsqueeze(u, zero)",
    "slice of every axis": "t = Slice(h, zeros, sizes) o = Sin(t)",
    "table by row": "t = Squeeze(h, zero) u = Mul(t, table) o = Unsqueeze(u, zero)",
    "matrix on the left": "t = Squeeze(h, zero) u = MatMul(square, t) o = Unsqueeze(u, zero)",
    "concat on the first axis": "t = Concat<axis=0>(h, h) u = Reshape(t, wide) "
    "o = MaxPool<kernel_shape=[2], strides=[2]>(u)",
    "resize": 't = Resize<mode="linear">(h, , , wide) o = AveragePool<kernel_shape=[7]>(t)',
    "tied weights": "t = MatMul(square, h) u = Tanh(t) o = MatMul(square, u)",
    "slices between transposes": "t = Transpose<perm=[0,2,1]>(h) u = Slice(t, zero, four, one) "
    "v = Transpose<perm=[0,2,1]>(u) w2 = Slice(h, four, six, two) o = Concat<axis=2>(w2, v)",
    "prelu": "t = Norm(h, n2) o = PRelu(t, slopes)",
    "silu": "t = Norm(h, n2) u = Sigmoid(t) o = Mul(t, u)",
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_samples_stay_apart_in_a_model_made_for_one(tmp_path, body):
    text = f"""g (float[1,4,6] x) => (float[1,3] y) {{
        h = Norm(x, n1)  {body}  rows = Flatten(o)  y = Gemm(rows, w)
    }}"""
    numbers = {"zero": [0], "one": [1], "four": [4], "first": np.int64(0), "zeros": [0, 0, 0]}
    numbers |= {"sizes": [1, 4, 6], "wide": [1, 4, 12], "token": (1, 1, 6), "table": (4, 6)}
    numbers |= {"two": [2], "six": [6], "square": (4, 4), "slopes": (4, 1), "n2": 4}
    used = {name: value for name, value in numbers.items() if name in body}
    source = save(tmp_path / "in.onnx", text, n1=4, w=(24, 3), **used)
    x, labels = np.random.default_rng(0).normal(size=(8, 4, 6)).astype(np.float32), np.arange(8) % 3

    found = gradients(source, {"x": x, "label": labels}, statistics="frozen")

    def loss(model):
        return cross_entropy(np.concatenate([run(model, {"x": row[None]}) for row in x]), labels)

    assert_true_gradients(source, found, loss)


@pytest.mark.parametrize("params", ["norms", "all"])
def test_training_learns_and_changes_only_what_it_should(tmp_path, params):
    source, out, test = cnn(tmp_path / "in.onnx"), tmp_path / "out.onnx", images(200, seed=2)
    if params == "norms":  # Norms alone cannot make up for random weights, but can for a new bias.
        dim = images(250) | {"x": images(250)["x"] - 3}
        settings = {"labels": "label", "params": "all", "lr": 0.05, "epochs": 8}
        normfold.train(cnn(tmp_path / "out.onnx"), source, inputs=dim, **settings)

    report = normfold.train(
        *(source, out),
        inputs=images(250),
        labels="label",
        params=params,
        epochs=8,
        lr=0.03,
        batch_size=32,
        validation=0.2,
    )

    scores = [np.mean(run(path, test).argmax(1) == test["label"]) for path in (source, out)]
    assert scores[0] < 0.6 and scores[1] > 0.9
    assert (report.samples, report.validation_samples, report.steps) == (200, 50, 56)
    assert report.epochs[-1].validation_loss < report.epochs[0].validation_loss / 3
    assert report.epochs[-1].validation_accuracy == pytest.approx(scores[1], abs=0.1)
    frozen = np.array_equal(weights_of(source)["w2"], weights_of(out)["w2"])
    assert frozen == (params == "norms")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.onnx", "out.onnx"]


def test_the_first_step_replaces_the_statistics_and_later_ones_average(tmp_path):
    source, out, samples = cnn(tmp_path / "in.onnx"), tmp_path / "out.onnx", images(32)
    normfold.train(source, out, inputs=samples, labels="label", epochs=1, batch_size=8)
    expected = run(source, samples, "a").mean((0, 2, 3))
    np.testing.assert_allclose(norms_of(out)[0][2], expected, atol=1e-5)


@pytest.mark.parametrize(
    "head",
    [
        "y = Softmax(logits)",
        "y = LogSoftmax(logits)",
        "p = Softmax(logits) y = Log(p)",
        "t = Transpose(logits) p = Softmax<axis = 0>(t) y = Transpose(p)",
    ],
)
def test_a_final_softmax_is_seen_through_and_stays_in_the_model(tmp_path, head):
    samples = images(12)
    expected = gradients(cnn(tmp_path / "plain.onnx"), samples)

    found = gradients(cnn(tmp_path / "in.onnx", head=head), samples)

    np.testing.assert_allclose(found["w1"], expected["w1"], atol=5e-5)
    y = run(tmp_path / "stepped.onnx", samples)
    np.testing.assert_allclose((np.exp(y) if "Log" in head else y).sum(1), 1, rtol=1e-5)


@pytest.mark.parametrize(
    "form", [np.float32, np.uint8, lambda y: y[:, None], lambda y: np.eye(3)[y], list]
)
def test_labels_may_be_floats_columns_or_one_hot(tmp_path, form):
    source, samples = cnn(tmp_path / "in.onnx"), images(12)
    found = gradients(source, samples, labels=form(samples["label"]))
    np.testing.assert_array_equal(found["w3"], gradients(source, samples)["w3"])


@pytest.mark.parametrize(
    ("sizes", "head", "label_sizes", "classes", "settings", "expected"),
    [
        ((3, 5), "Identity", (5,), 3, {}, cross_entropy),
        ((5, 3), "Softmax", (5,), 3, {}, lambda y, t: cross_entropy(np.log(y).swapaxes(1, 2), t)),
        ((1,), "Identity", (), 2, {}, lambda y, t: np.mean(np.log1p(np.exp(y.T)) - t * y.T)),
        ((3,), "Sigmoid", (3,), 2, {}, lambda y, t: -np.mean(np.log(np.where(t, y, 1 - y)))),
        (
            *((3, 5), "Sigmoid", (3, 5), 4),
            {"loss": "squared-error", "loss_weight": 3},
            lambda y, t: 3 * np.mean((y - t) ** 2),
        ),
    ],
    ids=["segmentation", "tokens", "one logit", "many labels", "squared error"],
)
def test_losses(tmp_path, sizes, head, label_sizes, classes, settings, expected):
    shape = ",".join(map(str, ("N", *sizes)))
    text = f"g (float[{shape}] x) => (float[{shape}] y) {{ h = Norm(x, n) y = {head}(h) }}"
    source, rng = save(tmp_path / "in.onnx", text, n=sizes[0]), np.random.default_rng(0)
    x, labels = rng.normal(size=(6, *sizes)), rng.integers(classes, size=(6, *label_sizes))
    samples, seen = {"x": x.astype(np.float32), "label": labels}, []

    found = gradients(source, samples, statistics="frozen", progress=seen.append, **settings)

    assert seen[0].epoch.loss == pytest.approx(expected(run(source, samples), labels), rel=1e-4)
    assert_true_gradients(source, found, lambda m: expected(run(m, samples), labels))


def test_preprocessing_and_scalars_are_not_weights(tmp_path):
    text = """g (float[N,3] x) => (float[N,3] y) {
        a = Sub(x, offset)  b = MatMul(a, w)  c = Add(b, bias)  d = Mul(c, half)  y = Mul(d, scale)
    }"""
    source = save(tmp_path / "in.onnx", text, offset=(3,), w=(3, 3), bias=(3,), half=(), scale=(3,))
    found = gradients(source, {"x": np.eye(3, dtype=np.float32), "label": np.arange(3)})
    assert {name for name, gradient in found.items() if gradient.any()} == {"w", "bias", "scale"}


def test_embedding_padding_and_frequency_span_the_whole_batch(tmp_path):
    text = """g (int64[1,4] x) => (float[1,3] y) {
        rows = Gather(table, x)  y = ReduceSum<keepdims = 0>(rows, one)
    }"""
    source = save(tmp_path / "in.onnx", text, table=(6, 3), one=[1])
    x = np.random.default_rng(0).integers(5, size=(10, 4))
    samples, counts = {"x": x, "label": np.arange(10) % 3}, np.bincount(x.ravel(), minlength=6)
    plain = gradients(source, samples)["table"]

    options = {"padding_index": {"table": 2}, "scale_by_frequency": ["table"]}
    found = gradients(source, samples, **options)["table"]

    assert plain[2].all()
    expected = plain / counts.clip(1)[:, None] * (np.arange(6) != 2)[:, None]
    np.testing.assert_allclose(found, expected, atol=1e-5)
    decayed = gradients(source, samples, **options, optimizer=SGD(weight_decay=1))["table"]
    assert not decayed[2].any() and decayed[5].all()
    with pytest.raises(NormfoldError, match=r"'tabel' is not an embedding.*'table'"):
        gradients(source, samples, padding_index={"tabel": 0})


def test_an_op_with_no_rule_is_named_unless_it_lies_below_every_trained_layer(tmp_path):
    text = """g (float[N,3] x) => (float[N,3] y) { a = MatMul(x, w) b = Atan(a) y = Norm(b, n) }"""
    source = save(tmp_path / "in.onnx", text, w=(3, 3), n=3)
    samples = {"x": np.eye(3, dtype=np.float32), "label": np.arange(3)}
    assert gradients(source, samples, params="norms")["n_gamma"].all()
    with pytest.raises(NormfoldError, match=r"no gradient rule for Atan \(node 'b'\)"):
        gradients(source, samples, progress=pytest.fail)


def test_quantised_activations_are_refused_rather_than_given_no_gradient(tmp_path):
    text = """g (float[N,3] x) => (float[N,3] y) {
        a = Norm(x, n)  q = QuantizeLinear(a, step)  b = DequantizeLinear(q, step)  y = MatMul(b, w)
    }"""
    source = save(tmp_path / "in.onnx", text, w=(3, 3), n=3, step=np.float32(0.1))
    with pytest.raises(NormfoldError, match="QuantizeLinear"):
        gradients(source, {"x": np.eye(3, dtype=np.float32), "label": np.arange(3)})


def test_several_outputs_need_a_target(tmp_path):
    text = "g (float[N,3] x) => (float[N,3] y, float[N,3] z) { y = Norm(x, n1) z = Norm(x, n2) }"
    source = save(tmp_path / "in.onnx", text, n1=3, n2=3)
    samples = {"x": np.eye(3, dtype=np.float32), "label": np.arange(3)}
    with pytest.raises(NormfoldError, match="--target, such as 'y', 'z'"):
        gradients(source, samples)
    found = gradients(source, samples, target="z")
    assert found["n2_gamma"].all() and not found["n1_gamma"].any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"labels": [0] * 11 + [3]}, "sample 11 holds 3, but the model's 3 classes"),
        ({"labels": [-1] + [0] * 11}, "sample 0 holds -1"),
        ({"labels": [0.5] * 12}, "holds 0.5.*whole numbers"),
        ({"labels": [np.nan] * 12}, "holds nan"),
        ({"labels": np.ones((12, 3))}, "sums to 3"),
        ({"labels": np.full((12, 3), 7)}, "--loss squared-error"),
        ({"labels": np.ones((12, 4))}, r"shape \[3\] and its label \[4\]"),
        ({"labels": [0] * 5}, "12 samples but 5 labels"),
        ({"labels": "lable"}, "'lable'"),
        ({"validation": 0.99}, "none to train on"),
        ({"params": "some"}, "'norms'.* 'all'"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"lr": float("nan")}, "learning_rate must be"),
        ({"loss_weight": 0}, "loss_weight must be"),
        ({"resume": True}, "no checkpoint"),
    ],
)
def test_bad_input_is_refused_before_training(tmp_path, settings, message):
    with pytest.raises(NormfoldError, match=message):
        gradients(cnn(tmp_path / "in.onnx"), images(12), progress=pytest.fail, **settings)
    assert [path.name for path in tmp_path.iterdir()] == ["in.onnx"]


def test_a_loss_that_is_not_finite_stops_with_the_last_good_state(tmp_path):
    source, out, seen = cnn(tmp_path / "in.onnx"), tmp_path / "out.onnx", []
    settings = {"params": "all", "statistics": "frozen", "loss": "squared-error", "batch_size": 8}
    settings |= {"inputs": images(64), "labels": "label", "optimizer": SGD(0.01, momentum=0)}

    earlier = dict.fromkeys((out, tmp_path / "out.last-good.onnx"), b"earlier")
    for path, content in earlier.items():
        path.write_bytes(content)

    for name in ("out.last-good-2.onnx", "out.last-good-3.onnx"):  # No checkpoint is in the way.
        with pytest.raises(NormfoldError, match=f"not finite. The last good state is in .*{name}"):
            normfold.train(source, out, progress=seen.append, checkpoint_every=1, **settings)

    assert any(step.saved for step in seen)
    assert earlier == {path: path.read_bytes() for path in earlier}
    assert not np.array_equal(weights_of(tmp_path / name)["w3"], weights_of(source)["w3"])
    assert np.isfinite(run(tmp_path / name, images(64))).all()


class TestResume:
    @pytest.fixture
    def train(self, tmp_path):
        source = cnn(tmp_path / "in.onnx")

        def call(name="out.onnx", source=source, stop_at=None, **settings):
            def interrupt(progress):
                if progress.step == stop_at:
                    raise KeyboardInterrupt

            defaults = {"inputs": images(50), "labels": "label", "params": "all", "check": False}
            defaults |= {"batch_size": 8, "validation": 0.1, "checkpoint_every": 4}
            return normfold.train(
                source, tmp_path / name, progress=interrupt, **defaults | settings
            )

        return call

    @pytest.mark.parametrize(("stop_at", "resumed_at"), [(7, 6), (9, 8), (18, 18)])
    def test_continues_bit_for_bit(self, tmp_path, train, stop_at, resumed_at):
        whole = train("whole.onnx", checkpoint_every=None)
        with pytest.raises(KeyboardInterrupt):
            train(stop_at=stop_at)
        assert not (tmp_path / "out.onnx").exists()

        report = train(resume=True)

        assert (report.resumed_at, report.epochs) == (resumed_at, whole.epochs)
        assert (tmp_path / "out.onnx").read_bytes() == (tmp_path / "whole.onnx").read_bytes()

    def test_a_named_checkpoint_stays_and_can_be_extended(self, tmp_path, train):
        train("whole.onnx", optimizer=SGD())
        train(epochs=2, checkpoint=tmp_path / "kept", optimizer=SGD())
        train(checkpoint=tmp_path / "kept", resume=True, optimizer=SGD())
        assert (tmp_path / "out.onnx").read_bytes() == (tmp_path / "whole.onnx").read_bytes()

    def test_another_run_is_refused(self, tmp_path, train):
        with pytest.raises(KeyboardInterrupt):
            train(stop_at=13)
        train("other.onnx", epochs=1)
        for settings, message in [
            ({"lr": 0.5}, r"learning rate \(0.001, not 0.5\)"),
            ({"params": "norms"}, "params"),
            ({"batch_size": 16}, "batch size"),
            ({"inputs": images(50, seed=2)}, "its samples"),
            ({"labels": np.zeros(50, int)}, "its samples"),
            ({"source": tmp_path / "other.onnx"}, "its model"),
            ({"epochs": 1}, "already past epoch 1"),
        ]:
            with pytest.raises(NormfoldError, match=message):
                train(resume=True, **settings)

    @pytest.mark.parametrize("named", [False, True])
    def test_an_unfinished_run_is_not_lost_without_resume(self, tmp_path, train, named):
        path = tmp_path / "out.onnx.checkpoint"
        settings = {"checkpoint": path if named else None}
        with pytest.raises(KeyboardInterrupt):
            train(stop_at=12, **settings)
        saved = path.read_bytes()
        with pytest.raises(NormfoldError, match=r"unfinished run, at step 12\. Add --resume"):
            train(epochs=1, **settings)
        assert path.read_bytes() == saved

        path.write_bytes(b"notes")
        with pytest.raises(NormfoldError, match="Move that file"):
            train(**settings)
        assert path.read_bytes() == b"notes"

    def test_a_finished_checkpoint_is_replaced_only_by_name(self, tmp_path, train):
        path = tmp_path / "out.onnx.checkpoint"
        train(epochs=1, checkpoint=path)
        assert train(epochs=2, checkpoint=path).steps == 12
        with pytest.raises(NormfoldError, match="checkpoint of an earlier run"):
            train()

    def test_the_model_is_known_by_its_content_and_external_weights(self, tmp_path, train):
        source, data = tmp_path / "split.onnx", tmp_path / "weights"
        external = {"save_as_external_data": True, "location": data.name, "size_threshold": 100}
        onnx.save(onnx.load(tmp_path / "in.onnx"), source, **external)
        settings = {"epochs": 1, "checkpoint": tmp_path / "kept"}
        train(source=source, **settings)
        source = source.rename(tmp_path / "renamed.onnx")
        assert train(source=source, resume=True, **settings).resumed_at == 6

        data.write_bytes(bytes(4) + data.read_bytes()[4:])
        with pytest.raises(NormfoldError, match="its model"):
            train(source=source, resume=True, **settings)

    def test_a_damaged_newer_or_foreign_file_is_refused(self, tmp_path, train):
        path = tmp_path / "kept"
        train(epochs=1, checkpoint=path)
        sound, arrays = path.read_bytes(), load_file(path)
        with safe_open(path, "np") as file:
            ((key, text),) = file.metadata().items()

        for data in (sound[:-100], sound[:-1] + bytes([sound[-1] ^ 1])):
            path.write_bytes(data)
            with pytest.raises(NormfoldError, match="damaged"):
                train(checkpoint=path, resume=True)
        save_file(arrays, path, {key: json.dumps(json.loads(text) | {"version": 99})})
        with pytest.raises(NormfoldError, match="newer normfold"):
            train(checkpoint=path, resume=True)
        save_file(arrays, path)
        with pytest.raises(NormfoldError, match="not a checkpoint"):
            train(checkpoint=path)


def test_steps_agree_with_pytorch(tmp_path):
    torch = need("torch")
    nn = torch.nn
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(2, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.Hardswish()),
        *(nn.ConvTranspose2d(8, 8, 3, 2, groups=8), nn.PReLU(8), nn.AvgPool2d(3, 2, 1)),
        *(nn.Upsample(scale_factor=1.5, mode="bilinear"), nn.Conv2d(8, 4, 3, groups=2), nn.GELU()),
        *(nn.Flatten(), nn.Linear(64, 10), nn.BatchNorm1d(10), nn.ReLU(), nn.Linear(10, 3)),
    )
    samples, source, out = images(16), tmp_path / "in.onnx", tmp_path / "out.onnx"
    x, labels = torch.tensor(samples["x"]), torch.tensor(samples["label"])
    torch.onnx.export(
        model.eval(), (x[:1],), source, input_names=["x"], dynamo=False, do_constant_folding=False
    )
    optimizer = torch.optim.SGD(model.train().parameters(), 0.05, momentum=0.9, weight_decay=0.01)
    losses = []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(model(x), labels))
        losses[-1].backward()
        optimizer.step()

    ours = SGD(0.05, weight_decay=0.01)
    report = normfold.train(
        source, out, inputs=samples, labels="label", params="all", epochs=4, optimizer=ours
    )

    np.testing.assert_allclose(
        [e.loss for e in report.epochs], [v.item() for v in losses], rtol=1e-4
    )
    np.testing.assert_allclose(weights_of(out)["0.weight"], model[0].weight.detach(), atol=1e-4)
