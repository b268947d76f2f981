"""Whole NeuralNetwork files, as coremltools' builder and other people's converters write them."""

import numpy as np
import pytest
from coreml_files import ct, emulate, network, noise, op_types, save_spec
from PIL import Image

import normfold
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.formats.coreml import apple
from normfold.runtime.formats.coreml.read import read_coreml
from normfold.runtime.graph.interface import ImageSpec, class_names, input_specs, output_specs

X = noise(2, 3, 4, 5)
PIXELS = np.random.default_rng(0).integers(0, 256, X.shape).astype(np.float32)
GAMMA, BETA, MEAN = noise(3, 3, 1, 1)
VARIANCE = np.abs(noise(3, 1, 1)) * 1e-4
KERNEL, DENSE = noise(1, 1, 3, 3), noise(4, 60)


@pytest.fixture
def saved(tmp_path):
    return lambda builder: save_spec(tmp_path / "m.mlmodel", builder.spec)


def small_network(**options):
    builder = network({"x": X.shape[1:]}, **options)
    builder.add_convolution(
        "conv", 3, 3, 1, 1, 1, 1, "same", 1, KERNEL, MEAN.ravel(), True, False, None, "x", "a"
    )
    builder.add_batchnorm("norm", 3, GAMMA, BETA, MEAN, VARIANCE + 1, "a", "b")
    builder.add_activation("relu", "RELU", "b", "c")
    builder.add_flatten("flatten", 0, "c", "d")
    builder.add_inner_product("dense", DENSE / 8, None, 60, 4, False, "d", "e")
    builder.add_softmax("softmax", "e", "y")
    return builder


def small_result(x):
    a = np.einsum("nchw,ck->nkhw", x, KERNEL[0, 0]) + MEAN
    c = np.maximum(GAMMA * (a - MEAN) / np.sqrt(VARIANCE + 1 + 1e-5) + BETA, 0)
    e = np.exp(c.reshape(len(x), -1) @ DENSE.T / 8)
    return e / e.sum(1, keepdims=True)


def test_a_legacy_network_becomes_an_ordinary_batched_graph(saved):
    path = saved(small_network())

    model = read_coreml(path)
    assert [node.name for node in model.graph] == "conv norm relu flatten dense softmax".split()
    assert op_types(path) == ["Conv", "BatchNormalization", "Relu", "Flatten", "Gemm", "Softmax"]
    assert input_specs(model)[0].shape == ("batch", 3, 4, 5)
    assert output_specs(model)[0].shape == ("batch", 4)
    np.testing.assert_allclose(emulate(path, {"x": X})[0], small_result(X), atol=1e-6)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    ("computed", "instance", "axes"),
    [(False, False, None), (False, True, None), (True, True, (2, 3)), (True, False, (0, 2, 3))],
)
def test_batchnorm_flags(saved, exact, computed, instance, axes):
    x = X if exact else X[:1]
    builder = network({"x": x.shape if exact else x.shape[1:]}, exact=exact)
    layer = builder.add_batchnorm("norm", 3, GAMMA, BETA, MEAN, VARIANCE, "x", "y", epsilon=0)
    layer.batchnorm.computeMeanVar, layer.batchnorm.instanceNormalization = computed, instance

    (y,) = emulate(saved(builder), {"x": x})

    mean, variance = (
        (f(x, axes, keepdims=True) for f in (np.mean, np.var)) if axes else (MEAN, VARIANCE)
    )
    expected = GAMMA * (x - mean) / np.sqrt(variance + 1e-5) + BETA  # An epsilon of 0 means 1e-5.
    np.testing.assert_allclose(y, expected, 1e-5, 1e-4)


def test_samples_never_share_computed_statistics(saved):
    builder = network({"x": X.shape[1:]})
    layer = builder.add_batchnorm("norm", 3, GAMMA, BETA, MEAN, VARIANCE, "x", "y")
    layer.batchnorm.computeMeanVar = True
    session = normfold.load(saved(builder))
    np.testing.assert_array_equal(session.run({"x": X})["y"][1:], session.run({"x": X[1:]})["y"])


