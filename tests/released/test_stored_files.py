"""What users stored with a release opens whole. Only public names are used here."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from release_record import TRAINING
from small_models import oracle, relative_error

import normfold

pytestmark = pytest.mark.usefixtures("stored")


@pytest.mark.parametrize("candidate", ["half.onnx", "app.mlpackage"])
def test_the_pairing_finds_rescaled_tensors(candidate):
    parity = normfold.verify("source.onnx", candidate, inputs="source.npz", layers=True)
    assert parity.passed
    layer = next(layer for layer in parity.layers if layer.tensor == "r1")
    assert layer.candidate_tensor == "r1.scaled"
    assert layer.error < 2e-3


@pytest.mark.parametrize("candidate", ["half.onnx", "app.mlpackage"])
def test_the_changes_reach_the_report(cli, candidate):
    cli("verify", "source.onnx", candidate, "--inputs", "source.npz", "--report", "page.html")
    page = Path("page.html").read_text("utf-8")
    for fact in ("1 of 2 norms folded", "a shift cannot cross Relu", "by 2^-15", "<td>relu</td>"):
        assert fact in page


def test_a_package_remembers_its_source():
    session = normfold.load("app.mlpackage")
    [image] = session.inputs
    assert (image.name, image.alias, image.image.layout) == ("input:0", "input_0", "BGR")
    np.testing.assert_allclose([image.image.scale, image.image.bias], [[4 / 255] * 3, [-2] * 3])
    assert session.classes == ["ant", "bee", "cat"]
    found = session.run(dict(np.load("pixels.npz")))
    expected = oracle("source.onnx", dict(np.load("source.npz")))
    assert found["best/class"].dtype == np.int64
    np.testing.assert_array_equal(found["best/class"], expected["best/class"])
    assert relative_error(found["scores"], expected["scores"]) < 2e-3


@pytest.mark.parametrize("whole", [True, False], ids=["layer", "weights"])
def test_a_saved_layer_trains_on(whole):
    if whole:
        layer = normfold.BatchNorm.load("layer.safetensors")
    else:
        weights = normfold.BatchNormWeights.load("weights.safetensors")
        layer = normfold.BatchNorm(weights, neuron=normfold.Neuron("relu", a=0.1), axis=-1)
    known = np.load("layer.npz")
    assert layer.weights.label == "stem"
    np.testing.assert_allclose(layer(known["x"]), known["y"], atol=1e-6)
    _, state = layer.forward(known["x"], training=True)
    layer.weights.update(state, layer.backward(known["dy"], state))
    for name in ("gamma", "beta", "mean", "variance"):
        np.testing.assert_allclose(getattr(layer.weights, name), known[name], atol=1e-6)


def test_an_interrupted_run_ends_as_it_would_have():
    report = normfold.train(
        "classifier.onnx", "run.onnx", inputs="samples.npz", resume=True, **TRAINING
    )
    assert (report.resumed_at, report.steps, len(report.epochs)) == (6, 8, 2)
    samples = {"x": np.load("samples.npz")["x"]}
    found, expected = (oracle(path, samples)["scores"] for path in ("run.onnx", "trained.onnx"))
    assert relative_error(found, expected) < 1e-4


def test_a_released_checkpoint_is_refused_for_other_weights():
    model = onnx.load("classifier.onnx")
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor)[::-1], tensor.name))
    onnx.save(model, "other.onnx")
    with pytest.raises(normfold.NormfoldError, match="model"):
        normfold.train("other.onnx", "run.onnx", inputs="samples.npz", resume=True, **TRAINING)
