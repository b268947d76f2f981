"""Networks laid out as Turi Create's toolkits lay them out, through the public API."""

import numpy as np
import pytest
from coreml_files import ct, emulate, mb, network, noise, program, save_converted, save_spec

import normfold

PIXELS = np.random.default_rng(0).integers(0, 256, (1, 3, 4, 6)).astype(np.float32)


def pointwise(builder, weight, given, made):
    filters, channels = weight.shape
    kernel = weight.T[None, None]
    builder.add_convolution(
        made,
        channels,
        filters,
        1,
        1,
        1,
        1,
        "same",
        1,
        kernel,
        None,
        False,
        False,
        None,
        given,
        made,
    )


def detector():
    """Two anchors a cell, each with a centre and three class scores."""
    weight, cells = noise(10, 3), noise(2, 48, 1)
    builder = network({"x": PIXELS.shape[1:]}, ["centres", "scores"])
    builder.set_pre_processing_parameters(["x"], image_scale=1 / 255)
    pointwise(builder, weight, "x", "head")
    builder.add_reshape("anchors", "head", "anchors", (1, 2, 5, 24), 0)
    builder.add_permute("fields", (0, 2, 1, 3), "anchors", "fields")
    builder.add_reshape("boxes", "fields", "boxes", (1, 5, 48, 1), 0)
    builder.add_slice("xy", "boxes", "xy", "channel", 0, 2)
    builder.add_load_constant("cells", "cells", cells, cells.shape)
    builder.add_elementwise("moved", ["xy", "cells"], "moved", "ADD")
    builder.add_permute("centres", (0, 2, 1, 3), "moved", "centres")
    builder.add_slice("logits", "boxes", "logits", "channel", 2, 5)
    builder.add_softmax("classes", "logits", "classes")
    builder.add_permute("scores", (0, 2, 1, 3), "classes", "scores")
    for feature, width in zip(builder.spec.description.output, (2, 3), strict=True):
        feature.type.multiArrayType.shape.extend([48, width])

    head = np.einsum("kc,chw->khw", weight, PIXELS[0] / 255)
    boxes = head.reshape(2, 5, 24).transpose(0, 2, 1).reshape(1, 48, 5)
    scores = np.exp(boxes[..., 2:]) / np.exp(boxes[..., 2:]).sum(-1, keepdims=True)
    return builder, {"x": PIXELS}, {"centres": boxes[..., :2] + cells[..., 0].T, "scores": scores}


def style_transfer():
    """An instance norm whose scale is looked up by style, between two images of free size."""
    weight, gammas, style = noise(3, 3), noise(3, 2), np.float32([[0, 1]])
    builder = network({"x": PIXELS.shape[1:], "style": (2,)})
    builder.set_pre_processing_parameters(["x"], image_scale=1 / 255)
    builder.add_padding("padded", 1, 1, 1, 1, 0, "x", "padded", "reflection")
    pointwise(builder, weight, "padded", "mixed")
    flags = {"compute_mean_var": True, "instance_normalization": True}
    builder.add_batchnorm("norm", 3, np.ones(3), np.zeros(3), None, None, "mixed", "norm", **flags)
    builder.add_inner_product("gamma", gammas, None, 2, 3, False, "style", "gamma")
    builder.add_elementwise("styled", ["norm", "gamma"], "styled", "MULTIPLY")
    builder.add_upsample("up", 2, 2, "styled", "up")
    builder.add_activation("unit", "SIGMOID", "up", "unit")
    builder.add_elementwise("y", ["unit"], "y", "MULTIPLY", alpha=255)
    image = builder.spec.description.output[0].type.imageType
    image.colorSpace, image.height, image.width = image.RGB, 12, 16
    tools = ct.models.neural_network.flexible_shape_utils
    sides = tools.NeuralNetworkImageSizeRange((2, -1), (2, -1))
    tools.update_image_size_range(builder.spec, "x", sides)

    padded = np.pad(PIXELS / 255, [(0, 0), (0, 0), (1, 1), (1, 1)], "reflect")
    x = np.einsum("kc,nchw->nkhw", weight, padded)
    x = (x - x.mean((2, 3), keepdims=True)) / np.sqrt(x.var((2, 3), keepdims=True) + 1e-5)
    x = (x * gammas[:, 1, None, None]).repeat(2, 2).repeat(2, 3)
    return builder, {"x": PIXELS, "style": style}, {"y": 255 / (1 + np.exp(-x))}


@pytest.mark.parametrize("make", [detector, style_transfer])
def test_it_runs_and_converts(tmp_path, make):
    builder, feeds, expected = make()
    paths = [tmp_path / f"m.{suffix}" for suffix in ("mlmodel", "onnx", "mlpackage")]
    normfold.convert(save_spec(paths[0], builder.spec), paths[1:], precision="fp32")

    for path in paths:
        outputs = normfold.load(path, "cpu").run(feeds)
        for name, wanted in expected.items():
            # A package keeps the shape that the app was promised, which has no batch axis.
            wanted = wanted[0] if make is detector and path.suffix == ".mlpackage" else wanted
            assert outputs[name].shape == wanted.shape
            np.testing.assert_allclose(outputs[name], wanted, 1e-4, 1e-5)


def test_a_computed_slice_whose_masks_are_longer_than_its_rank(tmp_path):
    x, begin = noise(3, 4), np.array([1, 2], np.int32)
    feeds = {"x": x, "begin": begin}
    source = program(
        lambda x, begin: mb.slice_by_size(x=x, begin=begin, size=[-1, 1]), feeds, "iOS15"
    )
    path = save_converted(tmp_path / "m.mlmodel", source)
    (y,) = emulate(path, {"x": x, "begin": begin.astype(np.float32)})  # It has only floats.
    np.testing.assert_array_equal(y, x[1:, 2:3])


def test_a_logarithm_adds_its_epsilon(tmp_path):
    x = abs(noise(2, 3))
    source = program(lambda x: mb.log(x=x, epsilon=1.0), {"x": x}, "iOS15")
    (y,) = emulate(save_converted(tmp_path / "m.mlmodel", source), {"x": x})
    np.testing.assert_allclose(y, np.log1p(x), atol=1e-6)