@pytest.mark.parametrize(("bgr", "bias"), [(False, (1, 2, 3)), (True, (3, 2, 1))])
def test_the_scaler_follows_the_order_of_the_channels(saved, bgr, bias):
    builder = small_network()
    builder.set_pre_processing_parameters(["x"], bgr, 1, 2, 3, image_scale=2**-7)
    path = saved(builder)

    image = ImageSpec("BGR" if bgr else "RGB", (2**-7,) * 3, bias)
    assert input_specs(read_coreml(path))[0].image == image
    expected = small_result(PIXELS / 128 + np.reshape(bias, (3, 1, 1)))
    np.testing.assert_allclose(emulate(path, {"x": PIXELS})[0], expected, atol=1e-5)


@pytest.mark.parametrize("flat", [False, True])
def test_a_mean_image_is_subtracted(saved, flat):
    mean = np.broadcast_to(MEAN, X.shape[1:]) if flat else X[0]
    builder = network({"x": X.shape[1:]})
    builder.add_unary("abs", "x", "y", "abs")
    builder.set_pre_processing_parameters(["x"])
    builder.nn_spec.preprocessing[0].meanImage.meanImage.extend(mean.ravel())
    path = saved(builder)

    assert input_specs(read_coreml(path))[0].image.bias == tuple(-MEAN.ravel() * flat)
    np.testing.assert_array_equal(emulate(path, {"x": PIXELS})[0], np.abs(PIXELS - mean))


@pytest.mark.parametrize("classes", [list("abcd"), [4, 3, 2, 1]])
def test_a_classifier_gives_its_probabilities_and_classes(saved, classes):
    builder = small_network(mode="classifier")
    builder.set_class_labels(classes)
    path = saved(builder)

    assert class_names(read_coreml(path)) == classes
    (y,) = emulate(path, {"x": X})
    np.testing.assert_allclose(y, small_result(X), atol=1e-6)


def test_a_regressor_reads_as_any_network(saved):
    (y,) = emulate(saved(small_network(mode="regressor")), {"x": X})
    np.testing.assert_allclose(y, small_result(X), atol=1e-6)


@pytest.mark.parametrize(
    ("bits", "mode"),
    [(16, "linear"), (8, "linear"), (8, "linear_symmetric"), (5, "linear"), (6, "linear_lut")],
)
def test_stored_weights_expand_as_coremltools_expands_them(tmp_path, bits, mode):
    builder = small_network()
    builder.add_convolution(
        "up", 4, 6, 2, 2, 2, 2, "valid", 2, noise(2, 2, 4, 3), None, False, True, None, "y", "z"
    )
    builder.spec.description.output[0].name = "z"
    builder.add_activation("spare", "TANH", "a", "spare")  # Keeps coremltools from fusing the norm.
    exact = emulate(save_spec(tmp_path / "exact.mlmodel", builder.spec), {"x": X})[0]
    tools = ct.models.neural_network.quantization_utils
    selector = tools.AdvancedQuantizedLayerSelector([], 1, 1)

    model = ct.models.MLModel(builder.spec, skip_model_load=True)
    spec = tools.quantize_weights(model, bits, mode, selector=selector).get_spec()
    (small,) = emulate(save_spec(tmp_path / "small.mlmodel", spec), {"x": X})

    assert not spec.neuralNetwork.layers[0].convolution.weights.floatValue
    assert 0 < np.linalg.norm(small - exact) < np.linalg.norm(exact) * (1e-3 if bits == 16 else 0.2)
    if bits < 16:
        tools._dequantize_nn_spec(spec.neuralNetwork)
        (plain,) = emulate(save_spec(tmp_path / "plain.mlmodel", spec), {"x": X})
        np.testing.assert_allclose(small, plain, atol=1e-5)


@pytest.mark.parametrize("exact", [False, True])
def test_a_pipeline_runs_its_stages_in_turn(tmp_path, exact):
    second = network({"y": (4,)}, ["z"], exact)
    second.add_unary("root", "y", "z", "sqrt")
    given = [("x", ct.models.datatypes.Array(*X.shape[1:]))]
    pipeline = ct.models.pipeline.Pipeline(given, ["y", "z"])
    for stage in (small_network(), second):
        pipeline.add_model(stage.spec)

    x = X[0] if exact else X
    y, z = emulate(save_spec(tmp_path / "m.mlmodel", pipeline.spec), {"x": x})

    expected = small_result(X)[0 if exact else ...]
    np.testing.assert_allclose([y, z], [expected, np.sqrt(expected)], atol=1e-6)


def test_stages_that_are_not_networks_are_named(tmp_path):
    spec = apple.proto().Model_pb2.Model(specificationVersion=4)
    spec.pipelineClassifier.pipeline.models.add().visionFeaturePrint.SetInParent()
    spec.pipelineClassifier.pipeline.models.add().glmClassifier.SetInParent()
    with pytest.raises(NormfoldError, match=r"visionFeaturePrint: 'stage 1'\n.*glmClassifier"):
        read_coreml(save_spec(tmp_path / "m.mlmodel", spec))


def test_everything_unsupported_is_named_at_once(saved):
    builder = network({"x": (3,)})
    builder.add_activation("next year's", "RELU", "x", "a").activation.ClearField("ReLU")
    builder.add_custom("mine", ["a"], ["b"]).custom.className = "Mine"
    builder.add_softmax("tuned", "x", "c").softmax.MergeFromString(b"\x08\x01")
    builder.add_unary("new", "x", "d", "abs").unary.type = 99
    builder.add_elementwise("sum", ["b", "c", "d"], "y", "ADD")

    with pytest.raises(NormfoldError) as caught:
        read_coreml(saved(builder))

    assert [line.strip() for line in str(caught.value).splitlines()[1:-1]] == [
        "activation of an unknown kind: 'next year's'",
        "custom: 'mine'",
        "softmax with a parameter that is newer than this coremltools: 'tuned'",
        "unary with type number 99: 'new'",
    ]


@pytest.mark.parametrize("suffix", [".onnx", ".mlpackage"])
def test_an_old_model_converts_with_its_norm_folded(saved, tmp_path, cli, suffix):
    builder = small_network(mode="classifier")
    builder.set_class_labels(list("abcd"))
    builder.set_pre_processing_parameters(["x"], True, 1, 2, 3, image_scale=2**-7)
    new = tmp_path / f"new{suffix}"

    assert cli("convert", saved(builder), "-o", new, "--precision", "fp32").exit_code == 0

    session = normfold.load(new)
    expected = small_result(PIXELS / 128 + np.reshape([3, 2, 1], (3, 1, 1)))
    np.testing.assert_allclose(session.run({"x": PIXELS})["y"], expected, atol=1e-5)
    assert session.classes == list("abcd") and session.inputs[0].image.layout == "BGR"


@pytest.mark.parametrize(
    ("name", "exit_code"), [("my_network", 0), ("my_network_image", 0), ("my_network_image_ct4", 1)]
)
def test_files_from_a_mac_verify_unless_their_export_was_wrong(shared_models, cli, name, exit_code):
    folder = shared_models / "cifar10-bn"
    path = folder / f"{name}.mlmodel"
    assert cli("verify", folder / "my_network.onnx", path).exit_code == exit_code

    dog = np.asarray(Image.open(folder / "dog.png").convert("RGB"), np.float32).transpose(2, 0, 1)
    (logits,) = emulate(path, {"my_input": dog[None] / (1 if "image" in name else 255)})
    assert logits.argmax() == 5
